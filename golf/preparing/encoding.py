"""Encode documents into shards, on any number of workers, with the same result."""

import collections
import contextlib
import hashlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from golf.preparing import DataError
from golf.preparing.dataset import ShardWriter
from golf.preparing.tokenizer import Encoded, Tokenizer

BATCH_CHARACTERS = 250_000
worker_tokenizer: Tokenizer  # set in each worker process


def start_worker(model: bytes) -> None:
    global worker_tokenizer
    worker_tokenizer = Tokenizer(model)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def encode_batch(texts: list[str], validation: bool, tokenizer: Tokenizer | None = None) -> list[Encoded]:
    tokenizer = tokenizer or worker_tokenizer
    return list(map(tokenizer.encode_validation if validation else tokenizer.encode_training, texts))


def batched(texts: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text) + 100  # empty documents take memory too
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def encode_all(texts: Iterable[str], tokenizer: Tokenizer, validation: bool, workers: int) -> Iterator[list[Encoded]]:
    """Batches in the order of the texts, reading only a few ahead."""
    if workers == 1:
        for batch in batched(texts):
            yield encode_batch(batch, validation, tokenizer)
        return
    pending: collections.deque[Future[list[Encoded]]] = collections.deque()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), start_worker, (tokenizer.model,)) as pool:
        for batch in batched(texts):
            pending.append(pool.submit(encode_batch, batch, validation))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def write_validation(
    folder: Path, texts: Iterable[str], tokenizer: Tokenizer, workers: int, shard_size: int
) -> dict[str, Any]:
    """Write the shards and their sidecars. Return their counts, and the hash of the text that they decode to."""
    counts = dict.fromkeys(("documents", "tokens", "not_round_tripping", *["bytes"] * tokenizer.uses_caseops), 0)
    text_digest = hashlib.sha256()
    with (
        contextlib.closing(ShardWriter(folder, "val", shard_size)) as shards,
        contextlib.closing(ShardWriter(folder, "val_bytes", shard_size)) as sidecars,
    ):
        for document in itertools.chain.from_iterable(encode_all(texts, tokenizer, True, workers)):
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
        for batch in encode_all(texts, tokenizer, False, workers):
            documents = [document.tokens for document in batch]
            originals = list(itertools.compress(documents, are_original(documents)))
            for tokens in originals:
                shards.write(tokens)
            kept += len(originals)
            dropped += len(documents) - len(originals)
    if shards.written == kept:
        raise DataError(f"No training text is left ({dropped} documents copy validation text). Add documents.")
    return {"documents": kept, "tokens": shards.written, "dropped_as_validation": dropped}
