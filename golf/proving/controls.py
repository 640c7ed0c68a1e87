"""Negative controls: three published scorers that are INVALID. Their gains are phantoms, and the audit must say so.

They join a run's evaluation as extra scorers. docs/validity.md explains each.
"""

import collections
import functools
import math
import re
import string
from typing import Any

import numpy as np
import torch
from torch import Tensor

import train_gpt as tg
from golf.proving import probes, release_0_2
from golf.proving.entry import Entry
from golf.proving.subject import Subject
from golf.scorers.ppm import PPM, TokenTrie
from golf.tables import text_table

TOKENS_A_BUCKET = 2  # by the end of the text, as in the entry's tables


class GatedHints(tg.Scorer):
    """The tilt of #2050. The fault: whether the target starts a word decides which source may give the hint."""

    NEITHER, CONTINUES, STARTS = range(3)  # kinds of target
    WORD_BOOST = 0.75

    def __init__(self, setup: tg.ScorerSetup) -> None:
        self.score, self.spellings = setup.score, setup.spellings
        starts = np.array([spelling.startswith(b" ") for spelling in setup.spellings])
        self.kinds = np.where(starts, self.STARTS, self.CONTINUES)
        self.kinds[tg.BOS] = self.NEITHER
        self.followers: dict[Any, collections.Counter[int]] = collections.defaultdict(collections.Counter)
        self.words: list[str] = []
        self.open_word: tuple[int, ...] = ()

    def last_words(self) -> list[str]:
        text = b"".join(self.spellings[token] for token in self.open_word).decode(errors="replace")
        word = re.sub("[\ue001-\ue004]", "", text).lower().strip(string.punctuation + " ")
        return [*self.words, *filter(None, [word])][1 - self.score.word_order :]

    def offer(self, context: Any, threshold: float, boost: float) -> list[tuple[float, int, float]]:
        """The hint's worth, token and boost, if the context has one."""
        if not (followers := self.followers.get(context)):
            return []
        token, count = followers.most_common(1)[0]
        share = count / followers.total()
        return [(share * boost - math.log1p(share * math.expm1(boost)), token, boost)] * (share >= threshold)

    def look_up(self, span: tg.Span) -> tg.Lookups:
        score, size = self.score, len(span.targets)
        hints, boosts = np.zeros((size, 3), np.uint16), np.zeros((size, 3))  # for each kind of target
        for i, at in enumerate(range(span.begin, len(span.tokens))):
            recent, words = span.tokens[max(0, at + 2 - score.token_order) : at + 1].tobytes(), self.last_words()
            gated = {self.CONTINUES: (self.open_word, score.within_tau), self.STARTS: (" ".join(words), score.word_tau)}
            for kind in range(3):
                offers = self.offer(recent, score.token_threshold, score.token_boost)
                offers += self.offer(*gated[kind], self.WORD_BOOST) if kind in gated else []
                if offers:
                    _, hints[i, kind], boost = max(offers)
                    agreed = len(offers) == 2 and offers[0][1] == offers[1][1]
                    boosts[i, kind] = boost + score.agree_add_boost * agreed
            if span.advance:
                token = int(span.targets[i, 0])
                kind = self.kinds[token]
                self.followers[recent][token] += 1
                if kind in gated and gated[kind][0]:
                    self.followers[gated[kind][0]][token] += 1
                if kind == self.CONTINUES:
                    self.open_word += (token,)
                else:
                    self.words, self.open_word = (words, (token,)) if kind == self.STARTS else ([], ())
        return {"queries": hints, "boosts": boosts}

    def replay(self, span: tg.Span, lookups: tg.Lookups, observed: Tensor, target_log_p: np.ndarray) -> tg.Losses:
        by_kind = lookups["queries"], lookups["boosts"], tg.as_doubles(observed)
        hints, boosts, log_p = (np.take_along_axis(x, self.kinds[span.targets], 1) for x in by_kind)  # the fault
        return {"gated_hints": (span.targets == hints) * boosts - np.log1p(np.exp(log_p) * np.expm1(boosts))}


