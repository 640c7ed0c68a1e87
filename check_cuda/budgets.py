"""The figures that tuning has reached. The check fails if a change gives more than SLACK of one back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

SLACK = 0.03
TORCH = "2.9.1"  # another release fuses differently


class Budget(NamedTuple):
    variables: dict[str, Any]  # it applies when exactly these are set
    pointwise_mib: int
    saved_mib: int
    ttt_launches: int  # of a visit


BUDGETS = (
    Budget({}, 57725, 24342, 34),
    Budget({"NUM_LAYERS": 2, "NUM_LOOPS": 0, "PARALLEL_START_LAYER": 0, "MLP_MULT": 4}, 7037, 2646, 34),
)


def overruns(variables: Mapping[str, Any], result: Mapping[str, Any]) -> list[str]:
    """`result` is report.summary."""
    faults = []
    for budget in BUDGETS:
        if budget.variables != variables or not torch.__version__.startswith(TORCH):
            continue
        figures = {name: (result[name] or 0, getattr(budget, name)) for name in ("pointwise_mib", "saved_mib")}
        for name, visit in result["ttt_visit"].items():
            figures[f"{name}: launches"] = (visit["launches"] if visit else 0, budget.ttt_launches)
        faults += [
            f"over budget: {name} is {found:,}, more than {SLACK:.0%} above the {allowed:,} of check_cuda/budgets.py"
            for name, (found, allowed) in figures.items()
            if found > (1 + SLACK) * allowed
        ]
    return faults
