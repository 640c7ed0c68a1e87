"""Predict the run that the environment's settings describe, from a short trial of it on all of this machine's ranks.
On fewer than eight ranks it also forecasts eight.
It scores no validation text and leaves no run. The status is 0 if the run fits, and 1 if not."""

import argparse
import dataclasses
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import train_gpt as tg
from golf.running.launch import launch, process_count, with_this_golf
from golf.running.preflight.report import Report


def rehearse_on_ranks(processes: int) -> dict[str, Any]:
    """Rank 0's "report", or the "cause" for which there is none; and any "signal" that stopped the ranks."""
    # The trial writes to the disk that the run would, so that its check of the free space holds for the run.
    folder = Path(tg.requested_variables(os.environ).get("ARTIFACT_DIR", "runs")).absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    with tempfile.TemporaryDirectory(prefix=".preflight-", dir=nearest) as scratch:
        arguments = ["-m", "golf.running.preflight.rehearsal", scratch]
        _, signal = launch(arguments, with_this_golf(), processes)
        path = Path(scratch, "found.json")
        found = json.loads(path.read_bytes()) if path.exists() else {"cause": "The cause is above."}
    return found | {"signal": signal}


def run(args: argparse.Namespace) -> int:
    started = time.perf_counter()
    processes = process_count(args)
    found = rehearse_on_ranks(processes)
    if found["signal"]:
        return 128 + found["signal"]
    if found.get("is_mistake"):
        raise tg.UserError(found["cause"])
    if "report" not in found:  # the fault may be the preflight's own
        print(json.dumps(dataclasses.asdict(Report()) | {"fits": None}))
        raise tg.RunError(f"The preflight stopped, so there is no verdict on the run. {found['cause']}")
    report = Report(**found["report"])
    report.preflight_seconds = time.perf_counter() - started
    print(f"\n{report.text()}\n{report.json()}")
    return 0 if report.fits else 1
