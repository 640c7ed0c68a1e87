"""On one GPU, within nine minutes: check each fast path against its plain twin, then run the pipeline at full size.

A step here is what one of the contest's eight GPUs does, 98,304 tokens, plus the whole optimizer. The text is the
demo corpus. The checks run side by side, and fill the compiler's cache for the timed run, which has the GPU to itself.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import finish, report, start_script
from gpu_twins import CHECKS

TWINS_DEADLINE, DEADLINE = 320, 530  # seconds from the start
FULL_SIZE = {"PRESET": "record", "TRAIN_BATCH_TOKENS": 98304, "MICRO_BATCHES": 1, "VOCAB_SIZE": 8192, "ITERATIONS": 60}
FULL_SIZE |= {"WARMUP_STEPS": 4, "TRAIN_LOG_EVERY": 1, "SUBMISSION_SIZE_CAP": 10**8}
REHEARSAL = {"PRESET": "smoke", "VOCAB_SIZE": 512, "DTYPE": "bfloat16"}


def log_figures(log: str) -> dict[str, Any]:
    """As many as the run got to."""
    figures: dict[str, Any] = {}
    for name, part in zip(("before", "after"), log.split("layer_loop:enabled"), strict=False):
        times = [int(ms) for ms in re.findall(r"train_loss:\S+ train_time:(\d+)", part)]
        if len(times) > 1:
            figures[f"step_ms_{name}_looping"] = float(np.median(np.diff(times)))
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="at toy size and without a GPU, to test this script")
    parser.add_argument("--twins-only", action="store_true", help="leave out the pipeline")
    args = parser.parse_args()
    variables: dict[str, Any] = dict(REHEARSAL if args.rehearse else FULL_SIZE)
    if variables["PRESET"] == "record" and not torch.cuda.is_available():
        parser.error("there is no GPU here; --rehearse runs this script without one")
    started = time.monotonic()
    figures: dict[str, Any] = {}
    failed = []

    def output_of(stage: str, process: subprocess.Popen[str], deadline: float) -> str:
        """Empty if the stage fails. Time on a GPU is scarce, so the other stages still run."""
        try:
            return finish(process, max(1, started + deadline - time.monotonic()))
        except RuntimeError as error:
            print(error, file=sys.stderr)
            failed.append(stage)
            return ""
        finally:
            print(f"{stage} ended at {time.monotonic() - started:.0f} s", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        data, run = Path(scratch, "data"), Path(scratch, "run")
        options = ("--demo", "--val-docs", 128, "--vocab-size", variables["VOCAB_SIZE"], "--workers", 1, "--out", data)
        finish(start_script("prepare_caseops_data.py", *options))
        variables |= {"DATA_PATH": data, "ARTIFACT_DIR": run}
        twins = {name: start_script("benchmarks/gpu_twins.py", name, **variables) for name in CHECKS}
        for stage, process in twins.items():
            for line in output_of(stage, process, TWINS_DEADLINE).splitlines()[-1:]:
                for name, (found, fair) in json.loads(line).items():
                    figures[f"twin_{name}"] = found
                    failed += [name] * (not found <= fair)
        finished = not args.twins_only and output_of("pipeline", start_script("train_gpt.py", **variables), DEADLINE)
        for log in run.glob("train.log"):
            figures |= log_figures(log.read_text())
        if finished:
            figures |= result_figures(json.loads((run / "result.json").read_text()))
            first, last = figures["first_and_last_loss"]
            failed += ["compiled_on_clock"] * bool(figures["compiled_on_clock"]) + ["learning"] * (last >= first)
    report(figures | {"seconds": time.monotonic() - started, "failed": failed})
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
