"""A public language model as a stand-in for a strong one: its tokens, and its distributions in a form fit to cache."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor

import train_gpt as tg

CONTEXT = 1024  # a document is cut to this many positions, its BOS included
EXACT = 48  # of a position's largest logits: those computed in float32
CHOICES = 32  # and those kept, which leaves enough candidates once line breaks are forbidden


class Pretrained:
    """A causal model with a byte-level BPE of at most 65,536 pieces. Its end-of-text token is renamed to our BOS."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name = name
        self.dtype = dtype
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, model_max_length=1 << 30)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        model.eval().requires_grad_(False)
        self.body = model.base_model

        head = model.get_output_embeddings().weight
        end_of_text = self.tokenizer.eos_token_id
        self.renamed = np.arange(len(head))  # a swap, so it maps both ways
        self.renamed[[tg.BOS, end_of_text]] = end_of_text, tg.BOS
        pieces = self.tokenizer.convert_ids_to_tokens(self.renamed.tolist())  # a character for each byte
        self.piece_bytes = np.array([len(piece) for piece in pieces])
        self.piece_bytes[tg.BOS] = 0
        self.breaks = torch.tensor([token for token, piece in enumerate(pieces) if "Ċ" in piece])

        self.head = head[self.renamed]
        self.head -= self.head.mean(0)  # the same distribution from smaller logits, which round less
        self.rough_head = self.head.to(dtype)
        # Only the products are in `dtype`. Embeddings and norms keep the residual stream in float32.
        for module in self.body.modules():
            if isinstance(module, torch.nn.Linear | transformers.Conv1D):
                module.to(dtype)

    def documents(self, texts: Sequence[str]) -> list[np.ndarray]:
        """The tokens of each, after a BOS."""
        encoded = self.tokenizer(list(texts), add_special_tokens=False).input_ids
        return [np.append(tg.BOS, self.renamed[ids]).astype(np.uint16) for ids in encoded]

    def split(self, documents: Sequence[np.ndarray], size: int) -> tg.Split:
        """The first `size` targets of the cut documents."""
        tokens = np.concatenate([*(document[:CONTEXT] for document in documents), [tg.BOS]])
        tokens = tokens[: size + 1].astype(np.uint16)
        return tg.Split(tokens, self.piece_bytes[tokens[1:]])

    def states(self, document: np.ndarray) -> Tensor:
        ids = torch.from_numpy(self.renamed[document])
        with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
            return self.body(ids[None], use_cache=False).last_hidden_state[0].half()

    def logits(self, states: Tensor, ids: Tensor) -> Tensor:
        return (self.head[ids] @ states.float()[..., None])[..., 0]

    def summarize(self, states: Tensor) -> dict[str, Tensor]:
        """Each position's likeliest tokens, and its log-sum-exp and entropy: [with line breaks, without]."""
        logits = (states.to(self.dtype) @ self.rough_head.T).float()
        best = logits.topk(EXACT).indices
        exact = self.logits(states, best)
        peak = exact.amax(1, keepdim=True)
        logits.scatter_(1, best, exact).sub_(peak)
        weights = logits.exp()
        terms = (weights, logits.mul_(weights))
        with_breaks = [term.sum(1) for term in terms]
        without_breaks = [term.index_fill_(1, self.breaks, 0).sum(1) for term in terms]
        mass, weighted = (torch.stack(pair, 1) for pair in zip(with_breaks, without_breaks, strict=True))
        return {
            "choices": best.gather(1, exact.topk(CHOICES).indices),
            "log_sum": mass.log() + peak,
            "entropy": mass.log() - weighted / mass,
        }

    def cached(self, split: tg.Split, folder: Path) -> dict[str, Tensor]:
        """The final states, and their summaries."""
        key = hashlib.sha256(f"{self.name} {self.dtype}".encode() + split.tokens.tobytes()).hexdigest()
        path = folder / f"pretrained_{key[:16]}.pt"
        if not path.exists():
            states = torch.cat([self.states(document) for document in np.split(split.tokens[:-1], split.starts[1:])])
            parts = [self.summarize(block) for block in states.split(128)]
            summaries = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            folder.mkdir(parents=True, exist_ok=True)
            torch.save({"states": states, **summaries}, path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
        return torch.load(path, mmap=True)
