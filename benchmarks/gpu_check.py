"""On one GPU, within nine minutes: check each fast path against its reference, then run the pipeline at full size.

A step here is what one of the contest's eight GPUs does, 98,304 tokens, plus the whole optimizer. The text is the
demo corpus. The checks run in turn in gpu_checks.py; this script starts it and reports what it found.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from common import ROOT, finish, report, start_script
from gpu_checks import CHECKS
from step import median_step_ms

from golf.running.launch import launch

DEADLINE = 510  # seconds; the rest of nine minutes is for importing torch and for ending
FULL_SIZE = {"PRESET": "record", "TRAIN_BATCH_TOKENS": 98304, "MICRO_BATCHES": 1, "VOCAB_SIZE": 8192, "ITERATIONS": 60}
FULL_SIZE |= {"WARMUP_STEPS": 4, "TRAIN_LOG_EVERY": 1, "SUBMISSION_SIZE_CAP": 10**8}
REHEARSAL = {"PRESET": "smoke", "VOCAB_SIZE": 512, "DTYPE": "bfloat16"}


def log_figures(log: str) -> dict[str, Any]:
    """As many as the run got to."""
    figures: dict[str, Any] = {f"step_ms_{order}": ms for order, ms in median_step_ms(log).items()}
    for name, mebibytes in zip(
        ("peak_gib_training", "peak_gib"), re.findall(r"peak_gpu_memory:(\d+)", log), strict=False
    ):
        figures[name] = int(mebibytes) / 1024
    losses = [float(loss) for loss in re.findall(r"train_loss:(\S+)", log)]
    compiled = sum(map(int, re.findall(r"compiled_on_clock:(\d+)", log)))
    return figures | {"first_and_last_loss": losses[:1] + losses[-1:], "compiled_on_clock": compiled}


def result_figures(result: dict[str, Any]) -> dict[str, Any]:
    copied = ("hardware", "prequant_bpb", "quantized_bpb", "val_bpb", "artifact_bytes")
    speed = {"ttt_tokens_per_second": result["scored_tokens"] / result["eval_seconds"]}
    return speed | result["software"] | {name: result[name] for name in copied}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="at toy size and without a GPU, to test this script")
    parser.add_argument("--seconds", type=float, default=DEADLINE, help="stop after this long (%(default)s)")
    parser.add_argument("--only", nargs="+", choices=CHECKS, metavar="NAME", help=f"some of: {', '.join(CHECKS)}")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU here; --rehearse runs this script without one")
    return args


def run_checks(names: Sequence[str], variables: Mapping[str, Any], folder: Path, deadline: float) -> dict[str, Any]:
    """The finding of each check that came to an end. If one kills the process, a new process takes those after it."""
    environ = {name: str(value) for name, value in variables.items()}
    while names and time.time() < deadline:
        worker = [str(ROOT / "benchmarks" / "gpu_checks.py"), str(folder), str(deadline), *names]
        _, stop = launch(worker, environ, processes=1)
        if stop:
            break
        names = [name for name in names if not (folder / f"{name}.json").exists()][1:]
    paths = {name: folder / f"{name}.json" for name in CHECKS}
    return {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()}


def pipeline_figures(run: Path) -> tuple[dict[str, Any], list[str]]:
    """As many as the run got to, and what is wrong with them."""
    if not (run / "train.log").exists():
        return {}, []
    figures = log_figures((run / "train.log").read_text())
    failed = ["compiled_on_clock"] if figures["compiled_on_clock"] else []
    if (run / "result.json").exists():
        figures |= result_figures(json.loads((run / "result.json").read_text()))
        first, last = figures["first_and_last_loss"]
        if last >= first:
            failed.append("learning")
    return figures, failed


def main() -> int:
    args = parse_arguments()
    started = time.time()
    names = [name for name in CHECKS if name in (args.only or CHECKS)]
    variables: dict[str, Any] = dict(REHEARSAL if args.rehearse else FULL_SIZE)
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        run = Path(scratch, "run")
        options = ("--demo", "--val-docs", 128, "--vocab-size", variables["VOCAB_SIZE"], "--workers", 1, "--out", data)
        finish(start_script("prepare_caseops_data.py", *options), DEADLINE)
        variables |= {"DATA_PATH": data, "ARTIFACT_DIR": run}
        findings = run_checks(names, variables, Path(scratch), started + args.seconds)
        figures, failed = pipeline_figures(run) if "pipeline" in names else ({}, [])

    for check, finding in findings.items():
        figures |= {"backend": finding["backend"], f"seconds_{check}": finding["seconds"]}
        if finding["distances"] is None:
            failed.append(check)
            continue
        for name, (found, fair) in finding["distances"].items():
            figures[f"check_{name}"] = found
            if not found <= fair:  # a NaN fails too
                failed.append(name)
    unfinished = [name for name in names if name not in findings]
    if unfinished:
        print(f"Some checks crashed or ran out of time. Run them with: --only {' '.join(unfinished)}", file=sys.stderr)
    report(figures | {"seconds": time.time() - started, "failed": failed, "unfinished": unfinished})
    return 1 if failed or unfinished else 0


if __name__ == "__main__":
    sys.exit(main())
