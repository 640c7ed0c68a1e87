"""Text drawn from a source whose true probabilities are known, and a bet that no valid scorer can win on it.

Each target is drawn from a mixture of four candidates and a background. The first candidate is the next token of a
template, so the text has the template's words and documents. In a copy, it is a token of the drawn text before.

The scorers are told the true probabilities, except in copies and in dull stretches, where they are told worse ones.
There an honest scorer gains, as it does on real text. Otherwise one that is guarded by Hedge would fall silent, and
hide its leak.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from train_gpt import BOS

CANDIDATES = 4
PROFILES = 1024  # sets of mixture weights, of each kind
ORDINARY, COPY, END, ANOTHER_END = range(4)  # kinds of position
COPY_EVERY, COPY_SPREAD = 512, 48  # targets between two copies, and how much their lengths vary
DULL_EVERY, DULL_LENGTH = 8192, 1024
DULL_COPY = 768  # a dull stretch ends in a copy so long that any Hedge comes round to its counts
BLOCK = 1 << 20  # targets that are drawn together


def mixture_weights(first: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """[n, CANDIDATES + 2]: the first candidate, the others, the background, and the uniform distribution."""
    others = (1 - first[:, None]) * (0.99 * rng.dirichlet([1, 0.6, 0.3, 1.2], len(first)) + 0.0025)
    return np.column_stack([first, others, np.zeros(len(first))])


class KnownSource:
    def __init__(
        self, template: np.ndarray, vocab_size: int, least_copy: int, rng: np.random.Generator, never: int | None = None
    ) -> None:
        """The token `never` gets a probability too small ever to be drawn."""
        if never is not None:
            template = np.where(template == never, (never + 1) % vocab_size, template).astype(template.dtype)
        count = len(template) - 1
        words = template[template != BOS]
        frequencies = np.bincount(words, minlength=vocab_size) + rng.uniform(0.1, 0.9, vocab_size)  # without ties
        if never is not None:
            frequencies[never] = 1e-12
        self.background = frequencies / frequencies.sum()
        self.candidates = words[rng.integers(len(words), size=(count, CANDIDATES), dtype=np.uint32)]
        self.candidates[:, 0] = template[1:]

        # A document's end is as unsure as any target. A second chance keeps up their number, and makes empty ones.
        self.kinds = np.full(count, ORDINARY, np.int8)
        ends = np.flatnonzero(template[1:-1] == BOS)
        self.candidates[ends + 1, 0] = BOS
        self.kinds[ends + 1] = ANOTHER_END
        self.kinds[ends] = END
        unsure = 0.001 + 0.998 * rng.beta(0.6, 0.8, PROFILES)
        first: dict[int, ArrayLike] = {ORDINARY: unsure, COPY: 0.99, END: 0.7, ANOTHER_END: 0.5}
        self.weights = np.stack([mixture_weights(np.broadcast_to(w, PROFILES), rng) for w in first.values()])
        self.profiles = rng.integers(PROFILES, size=count, dtype=np.int16)

        told = self.weights.copy()
        told[COPY] = told[ORDINARY]
        dull = 0.1 * told
        dull[..., -1] = 0.9
        self.told_weights = np.stack([told, dull]).astype(np.float32)  # [dull, kind, profile, component]

        self.tokens = np.full(count + 1, BOS, np.uint16)
        self.true_nats = np.zeros(count)
        self.cumulative_background = self.background.cumsum()
        for start in range(0, count, BLOCK):
            self.draw(np.arange(start, min(start + BLOCK, count)), rng)
        spacing = COPY_EVERY + 2 * least_copy
        starts = range(spacing, count - spacing // 2, spacing)
        copies = [(start, least_copy + int(rng.integers(COPY_SPREAD))) for start in starts]
        copies += [(end - DULL_COPY, DULL_COPY) for end in range(DULL_EVERY, count + 1, DULL_EVERY)]
        for start, length in sorted(copies):
            self.copy_passage(start, length, rng)

    def draw(self, positions: np.ndarray, rng: np.random.Generator) -> None:
        weights = self.weights[self.kinds[positions], self.profiles[positions]]
        candidates = self.candidates[positions]
        from_background = np.searchsorted(self.cumulative_background[:-1], rng.random(len(positions)))
        components = (weights[:, :CANDIDATES].cumsum(1) < rng.random((len(positions), 1))).sum(1)
        targets = np.column_stack([candidates, from_background])[np.arange(len(positions)), components]
        as_candidate = (weights[:, :CANDIDATES] * (candidates == targets[:, None])).sum(1)
        self.tokens[positions + 1] = targets
        self.true_nats[positions] = -np.log(as_candidate + weights[:, CANDIDATES] * self.background[targets])

    def copy_passage(self, start: int, length: int, rng: np.random.Generator) -> None:
        """Draw these targets again, as a likely copy of earlier ones, near or far. Documents keep their ends."""
        distance = int(length * (start / length) ** rng.random())
        positions = np.arange(start, start + length)
        originals = self.tokens[positions + 1 - distance]
        chosen = (self.kinds[positions] == ORDINARY) & (originals != BOS)
        self.kinds[positions[chosen]] = COPY
        self.candidates[positions[chosen], 0] = originals[chosen]
        self.draw(positions[chosen], rng)

    @staticmethod
    def is_dull(positions: np.ndarray) -> np.ndarray:
        return positions % DULL_EVERY >= DULL_EVERY - DULL_LENGTH

    def told_the_truth(self) -> np.ndarray:
        return (self.kinds != COPY) & ~self.is_dull(np.arange(len(self.kinds)))

    def log_probs(self, positions: np.ndarray, device: torch.device) -> Tensor:
        """[n, V]: what the scorers are told."""
        rows = self.is_dull(positions).astype(int), self.kinds[positions], self.profiles[positions]
        weights = torch.from_numpy(self.told_weights[rows]).to(device)
        background = torch.from_numpy(self.background).to(device, torch.float32)
        probs = torch.addcmul(weights[:, -1:] / len(background), weights[:, -2:-1], background)
        candidates = torch.from_numpy(self.candidates[positions].astype(np.int64)).to(device)
        for slot in range(CANDIDATES):  # one at a time, so that equal candidates always add up in the same order
            probs.scatter_add_(1, candidates[:, slot, None], weights[:, slot, None])
        return probs.log_()


# With s the true distribution and q a valid scorer's, q(target) / s(target) has a mean of at most 1. So has
# 1 + stake (q / s - 1), and by Ville's inequality the product of these ever reaches e^x with a chance of at most e^-x.
# At a stake of 1 its logarithm is the scorer's gain in nats. Small stakes find a leak that honest losses would cover.
STAKES = (1, 1 / 8, 1 / 64)
ROUNDING = 1e-5  # nats a target
FALSE_ALARMS = 1e-6  # for each scorer


class Winnings(NamedTuple):
    """Of the best bet, over its best stretch."""

    nats: float
    stake: float
    begin: int
    end: int

    def __str__(self) -> str:
        return f"{self.nats:,.1f} nats at a stake of {self.stake:.3g}, on positions {self.begin:,} to {self.end:,}"


def most_luck(positions: int) -> float:
    """The winnings that chance does not reach, whichever position a bet starts from."""
    return math.log(2 * len(STAKES) * positions / FALSE_ALARMS)


def best_stretch(gains: np.ndarray) -> tuple[float, int, int]:
    """The largest sum of consecutive gains, and where they begin and end. A NaN makes it NaN."""
    wealth = np.append(0, gains.cumsum())
    end = int(np.argmax(wealth - np.minimum.accumulate(wealth)))
    begin = int(np.argmin(wealth[: end + 1]))
    return float(wealth[end] - wealth[begin]), begin, end


def best_bet(streams: Sequence[tuple[KnownSource, np.ndarray]]) -> Winnings:
    """From one scorer's losses on independent streams of one length, whose winnings add up position by position."""
    ratios = [np.exp((source.true_nats - losses - ROUNDING).clip(-700, 700)) for source, losses in streams]
    truthful = [source.told_the_truth() for source, _ in streams]
    bets = []
    for stake in STAKES:
        won = [np.log(1 - stake + stake * ratio) for ratio in ratios]
        for by_position in (np.sum(won, 0), np.sum(won, 0, where=truthful)):
            nats, begin, end = best_stretch(by_position)
            bets.append(Winnings(nats, stake, begin, end))
    return max(bets)
