"""The mixer against hedge on one of our own models with TTT, unprimed, with intervals paired by document."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import report

import train_gpt as tg


def paired_gain(saved_nats: np.ndarray, split: tg.Split) -> tuple[float, list[float]]:
    """In BPB, and its 95% interval from resampling documents."""
    nats, sizes = (np.add.reduceat(x.astype(np.float64), split.starts) for x in (saved_nats, split.target_bytes))
    drawn = np.random.default_rng(0).integers(len(nats), size=(2000, len(nats)))
    interval = np.percentile(nats[drawn].sum(1) / sizes[drawn].sum(1) / np.log(2), [2.5, 97.5])
    return tg.Score.total(saved_nats, split).bpb, interval.round(5).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--artifact", type=Path, required=True, help="a model.golf")
    parser.add_argument("--data", type=Path, required=True, help="its DATA_PATH")
    parser.add_argument("--documents", type=int, default=60)
    parser.add_argument("--scope", choices=("stream", "document"), default="stream")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    tg.keep_freed_memory()
    variables = {"EVAL_ARTIFACT": args.artifact, "DATA_PATH": args.data, "VAL_DOCS": args.documents}
    variables |= {"TTT_ENABLED": 1, "NGRAM_TILT_ENABLED": 1, "MIXER_ENABLED": 1, "NGRAM_SCOPE": args.scope}
    with tempfile.TemporaryDirectory() as folder:
        job = tg.check_job({"ARTIFACT_DIR": folder} | {k: str(v) for k, v in variables.items()}, args.device)
        card, arrays = tg.unpack_artifact(args.artifact.read_bytes())
        model, split = tg.load_model(card, tg.dequantize(arrays), job.runtime), job.split
        nats = tg.Evaluator(model, card.looped, job.settings, job.runtime, job.dataset.spellings()).nats(split)
    gain, interval = paired_gain(nats["hedge"] - nats["mixer"], split)
    report(
        {
            "documents": len(split.starts),
            "tokens": len(split.target_bytes),
            **{f"{name}_bpb": tg.Score.total(nats[name], split).bpb for name in ("control", "hedge", "mixer")},
            "mixer_gain_over_hedge": gain,
            "interval": interval,
        }
    )


if __name__ == "__main__":
    main()
