"""What the mixer and hedge gain on GPT-2, in BPB. The first run takes minutes, to cache GPT-2's states.

"Primed" figures first fill the tables from --train, which stands in for the earlier part of a long split.
"""

import math
from pathlib import Path

import numpy as np
import torch
from common import read_texts, report, text_parser
from gpt2 import GPT2
from torch import Tensor

import train_gpt as tg

HELD_OUT = 400  # the last documents of --train: never primed with, and scored when there is no --val


class CachedModel:
    """What `observe` would keep of GPT-2's distributions, from a few dot products a token."""

    def __init__(self, gpt2: GPT2, split: tg.Split, folder: Path, breaks: bool) -> None:
        self.gpt2, self.split, cache = gpt2, split, gpt2.cached(split, folder)
        self.states, self.banned = cache["states"], gpt2.breaks[:0] if breaks else gpt2.breaks
        self.log_sum, entropy = (cache[name][:, int(not breaks), None] for name in ("log_sum", "entropy"))
        self.target_log_p = self.log_probs(split.tokens[1:, None])
        best, order = self.log_probs(cache["choices"].numpy()).topk(tg.Mixer.CANDIDATES)
        rest = (1 - best.double().exp().sum(1, keepdim=True)).clamp_min(1e-6).float()
        self.observed = torch.cat([cache["choices"].gather(1, order), best, rest.log(), entropy], 1)

    def log_probs(self, tokens: np.ndarray) -> Tensor:
        ids = torch.from_numpy(tokens.astype(np.int64))
        logits = torch.cat(list(map(self.gpt2.logits, self.states.split(256), ids.split(256))))
        return (logits - self.log_sum).masked_fill(torch.isin(ids, self.banned), -80)

    def shortcut_error(self) -> float:
        """The largest gap in ln p or entropy to the mixer's own `observe` on whole float32 distributions."""
        logits = (self.states[:256].float() @ self.gpt2.head.T).index_fill(1, self.banned, -1e4)
        mixer, none = tg.Mixer(setup("stream", 1)), torch.zeros(256, 0)
        gaps = mixer.observe(logits.log_softmax(1), none, none) - self.observed[:256]
        return float(gaps[:, mixer.CANDIDATES :].abs().max())

    def gains(self, earlier: np.ndarray, scope: str = "stream") -> dict[str, float]:
        """After the tables, but no weights, have met the `earlier` tokens."""
        tokens = np.concatenate([earlier[:-1], self.split.tokens])
        tilt, mixer = (kind(setup(scope, len(tokens) - 1)) for kind in (tg.Tilt, tg.Mixer))
        assert isinstance(mixer, tg.Mixer)
        if len(earlier) > 1:
            priming = tg.Span(earlier[:-1], earlier[1:, None])
            tilt.look_up(priming)
            for context in mixer.contexts:
                if context.table and context.kind == "tokens":  # the others need the model's view of the text
                    mixer.consult(context, priming, priming.targets)
        span, target_log_p = tg.Span(tokens[:-1], self.split.tokens[1:, None]), tg.as_doubles(self.target_log_p)
        lookups = tilt.look_up(span)
        gains = tilt.replay(span, lookups, self.log_probs(lookups["queries"]), target_log_p)
        gains |= mixer.replay(span, {}, self.observed, target_log_p)
        return {name: tg.Score.total(gain, self.split).bpb for name, gain in gains.items()}


def setup(scope: str, capacity: int) -> tg.ScorerSetup:
    return tg.ScorerSetup(tg.ScoreSettings(ngram_scope=scope), [], capacity, torch.device("cpu"))


def main() -> None:
    parser = text_parser(__doc__, tokenizer=False)
    parser.add_argument("--val", type=Path, nargs="+", help=f"default, for tuning: the last {HELD_OUT} of --train")
    parser.add_argument("--tokens", type=int, default=173_000)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "parameter-golf")
    parser.add_argument("--float32", action="store_true", help="run GPT-2 in float32, not bfloat16")
    args = parser.parse_args()
    tg.keep_freed_memory()
    gpt2, train = GPT2(torch.float32 if args.float32 else torch.bfloat16), read_texts(args.train)
    split = gpt2.split(read_texts(args.val) if args.val else train[-HELD_OUT:], args.tokens)
    earlier = gpt2.split(train[:-HELD_OUT], 1 << 30).tokens
    model, unbroken = (CachedModel(gpt2, split, args.cache, breaks) for breaks in (True, False))
    primed, unprimed = model.gains(earlier), model.gains(earlier[:0])
    report(
        {
            "tokens": len(model.target_log_p),
            "priming_tokens": len(earlier) - 1,
            "control_bpb": tg.Score.total(-model.target_log_p.numpy(), split).bpb,
            "shortcut_error": model.shortcut_error(),
            **{f"{name}_gain": gain for name, gain in primed.items()},
            "mixer_over_hedge": primed["mixer"] / primed["hedge"] if primed["hedge"] else math.nan,
            "unprimed_hedge_gain": unprimed["hedge"],
            "unprimed_mixer_gain": unprimed["mixer"],
            "document_mixer_gain": model.gains(earlier[:0], "document")["mixer"],
            # The text has no line breaks, which GPT-2 does not know: learning that is no merit of the mixer.
            "control_bpb_without_breaks": tg.Score.total(-unbroken.target_log_p.numpy(), split).bpb,
            "mixer_gain_without_breaks": unbroken.gains(earlier)["mixer"],
        }
    )


if __name__ == "__main__":
    main()
