"""Prepared data and a trained model for a benchmark, made once and kept outside the repository."""

import argparse
import json
import os
import shutil
from pathlib import Path

import numpy as np
import torch
from common import finish, start_script

import train_gpt as tg
from golf.reporting.intervals import ratio_interval

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "golf-benchmarks")


def proxy_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--train", type=Path, nargs="+", required=True, help="text, in the forms of --docs")
    parser.add_argument("--val", type=Path, nargs="+", required=True, help="held-out text")
    parser.add_argument("--sp", type=Path, help="SentencePiece model; by default one is trained")
    parser.add_argument("--artifact", type=Path, help="a model.golf made with --sp; by default one is trained")
    parser.add_argument("--train-seconds", type=float, default=1200, help="for that model, with PRESET=demo")
    parser.add_argument("--docs", type=int, default=60, help="validation documents to score; 0 is all")
    return parser


def cache_folder(kind: str, *inputs: object) -> Path:
    return CACHE / f"{kind}-{tg.sha256(json.dumps(inputs, default=str).encode())[:12]}"


def prepared_data(args: argparse.Namespace) -> Path:
    options = ["--docs", *args.train, "--val", *args.val, *(["--sp", args.sp] if args.sp else [])]
    folder = cache_folder("data", [(x.resolve(), x.stat().st_mtime) if isinstance(x, Path) else x for x in options])
    if not any(folder.glob("datasets/[!.]*/manifest.json")):
        finish(start_script("prepare_caseops_data.py", *options, "--out", folder))
    return folder


def trained_artifact(args: argparse.Namespace, data: Path) -> Path:
    if args.artifact:
        return args.artifact
    folder = cache_folder("model", data, args.train_seconds)
    if not (folder / "result.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        quick = {"MAX_WALLCLOCK_SECONDS": args.train_seconds, "VAL_DOCS": 1}
        finish(start_script("train_gpt.py", PRESET="demo", DATA_PATH=data, ARTIFACT_DIR=folder, **quick))
    return folder / "model.golf"


class Proxy:
    """A trained model and validation text, to be scored under any settings."""

    def __init__(self, args: argparse.Namespace, device: torch.device) -> None:
        data = prepared_data(args)
        self.metadata, _, weights = tg.decode_artifact(trained_artifact(args, data).read_bytes())
        self.dataset = tg.open_dataset(tg.RunSettings(data_path=str(data)))
        settings = self.settings({})
        self.runtime = tg.Runtime(settings.run, device)
        tg.choose_kernels(settings, self.runtime)
        self.model = tg.load_model(self.metadata, weights, self.runtime)
        whole = tg.load_validation(self.dataset, settings.model.vocab_size)
        self.split = whole.head(args.docs, 0).fused(settings.model.fusion)

    def settings(self, variables: dict[str, object]) -> tg.Settings:
        """The artifact's, then the environment's, then these."""
        texts = os.environ | {name: str(value) for name, value in variables.items()}
        return tg.settle_settings(tg.requested_variables(texts), self.metadata, self.dataset)

    def evaluator(self, variables: dict[str, object]) -> tg.Evaluator:
        settings = self.settings(variables)
        return tg.Evaluator(self.model, self.metadata.looped, settings, self.runtime, self.dataset.spellings())

    def bpb(self, nats: np.ndarray) -> float:
        return tg.Score.total(nats, self.split).bpb

    def ratio_interval(self, above: np.ndarray, below: np.ndarray) -> list[float]:
        """Of one sum over another, given by target and paired by document."""
        by_document = (np.add.reduceat(x.astype(np.float64), self.split.starts) for x in (above, below))
        return [round(bound, 5) for bound in ratio_interval(*by_document)]
