"""Hand batches to processes that hold tokenizers, and take the results in order."""

import collections
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, TypeVar

from golf.preparing.tokenizer import Tokenizer

Result = TypeVar("Result")
worker_tokenizers: list[Tokenizer] = []  # filled in each worker process


def start_worker(models: Sequence[bytes]) -> None:
    worker_tokenizers.extend(map(Tokenizer, models))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def work(function: Callable[..., Result], batch: Any) -> Result:
    return function(batch, *worker_tokenizers)


def map_in_order(
    function: Callable[..., Result], batches: Iterable[Any], tokenizers: Sequence[Tokenizer], workers: int
) -> Iterator[Result]:
    """`function(batch, *tokenizers)` for each batch, reading only a few ahead."""
    if workers == 1:
        for batch in batches:
            yield function(batch, *tokenizers)
        return
    pending: collections.deque[Future[Result]] = collections.deque()
    models = [tokenizer.model for tokenizer in tokenizers]
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), start_worker, (models,)) as pool:
        for batch in batches:
            pending.append(pool.submit(work, function, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
