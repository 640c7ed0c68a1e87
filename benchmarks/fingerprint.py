"""Hashes of the losses, weights, artifact and scores of a smoke run of every preset.

A change that should not alter the method prints the same lines before and after, on one machine.
"""

import argparse
import contextlib
import io
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from common import report

import train_gpt as tg

CASES = {preset: f"PRESET={preset},smoke" for preset in tg.PRESETS if preset != "smoke"}
# What no preset reaches at this size.
CASES["phases"] = "PRESET=pr1854,smoke PHASED_TTT_PREFIX_DOCS=2 PPM_LEARNT_WEIGHT=1 NGRAM_CACHE=1 DTYPE=bfloat16"
CASES["stretches"] = "PRESET=smoke TTT_BATCH_SIZE=1 TTT_CHUNK_GROWTH=0.5 NGRAM_SCOPE=document SWA_ENABLED=1 SWA_EVERY=1"


def fingerprint(run: Path) -> str:
    checkpoint = torch.load(run / "checkpoint.pt")
    tensors = [*checkpoint["weights"].values(), *checkpoint["hessians"].values()]
    result = json.loads((run / "result.json").read_text())
    with np.load(run / "documents.npz") as documents:
        scores = b"".join(documents[name].tobytes() for name in documents)
    parts = {
        "losses": " ".join(re.findall(r"train_loss:\S+", (run / "train.log").read_text())).encode(),
        "weights": b"".join(tensor.numpy().tobytes() for tensor in tensors),
        "artifact": (run / "model.golf").read_bytes(),
        "scores": scores + json.dumps([result[name] for name in ("scorers", "prequant_bpb", "quantized_bpb")]).encode(),
    }
    return " ".join(f"{name}:{tg.sha256(content)[:10]}" for name, content in parts.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a prepared data set")
    data = parser.parse_args().data
    del sys.argv[1:]
    torch.set_num_threads(1)
    figures = {}
    for name, words in CASES.items():
        with tempfile.TemporaryDirectory() as run:
            variables = dict(word.split("=") for word in words.split()) | {"DATA_PATH": data, "ARTIFACT_DIR": run}
            with mock.patch.dict(os.environ, variables), contextlib.redirect_stdout(io.StringIO()):
                if tg.main():
                    sys.exit(f"{name} failed")
            figures[name] = fingerprint(Path(run))
    report(figures)


if __name__ == "__main__":
    main()
