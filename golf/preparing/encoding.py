"""Encode documents into shards, on any number of workers, with the same result."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from golf.preparing import DataError
from golf.preparing.dataset import ShardWriter
from golf.preparing.tokenizer import Encoded, Tokenizer
from golf.preparing.workers import map_in_order

BATCH_CHARACTERS = 250_000


def encode_training(texts: list[str], tokenizer: Tokenizer) -> list[Encoded]:
    return list(map(tokenizer.encode_training, texts))


def encode_validation(texts: list[str], tokenizer: Tokenizer) -> list[Encoded]:
    return list(map(tokenizer.encode_validation, texts))


def batched(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text) + 100  # empty documents take memory too
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def write_validation(
    folder: Path, texts: Iterable[str], tokenizer: Tokenizer, workers: int, shard_size: int
) -> dict[str, Any]:
    batches = map_in_order(encode_validation, batched(texts), [tokenizer], workers)
    return store_validation(folder, itertools.chain.from_iterable(batches), tokenizer.uses_caseops, shard_size)


def store_validation(folder: Path, documents: Iterable[Encoded], has_sizes: bool, shard_size: int) -> dict[str, Any]:
    """Write the shards and their sidecars. Return their counts, and the hash of the text that they decode to."""
    counts = dict.fromkeys(("documents", "tokens", "not_round_tripping", *["bytes"] * has_sizes), 0)
    text_digest = hashlib.sha256()
    with (
        contextlib.closing(ShardWriter(folder, "val", shard_size)) as shards,
        contextlib.closing(ShardWriter(folder, "val_bytes", shard_size)) as sidecars,
    ):
        for document in documents:
            shards.write(document.tokens)
            text_digest.update(document.text_sha256)
            counts["documents"] += 1
            counts["not_round_tripping"] += not document.round_trips
            if document.sizes is not None:
                sidecars.write(document.sizes)
                counts["bytes"] += int(document.sizes.sum())
    if shards.written == counts["documents"]:
        raise DataError("The validation documents hold no text. Check --val or --val-docs.")
    return counts | {"tokens": shards.written, "text_sha256": text_digest.hexdigest()}


def write_training(
    folder: Path,
    texts: Iterable[str],
    tokenizer: Tokenizer,
    workers: int,
    shard_size: int,
    are_original: Callable[[Sequence[np.ndarray]], list[bool]],
) -> dict[str, int]:
    """Write the shards, without the documents that copy validation text."""
    kept = dropped = 0
    with contextlib.closing(ShardWriter(folder, "train", shard_size)) as shards:
        for batch in map_in_order(encode_training, batched(texts), [tokenizer], workers):
            documents = [document.tokens for document in batch]
            originals = list(itertools.compress(documents, are_original(documents)))
            for tokens in originals:
                shards.write(tokens)
            kept += len(originals)
            dropped += len(documents) - len(originals)
    if shards.written == kept:
        raise DataError(f"No training text is left ({dropped} documents copy validation text). Add documents.")
    return {"documents": kept, "tokens": shards.written, "dropped_as_validation": dropped}
