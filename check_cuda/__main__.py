"""python -m check_cuda: status 0 if all compiles, 1 on a fault, and 2 on a bad setting."""

import argparse
import json
import os
import sys
import time
import traceback
from pathlib import Path

import torch

import train_gpt as tg
from check_cuda import drive, h100, report
from check_cuda.compiler import Compiler, Stopped

CACHE = Path(__file__).resolve().parents[1] / ".check_cuda_cache"


def prepare_process() -> None:
    if not torch.backends.cuda.is_built() or not tg.importable("triton"):
        raise tg.UserError("This needs Triton and the CUDA build of torch. Run `make check-cuda`, which installs them.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the same figures on any machine, and a real card is left alone
    # Triton keeps binaries by their source, so a second run is quicker. Real runs must not share this cache.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(CACHE)
    os.environ["TRITON_CACHE_DIR"] = str(CACHE / "triton")
    torch.set_num_threads(1)
    h100.install()


def check(settings: tg.Settings, options: argparse.Namespace) -> int:
    started = time.perf_counter()
    compiler = Compiler()
    torch.compile = compiler.compile  # type: ignore[assignment]
    row_tokens = None
    try:
        if options.only != "ttt":
            row_tokens = drive.train(settings, compiler)
        if options.only != "train":
            drive.evaluate(settings, compiler)
    except Stopped as fault:
        if options.traceback:
            traceback.print_exc()
        compiler.faults.append(str(fault))
    faults = compiler.faults + compiler.kernels.finish()

    if options.code:
        options.code.mkdir(parents=True, exist_ok=True)
        for name, code in compiler.graphs.items():
            (options.code / f"{name.replace(' ', '_')}.py").write_text(code.source)
    for message in faults:
        print(f"error: {message}", file=sys.stderr, flush=True)
    final_step = drive.step_name(drive.layer_orders(settings.model)[-1])
    result = report.summary(compiler.graphs, final_step) | {
        "row_tokens": row_tokens,
        "distinct_kernels": len(compiler.kernels.generated),
        "own_kernels": sorted(compiler.kernels.own.values()),
        "faults": faults,
        "torch": torch.__version__,
        "seconds": round(time.perf_counter() - started),
    }
    print(report.table(compiler.graphs))
    print(json.dumps(result))
    return 1 if faults else 0


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m check_cuda",
        description="Compile train_gpt.py's graphs for an H100, without one. The settings are train_gpt.py's.",
    )
    parser.add_argument("--only", choices=("train", "ttt"), help="check one stage")
    parser.add_argument("--traceback", action="store_true", help="show torch's whole message if a fault ends the check")
    parser.add_argument("--code", type=Path, metavar="DIR", help="also write each graph's generated code there")
    options = parser.parse_args()
    try:
        settings = tg.make_settings(tg.requested_variables(os.environ))
        prepare_process()
        return check(settings, options)
    except tg.UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.status


if __name__ == "__main__":
    sys.exit(main())
