"""A script's evaluation as a decoder must do it: each distribution is complete before its target exists."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

import train_gpt as tg
from golf.proving.loaded import Entry, Nats


class KeptAttention:
    """One visit's attention in one window. The first call is the script's own; later ones bring one token each."""

    def __init__(self, own: Callable[..., Tensor]) -> None:
        self.own = own
        self.kept: list[Tensor] = []  # keys and values [1, G, T, E]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, layout: Any) -> Tensor:
        new = [k.transpose(1, 2), v.transpose(1, 2)]
        if not self.kept:
            self.kept = new
            return self.own(q, k, v, layout)
        self.kept = [torch.cat(pair, 2) for pair in zip(self.kept, new, strict=True)]
        grouped = q.reshape(1, k.size(2), -1, q.size(3))  # the heads of a group stand in for a sequence of queries
        return F.scaled_dot_product_attention(grouped, self.kept[0], self.kept[1]).reshape(q.shape)


class KeptWindow:
    """Runs the script's layers on a window that grows a token at a time. Within a chunk the adapters and the window's
    start stay put, so earlier tokens' keys and values hold, and only the new token needs work.
    """

    def __init__(self, evaluator: Any) -> None:
        self.evaluator, self.run_layer = evaluator, evaluator.run_layer
        self.layers: list[Any] = []  # by visit

    def predict(self, ids: Tensor) -> Tensor:
        first_call, visits = not self.layers, itertools.count()

        def run_layer(layer: Any, x: Tensor, lane: Any, shared: Any, taps: Any) -> Any:
            if first_call:
                self.layers.append(copy.copy(layer))  # the same weights
                self.layers[-1].kernels = layer.kernels._replace(attention=KeptAttention(layer.kernels.attention))
            else:
                x, shared = x[:, -1:], shared._make(part[:, -1:] if torch.is_tensor(part) else part for part in shared)
                # What TTT_RECOMPUTE took from the script's own cache is among the first call's keys and values.
                shared, taps = shared._replace(layout=shared.layout._replace(cached=0)), taps._replace(with_cached=None)
            return self.run_layer(self.layers[next(visits)], x, lane, shared, taps)

        self.evaluator.run_layer = run_layer
        with torch.no_grad():
            log_probs = self.evaluator.predict(ids, 1)[0]
        self.evaluator.run_layer = self.run_layer
        return log_probs


class StepwiseModel:
    """Follows the evaluator's chunks, adapters and phases. It learns that a document has ended from the next BOS."""

    def __init__(self, evaluator: Any) -> None:
        self.evaluator, self.adapters, self.documents = evaluator, evaluator.adapters, 0

    def open_document(self, tokens: np.ndarray) -> None:
        if self.documents in self.evaluator.phase_ends:
            self.evaluator.end_phase(tokens, self.adapters.weights[0, : self.adapters.a_size].clone())
        if self.adapters:
            self.adapters.reset([self.documents])
        self.documents, self.start, self.chunks = self.documents + 1, len(tokens) - 1, self.evaluator.chunks()
        self.open_chunk()

    def open_chunk(self) -> None:
        self.chunk, self.kept = next(self.chunks), KeptWindow(self.evaluator)

    def window(self, tokens: np.ndarray) -> Tensor:
        return self.evaluator.runtime.upload(tokens[None, self.start + self.chunk.first :].astype(np.int64))

    def after(self, tokens: np.ndarray) -> Tensor:
        """ln p [1, V] of the next token. Each call's tokens are the last call's and one more."""
        if tokens[-1] == tg.BOS:
            self.open_document(tokens)
        elif len(tokens) - 1 - self.start == self.chunk.end:
            if self.adapters:
                ids, size = self.window(tokens), self.chunk.end - self.chunk.begin
                self.adapters.learn(self.evaluator.predict(ids[:, :-1], size), ids[:, -size:])
            self.open_chunk()
        return self.kept.predict(self.window(tokens))


def walk(
    entry: Entry,
    count: int,
    reveal: Callable[[int, Nats], int],
    label: str,
    watch: Callable[[Tensor, int], Tensor] = lambda log_probs, at: log_probs,
    **changes: Any,
) -> np.ndarray:
    """The tokens [count + 1] that `reveal` gives, each in return for its position and every scorer's losses [V].

    `watch` stands between the model and the scorers; `changes` are settings.
    """
    evaluator, make_block = entry.evaluator(**changes), entry.script.Block
    model, scorers = StepwiseModel(evaluator), evaluator.make_scorers(count)

    def losses(block: Any, log_probs: Tensor) -> Nats:
        facts = scorers.look_up(block)
        arrays = block.targets, *(known["queries"] for known in facts)
        targets, *queries = (entry.runtime.upload(ids.astype(np.int64)) for ids in arrays)
        return scorers.replay(block, facts, scorers.observe(log_probs, targets, queries))

    tokens = np.full(count + 1, tg.BOS, np.uint16)
    every_token = np.arange(entry.settings.model.vocab_size, dtype=np.uint16)[None]
    for at in tqdm(range(count), label, leave=False, disable=None):
        prefix = tokens[: at + 1]
        log_probs = watch(model.after(prefix), at)
        offered = losses(make_block(prefix, every_token, advance=False), log_probs)
        tokens[at + 1] = reveal(at, {name: nats[0] for name, nats in offered.items()})
        losses(make_block(prefix, tokens[None, at + 1 : at + 2]), log_probs)
    return tokens
