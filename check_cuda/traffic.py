"""The memory traffic of our own kernels, which Inductor cannot see. A test counts it again in Triton's interpreter."""

from collections.abc import Sequence


def heads_traffic(tokens: int, sizes: Sequence[int], rope_dims: int, itemsize: int) -> tuple[int, int]:
    """The bytes that golf::heads and golf::heads_grad move, beyond those of any attention kernel.

    That one reads q, k and v and writes the heads; backward it reads those four and a gradient, and writes three.
    """
    groups, ratio, head_dim, gates = sizes
    heads = groups * ratio
    of_queries = heads * head_dim * itemsize  # all for one token
    of_keys = groups * head_dim * itemsize
    of_gates = gates * heads * itemsize
    statistic = heads * 4
    place = rope_dims * itemsize + 8  # the rotary row, and a position or an end
    forward = 2 * of_keys + of_gates + 2 * statistic + 2 * place  # the keys are normed in a pass of their own
    # Queries, dy and XSA's part of dv go from one kernel to the next, which reads v and both forms of k again.
    backward = 4 * of_queries + 5 * of_keys + 2 * of_gates + 6 * statistic + 2 * place
    return tokens * forward, tokens * backward
