"""The full-size model through one training step, calibration, export and reload, with the packer's time and size."""

import dataclasses
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import finish, report, start_script, text_parser

import train_gpt as tg

ONE_STEP = {"PRESET": "pr2050", "MAX_WALLCLOCK_SECONDS": 0, "ITERATIONS": 1, "ENABLE_LOOPING_AT": 0}
ONE_STEP |= {"TRAIN_BATCH_TOKENS": 4096, "GPTQ_CALIBRATION_BATCHES": 1, "VAL_DOCS": 1, "VAL_TOKENS": 144}


def entropy_bytes(codes: np.ndarray) -> float:
    counts = np.bincount(codes.ravel().view(np.uint8))
    return float(-(counts[counts > 0] * np.log2(counts[counts > 0] / codes.size)).sum() / 8)


def packing_figures(checkpoint: tg.Checkpoint) -> dict[str, float]:
    # After one step some matrices are still nearly all zero. Gaussian ones are the coder's worst case.
    generator = torch.Generator().manual_seed(0)
    matrices = {
        name: weight for name, weight in checkpoint.weights.items() if tg.hessian_name(name) in checkpoint.hessians
    }
    gaussian = {name: 0.05 * torch.randn(weight.shape, generator=generator) for name, weight in matrices.items()}
    checkpoint = dataclasses.replace(checkpoint, weights=checkpoint.weights | gaussian)
    times = [time.perf_counter()]
    arrays = tg.quantize(checkpoint, tg.ExportSettings(), torch.device("cpu"))
    times.append(time.perf_counter())
    artifact = tg.pack_artifact(checkpoint.card, arrays)
    times.append(time.perf_counter())
    _, unpacked = tg.unpack_artifact(artifact)
    tg.dequantize(unpacked)
    times.append(time.perf_counter())
    if not all(np.array_equal(unpacked[name], array) for name, array in arrays.items()):
        raise RuntimeError("the arrays did not come back unchanged")
    codes = {name: array for name, array in arrays.items() if array.dtype == np.int8}
    entropy = sum(map(entropy_bytes, codes.values()))
    codes_alone = tg.pack_artifact(checkpoint.card, codes | {"none": np.zeros(0, np.float16)})
    return {
        **dict(zip(("gptq_seconds", "pack_seconds", "unpack_seconds"), np.diff(times).tolist(), strict=True)),
        "model_bytes": len(artifact),
        "codes_entropy_bytes": round(entropy),
        "codes_and_tables_over_entropy": len(codes_alone) / entropy,
        "whole_file_over_entropy": len(artifact) / entropy,
    }


def main() -> None:
    args = text_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data, run = Path(scratch, "data"), Path(scratch, "run")
        finish(start_script("prepare_caseops_data.py", "--docs", *args.train, "--sp", args.sp, "--out", data))
        log = finish(
            start_script("train_gpt.py", DATA_PATH=data, ARTIFACT_DIR=run, SUBMISSION_SIZE_CAP=10**8, **ONE_STEP)
        )
        result = json.loads((run / "result.json").read_text())
        checkpoint = tg.Checkpoint.from_bytes((run / "checkpoint.pt").read_bytes(), "checkpoint.pt")
    figures = {"parameters": int(log.partition("model_params:")[2].split()[0])}
    figures |= {
        f"run_{name}": result[name] for name in ("total_seconds", "prequant_bpb", "quantized_bpb", "code_bytes")
    }
    report(figures | packing_figures(checkpoint))


if __name__ == "__main__":
    main()
