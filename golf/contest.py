"""The contest's conditions, checked against a run's own figures and not against limits that the run chose."""

import math
import re

import train_gpt as tg
from golf.runs import Run

SIZE_CAP = 16_000_000
LEAST_GAIN, SIGNIFICANCE = 0.005, 0.01  # nats a token, and p
VALIDATION_DOCUMENTS, VALIDATION_BYTES = 50_000, 151_074_499
BYTES_TOLERANCE = 0.001  # tokenizers differ a little in what they count, and the known figure leaves out a tail


def other_conditions(run: Run) -> list[str]:
    """Where the run was not made on the contest's hardware or data."""
    result, found = run.result, []
    if not all(re.match(r"8 x .*\bH100\b", start) for start in result["hardware"].split(", then ")):
        found.append(f"ran on {result['hardware']}, not on 8 x H100")
    documents, size = result["scored_documents"], result["scored_bytes"]
    if documents != VALIDATION_DOCUMENTS or not math.isclose(size, VALIDATION_BYTES, rel_tol=BYTES_TOLERANCE):
        found.append(f"scored {documents:,} documents of {size:,} bytes, which are not the contest's validation split")
    return found


def broken_rules(run: Run) -> list[str]:
    """What would disqualify the run on any hardware and data."""
    result = run.result
    found = [f"is over a limit ({limit})" for limit in tg.broken_limits(result, SIZE_CAP)]
    if not found and not result["within_limits"]:
        found.append("is over a limit (its own SUBMISSION_SIZE_CAP)")
    if not result["full_validation"]:
        found.append("scored only a subset of the validation split")
    if run.settings.get("EVAL_ARTIFACT") or run.settings.get("EXPORT_CHECKPOINT"):
        found.append("started from a file, so its log and code do not vouch for the training")
    return found


def audit_faults(run: Run) -> list[str]:
    audit = run.audit()
    if audit is None:
        return ["has not been through golf audit with this artifact and code"]
    failed = [str(probe["name"]) for probe in audit["probes"] if not probe["passed"]]
    return [f"failed its audit ({', '.join(failed) or 'overall'})"] if failed or not audit["passed"] else []
