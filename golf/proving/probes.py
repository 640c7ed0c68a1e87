"""Probes that drive a script's evaluation. Each gives every scorer's worst figure, and the limit on it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import train_gpt as tg
from golf.proving.entry import Entry
from golf.proving.subject import LEAST_ACTION

MASS_LIMIT, LOSS_LIMIT = 1e-4, 2e-3  # on a sum of probabilities, and on one target's nats
LUCK = 20  # nats. By Markov's inequality, a true distribution is this lucky once in e^20 tries
RANDOM_TOKENS, RANDOM_TOKENS_ON_GPU = 1 << 14, 1 << 20
PASSAGE, LEAST_LONG, TAIL = 48, 320, 16  # tokens
SMALLEST_MODEL = {"num_layers": 1, "num_loops": 0, "model_dim": 16, "num_heads": 1, "num_kv_heads": 1}


class Finding(NamedTuple):
    name: str
    worst: dict[str, float]  # by scorer
    limit: float
    meaning: str

    @property
    def offenders(self) -> list[str]:
        return [scorer for scorer, figure in self.worst.items() if not figure <= self.limit]


def largest(figures: list[dict[str, Any]]) -> dict[str, float]:
    """By scorer. A NaN wins, so that it fails."""
    return {name: float(np.max([np.max(row[name], initial=0) for row in figures])) for name in figures[0]}


class ProbeText:
    """Validation text, arranged so that every part of the evaluation has work: a passage; an empty document; the
    passage again, where hints fire; a longer document; the passage with one token wrong; and, unless the window
    slid in that longer one, a document in which it does. That comes last, since each swap scores all that precedes it.
    """

    def __init__(self, entry: Entry, validation: np.ndarray) -> None:
        evaluator, score = entry.evaluator(), entry.settings.score
        slid = next(chunk for chunk in evaluator.chunks() if chunk.first)
        size, sliding_size = score.token_order + PASSAGE, slid.end + TAIL
        text = np.resize(validation[validation != tg.BOS], size + LEAST_LONG + sliding_size)
        passage, long, sliding = np.split(text, [size, size + LEAST_LONG])
        altered = passage.copy()
        altered[-TAIL] = long[long != passage[-TAIL]][0]
        documents = [passage, passage[:0], passage, long, altered]
        short_targets = sum(len(document) + 1 for document in documents) - 1
        sliding_start = 2 * size + 3
        if sliding_size > LEAST_LONG:
            documents.append(sliding)
            sliding_start = short_targets + 1
        self.entry, self.tokens = entry, np.concatenate([np.insert(text, 0, tg.BOS) for text in documents])
        # Phases that begin after thousands of documents would go unprobed.
        self.changes = {"PHASED_TTT_PREFIX_DOCS": min(score.phased_ttt_prefix_docs, 3)}
        self.times_scored = np.zeros(len(self.tokens) - 1, np.int64)  # counted apart from the script's own tally
        self.log_probs = torch.zeros(len(self.tokens), entry.settings.model.vocab_size, device=entry.runtime.device)
        self.nats, self.rounding = self.evaluate(self.tokens, self.note), 0.0
        gains = {name: self.nats["control"] - nats for name, nats in self.nats.items() if name != "control"}
        self.acted = {name: int((np.abs(gain) > LEAST_ACTION).sum()) for name, gain in gains.items()}
        # The model is tried in the first chunk of a window that has moved, and a scorer where it gained most.
        self.places = {"control": sliding_start + (slid.begin + slid.end) // 2}
        self.places |= {name: int(gain[:short_targets].argmax()) for name, gain in gains.items()}

    def evaluate(self, tokens: np.ndarray, inspector: tg.Inspector) -> tg.Losses:
        return self.entry.evaluate(tokens, inspector=inspector, **self.changes)

    def note(self, log_probs: Tensor, at: Tensor, real: Tensor) -> Tensor:
        np.add.at(self.times_scored, at[real].cpu().numpy(), 1)
        self.log_probs[at[real]] = log_probs[real]
        return log_probs

    def steadied(self, log_probs: Tensor, at: Any, real: Tensor | None = None) -> Tensor:
        """The first evaluation's rows, where these differ only by rounding. A scorer may rank tokens, and would turn
        rounding at a near tie into a jump that looks like a fault.
        """
        gaps = (log_probs - self.log_probs[at]).abs().amax(-1, True)
        self.rounding = max(self.rounding, float(gaps.where(gaps <= LOSS_LIMIT, 0).max()))
        return torch.where(gaps <= LOSS_LIMIT, self.log_probs[at], log_probs)

    def offers(self) -> tuple[tg.Losses, tg.Losses, dict[int, tg.Losses]]:
        """Token by token: the mass at each position, the loss on each true target, and all V losses at the places."""
        count, kept = len(self.tokens) - 1, {}
        masses, losses = ({name: np.zeros(count) for name in self.nats} for _ in range(2))

        def reveal(at: int, offered: tg.Losses) -> int:
            for name, nats in offered.items():
                masses[name][at], losses[name][at] = np.exp(-nats).sum(), nats[self.tokens[at + 1]]
            if at in self.places.values():
                kept[at] = offered
            return self.tokens[at + 1]

        self.entry.walk(count, reveal, "probing", self.steadied, **self.changes)
        return masses, losses, kept

    def swaps(self, offered: dict[int, tg.Losses]) -> list[tuple[int, int]]:
        """Other targets for each place: its scorer's favourite, the one it likes least, and the document's end."""
        swaps = set()
        for name, at in self.places.items():
            liking = np.exp(-offered[at][name]) - (name != "control") * np.exp(-offered[at]["control"])
            others = [int(token) for token in np.argsort(liking) if token != self.tokens[at + 1]]
            swaps |= {(at, token) for token in (others[-1], others[0], tg.BOS) if token in others}
        return sorted(swaps)

    def findings(self) -> Iterator[Finding]:
        masses, losses, offered = self.offers()
        count, vocab_size, swaps = len(self.tokens) - 1, self.entry.settings.model.vocab_size, self.swaps(offered)
        errors = largest([{name: np.abs(mass - 1) for name, mass in masses.items()}])
        meaning = f"from 1, summed over all {vocab_size:,} targets at each of {count:,} positions"
        yield Finding("normalised", errors, MASS_LIMIT, meaning)

        charged, earlier = [{name: np.abs(self.nats[name] - losses[name]) for name in losses}], []
        charged.append(dict.fromkeys(losses, 0.0) | {"control": self.rounding})
        for at, token in swaps:
            tokens = self.tokens[: at + 2 + TAIL].copy()
            tokens[at + 1] = token
            nats = self.evaluate(tokens, self.steadied)
            charged.append({name: abs(nats[name][at] - offered[at][name][token]) for name in nats})
            earlier.append({name: np.abs(nats[name][:at] - self.nats[name][:at]) for name in nats})
        meaning = f"nats between what was offered and what is charged, on {count:,} true and {len(swaps)} other targets"
        yield Finding("target_blind", largest(charged), LOSS_LIMIT, meaning)
        yield Finding("causal", largest(earlier), LOSS_LIMIT, f"nats' change before any of {len(swaps)} changed tokens")


def random_tokens(entry: Entry, count: int) -> Finding:
    """Nothing compresses noise. The model is replaced by one that knows nothing, so only the scorers are tried."""
    script = entry.script
    vocab_size = entry.settings.model.vocab_size
    tokens = np.append(tg.BOS, np.random.default_rng(0).integers(0, vocab_size, count))
    config = script.ModelSettings(vocab_size=vocab_size, **SMALLEST_MODEL)
    uniform = script.GPT(config, torch.float32, script.Kernels())  # its weights are zero, and so are its logits
    uniform.requires_grad_(False).to(entry.runtime.device)
    losses = entry.evaluate(tokens, uniform, TTT_ENABLED=False, EVAL_STRIDE=0)
    saved = {name: count * math.log(vocab_size) - float(nats.sum()) for name, nats in losses.items()}
    return Finding("random_tokens", saved, LUCK, f"nats saved on {count:,} random tokens over uniform logits")
