"""The reader of the scripts that release 0.2.0 counted, and so of its proofs.

Such a script has no stepwise interface and no inspector, so this file supplies them by replacing its methods. A proof
decodes only if every probability has the bits that it was coded with: change no arithmetic here.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import train_gpt as tg
from golf.proving.entry import WITHOUT_MODEL, Entry, load_script


def wrote(script: Any) -> bool:
    return not hasattr(script, "StepwiseScorer")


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


class Evaluator:
    """What Entry asks of a script's Evaluator."""

    def __init__(self, script: Any, evaluator: Any, inspector: tg.Inspector | None) -> None:
        self.script = script
        self.evaluator = evaluator
        self.inspector: tg.Inspector = inspector or (lambda log_probs, positions, real: log_probs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.evaluator, name)

    def score_span(self, scorers: Any, span: tg.Span, log_probs: Tensor) -> tg.Losses:
        block = self.script.Block(*span)
        lookups = scorers.look_up(block)
        arrays = (span.targets, *(found["queries"] for found in lookups))
        ids, *queries = (self.runtime.upload(array.astype(np.int64)) for array in arrays)
        return scorers.replay(block, lookups, scorers.observe(log_probs, ids, queries))

    def evaluate(self, split: Any) -> tg.Losses:
        run_model = self.evaluator.run_model

        def inspected(split: Any, record: Any, clock: Any) -> None:
            keep = record.keep
            record.keep = lambda log_probs, at, real: keep(self.inspector(log_probs, at, real), at, real)
            run_model(split, record, clock)

        self.evaluator.run_model = inspected
        return self.evaluator.nats(split)

    def stepwise(self, capacity: int) -> "StepwiseScorer":
        return StepwiseScorer(self, capacity)


class StepwiseScorer:
    def __init__(self, owner: Evaluator, capacity: int) -> None:
        self.owner = owner
        self.model = StepwiseModel(owner.evaluator)
        self.scorers = owner.evaluator.make_scorers(capacity)
        self.tokens = np.full(capacity + 1, tg.BOS, np.uint16)
        self.position = 0

    def losses(self, targets: np.ndarray, advance: bool) -> tg.Losses:
        span = tg.Span(self.tokens[: self.position + 1], targets, advance)
        return self.owner.score_span(self.scorers, span, self.log_probs)

    def offer(self) -> tg.Losses:
        log_probs = self.model.after(self.tokens[: self.position + 1])
        position = torch.full((1,), self.position, device=log_probs.device)
        self.log_probs = self.owner.inspector(log_probs, position, torch.ones_like(position, dtype=torch.bool))
        every_token = np.arange(log_probs.size(1), dtype=np.uint16)[None]
        return {name: losses[0] for name, losses in self.losses(every_token, advance=False).items()}

    def reveal(self, token: int) -> None:
        self.tokens[self.position + 1] = token
        self.losses(np.array([[token]], np.uint16), advance=True)
        self.position += 1


class OldEntry(Entry):
    def __init__(self, code: bytes, artifact: bytes, variables: Mapping[str, Any], spellings: Sequence[bytes]) -> None:
        script = load_script(code)

        def decode_artifact(content: bytes) -> tuple[Any, Any, Any]:
            card, arrays = script.unpack_artifact(content)
            return card, arrays, script.dequantize(arrays)

        script.decode_artifact = decode_artifact
        super().__init__(code, artifact, variables, spellings)

    def reads_spellings(self) -> bool:
        return self.settings.score.reads_spellings

    def evaluator(self, model: Any = None, inspector: tg.Inspector | None = None, **changes: Any) -> Evaluator:
        settings = self.script.make_settings(self.variables | changes)
        arguments = (model or self.model, self.metadata.looped, settings, self.runtime, self.spellings)
        return Evaluator(self.script, self.script.Evaluator(*arguments), inspector)

    def span_scorer(self, capacity: int) -> Callable[[tg.Span, Tensor], tg.Losses]:
        evaluator = self.evaluator()
        return functools.partial(evaluator.score_span, evaluator.make_scorers(capacity))

    def reader(self, evaluator: Any, document: int) -> Any:
        adapters = evaluator.adapters
        if adapters:
            adapters.reset([document])
        return SimpleNamespace(predict=evaluator.predict, learn=adapters and adapters.learn)

    def end_phase(self, evaluator: Any, tokens: np.ndarray) -> None:
        evaluator.end_phase(tokens, evaluator.adapters.weights[0, : evaluator.adapters.a_size].clone())

    def run_without_model(
        self, tokens: np.ndarray, inspector: tg.Inspector, tokenizer_path: str, scratch: Path
    ) -> tuple[tg.Losses, Path | None]:
        """Only its evaluator can be given other distributions, so it writes no folder."""
        return self.evaluate(tokens, self.idle_model(), inspector, **WITHOUT_MODEL), None
