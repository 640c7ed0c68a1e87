"""The audit's checks of a record's submission.json against the results that the record holds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from golf.comparable import objections
from golf.reporting.baseline import BASELINE_FOLDER, claimed_figures
from golf.reporting.compare import Comparison
from golf.reporting.record import run_figures
from golf.reporting.sides import side_of_runs
from golf.runs import Run, find_runs
from golf.stored import fields, optional, read_json
from golf.tables import Verdict

SUBMISSION = fields(seeds=list[int], baseline=optional(fields(test=str | None, scorer=optional(str))))


def agree(stated: Any, found: Any) -> bool:
    """A p-value's last digits depend on scipy's release."""
    return math.isclose(stated, found) if isinstance(stated, float) and isinstance(found, float) else stated == found


def differences(stated: Mapping[str, Any], found: Mapping[str, Any]) -> str:
    wrong = [name for name in found if not agree(stated.get(name), found[name])]
    return f"the results give another {', '.join(wrong)}" if wrong else ""


def submission_verdict(entry: Mapping[str, Any], runs: Sequence[Run]) -> Verdict:
    held = sorted(run.seed for run in runs)
    if held != sorted(entry["seeds"]):
        return Verdict("submission", False, f"it lists the seeds {entry['seeds']}, and the record holds {held}")
    figures = run_figures(sorted(runs, key=lambda run: entry["seeds"].index(run.seed)))
    fault = objections(runs).to_tests or differences(entry, figures)
    detail = f"val_bpb {figures['val_bpb']:.5f}, the sizes, the times and the hashes follow from the seeds' results"
    return Verdict("submission", not fault, fault or detail)


def baseline_verdict(claim: Mapping[str, Any], record: Path, runs: Sequence[Run]) -> Verdict:
    baseline = side_of_runs("the baseline", find_runs([record / BASELINE_FOLDER]), claim["scorer"])
    comparison = Comparison.of(baseline, side_of_runs("the record", runs))
    if fault := comparison.objection or differences(claim, claimed_figures(comparison)):
        return Verdict("baseline", False, fault)
    gain = f"the gain of {claim['gain_bpb']:+.5f} BPB, with p = {claim['p_value']:.3g} for the contest's margin"
    return Verdict("baseline", True, f"{gain}, follows from both sides' results")


def claim_verdicts(record: Path, runs: Sequence[Run]) -> Iterator[Verdict]:
    entry = read_json(record / "submission.json", SUBMISSION)
    yield submission_verdict(entry, runs)
    claim = entry.get("baseline") or {}
    if claim.get("scorer"):
        yield baseline_verdict(claim, record, runs)
    elif claim.get("test"):
        print("note: The baseline's runs are not in the record. This checks the gain: golf compare BASELINE RECORD")
