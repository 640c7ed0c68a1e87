"""Does fusing the space with the case marker lower BPB at equal training time?

Both tokenizers are lossless, and both models are scored on the same held-out documents of --train. The two runs of a
seed go side by side on equal shares of the cores, so that a busy machine slows both alike.
"""

import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

from common import finish, report, start_script, text_parser

OPTIONS = {"fused": [], "unfused": ["--no-fusion"]}


def main() -> None:
    parser = text_parser(__doc__, tokenizer=False)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seeds", type=int, nargs="+", default=[42, 0, 1234])
    parser.add_argument("--held-out", type=int, default=200, help="documents")
    args = parser.parse_args()
    threads = max(1, (os.cpu_count() or 1) // 2)
    shared = {"PRESET": "demo", "MAX_WALLCLOCK_SECONDS": args.seconds, "TTT_ENABLED": 0, "OMP_NUM_THREADS": threads}
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in OPTIONS}
    with tempfile.TemporaryDirectory() as scratch:
        for name, options in OPTIONS.items():
            text = ("--docs", *args.train, "--val-docs", args.held_out)
            finish(start_script("prepare_caseops_data.py", *text, *options, "--out", Path(scratch, name)))
        for seed in args.seeds:
            folders = {name: Path(scratch, f"{name}-{seed}") for name in OPTIONS}
            runs = {
                name: start_script(
                    "train_gpt.py", DATA_PATH=Path(scratch, name), ARTIFACT_DIR=folder, SEED=seed, **shared
                )
                for name, folder in folders.items()
            }
            for name, run in runs.items():
                finish(run)
                results[name].append(json.loads((folders[name] / "result.json").read_text()))
    figures: dict[str, Any] = {"held_out_bytes": results["fused"][0]["scored_bytes"]}
    for name, seeds in results.items():
        figures[f"{name}_tokens"] = seeds[0]["scored_tokens"]
        figures[f"{name}_steps"] = [result["steps"] for result in seeds]
        figures[f"{name}_bpb"] = [round(result["quantized_bpb"], 4) for result in seeds]
    gains = [apart - fused for fused, apart in zip(figures["fused_bpb"], figures["unfused_bpb"], strict=True)]
    report(figures | {"fusion_gain_bpb": statistics.mean(gains)})


if __name__ == "__main__":
    main()
