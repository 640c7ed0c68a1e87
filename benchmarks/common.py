"""What the benchmarks share: options, a small model to measure, a cache, a timer, and the form of their output."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))  # so that a benchmark runs from a plain checkout

import train_gpt as tg  # noqa: E402
from golf.preparing.documents import list_files, read_documents  # noqa: E402
from golf.reporting.intervals import ratio_interval  # noqa: E402

# It goes by the inputs and not by the code, so delete it after a change to the preparation or the training.
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "golf-benchmarks")
PLAIN = {switch.upper(): 0 for switch in ("ttt_enabled", *tg.SCORER_SWITCHES.values())}  # scores the model alone
TEXT: dict[str, Any] = {"type": Path, "nargs": "+"}  # of an option that takes what prepare_caseops_data's --docs does

Figures = dict[str, Any]


def add_text_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--train", **TEXT, required=True, help="training text")
    parser.add_argument("--val", **TEXT, required=True, help="held-out text")


def add_proxy_options(parser: argparse.ArgumentParser) -> None:
    add_text_options(parser)
    parser.add_argument("--sp", type=Path, help="SentencePiece model; by default one is trained")
    parser.add_argument("--artifact", type=Path, help="a model.golf made with --sp; by default one is trained")
    parser.add_argument("--train-seconds", type=float, default=1200, help="for that model, with PRESET=demo")
    parser.add_argument("--docs", type=int, default=60, help="validation documents to score; 0 is all")


def read_texts(paths: Sequence[Path]) -> list[str]:
    return list(read_documents(list_files(paths)))


def run_script(name: str, *arguments: object, **variables: object) -> None:
    """One of the project's programs. Its log goes to standard error, and leaves standard output to the figures."""
    environ = os.environ | {key: str(value) for key, value in variables.items()}
    subprocess.run([sys.executable, ROOT / name, *map(str, arguments)], env=environ, stdout=sys.stderr, check=True)


def cache_path(kind: str, *inputs: object) -> Path:
    return CACHE / f"{kind}-{tg.sha256(json.dumps(inputs, default=str).encode())[:12]}"


def cached_tensors(path: Path, make: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(make(), path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return torch.load(path, mmap=True)


def content_hashes(path: Path) -> list[str]:
    """Of a file, or of a folder's files. A copy of the text then finds what took an hour to train."""
    return [tg.sha256(file.read_bytes()) for file in sorted([path, *path.rglob("*")]) if file.is_file()]


def prepared_data(args: argparse.Namespace, *more_options: object) -> Path:
    options = ["--docs", *args.train, "--val", *args.val, *more_options]
    folder = cache_path("data", [content_hashes(x) if isinstance(x, Path) else x for x in options])
    if not any(folder.glob("datasets/[!.]*/manifest.json")):
        run_script("prepare_caseops_data.py", *options, "--out", folder)
    return folder


def trained_artifact(data: Path, seconds: float) -> Path:
    folder = cache_path("model", data, seconds)
    if not (folder / "result.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        quick = {"MAX_WALLCLOCK_SECONDS": seconds, "VAL_DOCS": 1}
        run_script("train_gpt.py", PRESET="demo", DATA_PATH=data, ARTIFACT_DIR=folder, **quick)
    return folder / "model.golf"


class Proxy:
    """A small trained model and validation text, to be scored under any settings."""

    def __init__(self, args: argparse.Namespace, device: torch.device) -> None:
        data = prepared_data(args, *(["--sp", args.sp] if args.sp else []))
        self.artifact = args.artifact or trained_artifact(data, args.train_seconds)
        self.metadata, _, weights = tg.decode_artifact(self.artifact.read_bytes())
        self.dataset = tg.open_dataset(tg.RunSettings(data_path=str(data)))
        settings = self.settings({})
        self.runtime = tg.Runtime(settings.run, device)
        tg.choose_kernels(settings, self.runtime)
        self.model = tg.load_model(self.metadata, weights, self.runtime)
        whole = tg.load_validation(self.dataset, settings.model.vocab_size)
        self.split = whole.head(args.docs, 0).fused(settings.model.fusion)

    def settings(self, variables: Mapping[str, object]) -> tg.Settings:
        """The artifact's, then the environment's, then these."""
        texts = os.environ | {name: str(value) for name, value in variables.items()}
        return tg.settle_settings(tg.requested_variables(texts), self.metadata, self.dataset)

    def evaluator(self, variables: Mapping[str, object]) -> tg.Evaluator:
        settings = self.settings(variables)
        return tg.Evaluator(self.model, self.metadata.looped, settings, self.runtime, self.dataset.spellings())

    def bpb(self, nats: np.ndarray) -> float:
        return tg.Score.total(nats, self.split).bpb


def document_interval(above: np.ndarray, below: np.ndarray, split: tg.Split) -> list[float]:
    """The 95% interval of one sum over another, given by target and paired by document."""
    by_document = (np.add.reduceat(x.astype(np.float64), split.starts) for x in (above, below))
    return [round(bound, 5) for bound in ratio_interval(*by_document)]


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """The seconds that it takes, from an idle device to an idle device, and its result."""

    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    started = now()
    result = work(*arguments)
    return now() - started, result


def report(figures: Mapping[str, Any]) -> None:
    """A table, then the same as one line of JSON."""
    figures = {"cpu": f"{platform.machine()}, {tg.usable_cores()} cores", **figures}
    for name, value in figures.items():
        print(f"{name:<40}{value:.5g}" if isinstance(value, float) else f"{name:<40}{value}")
    print(json.dumps(figures))
