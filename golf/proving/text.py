"""From tokens back to the text that they stand for."""

import json
from typing import Any

import numpy as np

from golf.preparing import caseops
from train_gpt import BOS

BATCH_DOCUMENTS = 1024


def decode_documents(tokenizer: Any, tokens: np.ndarray) -> list[str]:
    """With CaseOps undone. A BOS at the very end starts no document."""
    documents = np.split(tokens, np.flatnonzero(tokens[:-1] == BOS)[1:])
    texts: list[str] = []
    for start in range(0, len(documents), BATCH_DOCUMENTS):
        texts += tokenizer.decode([document.tolist() for document in documents[start : start + BATCH_DOCUMENTS]])
    if caseops.has_markers(tokenizer):
        return [caseops.decode(text) for text in texts]
    return [text.replace(caseops.SPACE_MARK, " ") for text in texts]  # one that was spelt in bytes


def text_bytes(texts: list[str]) -> np.ndarray:
    return np.array([len(text.encode()) for text in texts])


def as_json_lines(texts: list[str]) -> bytes:
    """In the form that prepare_caseops_data.py reads."""
    return "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts).encode()


def from_json_lines(content: bytes) -> list[str]:
    return [json.loads(line)["text"] for line in content.splitlines()]
