"""The figures, as a table and as JSON."""

from collections.abc import Mapping
from typing import Any

from check_cuda.codegen import Code


def figures(*graphs: Code) -> dict[str, int]:
    """Of these graphs together."""
    kernels = sum(code.kernels for code in graphs)
    return {
        "kernels": kernels,
        "launches": kernels + sum(code.external_calls for code in graphs),
        "pointwise_mib": round(sum(code.pointwise_bytes for code in graphs) / 2**20),
    }


def both_passes(graphs: Mapping[str, Code], name: str) -> dict[str, int] | None:
    passes = [f"{name} forward", f"{name} backward"]
    return figures(*(graphs[each] for each in passes)) if graphs.keys() >= set(passes) else None


def summary(graphs: Mapping[str, Code], final_step: str) -> dict[str, Any]:
    """The headline is one training row in the final layer order. It is null if a fault came first."""
    headline = both_passes(graphs, final_step) or dict.fromkeys(figures())
    layers = [name.removesuffix(" forward") for name in graphs if name.endswith("layer forward")]
    visits = {name: both_passes(graphs, name) for name in layers}
    return {**headline, "ttt_visit": visits, "graphs": {name: figures(code) for name, code in graphs.items()}}


def table(graphs: Mapping[str, Code]) -> str:
    lines = [f"{'graph':<36}{'kernels':>8}{'launches':>10}{'MiB':>9}"]
    for name, code in graphs.items():
        lines.append("{:<36}{kernels:>8}{launches:>10}{pointwise_mib:>9,}".format(name, **figures(code)))
    return "\n".join(lines)
