"""Microseconds a token for each part of the mixer, on real text with made-up model distributions.

On a GPU the parts are the host's time, and what it waits for the device falls under "other".
"""

import resource
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from common import long_stream, peak_gigabytes, report, text_parser
from torch import Tensor

import train_gpt as tg

VOCAB, OBSERVED_ROWS = 8192, 1536  # as in one TTT batch at full size


def made_up_observations(targets: np.ndarray, device: torch.device) -> list[Tensor]:
    """For Scorers.replay. Two targets in three are among the choices; the others are absent from most tables."""
    k, ids = tg.Mixer.CANDIDATES, torch.from_numpy(targets.astype(np.int32)).to(device)
    ranks = torch.randint(k + k // 2, ids.shape, device=device)
    choices = (ids + 37 * (torch.arange(k, device=device) - ranks)) % VOCAB
    log_p = torch.cat([0.7 ** torch.arange(k), torch.tensor([1.5])]).to(device)
    log_p = (log_p / log_p.sum()).log()
    target_log_p = torch.where(ranks < k, log_p[ranks.clamp_max(k)], -9.0)
    return [target_log_p, torch.cat([choices, log_p.expand(len(ids), -1), torch.full_like(target_log_p, 3.0)], 1)]


def make_scorers(size: int, device: torch.device) -> tg.Scorers:
    return tg.Scorers(tg.ScorerSetup(tg.ScoreSettings(ngram_tilt_enabled=False), [], size, device))


def replay_seconds(tokens: np.ndarray, device: torch.device) -> tuple[Counter[str], int]:
    """By part, and the learning steps taken."""
    span, seconds = tg.Span(tokens[:-1], tokens[1:, None]), Counter[str]()
    observed, scorers = made_up_observations(span.targets, device), make_scorers(len(span.targets), device)
    mixer = scorers.by_name["mixer"]

    def timed(part: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = work(*arguments)
            seconds.update({part: time.perf_counter() - started})
            return result

        return run

    mixer.read_tables = timed("tables", mixer.read_tables)
    mixer.component_weights = timed("features_and_network", mixer.component_weights)
    mixer.pick_targets = timed("features_and_network", mixer.pick_targets)
    mixer.network.learn = timed("learning", mixer.network.learn)
    nats = timed("total", scorers.replay)(span, scorers.look_up(span), observed)
    assert np.isfinite(nats["mixer"]).all()
    seconds["other"] = 2 * seconds["total"] - seconds.total()
    return seconds, mixer.network.steps


def observe_seconds(device: torch.device) -> float:
    """Of one token. This part is in the evaluation loop, so the ranks share it."""
    mixer, log_probs = make_scorers(1, device).by_name["mixer"], torch.randn(OBSERVED_ROWS, VOCAB, device=device)
    for repeats in (1, 20):  # the first warms up
        started = time.perf_counter()
        [mixer.observe(log_probs, None, None) for _ in range(repeats)][-1].cpu()
    return (time.perf_counter() - started) / repeats / OBSERVED_ROWS


def main() -> None:
    parser = text_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=5_000_000, help="the contest's split has 48M")
    parser.add_argument("--device", type=torch.device, default="cpu")
    args = parser.parse_args()
    tg.keep_freed_memory()
    stream = long_stream(args.train, args.sp, args.tokens + 1) % VOCAB
    replay_seconds(stream[:1000], args.device)  # compiles
    (tenth, _), (seconds, steps) = (replay_seconds(stream[: args.tokens // n + 1], args.device) for n in (10, 1))
    report(
        {
            "device": torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else "cpu",
            "tokens": args.tokens,
            "steps": steps,
            "seconds": seconds["total"],
            **{f"{part}_us": 1e6 * spent / args.tokens for part, spent in seconds.items()},
            "observe_us": 1e6 * observe_seconds(args.device),
            "time_over_that_of_a_tenth": seconds["total"] / tenth["total"],
            "peak_gb": peak_gigabytes(resource.getrusage(resource.RUSAGE_SELF)),
        }
    )


if __name__ == "__main__":
    main()
