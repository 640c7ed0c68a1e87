"""What a preflight found, as a table and as JSON."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from golf.tables import text_table

UNSEEN_BY_FORECAST = (
    "The figures for eight are a forecast from this machine's timings, and not a measurement. They cannot see the "
    "communication between GPUs, or a host that is too slow to feed eight, so expect fewer steps and a longer "
    "evaluation. They play no part in the verdict."
)


def empty_forecast() -> dict[str, Any]:
    return {"steps": None, "train_seconds": None, "eval_seconds": None, "caveat": UNSEEN_BY_FORECAST}


@dataclass
class Report:
    """A figure that could not be found stays None."""

    problems: list[str] = field(default_factory=list)  # each with the setting to change
    advice: list[str] = field(default_factory=list)  # on what would be better, though the run fits without it
    hardware: str | None = None
    kernels: dict[str, str] = field(default_factory=dict)
    steps: int | None = None
    step_ms: dict[str, float] = field(default_factory=dict)  # by context and layer order
    train_seconds: float | None = None
    export_seconds: float | None = None
    artifact_bytes: int | None = None
    eval_seconds: float | None = None
    eval_stages: dict[str, float] = field(default_factory=dict)  # seconds, which add up to eval_seconds
    replay_seconds: float | None = None
    gpu_gb: float | None = None  # the peak on any one
    rank0_host_gb: float | None = None
    host_gb: float | None = None  # of all ranks
    disk_gb: float | None = None
    preflight_seconds: float | None = None
    clock_limit: float | None = None  # the seconds that each clock may take on these ranks
    forecast_for_eight: dict[str, Any] | None = None  # from fewer ranks; see empty_forecast

    @property
    def fits(self) -> bool:
        return not self.problems

    def json(self) -> str:
        return json.dumps({**dataclasses.asdict(self), "fits": self.fits})

    def text(self) -> str:
        rows = [
            ("Hardware", self.hardware, "{}"),
            ("Kernels", " ".join(f"{part}:{name}" for part, name in self.kernels.items()) or None, "{}"),
            ("Steps", self.steps, "{:,}"),
            *((f"  {stage}", ms, "{:,.1f} ms") for stage, ms in self.step_ms.items()),
            ("Training clock", self.train_seconds, "{:,.1f} s"),
            ("Export, off the clocks", self.export_seconds, "{:,.1f} s"),
            ("Code plus model", self.artifact_bytes, "{:,} bytes"),
            ("Evaluation clock", self.eval_seconds, "{:,.1f} s"),
            *((f"  {stage}", seconds, "{:,.1f} s") for stage, seconds in self.eval_stages.items()),
            ("Rank 0's replay, in all", self.replay_seconds, "{:,.1f} s"),
            ("Limit of each clock", self.clock_limit, "{:,.0f} s"),
            ("Memory on a GPU", self.gpu_gb, "{:.1f} GB"),
            ("Host memory, rank 0", self.rank0_host_gb, "{:.1f} GB"),
            ("Host memory, all ranks", self.host_gb, "{:.1f} GB"),
            ("Disk", self.disk_gb, "{:.2f} GB"),
            ("This preflight took", self.preflight_seconds, "{:,.0f} s"),
        ]
        eight = self.forecast_for_eight or {}
        rows_for_eight = [
            ("Steps", eight.get("steps"), "{:,}"),
            ("Training clock", eight.get("train_seconds"), "{:,.1f} s"),
            ("Evaluation clock", eight.get("eval_seconds"), "{:,.1f} s"),
        ]
        parts = [table("Expected", rows)]
        if forecast := table("Forecast for eight such devices", rows_for_eight):
            parts += [forecast, eight["caveat"]]
        verdict = "The run fits." if self.fits else "\n  ".join(["The run does not fit:", *self.problems])
        return "\n\n".join([*filter(None, parts), *self.advice, verdict])


def table(heading: str, rows: Sequence[tuple[str, Any, str]]) -> str:
    """Of the rows whose figure is known, each with its name and its format. Empty if none is."""
    known = [(name, form.format(figure)) for name, figure, form in rows if figure is not None]
    return text_table([(heading, ""), *known]) if known else ""
