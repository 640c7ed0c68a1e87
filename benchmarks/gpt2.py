"""GPT-2 as a stand-in for a strong model: its tokens, and its distributions in a form small enough to cache."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor

import train_gpt as tg

NAME, CONTEXT, STRIDE, END_OF_TEXT = "openai-community/gpt2", 1024, 512, 50256
EXACT, CHOICES = 48, 16  # of a position's largest logits: those computed in float32, and those kept


class GPT2:
    """With its end-of-text token renamed to our BOS."""

    def __init__(self, dtype: torch.dtype = torch.bfloat16) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, model_max_length=1 << 30)
        model = transformers.GPT2Model.from_pretrained(NAME, activation_function="gelu_pytorch_tanh")
        self.model, self.dtype = model.eval().requires_grad_(False), dtype
        self.renamed = np.arange(END_OF_TEXT + 1)
        self.renamed[[tg.BOS, END_OF_TEXT]] = END_OF_TEXT, tg.BOS
        self.pieces = self.tokenizer.convert_ids_to_tokens(self.renamed.tolist())  # a character for each byte
        self.breaks = torch.tensor([i for i, piece in enumerate(self.pieces) if "Ċ" in piece])
        self.head = model.wte.weight[self.renamed]
        self.head -= self.head.mean(0)  # the same distribution from smaller logits, which round less
        self.rough_head = self.head.to(dtype)
        for name, parameter in model.h.named_parameters():
            parameter.data = parameter.data if "ln_" in name else parameter.data.to(dtype)

    def split(self, texts: Sequence[str], size: int) -> tg.Split:
        """The first `size` targets, with white space collapsed as the contest's tokenizer does it."""
        ids = [END_OF_TEXT]
        for text in texts:
            if len(ids) <= size:
                ids += [*self.tokenizer(" ".join(text.split())).input_ids, END_OF_TEXT]
        tokens, sizes = self.renamed[ids[: size + 1]].astype(np.uint16), np.array(list(map(len, self.pieces)))
        sizes[tg.BOS] = 0
        return tg.Split(tokens, sizes[tokens[1:]])

    def states(self, document: np.ndarray) -> Tensor:
        """Final states. Past the first window, each has read at least CONTEXT - STRIDE tokens."""
        ids, parts = torch.from_numpy(self.renamed[document])[None], []
        with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
            for first in range(0, max(1, len(document) - CONTEXT + STRIDE), STRIDE):
                window = self.model(ids[:, first : first + CONTEXT], use_cache=False).last_hidden_state[0]
                parts.append(window[CONTEXT - STRIDE if first else 0 :])
        return torch.cat(parts).half()

    def logits(self, states: Tensor, ids: Tensor) -> Tensor:
        return (self.head[ids] @ states.float()[..., None])[..., 0]

    def summarize(self, states: Tensor) -> dict[str, Tensor]:
        """Each position's log-sum-exp and entropy, [with line breaks, without], and its likeliest tokens."""
        rough = (states.to(self.dtype) @ self.rough_head.T).float()
        best = rough.topk(EXACT).indices
        exact = self.logits(states, best)
        peak = exact.amax(1, keepdim=True)
        logits = rough.scatter_(1, best, exact).sub_(peak)
        weights = logits.exp()
        mass, weighted = (
            torch.stack([terms.sum(1), terms.index_fill(1, self.breaks, 0).sum(1)], 1)
            for terms in (weights, logits * weights)
        )
        choices = best.gather(1, exact.topk(CHOICES).indices)
        return {"log_sum": mass.log() + peak, "entropy": mass.log() - weighted / mass, "choices": choices}

    def cached(self, split: tg.Split, folder: Path) -> dict[str, Tensor]:
        path = folder / f"gpt2_{hashlib.sha256(split.tokens.tobytes() + str(self.dtype).encode()).hexdigest()[:16]}.pt"
        if not path.exists():
            states = torch.cat([self.states(document) for document in np.split(split.tokens[:-1], split.starts[1:])])
            parts = [self.summarize(block) for block in states.split(128)]
            folder.mkdir(parents=True, exist_ok=True)
            torch.save({"states": states, **{key: torch.cat([p[key] for p in parts]) for key in parts[0]}}, path)
        return torch.load(path)
