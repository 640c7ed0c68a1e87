"""The figures that tuning has reached. The check fails if a change gives more than SLACK of one back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from check_cuda.cost import DEFAULT_COUNTS

SLACK = 0.03
TORCH = "2.9.1"  # another release fuses differently


class Budget(NamedTuple):
    variables: dict[str, Any]  # it applies when exactly these are set
    pointwise_mib: int
    saved_mib: int
    ttt_launches: int  # the most in any kind of visit. It gets no slack, which would hide a whole launch


TWO_LAYERS = {"NUM_LAYERS": 2, "NUM_LOOPS": 0, "PARALLEL_START_LAYER": 0, "MLP_MULT": 4}
BUDGETS = (
    Budget({}, DEFAULT_COUNTS[True]["pointwise_mib"], 27336, 38),
    Budget(TWO_LAYERS, 9359, 3140, 38),
    Budget(TWO_LAYERS | {"ATTENTION_KERNEL": "flash"}, 9359, 3146, 38),
)


def overruns(variables: Mapping[str, Any], result: Mapping[str, Any]) -> list[str]:
    """`result` is report.summary."""
    faults = []
    for budget in BUDGETS:
        if budget.variables != variables or not torch.__version__.startswith(TORCH):
            continue
        for name in ("pointwise_mib", "saved_mib"):
            found = result[name] or 0
            allowed = getattr(budget, name)
            if found > (1 + SLACK) * allowed:
                faults.append(f"{name} is {found:,}, more than {SLACK:.0%} above the {allowed:,}")
        for name, visit in result["ttt_visit"].items():
            if visit and visit["launches"] > budget.ttt_launches:
                faults.append(f"{name} has {visit['launches']} launches, more than the {budget.ttt_launches}")
    return [f"over budget: {fault} of check_cuda/budgets.py" for fault in faults]
