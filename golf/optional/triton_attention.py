"""Our own attention for Hopper GPUs, which ATTENTION_KERNEL=triton switches on. On an H200 it fails its check.

A run executes this file as a part of its own script, and counts its bytes. So it imports nothing from golf, and it
imports Triton only when asked, so that the counted script still opens on a machine that lacks it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from train_gpt import AttentionLayout, ModelSettings, operator, reference_heads, rotary_table

if TYPE_CHECKING:
    import triton.language as tl

# The heads are FlashAttention-2's algorithm (Dao, 2023), with the rest of reference_heads done on the way in and out.
# A program takes one key/value head of one row, for a tile of tokens. The R query heads that share it are interleaved,
# so a tile of M queries is M / R tokens. Tiles lie across segments, which a mask keeps apart: there are no slots to
# pad. Scores are in bits, since exp2 is quicker than exp. Nothing is added atomically, so every run has the same bits.
#     W, WG  elements from one token to the next in `joint`, and in its gradient
#     HALF   ROPE_DIMS / 2      M  queries in a tile      N  keys in a tile

HEADS_TILINGS = {
    "keys": {"N": 64},
    "heads": {"M": 64, "N": 64, "num_warps": 4, "num_stages": 3},
    "query_grad": {"M": 64, "N": 64, "num_warps": 4, "num_stages": 3},
    "key_grad": {"M": 64, "N": 64, "num_warps": 4, "num_stages": 3},
}


def inverse_rms(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) / x.shape[1] + 2.0**-23)


def rotated(x: tl.tensor, rotary: tl.tensor, token: tl.tensor, HALF: tl.constexpr, SIGN: tl.constexpr) -> tl.tensor:
    """RoPE, or with SIGN -1 its inverse. A product swaps the halves, since registers cannot be indexed."""
    channel = tl.arange(0, x.shape[1])
    turns = channel[None, :] < 2 * HALF
    angle = rotary + token[:, None] * (2 * HALF) + channel % HALF
    cos = tl.load(angle, turns, 1.0).to(tl.float32)
    sin = tl.load(angle + HALF, turns, 0.0).to(tl.float32)
    swap = tl.where(channel < HALF, SIGN * 1.0, SIGN * -1.0) * (channel[:, None] == (channel + HALF) % (2 * HALF))
    return x * cos + tl.dot(x, swap.to(x.dtype)) * sin


def keys_kernel(
    joint: tl.tensor, rotary: tl.tensor, keys: tl.tensor, T: tl.tensor,
    W: tl.constexpr, G: tl.constexpr, R: tl.constexpr, E: tl.constexpr, HALF: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """keys [B, G, T, E], normed and rotated."""
    group = tl.program_id(0) % G
    row = tl.program_id(1).to(tl.int64)
    token = tl.minimum(tl.program_id(0) // G * N + tl.arange(0, N), T - 1)  # past the end, the last is repeated
    channel = tl.arange(0, E)
    k = tl.load(joint + row * T * W + token[:, None] * W + (G * R + group) * E + channel)
    key = rotated(k, rotary, token, HALF, 1) * inverse_rms(k)[:, None]
    tl.store(keys + (row * G + group) * T * E + token[:, None] * E + channel, key.to(k.dtype))


def query_tile(positions: tl.tensor, T: tl.tensor, G: tl.constexpr, R: tl.constexpr, M: tl.constexpr) -> tuple:
    """This program's group and first token, and the token, the head and the position of each of its queries."""
    group = tl.program_id(0) % G
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) // G * (M // R)  # late tiles have more keys, and start first
    token = tl.minimum(first + tl.arange(0, M) // R, T - 1)
    head = group * R + tl.arange(0, M) % R
    return group, first, token, head, tl.load(positions + token).to(tl.int32)


def ready_queries(q: tl.tensor, scale: tl.tensor, rotary: tl.tensor, token: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Rotated, and times `scale` (the norm and the gain) and log2(e) / sqrt(E), so that q . k is a score in bits."""
    to_bits: tl.constexpr = 1.4426950408889634 / q.shape[1] ** 0.5
    return (rotated(q, rotary, token, HALF, 1) * (scale * to_bits)[:, None]).to(q.dtype)


def masked(scores: tl.tensor, token: tl.tensor, position: tl.tensor, key: tl.tensor) -> tl.tensor:
    """A query sees the keys from the start of its segment up to its own."""
    back = (token[:, None] - key).to(tl.uint32)  # huge for a key of the future
    return tl.where(back <= position[:, None].to(tl.uint32), scores, float("-inf"))


def heads_kernel(
    joint: tl.tensor, gains: tl.tensor, rotary: tl.tensor, positions: tl.tensor, keys: tl.tensor, out: tl.tensor,
    log_totals: tl.tensor, overlaps: tl.tensor, T: tl.tensor,
    W: tl.constexpr, G: tl.constexpr, R: tl.constexpr, E: tl.constexpr, HALF: tl.constexpr,
    GATES: tl.constexpr, XSA: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """The heads. For the backward pass, [B, G, T, R]: log2 of each softmax's total, and XSA's y . v / v . v."""
    group, first, token, head, position = query_tile(positions, T, G, R, M)
    row = tl.program_id(1).to(tl.int64)
    channel = tl.arange(0, E)
    joint += row * T * W
    keys += (row * G + group) * T * E
    values = joint + (G * R + G + group) * E
    q = tl.load(joint + token[:, None] * W + head[:, None] * E + channel)
    q = ready_queries(q, inverse_rms(q) * tl.load(gains + head), rotary, token, HALF)

    peak = tl.full((M,), -1e30, tl.float32)
    total = tl.zeros((M,), tl.float32)
    y = tl.zeros((M, E), tl.float32)
    latest_start = tl.max(token - position)  # of the tile's segments
    for start in range(tl.min(token - position) // N * N, tl.minimum(first + M // R, T), N):
        key = start + tl.arange(0, N)
        k = tl.load(keys + key[:, None] * E + channel, key[:, None] < T, 0.0)
        v = tl.load(values + key[:, None] * W + channel, key[:, None] < T, 0.0)
        scores = tl.dot(q, k.T)
        if (start < latest_start) | (start + N > first):
            scores = masked(scores, token, position, key)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        odds = tl.exp2(scores - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(odds, 1)
        y = tl.dot(odds.to(v.dtype), v, y * shrink[:, None])
        peak = new_peak

    slot = (row * G + group) * T * R + token * R + head % R
    tl.store(log_totals + slot, peak + tl.log2(total))
    if XSA:
        own = tl.load(values + token[:, None] * W + channel).to(tl.float32)
        overlap = tl.sum(y * own, 1) / tl.maximum(tl.sum(own * own, 1), 1e-24)
        tl.store(overlaps + slot, overlap / total)
        y -= overlap[:, None] * own
    gate = 1 / total
    for kind in tl.static_range(GATES):
        gate *= tl.sigmoid(tl.load(joint + token * W + G * (R + 2) * E + kind * G * R + head).to(tl.float32))
    tl.store(out + row * T * G * R * E + (token * G * R + head)[:, None] * E + channel, (y * gate[:, None]).to(q.dtype))


def query_grad_kernel(
    joint: tl.tensor, gains: tl.tensor, rotary: tl.tensor, positions: tl.tensor, keys: tl.tensor, out: tl.tensor,
    log_totals: tl.tensor, overlaps: tl.tensor, upstream: tl.tensor, joint_grad: tl.tensor, gain_grads: tl.tensor,
    queries: tl.tensor, y_grads: tl.tensor, deltas: tl.tensor, T: tl.tensor,
    W: tl.constexpr, G: tl.constexpr, R: tl.constexpr, E: tl.constexpr, HALF: tl.constexpr,
    WG: tl.constexpr, GATES: tl.constexpr, XSA: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of queries, gains and gates, and XSA's part of the values'. The last three are for the next kernel.

    With y the softmax's mean of the values, out = gate (y - overlap v). So y need not be kept:
        dy = gate (upstream - e v),   dv = -overlap dy - e out,   delta = dy . y = upstream . out,
    where e = upstream . v / v . v.
    """
    group, first, token, head, position = query_tile(positions, T, G, R, M)
    row = tl.program_id(1).to(tl.int64)
    channel = tl.arange(0, E)
    joint += row * T * W
    joint_grad += row * T * WG
    keys += (row * G + group) * T * E
    value_column = (G * R + G + group) * E
    slot = (row * G + group) * T * R + token * R + head % R
    in_out = row * T * G * R * E + (token * G * R + head)[:, None] * E + channel
    query_columns = head[:, None] * E + channel
    dtype: tl.constexpr = joint.dtype.element_ty

    dy = tl.load(upstream + in_out).to(tl.float32)
    heads = tl.load(out + in_out).to(tl.float32)
    delta = tl.sum(dy * heads, 1)
    gate = tl.full((M,), 1, tl.float32)
    for kind in tl.static_range(GATES):
        gate_column = G * (R + 2) * E + kind * G * R + head
        sigmoid = tl.sigmoid(tl.load(joint + token * W + gate_column).to(tl.float32))
        tl.store(joint_grad + token * WG + gate_column, (delta * (1 - sigmoid)).to(dtype))
        gate *= sigmoid
    if XSA:
        own = tl.load(joint + token[:, None] * W + value_column + channel).to(tl.float32)
        e = (tl.sum(dy * own, 1) / tl.maximum(tl.sum(own * own, 1), 1e-24))[:, None]
        dy = (dy - e * own) * gate[:, None]
        dv = tl.sum((-tl.load(overlaps + slot)[:, None] * dy - e * heads).reshape(M // R, R, E), 1)
        each_token = tl.minimum(first + tl.arange(0, M // R), T - 1)
        tl.store(joint_grad + each_token[:, None] * WG + value_column + channel, dv.to(dtype))
    else:
        dy *= gate[:, None]
    dy = dy.to(dtype)
    q = tl.load(joint + token[:, None] * W + query_columns)
    inverse = inverse_rms(q)
    scale = inverse * tl.load(gains + head)
    q = ready_queries(q, scale, rotary, token, HALF)
    tl.store(queries + slot[:, None] * E + channel, q)
    tl.store(y_grads + slot[:, None] * E + channel, dy)
    tl.store(deltas + slot, delta)

    log_total = tl.load(log_totals + slot)
    dq = tl.zeros((M, E), tl.float32)
    latest_start = tl.max(token - position)
    for start in range(tl.min(token - position) // N * N, tl.minimum(first + M // R, T), N):
        key = start + tl.arange(0, N)
        k = tl.load(keys + key[:, None] * E + channel, key[:, None] < T, 0.0)
        v = tl.load(joint + value_column + key[:, None] * W + channel, key[:, None] < T, 0.0)
        scores = tl.dot(q, k.T)
        p_grad = tl.dot(dy, v.T)
        if (start < latest_start) | (start + N > first):
            scores = masked(scores, token, position, key)
        p = tl.exp2(scores - log_total[:, None])
        dq = tl.dot((p * (p_grad - delta[:, None])).to(dtype), k, dq)

    # Back through the rotation, the gain and the norm.
    dq = rotated(dq.to(dtype), rotary, token, HALF, -1) / E**0.5
    normed = tl.load(joint + token[:, None] * W + query_columns) * inverse[:, None]
    gain_grad = tl.sum(dq * normed, 1)
    tl.store(gain_grads + slot, gain_grad)
    dq = (dq - normed * (gain_grad / E)[:, None]) * scale[:, None]
    tl.store(joint_grad + token[:, None] * WG + query_columns, dq.to(dtype))


def key_grad_kernel(
    joint: tl.tensor, rotary: tl.tensor, ends: tl.tensor, keys: tl.tensor, log_totals: tl.tensor, joint_grad: tl.tensor,
    queries: tl.tensor, y_grads: tl.tensor, deltas: tl.tensor, T: tl.tensor,
    W: tl.constexpr, G: tl.constexpr, R: tl.constexpr, E: tl.constexpr, HALF: tl.constexpr,
    WG: tl.constexpr, XSA: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of a tile of keys and values. `ends` says where each token's segment ends; None is all T."""
    group = tl.program_id(0) % G
    first = tl.program_id(0) // G * N
    row = tl.program_id(1).to(tl.int64)
    key = tl.minimum(first + tl.arange(0, N), T - 1)
    channel = tl.arange(0, E)
    slots = (row * G + group) * T * R
    raw_keys = joint + row * T * W + key[:, None] * W + (G * R + group) * E + channel
    key_grads = joint_grad + row * T * WG + key[:, None] * WG + (G * R + group) * E + channel
    k = tl.load(keys + (row * G + group) * T * E + key[:, None] * E + channel)
    v = tl.load(raw_keys + G * E)
    end = tl.full((N,), T, tl.int32) if ends is None else tl.load(ends + key)

    dk = tl.zeros((N, E), tl.float32)
    dv = tl.zeros((N, E), tl.float32)
    earliest_end = tl.min(end)
    for start in range(first * R, tl.max(end) * R, M):
        query = start + tl.arange(0, M)
        inside = query < T * R
        q = tl.load(queries + slots * E + query[:, None] * E + channel, inside[:, None], 0.0)
        dy = tl.load(y_grads + slots * E + query[:, None] * E + channel, inside[:, None], 0.0)
        log_total = tl.load(log_totals + slots + query, inside, 0.0)
        delta = tl.load(deltas + slots + query, inside, 0.0)
        scores = tl.dot(k, q.T)
        p_grad = tl.dot(v, dy.T)
        if (start < (first + N) * R) | (start + M > earliest_end * R):
            ahead = (query - key[:, None] * R).to(tl.uint32)
            scores = tl.where(ahead < ((end - key) * R)[:, None].to(tl.uint32), scores, float("-inf"))
        p = tl.exp2(scores - log_total)
        dv = tl.dot(p.to(k.dtype), dy, dv)
        dk = tl.dot((p * (p_grad - delta)).to(k.dtype), q, dk)

    if XSA:
        dv += tl.load(key_grads + G * E)
    tl.store(key_grads + G * E, dv.to(k.dtype), first + tl.arange(0, N)[:, None] < T)  # a repeat would add twice
    dk = rotated(dk.to(k.dtype), rotary, key, HALF, -1) * 0.6931471805599453  # the queries were scaled to give bits
    raw = tl.load(raw_keys)
    inverse = inverse_rms(raw)[:, None]
    normed = raw * inverse
    tl.store(key_grads, ((dk - normed * (tl.sum(dk * normed, 1) / E)[:, None]) * inverse).to(k.dtype))


def define_heads_operators(triton_jit: Any) -> None:
    """golf::heads and golf::heads_grad. `sizes` are G, R, E and GATES."""
    kernels = {"keys": keys_kernel, "heads": heads_kernel, "query_grad": query_grad_kernel, "key_grad": key_grad_kernel}
    compiled = {name: triton_jit(kernel, do_not_specialize=["T"]) for name, kernel in kernels.items()}  # TTT has any T

    def launch(name: str, joint: Tensor, *tensors: Tensor | None, **constants: int) -> None:
        rows, tokens, _ = joint.shape
        if joint.stride(2) != 1 or (rows > 1 and joint.stride(0) != tokens * joint.stride(1)):
            joint = joint.contiguous()
        tiling = HEADS_TILINGS[name]
        tile_tokens = tiling["N"] if name.startswith("key") else tiling["M"] // constants["R"]
        grid = (math.ceil(tokens / tile_tokens) * constants["G"], rows)
        compiled[name][grid](joint, *tensors, tokens, joint.stride(1), **constants, **tiling)

    def allocate_grads(joint: Tensor, log_totals: Tensor) -> tuple[Tensor, Tensor]:
        _, tokens, width = joint.shape
        stride = (width + 63) // 64 * 64  # each token starts a cache line
        return joint.new_empty_strided(joint.shape, (tokens * stride, stride, 1)), torch.empty_like(log_totals)

    def allocate_heads(joint: Tensor, gain: Tensor, rotary: Tensor, _: Tensor, sizes: list[int], xsa: bool) -> Any:
        rows, tokens, _width = joint.shape
        groups, ratio, head_dim, _gates = sizes
        keys = joint.new_empty(rows, groups, tokens, head_dim)
        out = joint.new_empty(rows, tokens, groups * ratio * head_dim)
        return keys, out, gain.new_empty(rows, groups, tokens, ratio), gain.new_empty(rows, groups, tokens, ratio)

    inputs = "Tensor joint, Tensor gain, Tensor rotary, Tensor positions, int[] sizes, bool xsa"

    @operator("heads", f"({inputs}) -> (Tensor, Tensor, Tensor, Tensor)")
    def heads(joint: Tensor, gain: Tensor, rotary: Tensor, positions: Tensor, sizes: list[int], xsa: bool) -> Any:
        results = allocate_heads(joint, gain, rotary, positions, sizes, xsa)
        shape = {"G": sizes[0], "R": sizes[1], "E": sizes[2], "HALF": rotary.size(-1) // 2}
        rotary = rotary.contiguous()
        launch("keys", joint, rotary, results[0], **shape)
        launch("heads", joint, gain, rotary, positions, *results, **shape, GATES=sizes[3], XSA=xsa)
        return results

    @operator("heads_grad", f"({inputs}, Tensor[] results, Tensor? ends, Tensor upstream) -> (Tensor, Tensor)")
    def heads_grad(*arguments: Any) -> Any:
        joint, gain, rotary, positions, sizes, xsa, results, ends, upstream = arguments
        keys, out, log_totals, _ = results
        shape = {"G": sizes[0], "R": sizes[1], "E": sizes[2], "HALF": rotary.size(-1) // 2, "XSA": xsa}
        grads = allocate_grads(joint, log_totals)
        shape["WG"] = grads[0].stride(1)
        groups, ratio, head_dim, gates = sizes
        grads[0][..., groups * ((ratio + 2) * head_dim + ratio * gates) :] = 0  # no kernel writes the padding's
        rotary = rotary.contiguous()
        passed_on = torch.empty_like(out), torch.empty_like(out), torch.empty_like(log_totals)
        known = (gain, rotary, positions, *results, upstream.contiguous())
        launch("query_grad", joint, *known, *grads, *passed_on, **shape, GATES=sizes[3])
        launch("key_grad", joint, rotary, ends, keys, log_totals, grads[0], *passed_on, **shape)
        return grads

    heads.register_fake(allocate_heads)
    heads_grad.register_fake(lambda joint, *others: allocate_grads(joint, log_totals=others[5][2]))


class FusedHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, joint: Tensor, gain: Tensor, rotary: Tensor, positions: Tensor, ends: Any, sizes: list[int], xsa: bool
    ) -> Tensor:
        results = torch.ops.golf.heads(joint, gain, rotary, positions, sizes, xsa)
        ctx.save_for_backward(joint, gain, rotary, positions, ends, *results)
        ctx.constants = (sizes, xsa)
        return results[1]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        joint, gain, rotary, positions, ends, *results = ctx.saved_tensors
        inputs = (joint, gain, rotary, positions, *ctx.constants)
        joint_grad, gain_grads = torch.ops.golf.heads_grad(*inputs, results, ends, upstream)
        gain_grad = gain_grads.sum((0, 2)).flatten() if ctx.needs_input_grad[1] else None
        return joint_grad, gain_grad, None, None, None, None, None


def fused_heads(
    joint: Tensor, query_gain: Tensor, layout: AttentionLayout, rotary: Tensor, config: ModelSettings, xsa: bool
) -> Tensor:
    """All rows must have the same positions."""
    ends = None
    if layout.cu_seqlens is not None:
        tokens = torch.arange(joint.size(1), device=joint.device)
        ends = layout.cu_seqlens[torch.bucketize(tokens, layout.cu_seqlens, right=True)]
    sizes = [
        config.num_kv_heads,
        config.num_heads // config.num_kv_heads,
        config.head_dim,
        config.sparse_attn_gate_enabled + config.gated_attention,
    ]
    # The kernels read each cosine and sine once, not the whole row of rotary_table.
    turns = rotary.unflatten(-1, (2, -1))[..., : config.rope_dims // 2].flatten(-2)
    return FusedHeads.apply(joint, query_gain.float(), turns, layout.positions, ends, sizes, xsa)


@functools.cache
def triton_heads() -> Callable[..., Tensor]:
    """What takes the place of reference_heads."""
    global tl, inverse_rms, rotated, query_tile, ready_queries, masked
    import triton
    import triton.language as tl

    device_functions = (inverse_rms, rotated, query_tile, ready_queries, masked)
    inverse_rms, rotated, query_tile, ready_queries, masked = map(triton.jit, device_functions)
    define_heads_operators(triton.jit)
    return fused_heads


HEADS_CHECKSUM = 1.603901  # of the formula that the kernels have built in


def heads_checksum(config: ModelSettings) -> float:
    """One number that depends on every step of reference_heads."""
    sizes: dict[str, Any] = {"model_dim": 16, "num_heads": 2, "num_kv_heads": 1, "rope_dims": 4}
    small = dataclasses.replace(config, **sizes, sparse_attn_gate_enabled=True, gated_attention=True)
    *widths, padding = small.joint_widths
    joint = F.pad(torch.arange(5.0 * sum(widths)).square().sin().view(1, 5, -1), (0, padding))
    layout = AttentionLayout(torch.arange(5)[None])
    cos, sin = torch.arange(20.0).cos().view(1, 5, 1, 4).chunk(2, -1)
    unrotated = torch.zeros(1, 5, 1, 4)
    rotary = torch.cat([cos, cos, unrotated + 1, sin, -sin, unrotated], -1)
    heads = reference_heads(joint, torch.tensor([1.0, 3.0]), layout, rotary, small, True)
    return float(heads.flatten().square() @ torch.linspace(1, 2, heads.numel()))


def has_the_models_formula(config: ModelSettings) -> bool:
    return math.isclose(heads_checksum(config), HEADS_CHECKSUM, rel_tol=1e-5)


def heads_test_cases(joint: Tensor, packed: AttentionLayout, config: ModelSettings) -> list[list[Any]]:
    """From one packed row: arguments as training gives them and as TTT does, with each kind of XSA among the layers."""
    tokens = joint.size(1) // 3
    gain = torch.linspace(1, 3, config.num_heads, device=joint.device)
    table = rotary_table(config).to(joint)
    dense = AttentionLayout(torch.arange(tokens, device=joint.device)[None])
    in_rows = joint[:, : 3 * tokens].view(3, tokens, -1)
    kinds = {config.xsa_last_n > 0, config.xsa_last_n >= config.num_layers}
    cases = itertools.product(((joint, packed), (in_rows, dense)), kinds)
    return [[x, gain, layout, table[layout.positions, None], config, xsa] for (x, layout), xsa in cases]
