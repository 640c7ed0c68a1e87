"""The compiled training step of this train_gpt.py beside that of another, such as an earlier release's.

Each is a real run, which is stopped after its steps. On a CPU the step is the demo's. On a GPU it is what one of the
contest's eight does, plus the whole optimizer. Both get the same model and cut; environment variables override them.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import ROOT, report, start_script

SAME = {"MLP_MULT": 4, "COMPILE": "on", "MAX_WALLCLOCK_SECONDS": 0, "ENABLE_LOOPING_AT": 0.5, "TRAIN_LOG_EVERY": 1}
SAME |= {"ITERATIONS": 60, "WARMUP_STEPS": 4, "TTT_ENABLED": 0, "SAVE_EVERY_SECONDS": 0}
ON_GPU = {"PRESET": "record", "TRAIN_BATCH_TOKENS": 98304, "MICRO_BATCHES": 1, "TRAIN_SEQ_LEN": 2048}
ON_CPU = {"PRESET": "demo"}


def median_step_ms(log: str) -> dict[str, float]:
    """By layer order, from a log with a line for each step."""
    found = {}
    for order, part in zip(("unlooped", "looped"), log.split("layer_loop:enabled"), strict=False):
        times = [int(ms) for ms in re.findall(r"train_loss:\S+ train_time:(\d+)", part)]
        if len(times) > 1:
            found[order] = float(np.median(np.diff(times)))
    return found


def training_log(script: Path, data: Path) -> str:
    variables = {**SAME, **(ON_GPU if torch.cuda.is_available() else ON_CPU), **os.environ}
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        process = start_script(str(script.resolve()), **variables | {"DATA_PATH": data, "ARTIFACT_DIR": folder})
        for line in process.stdout or ():
            lines.append(line)
            if line.startswith(f"step:{variables['ITERATIONS']}/"):
                break
        else:
            raise RuntimeError(f"{script} ended early, after:\n{''.join(lines)}")
        process.kill()
        process.wait()
    return "".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a prepared data set")
    parser.add_argument("other", type=Path, help="the other train_gpt.py")
    parser.add_argument("--rounds", type=int, default=2, help="of both, in turns; the best of each counts")
    args = parser.parse_args()
    scripts = {"other": args.other, "ours": ROOT / "train_gpt.py"}
    figures: dict[str, Any] = {}
    for _ in range(args.rounds):
        for name, script in scripts.items():
            for order, ms in median_step_ms(training_log(script, args.data)).items():
                figures[f"{name}_{order}_ms"] = min(ms, figures.get(f"{name}_{order}_ms", ms))
    for order in ("unlooped", "looped"):
        figures[f"{order}_speedup"] = figures[f"other_{order}_ms"] / figures[f"ours_{order}_ms"]
    report(figures)


if __name__ == "__main__":
    main()