class HashedCounts(tg.Scorer):
    """The cache of #909. The fault: count(context, target) and count(context) come from separately hashed tables,
    so that any target finds a count in its bucket, and the ratios add up to far more than 1.
    """

    def __init__(self, setup: tg.ScorerSetup, buckets: int) -> None:
        self.score, self.lengths = setup.score, range(setup.score.ngram_min_order - 1, setup.score.ngram_order)
        self.contexts, self.pairs = np.zeros((2, len(self.lengths), buckets))

    def bucket(self, keys: np.ndarray) -> np.ndarray:
        return ((keys * tg.HASH_MULTIPLIER) >> np.uint64(32)).astype(np.int64) % self.pairs.shape[1]

    def look_up(self, span: tg.Span) -> tg.Lookups:
        keys = np.stack([tg.ngram_keys(span.tokens, span.begin, length) for length in self.lengths], 1)
        contexts, orders = self.bucket(keys), np.arange(len(self.lengths))
        pairs = self.bucket(keys[..., None] ^ (span.targets[:, None].astype(np.uint64) + 1) * tg.HASH_MULTIPLIER)
        orders_used, shares = np.full(len(keys), -1), np.zeros(span.targets.shape)
        for i in range(len(keys)):
            seen = self.contexts[orders, contexts[i]]
            if (seen >= 2).any():
                depth = orders_used[i] = orders[seen >= 2][-1]
                shares[i] = np.minimum(self.pairs[depth, pairs[i, depth]] / seen[depth], 1)  # the fault
            if span.advance:
                self.contexts[orders, contexts[i]] += keys[i] != 0
                self.pairs[orders, pairs[i, :, 0]] += keys[i] != 0
        return {"orders_used": orders_used[:, None], "shares": shares}

    def observe(self, log_probs: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        return -(log_probs.exp() * log_probs).sum(1, keepdim=True)  # the entropy

    def replay(self, span: tg.Span, lookups: tg.Lookups, observed: Tensor, target_log_p: np.ndarray) -> tg.Losses:
        doubt = 1 / (1 + np.exp(-2 * (tg.as_doubles(observed) - 3 + 0.25 * lookups["orders_used"])))
        alpha = (lookups["orders_used"] >= 0) * (self.score.ngram_ent_base + self.score.ngram_ent_range * doubt)
        return {"hashed_counts": np.log1p(alpha * (lookups["shares"] * np.exp(-target_log_p) - 1))}


class ByteSpreading(PPM):
    """The mixture of #1854. The fault: each of a token's n bytes is given p^(1/n), which is no distribution over
    bytes and depends on the token still to come, and that is what PPM's chances are mixed with.
    """

    def __init__(self, setup: tg.ScorerSetup) -> None:
        super().__init__(setup)
        # With all 256 bytes as every node's children, the valid scorer's tables give PPM's own chance of each byte.
        nodes: dict[bytes, int] = {}
        paths = [
            [256 * nodes.setdefault(s[:at], len(nodes)) + byte for at, byte in enumerate(s)] for s in setup.spellings
        ]
        edges = np.arange(256 * len(nodes))
        forks = (edges % 256).astype(np.int32), edges // 256, 256 * np.arange(len(nodes) + 1)
        self.trie = TokenTrie(self.trie.spellings, tg.pad_rows(paths, -1), *forks)
        self.paths, self.limit = torch.from_numpy(self.trie.edges), setup.capacity

    def observe(self, log_probs: Tensor, targets: Tensor, queries: Tensor) -> Tensor:
        return log_probs[:, :0]

    def replay(self, span: tg.Span, lookups: tg.Lookups, observed: Tensor, target_log_p: np.ndarray) -> tg.Losses:
        is_byte = self.trie.spellings[span.targets] >= 0
        spread = np.exp(target_log_p / is_byte.sum(-1).clip(1))[..., None]  # the fault
        weight = np.where(lookups["confident"], self.score.ppm_lambda_lo, self.score.ppm_lambda_hi)
        mixed = np.where(is_byte, weight * spread + (1 - weight) * lookups["shares"], 1)
        return {"byte_spreading": np.where(is_byte.any(-1), np.log(mixed.prod(-1)) - target_log_p, 0)}


def demonstrate(subject: Subject, tokens: int) -> int:
    """Print each control's phantom gain and the probes that catch it. The status is 1 if one gets through."""
    if not subject.dataset.tokenizer:
        raise tg.UserError("The controls need the tokenizer. Name its .model file with --tokenizer.")
    entry, split = subject.entry(only="control"), subject.scored.head(0, tokens)
    if release_0_2.wrote(entry.script):  # the controls show what the probes catch, which any script can serve for
        entry = Entry(tg, subject.run.artifact(), entry.variables, entry.spellings)
    if not split.target_bytes.any():
        raise tg.UserError(f"The first {tokens} targets hold no text. Raise --tokens.")
    overloaded = functools.partial(HashedCounts, buckets=max(1, len(split.target_bytes) // TOKENS_A_BUCKET))
    entry.extra_scorers = {"gated_hints": GatedHints, "hashed_counts": overloaded, "byte_spreading": ByteSpreading}
    bpbs = {name: tg.Score.total(nats, split).bpb for name, nats in entry.evaluate(split.tokens).items()}
    text = probes.ProbeText(entry, subject.whole.tokens)
    findings = [*text.findings(), probes.random_tokens(entry, probes.RANDOM_TOKENS)]
    caught = {name: [finding.name for finding in findings if name in finding.offenders] for name in bpbs}
    rows = [["scorer", "BPB", "gain", *(finding.name for finding in findings), "caught by"]]
    for name, bpb in bpbs.items():
        figures = (f"{finding.worst[name]:.3g}" for finding in findings)
        rows.append([name, f"{bpb:.5f}", f"{bpbs['control'] - bpb:+.5f}", *figures, ", ".join(caught[name]) or "-"])
    rows.append(["limit", "", "", *(f"{finding.limit:g}" for finding in findings), ""])
    print(f"On the first {len(split.target_bytes):,} validation targets:\n\n{text_table(rows)}\n")
    print("\n".join(f"{finding.name}: {finding.meaning}" for finding in findings))
    wrong = [name for name in bpbs if bool(caught[name]) != (name in entry.extra_scorers)]
    print(
        f"\nThe audit FAILED to clear control and catch the rest: {', '.join(wrong)}."
        if wrong
        else "\nAll three were caught."
    )
    return 1 if wrong else 0
