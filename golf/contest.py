"""The contest's conditions, checked against a run's own figures and not against limits that the run chose."""

import math
import re

import train_gpt as tg
from golf.preparing.official import CUT_TARGETS, VALIDATION_BYTES, VALIDATION_DOCUMENTS
from golf.runs import Run

SIZE_CAP = 16_000_000
CONTEST_RANKS = 8
LEAST_GAIN, SIGNIFICANCE = 0.005, 0.01  # nats a token, and p
LEAST_SEEDS = 3  # of a record
CASEOPS_NATS_PER_BPB = math.log(2) * VALIDATION_BYTES / CUT_TARGETS
BYTES_TOLERANCE = 0.001  # tokenizers differ a little in what they count, and the known figure leaves out a tail


def is_the_splits_size(scored_bytes: float) -> bool:
    return math.isclose(scored_bytes, VALIDATION_BYTES, rel_tol=BYTES_TOLERANCE)


def scored_the_contests_split(run: Run) -> bool:
    return is_the_splits_size(run.result["scored_bytes"]) and run.result["scored_documents"] == VALIDATION_DOCUMENTS


def audit_probed_training(run: Run) -> bool:
    """An earlier release's audit lacks the probe for validation text in the artifact."""
    audit = run.audit()
    return audit is not None and any(probe["name"] == "held_out" for probe in audit["probes"])


def other_conditions(run: Run) -> list[str]:
    """Where the run was not made on the contest's hardware or data, or its audit does not vouch for its score."""
    result, found = run.result, []
    for hardware, verb in {run.training_hardware: "was trained", result["hardware"]: "ran"}.items():
        if not all(re.match(r"8 x .*\bH100\b", start) for start in hardware.split(", then ")):
            found.append(f"{verb} on {hardware}, not on 8 x H100")
    if (limit := result.get("clock_limit_seconds") or 0) > tg.CONTEST_SECONDS:  # under EQUAL_GPU_SECONDS
        found.append(f"had {limit:,.0f} s on each clock, not the contest's {tg.CONTEST_SECONDS} s")
    if not scored_the_contests_split(run):
        scored = "scored {scored_documents:,} documents of {scored_bytes:,} bytes".format(**result)
        found.append(f"{scored}, which are not the contest's validation split")
    if (audit := run.audit()) and audit["format"] == 1:
        found.append("has an earlier release's audit, which is not tied to its score")
    elif audit and not audit_probed_training(run):
        found.append("has an earlier release's audit, which did not check what its training read")
    return found


def broken_rules(run: Run) -> list[str]:
    """What would disqualify the run on any hardware and data."""
    result = run.result
    found = [f"is over a limit ({limit})" for limit in tg.broken_limits(result, SIZE_CAP)]
    if not found and not result["within_limits"]:
        found.append("is over a limit (its own SUBMISSION_SIZE_CAP)")
    if run.prequant_only:
        found.append("stopped before quantisation")
    if not result["full_validation"]:
        found.append("scored only a subset of the validation split")
    if run.started_from_file and not run.prequant_only:
        found += [f"started from a file {fault}" for fault in origin_faults(run)]
    return found


def origin_faults(run: Run) -> list[str]:
    """Why a run does not stand for the training that it started from."""
    training, export = run.origin("training"), run.origin("export")
    if not (training and export):
        return ["with no training.json beside it, so nothing vouches for the training"]
    rules = {
        "that other code made": training["core_sha256"] == export["core_sha256"] == run.result.get("core_sha256"),
        f"that was trained with seed {training['seed']}": training["seed"] == run.seed,
        "whose training data was not searched for this validation split": run.result["leaked_documents"] is not None,
    }
    return [fault for fault, holds in rules.items() if not holds]


def audit_faults(run: Run) -> list[str]:
    audit = run.audit()
    if audit is None:
        return ["has not been through golf audit with this result, artifact and code"]
    failed = [probe["name"] for probe in audit["probes"] if not probe["passed"]]
    return [f"failed its audit ({', '.join(failed) or 'overall'})"] if failed or not audit["passed"] else []
