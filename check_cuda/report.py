"""The figures, as a table and as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import train_gpt as tg
from check_cuda.cost import estimate_ms
from check_cuda.counts import Code


@dataclass
class Findings:
    graphs: dict[str, Code] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    own_kernels: dict[str, str] = field(default_factory=dict)  # names by Triton's hash of the binary

    def add(self, other: "Findings") -> None:
        self.graphs |= other.graphs
        self.faults += other.faults
        self.own_kernels |= other.own_kernels


def figures(*graphs: Code) -> dict[str, int]:
    """Of these graphs together."""
    kernels = sum(len(code.generated) for code in graphs)
    return {
        "kernels": kernels,
        "launches": kernels + sum(code.external_calls for code in graphs),
        "pointwise_mib": round(sum(launch.bytes for code in graphs for launch in code.generated) / 2**20),
    }


def both_passes(graphs: Mapping[str, Code], name: str) -> dict[str, int] | None:
    passes = [f"{name} forward", f"{name} backward"]
    if not graphs.keys() >= set(passes):
        return None
    return figures(*(graphs[each] for each in passes)) | {"saved_mib": round(graphs[passes[1]].input_bytes / 2**20)}


def summary(findings: Findings, final_step: str) -> dict[str, Any]:
    """The headline is one training row in the final layer order. It is null if the check did not get that far."""
    graphs = findings.graphs
    headline = both_passes(graphs, final_step) or dict.fromkeys([*figures(), "saved_mib"])
    layers = [name.removesuffix(" forward") for name in graphs if name.endswith("layer forward")]
    return {
        **headline,
        "ttt_visit": {name: both_passes(graphs, name) for name in layers},
        "graphs": {name: figures(code) for name, code in graphs.items()},
        "own_kernels": sorted(findings.own_kernels.values()),
        "faults": findings.faults,
    }


def estimates(graphs: Mapping[str, Code], settings: tg.Settings, row_tokens: int) -> dict[str, dict[str, float]]:
    """By layer order, the estimated milliseconds of each part of a step."""
    optimizer = [code for name, code in graphs.items() if name.startswith("optimizer")]
    found = {}
    for order in ("unlooped", "looped"):
        if both_passes(graphs, f"step {order}"):
            counts = figures(graphs[f"step {order} forward"], graphs[f"step {order} backward"], *optimizer)
            found[order] = estimate_ms(settings, order == "looped", row_tokens, counts)
    return found


def estimate_line(order: str, milliseconds: Mapping[str, float]) -> str:
    parts = ", ".join(f"{part} {spent}" for part, spent in milliseconds.items() if part != "total")
    return f"estimate, not a measurement: step {order} {milliseconds['total']} ms ({parts})"


def table(graphs: Mapping[str, Code]) -> str:
    lines = [f"{'graph':<40}{'kernels':>8}{'launches':>10}{'MiB':>9}"]
    for name, code in graphs.items():
        lines.append("{:<40}{kernels:>8}{launches:>10}{pointwise_mib:>9,}".format(name, **figures(code)))
    return "\n".join(lines)


def kernel_list(code: Code) -> str:
    lines = []
    for launch in code.generated:
        lines.append(f"{launch.bytes / 2**20:6.0f} MiB  {' '.join(launch.operators)}")
        if launch.reads or launch.writes:
            lines.append(f"{'':12}{' '.join(launch.reads)} -> {' '.join(launch.writes)}")
    return "\n".join(lines) + "\n"


def write_code(graphs: Mapping[str, Code], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, code in graphs.items():
        stem = name.replace(" ", "_")
        (folder / f"{stem}.py").write_text(code.source)
        (folder / f"{stem}.txt").write_text(kernel_list(code))
