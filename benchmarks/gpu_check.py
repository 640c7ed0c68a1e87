"""On one GPU, within nine minutes: check each fast path against its reference, then run the pipeline at full size.

A step here is what one of the contest's eight GPUs does, 98,304 tokens, plus the whole optimizer. The text is the
demo corpus. The checks run in turn in one worker under torchrun, so that each graph is compiled once.
"""

import argparse
import faulthandler
import json
import math
import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from common import Figures, report, run_script, timed

import train_gpt as tg
from check_cuda.comparisons import COMPARISONS, Bench, Distances, distance
from golf.running.launch import launch

DEADLINE = 510  # seconds; the rest of nine minutes is for importing torch and for ending
FULL_SIZE = {"PRESET": "record", "TRAIN_BATCH_TOKENS": 98304, "MICRO_BATCHES": 1, "VOCAB_SIZE": 8192, "ITERATIONS": 60}
FULL_SIZE |= {"WARMUP_STEPS": 4, "TRAIN_LOG_EVERY": 1, "SUBMISSION_SIZE_CAP": 10**8}
REHEARSAL = {"PRESET": "smoke", "VOCAB_SIZE": 512, "DTYPE": "bfloat16"}
PASSES = 5  # of a kernel in one timing, so that the host runs ahead
WORKER = (__file__, "worker")


# ---- The worker ------------------------------------------------------------------------------------------------------


def kernel_milliseconds(kernel: Any, arguments: Sequence[Any], dtype: torch.dtype) -> float:
    """The least time of a forward and backward pass, which other work on the device can only raise."""

    def run_passes() -> None:
        for _ in range(PASSES):
            tg.outputs_and_gradients(kernel, arguments, dtype)

    return 1000 * min(timed(run_passes)[0] for _ in range(4)) / PASSES


