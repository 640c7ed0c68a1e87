"""What a record says of its gain over a baseline. The figures and the verdict are those of golf compare."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from golf import contest
from golf.reporting.changes import ABSENT, changed_settings
from golf.reporting.compare import Comparison, code_hashes
from golf.reporting.privacy import public
from golf.reporting.sides import Side, side_of_runs
from golf.runs import Run

BASELINE_FOLDER = "baseline"  # in a record


def describe(baseline: Side, own: Run) -> str:
    """Without its path, which may be private. The name of a record's folder is meant to be public."""
    path = Path(baseline.name).resolve()
    for folder in (path, *path.parents):
        if folder.parent.match("records/track_*"):
            return f"the record {folder.name}"
    if not baseline.runs:
        return "another entry" if path.exists() else "a score that the author gave"
    first = baseline.runs[0]
    changed = changed_settings(public(own.recipe), public(first.recipe))
    differences = [f"{name}={theirs}" for name, (_, theirs) in changed.items() if theirs != ABSENT]
    if baseline.scorer != own.result["scorer"]:
        differences.append(f"the score by {baseline.scorer}")
    if first.result.get("train_sha256") != own.result.get("train_sha256"):
        differences.append("other training data")
    if first.result["hardware"] != own.result["hardware"]:
        differences.append(first.result["hardware"])
    script = "this script" if code_hashes(first) == code_hashes(own) else "another version of this script"
    return f"{script}, with {', '.join(differences) or 'the same settings'}"


def claimed_figures(comparison: Comparison) -> dict[str, Any]:
    """Without a verdict there is no gain and no p."""
    scores = comparison.a.scores
    stated = {"val_bpb": scores.mean, "seed_count": scores.seeds}
    if comparison.objection:
        return stated | {"test": None}
    return stated | {
        "test": comparison.test,
        "scorer": comparison.a.scorer if comparison.a.runs else None,  # set if the record holds the baseline's runs
        "seed_bpbs": {str(seed): bpb for seed, bpb in comparison.a.by_seed().items()},  # empty for another entry
        "gain_bpb": comparison.gain,
        "gain_nats": comparison.gain * comparison.nats_per_bpb,
        "p_any_gain": comparison.p(),
        "p_value": comparison.p(contest.LEAST_GAIN),
        "least_gain_nats": contest.LEAST_GAIN,
        "significance": contest.SIGNIFICANCE,
        "rule_met": comparison.meets_rule,
    }


def claim(runs: Sequence[Run], baseline: Side, name: str | None) -> dict[str, Any]:
    """For submission.json."""
    comparison = Comparison.of(baseline, side_of_runs("the record", runs))
    if comparison.objection:
        print(f"note: The record (B) claims no gain over the baseline (A). {comparison.objection}")
    return {"name": name or describe(baseline, runs[0])} | claimed_figures(comparison)
