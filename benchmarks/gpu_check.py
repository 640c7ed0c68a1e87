"""On one GPU, within nine minutes: check each fast path against its plain twin, then run the pipeline at full size.

A step here is what one of the contest's eight GPUs does, 98,304 tokens, plus the whole optimizer. The text is the
demo corpus. The checks run side by side, and fill the compiler's cache for the timed run, which has the GPU to itself.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import finish, report, start_script

DEADLINE_SECONDS = 530
FULL_SIZE = {"PRESET": "record", "TRAIN_BATCH_TOKENS": 98304, "MICRO_BATCHES": 1, "VOCAB_SIZE": 8192, "ITERATIONS": 60}
FULL_SIZE |= {"WARMUP_STEPS": 4, "TRAIN_LOG_EVERY": 1, "SUBMISSION_SIZE_CAP": 10**8}
REHEARSAL = {"PRESET": "smoke", "VOCAB_SIZE": 512, "DTYPE": "bfloat16"}


def run_figures(log: str, result: dict[str, Any]) -> dict[str, Any]:
    def step_ms(part: str) -> float:
        return float(
            statistics.median(np.diff([int(ms) for ms in re.findall(r"train_loss:\S+ train_time:(\d+)", part)]))
        )

    before, _, after = log.partition("layer_loop:enabled")
    losses = re.findall(r"train_loss:(\S+)", log)
    return {
        "hardware": result["hardware"],
        **result["software"],
        "step_ms_before_looping": step_ms(before),
        "step_ms_after_looping": step_ms(after),
        "peak_gib_training": int(re.findall(r"peak_gpu_memory:(\d+)", log)[0]) / 1024,
        "peak_gib": int(re.findall(r"peak_gpu_memory:(\d+)", log)[-1]) / 1024,
        "ttt_tokens_per_second": result["scored_tokens"] / result["eval_seconds"],
        "compiled_on_clock": sum(map(int, re.findall(r"compiled_on_clock:(\d+)", log))),
        "first_loss": float(losses[0]),
        "last_loss": float(losses[-1]),
        **{name: result[name] for name in ("prequant_bpb", "quantized_bpb", "val_bpb", "artifact_bytes")},
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="at toy size and without a GPU, to test this script")
    variables: dict[str, Any] = dict(REHEARSAL if parser.parse_args().rehearse else FULL_SIZE)
    if variables["PRESET"] == "record" and not torch.cuda.is_available():
        parser.error("there is no GPU here; --rehearse runs this script without one")
    started = time.monotonic()
    figures: dict[str, Any] = {}
    failed = []

    def seconds_left() -> float:
        return max(1, DEADLINE_SECONDS - (time.monotonic() - started))

    with tempfile.TemporaryDirectory() as scratch:
        variables |= {"DATA_PATH": Path(scratch, "data"), "ARTIFACT_DIR": Path(scratch, "run")}
        options = (
            "--demo",
            "--val-docs",
            128,
            "--vocab-size",
            variables["VOCAB_SIZE"],
            "--out",
            variables["DATA_PATH"],
        )
        finish(start_script("prepare_caseops_data.py", *options, "--workers", 1))
        checks = {
            name: start_script("benchmarks/gpu_twins.py", name, **variables) for name in ("attention", "step", "ttt")
        }
        for stage in (*checks, "pipeline"):
            try:
                output = finish(checks.get(stage) or start_script("train_gpt.py", **variables), seconds_left())
            except RuntimeError as error:  # go on: time on a GPU is scarce, and the other stages may still tell much
                print(error, file=sys.stderr)
                failed.append(stage)
                continue
            print(f"{stage} finished at {time.monotonic() - started:.0f} s", flush=True)
            if stage == "pipeline":
                figures |= run_figures(output, json.loads(Path(scratch, "run", "result.json").read_text()))
                failed += ["compiled_on_clock"] * bool(figures["compiled_on_clock"])
                failed += ["last_loss"] * (figures["last_loss"] >= figures["first_loss"])
                continue
            for name, (found, fair) in json.loads(output.splitlines()[-1]).items():
                figures[f"twin_{name}"] = found
                failed += [name] * (not found <= fair)
    report(figures | {"seconds": time.monotonic() - started, "failed": failed})
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
