"""The scores of an entry whose runs are not at hand: from its submission.json, or as numbers."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import train_gpt as tg

SEED_KEYS = ("seed_results", "per_seed", "results", "seeds")  # where entries list their seeds' results


class Scores(NamedTuple):
    """BPB over seeds."""

    mean: float
    deviation: float  # of the sample; 0 for one seed
    seeds: int

    @staticmethod
    def of(bpbs: Sequence[float]) -> Scores:
        return Scores(statistics.fmean(bpbs), statistics.stdev(bpbs) if len(bpbs) > 1 else 0.0, len(bpbs))

    def text(self, scale: float = 1) -> str:
        return f"{scale * self.mean:.5f}" + f" +- {scale * self.deviation:.5f}" * (self.seeds > 1)


def as_bpb(value: Any, source: object) -> float:
    try:
        if not isinstance(value, bool) and 0 < float(value) < 16:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise tg.UserError(f"{source} has {value!a:.40} where a BPB belongs. Give the seeds' BPB as 1.0565,1.0568,1.0562.")


def read_submission(path: Path) -> Scores:
    """Its seeds' results; or else its mean, with the deviation if it gives that and its seeds."""
    with tg.refusing(f"{path} is not a submission.json", "Give the seeds' BPB as numbers"):
        entry = {**json.loads(path.read_bytes())}
    for key in SEED_KEYS:
        listed = entry.get(key)
        results = list(listed.values()) if isinstance(listed, dict) else listed
        if isinstance(results, list) and any(isinstance(result, dict) and "val_bpb" in result for result in results):
            return Scores.of([as_bpb(isinstance(result, dict) and result.get("val_bpb"), path) for result in results])
        if isinstance(listed, dict) and listed and all(isinstance(result, float) for result in listed.values()):
            return Scores.of([as_bpb(result, path) for result in listed.values()])
    mean = as_bpb(entry.get("val_bpb", entry.get("mean_val_bpb")), path)
    deviation = entry.get("val_bpb_std")
    seeds = entry.get("seeds")
    if isinstance(deviation, float) and 0 <= deviation < math.inf and isinstance(seeds, list) and len(seeds) > 1:
        return Scores(mean, deviation, len(seeds))
    return Scores(mean, 0.0, 1)


def read_published(text: str) -> Scores | None:
    """None if the text names runs."""
    path = Path(text)
    if re.fullmatch(r"[\d.,\s]+", text) and not path.exists():
        numbers = re.findall(r"[\d.]+", text)
        if not numbers or not all("." in number for number in numbers):  # 1,0565 is no pair of seeds
            raise tg.UserError(f"{text} does not exist, and is no list of BPB such as 1.0565,1.0568,1.0562.")
        return Scores.of([as_bpb(number, text) for number in numbers])
    if path.is_dir() and not any(path.rglob("result.json")):
        path /= "submission.json"
    is_submission = path.is_file() and path.suffix.lower() == ".json" and path.name != "result.json"
    return read_submission(path) if is_submission else None