def check_kernels(bench: Bench) -> Distances:
    """Each kernel at the size of a micro-batch: its distance from its reference, and its time beside that one's."""
    settings = bench.settings
    runtime = bench.fast
    found = {}
    tokens = settings.train.train_batch_tokens // settings.train.micro_batches
    for part, kernel in runtime.kernels._asdict().items():
        reference = getattr(tg.Kernels(), part)
        name = f"{part}_{runtime.kernel_names[part]}"
        if runtime.on_gpu and kernel is reference:
            found[f"{name}_because_refused"] = 1.0, 0.0
        arguments = tg.kernel_test_cases(part, settings.model, tokens // 8, runtime)[0]
        fast = tg.outputs_and_gradients(kernel, arguments, runtime.train_dtype)
        found[name] = distance(fast, tg.outputs_and_gradients(reference, arguments, torch.float32)), 0.02
        arguments = tg.kernel_test_cases(part, settings.model, tokens, runtime)[0]
        if runtime.on_gpu and part != "attention":
            reference = torch.compile(reference)
        found[f"{name}_ms"] = kernel_milliseconds(kernel, arguments, runtime.train_dtype), math.inf
        found[f"{part}_reference_ms"] = kernel_milliseconds(reference, arguments, runtime.train_dtype), math.inf
    return found


def run_pipeline(bench: Bench) -> Distances:
    """The real run, from training to scoring, on the graphs that are compiled already. Its figures are in its files."""
    if bench.fast.on_gpu:
        torch.cuda.reset_peak_memory_stats()  # the references' memory is not the run's
    tg.execute_run(bench.plan)
    return {}


CHECKS: dict[str, Callable[[Bench], Distances]] = {
    "kernels": check_kernels,
    **COMPARISONS,
    "pipeline": run_pipeline,
}


def work(folder: str, deadline: str, *names: str) -> None:
    """Leave the finding of each check in the folder."""
    # This watchdog also ends a compiler or a kernel that holds the GIL, and prints where the time went.
    faulthandler.dump_traceback_later(max(0.01, float(deadline) - time.time()), exit=True)
    bench = Bench(tg.plan_run(os.environ, tg.Runtime.connect()))
    tg.choose_kernels(bench.settings, bench.fast)
    for name in names:
        started = time.monotonic()
        try:
            distances = CHECKS[name](bench)
        except Exception:  # time on a GPU is scarce, so the other checks still run
            traceback.print_exc()
            distances = None
        bench.fast.synchronize()  # a fault that spoils the device for later checks ends the process here
        bench.fast.release_memory()
        seconds = time.monotonic() - started
        finding = {"distances": distances, "seconds": seconds, "backend": dist.get_backend()}
        tg.write_whole(Path(folder, f"{name}.json"), json.dumps(finding).encode())
        print(f"{name} took {seconds:.0f} s: {distances}", flush=True)
    dist.destroy_process_group()


# ---- Starting it, and reporting what it found ------------------------------------------------------------------------


def log_figures(log: str) -> Figures:
    """As many as the run got to."""
    figures: Figures = {}
    for order, part in zip(("unlooped", "looped"), log.split("layer_loop:enabled", 1), strict=False):
        times = [int(ms) for ms in re.findall(r"train_loss:\S+ train_time:(\d+)", part)]
        if len(times) > 1:
            figures[f"step_ms_{order}"] = float(np.median(np.diff(times)))
    peaks = re.findall(r"peak_gpu_memory:(\d+)", log)
    for name, mebibytes in zip(("peak_gib_training", "peak_gib"), peaks, strict=False):
        figures[name] = int(mebibytes) / 1024
    losses = [float(loss) for loss in re.findall(r"train_loss:(\S+)", log)]
    compiled = sum(map(int, re.findall(r"compiled_on_clock:(\d+)", log)))
    return figures | {"first_and_last_loss": losses[:1] + losses[-1:], "compiled_on_clock": compiled}


def run_checks(names: Sequence[str], variables: Mapping[str, Any], folder: Path, deadline: float) -> dict[str, Any]:
    """The finding of each check that came to an end. If one kills the process, a new process takes those after it."""
    environ = {name: str(value) for name, value in variables.items()}
    while names and time.time() < deadline:
        _, stop = launch([*WORKER, str(folder), str(deadline), *names], environ, processes=1)
        if stop:
            break
        names = [name for name in names if not (folder / f"{name}.json").exists()][1:]
    paths = {name: folder / f"{name}.json" for name in CHECKS}
    return {name: json.loads(path.read_bytes()) for name, path in paths.items() if path.exists()}


def pipeline_figures(run: Path) -> tuple[Figures, list[str]]:
    """As many as the run got to, and what is wrong with them."""
    if not (run / "train.log").exists():
        return {}, []
    figures = log_figures((run / "train.log").read_text())
    failed = ["compiled_on_clock"] if figures["compiled_on_clock"] else []
    if (run / "result.json").exists():
        result = json.loads((run / "result.json").read_text())
        copied = ("hardware", "prequant_bpb", "quantized_bpb", "val_bpb", "artifact_bytes")
        figures["ttt_tokens_per_second"] = result["scored_tokens"] / result["eval_seconds"]
        figures |= result["software"] | {name: result[name] for name in copied}
        first, last = figures["first_and_last_loss"]
        if last >= first:
            failed.append("learning")
    return figures, failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="at toy size and without a GPU, to test this script")
    parser.add_argument("--seconds", type=float, default=DEADLINE, help="stop after this long (%(default)s)")
    parser.add_argument("--only", nargs="+", choices=CHECKS, metavar="NAME", help=f"some of: {', '.join(CHECKS)}")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("there is no GPU here; --rehearse runs this script without one")
    started = time.time()
    names = [name for name in CHECKS if name in (args.only or CHECKS)]
    variables: dict[str, Any] = dict(REHEARSAL if args.rehearse else FULL_SIZE)
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        run = Path(scratch, "run")
        options = ("--demo", "--val-docs", 128, "--vocab-size", variables["VOCAB_SIZE"], "--workers", 1, "--out", data)
        run_script("prepare_caseops_data.py", *options)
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
    if sys.argv[1:2] == ["worker"]:
        work(*sys.argv[2:])
    else:
        sys.exit(main())
