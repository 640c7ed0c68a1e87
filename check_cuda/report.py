"""The figures, as a table and as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from check_cuda.codegen import Code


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
    kernels = sum(code.kernels for code in graphs)
    return {
        "kernels": kernels,
        "launches": kernels + sum(code.external_calls for code in graphs),
        "pointwise_mib": round(sum(code.pointwise_bytes for code in graphs) / 2**20),
    }


def both_passes(graphs: Mapping[str, Code], name: str) -> dict[str, int] | None:
    passes = [f"{name} forward", f"{name} backward"]
    return figures(*(graphs[each] for each in passes)) if graphs.keys() >= set(passes) else None


def summary(findings: Findings, final_step: str) -> dict[str, Any]:
    """The headline is one training row in the final layer order. It is null if the check did not get that far."""
    graphs = findings.graphs
    headline = both_passes(graphs, final_step) or dict.fromkeys(figures())
    layers = [name.removesuffix(" forward") for name in graphs if name.endswith("layer forward")]
    return {
        **headline,
        "ttt_visit": {name: both_passes(graphs, name) for name in layers},
        "graphs": {name: figures(code) for name, code in graphs.items()},
        "own_kernels": sorted(findings.own_kernels.values()),
        "faults": findings.faults,
    }


def table(graphs: Mapping[str, Code]) -> str:
    lines = [f"{'graph':<40}{'kernels':>8}{'launches':>10}{'MiB':>9}"]
    for name, code in graphs.items():
        lines.append("{:<40}{kernels:>8}{launches:>10}{pointwise_mib:>9,}".format(name, **figures(code)))
    return "\n".join(lines)


def write_code(graphs: Mapping[str, Code], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, code in graphs.items():
        (folder / f"{name.replace(' ', '_')}.py").write_text(code.source)
