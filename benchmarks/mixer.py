"""What the mixer and hedge gain on a public model, in BPB. The first run takes minutes, to cache the model's states.

"Primed" figures first fill the tables from other documents of --train, which stand in for the earlier part of a long
split. A real run never primes.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import read_texts, report, text_parser
from pretrained import CONTEXT, Pretrained
from proxy import CACHE
from torch import Tensor

import train_gpt as tg
from golf.reporting.intervals import ratio_interval

PRIMING_TOKENS = 4_000_000


class CachedModel:
    """What `observe` would keep of the model's distributions, from a few dot products a token."""

    def __init__(self, model: Pretrained, split: tg.Split, folder: Path, breaks: bool = True) -> None:
        """Without `breaks`, the model is forbidden every token that holds a line break."""
        cache = model.cached(split, folder)
        column = 0 if breaks else 1
        self.model = model
        self.split = split
        self.states = cache["states"]
        self.banned = model.breaks[:0] if breaks else model.breaks
        self.log_sum = cache["log_sum"][:, column, None]
        self.target_log_p = self.log_probs(split.tokens[1:, None])
        best, order = self.log_probs(cache["choices"].numpy()).topk(tg.Mixer.CANDIDATES)
        rest = (1 - best.double().exp().sum(1, keepdim=True)).clamp_min(1e-6).float()
        entropy = cache["entropy"][:, column, None]
        self.observed = torch.cat([cache["choices"].gather(1, order), best, rest.log(), entropy], 1)

    def log_probs(self, tokens: np.ndarray) -> Tensor:
        ids = torch.from_numpy(tokens.astype(np.int64))
        logits = torch.cat(list(map(self.model.logits, self.states.split(64), ids.split(64))))
        return (logits - self.log_sum).masked_fill(torch.isin(ids, self.banned), -80)

    def bpb(self) -> float:
        return tg.Score.total(-self.target_log_p.numpy(), self.split).bpb

    def shortcut_error(self) -> float:
        """The largest gap in ln p or entropy to the mixer's own `observe` on whole float32 distributions."""
        logits = (self.states[:256].float() @ self.model.head.T).index_fill(1, self.banned, -1e4)
        mixer = tg.Mixer(setup("stream", 1))
        none = torch.zeros(256, 0)
        gaps = mixer.observe(logits.log_softmax(1), none, none) - self.observed[:256]
        return float(gaps[:, mixer.CANDIDATES :].abs().max())

    def span_after(self, earlier: np.ndarray) -> tg.Span:
        return tg.Span(np.concatenate([earlier, self.split.tokens[:-1]]), self.split.tokens[1:, None])

    def hedge_gains(self, earlier: np.ndarray) -> np.ndarray:
        span = self.span_after(earlier)
        tilt = tg.Tilt(setup("stream", len(span.tokens)))
        if len(earlier):
            tilt.look_up(priming_span(earlier))
        lookups = tilt.look_up(span)
        return tilt.replay(span, lookups, self.log_probs(lookups["queries"]), tg.as_doubles(self.target_log_p))["hedge"]

    def mixer_gains(self, earlier: np.ndarray, scope: str = "stream") -> np.ndarray:
        """After the tables, but no weights, have met the `earlier` tokens."""
        span = self.span_after(earlier)
        mixer = tg.Mixer(setup(scope, len(span.tokens)))
        for context in mixer.contexts:
            if context.table and len(earlier):
                priming = priming_span(earlier)
                mixer.consult(context, priming, priming.targets)
        return mixer.replay(span, {}, self.observed, tg.as_doubles(self.target_log_p))["mixer"]

    def figures(self, name: str, gains: np.ndarray) -> dict[str, Any]:
        """A cut document ends in a BOS that no model expects. Learning that is no merit, so it earns nothing here."""
        at_cut = tg.distances_from_bos(self.split.tokens[:-1], 0) == CONTEXT - 1
        bits = np.where(at_cut, 0, gains[:, 0]) / math.log(2)
        sizes = self.split.target_bytes
        by_document = (np.add.reduceat(column, self.split.starts) for column in (bits, sizes))
        last_quarter = slice(len(bits) * 3 // 4, None)
        return {
            f"{name}_gain": bits.sum() / sizes.sum(),
            f"{name}_interval": [round(bound, 5) for bound in ratio_interval(*by_document)],
            f"{name}_last_quarter": bits[last_quarter].sum() / sizes[last_quarter].sum(),
        }


def setup(scope: str, capacity: int) -> tg.ScorerSetup:
    return tg.ScorerSetup(tg.ScoreSettings(ngram_scope=scope), [], capacity, torch.device("cpu"))


def priming_span(earlier: np.ndarray) -> tg.Span:
    return tg.Span(earlier, np.append(earlier[1:], tg.BOS).astype(np.uint16)[:, None])


def main() -> None:
    parser = text_parser(__doc__, tokenizer=False)
    parser.add_argument("--val", type=Path, nargs="+", help="text to score; by default, for tuning, --train")
    parser.add_argument("--tokens", type=int, default=250_000, help="to score, from the start of that text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the Hub, or a folder")
    parser.add_argument("--cache", type=Path, default=CACHE)
    parser.add_argument("--float32", action="store_true", help="run the model in float32, not bfloat16")
    args = parser.parse_args()
    tg.keep_freed_memory()
    pretrained = Pretrained(args.model, torch.float32 if args.float32 else torch.bfloat16)
    train = pretrained.documents(read_texts(args.train))
    split = pretrained.split(pretrained.documents(read_texts(args.val)) if args.val else train, args.tokens)
    unscored = train if args.val else train[len(split.starts) :]
    if not unscored:
        parser.error("--tokens leaves no document of --train to prime with. Lower it, or name --val.")
    earlier = np.concatenate(unscored)[:PRIMING_TOKENS]
    nothing = earlier[:0]

    model = CachedModel(pretrained, split, args.cache)
    figures = {
        "model": args.model,
        "tokens": len(split.target_bytes),
        "priming_tokens": len(earlier),
        "control_bpb": model.bpb(),
        "shortcut_error": model.shortcut_error(),
        **model.figures("mixer", model.mixer_gains(nothing)),
        **model.figures("primed_mixer", model.mixer_gains(earlier)),
        **model.figures("document_mixer", model.mixer_gains(nothing, "document")),
        **model.figures("hedge", model.hedge_gains(nothing)),
        **model.figures("primed_hedge", model.hedge_gains(earlier)),
    }
    if not np.isin(split.tokens, pretrained.breaks).any():
        # The contest's text has no line breaks, which this model does not know. Learning that is no merit either.
        model = CachedModel(pretrained, split, args.cache, breaks=False)
        figures["no_breaks_control_bpb"] = model.bpb()
        figures |= model.figures("no_breaks_mixer", model.mixer_gains(nothing))
        figures |= model.figures("no_breaks_primed_mixer", model.mixer_gains(earlier))
    report(figures)


if __name__ == "__main__":
    main()
