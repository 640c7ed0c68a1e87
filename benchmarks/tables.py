"""Time and memory of each count-based scorer's own work, look-up and replay, up to a split as long as the contest's."""

import multiprocessing
import resource
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import sentencepiece
import torch
from common import long_stream, peak_gigabytes, report, text_parser

import train_gpt as tg

SCORERS = ("tilt", "cache", "ppm")


def measure(args: Namespace, name: str, size: int) -> dict[str, float]:
    """The model's part is played by one uniform distribution."""
    tokens = long_stream(args.train, args.sp, size + 1)
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(args.sp))
    spellings = tg.Dataset(Path(), {}, tokenizer, None).spellings()
    score = tg.make_settings({s.upper(): s == tg.SCORER_SWITCHES[name] for s in tg.SCORER_SWITCHES.values()}).score
    for count in (100, size):  # the first only compiles
        scorers = tg.Scorers(tg.ScorerSetup(score, spellings, count, torch.device("cpu")))
        span, started = tg.Span(tokens[:count], tokens[1 : count + 1, None]), time.perf_counter()
        lookups = scorers.look_up(span)
        looked_up, ids = time.perf_counter(), torch.zeros(1, 1, dtype=torch.long)
        observed = scorers.observe(torch.zeros(1, len(spellings)).log_softmax(1), ids + 9, [ids])
        scorers.replay(span, lookups, [row.expand(count, -1) for row in observed])
        seconds = time.perf_counter() - started
    megabytes = np.bincount(tokens, minlength=len(spellings)) @ [len(spelling) for spelling in spellings] / 1e6
    return {
        "seconds": round(seconds, 1),
        "look_up_seconds": round(looked_up - started, 1),
        "mb_per_second": round(float(megabytes / seconds), 2),
        "peak_gb": round(peak_gigabytes(resource.getrusage(resource.RUSAGE_SELF)), 2),
    }


def main() -> None:
    parser = text_parser(__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[5_000_000, 48_000_000])
    parser.add_argument("--scorers", choices=SCORERS, nargs="+", default=SCORERS)
    args = parser.parse_args()
    cases = [(args, name, size) for name in args.scorers for size in args.tokens]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # each has its own peak memory
        results = pool.starmap(measure, cases, chunksize=1)
    report({f"{name}_{size}": result for (_, name, size), result in zip(cases, results, strict=True)})


if __name__ == "__main__":
    main()
