"""The full-size model through one training step and a short evaluation, and the time each quantiser takes on it."""

import dataclasses
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from common import finish, report, start_script, text_parser

import train_gpt as tg

ONE_STEP = {
    "PRESET": "record",
    "QUANTIZER": "int6",
    "MAX_WALLCLOCK_SECONDS": 0,
    "ITERATIONS": 1,
    "ENABLE_LOOPING_AT": 0,
}
ONE_STEP |= {"TRAIN_BATCH_TOKENS": 4096, "GPTQ_CALIBRATION_BATCHES": 1, "VAL_DOCS": 1, "VAL_TOKENS": 144}
CAP = tg.RunSettings().submission_size_cap


def gaussian_checkpoint(checkpoint: tg.Checkpoint, data: Path) -> tg.Checkpoint:
    """After one step some matrices are still nearly all zero. Gaussian ones are the worst case, so calibrate those."""
    metadata, dataset = checkpoint.metadata, tg.open_dataset(tg.RunSettings(data_path=str(data)))
    generator, weights = torch.Generator().manual_seed(0), dict(checkpoint.weights)
    for name in filter(tg.is_matrix, checkpoint.weights):
        weights[name] = 0.05 * torch.randn(weights[name].shape, generator=generator)
    settings = tg.make_settings(metadata.settings | {"QUANTIZER": "trellis"})
    trainer = tg.Trainer(settings, tg.Runtime(tg.RunSettings(compile="off"), torch.device("cpu")))
    trainer.model.load_state_dict(weights)
    text = dataset.training_text(settings.model.fusion)
    hessians, _ = trainer.calibrate(text, 0, metadata.config.visits(metadata.looped), lambda: False)
    return dataclasses.replace(checkpoint, weights=weights, hessians=hessians)


def export_figures(checkpoint: tg.Checkpoint, quantizer: str, code_bytes: int) -> dict[str, float]:
    figures: dict[str, float] = {}

    def timed(stage: str, work: Callable[[], Any]) -> Any:
        wall, cpu, result = time.perf_counter(), time.process_time(), work()
        figures[f"{quantizer}_{stage}_seconds"] = time.perf_counter() - wall
        figures[f"{quantizer}_{stage}_cpu_seconds"] = time.process_time() - cpu
        return result

    metadata = dataclasses.replace(
        checkpoint.metadata, settings=checkpoint.metadata.settings | {"QUANTIZER": quantizer}
    )
    artifact = timed("export", lambda: tg.export_artifact(checkpoint, metadata, CAP - code_bytes, CAP))
    tg.antidiagonal_order.cache_clear()  # a fresh process would not have it
    weights = timed("load", lambda: tg.decode_artifact(artifact).weights)
    errors = sum(float((weights[name] - weight).square().sum()) for name, weight in checkpoint.weights.items())
    total = sum(float(weight.square().sum()) for weight in checkpoint.weights.values())
    figures[f"{quantizer}_relative_error"] = (errors / total) ** 0.5
    return figures | {f"{quantizer}_bytes_with_code": len(artifact) + code_bytes}


def main() -> None:
    args = text_parser(__doc__).parse_args()
    tg.keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        data, run = Path(scratch, "data"), Path(scratch, "run")
        finish(start_script("prepare_caseops_data.py", "--docs", *args.train, "--sp", args.sp, "--out", data))
        log = finish(
            start_script("train_gpt.py", DATA_PATH=data, ARTIFACT_DIR=run, SUBMISSION_SIZE_CAP=10**8, **ONE_STEP)
        )
        result = json.loads((run / "result.json").read_text())
        checkpoint = tg.decode_checkpoint((run / "checkpoint.pt").read_bytes(), "checkpoint.pt")
        checkpoint = gaussian_checkpoint(checkpoint, data)
    figures: dict[str, float] = {"parameters": int(log.partition("model_params:")[2].split()[0])}
    figures |= {
        f"run_{name}": result[name] for name in ("total_seconds", "prequant_bpb", "quantized_bpb", "code_bytes")
    }
    for quantizer in ("trellis", "int6"):  # the first also pays for compiling the sweep, as a run does
        figures |= export_figures(checkpoint, quantizer, result["code_bytes"])
    report(figures)


if __name__ == "__main__":
    main()
