"""Compile Triton kernels to sm_90 machine code: Inductor's in a worker process, and train_gpt.py's own here."""

import logging
import multiprocessing
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._inductor.codecache import PyCodeCache
from torch._subclasses.fake_tensor import unset_fake_temporarily

from check_cuda.h100 import SHARED_MEMORY_BYTES
from check_cuda.meta import META

OUR_OPERATORS = "golf"  # the namespace of the custom operators that launch train_gpt.py's kernels
COMMON_NAME = "triton_kernel"


def cause(error: BaseException) -> str:
    """Triton quotes the source first, and gives the reason last."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {' '.join(line.strip() for line in lines[-3:])}"


def check_fits(shared_bytes: int) -> None:
    """Triton itself notices this only when it loads the kernel onto a card."""
    if shared_bytes > SHARED_MEMORY_BYTES:
        raise MemoryError(f"it needs {shared_bytes} bytes of shared memory, and an H100 has {SHARED_MEMORY_BYTES}")


def compile_generated(source: str) -> str:
    """Why one of Inductor's kernels does not compile, or "". Runs in a worker."""
    logging.disable()  # or Inductor would log the whole source beside our one line
    try:
        tuner = getattr(PyCodeCache.load(source), COMMON_NAME)
        # A GPU would time several block sizes. They share the source, so the first stands for all.
        binary = tuner._precompile_config(tuner.configs[0]).kernel
        check_fits(binary.shared if hasattr(binary, "shared") else binary.metadata.shared)
    except Exception as error:
        return cause(error)
    return ""


def example(node: fx.Node) -> Any:
    """A node's value as a meta tensor, at the sizes that it was traced with."""

    def hint(size: Any) -> Any:
        return size.node.hint if isinstance(size, torch.SymInt) else size

    x = node.meta["val"]
    if not isinstance(x, Tensor):
        return hint(x)
    return torch.empty_strided(list(map(hint, x.shape)), list(map(hint, x.stride())), dtype=x.dtype, device=META)


class Kernels:
    """Every distinct kernel, compiled once. One worker keeps up, while its parent traces the next graph."""

    def __init__(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        self.pool.submit(int).result()  # fork now, while there is no other thread and no trace is under way
        self.generated: dict[str, tuple[str, Future[str]]] = {}  # by source: where it was first met, and the outcome
        self.own: dict[str, str] = {}  # names by Triton's hash of the binary

    def submit(self, graph: str, name: str, source: str) -> None:
        source = source.replace(name, COMMON_NAME)  # Inductor numbers the kernels anew in each graph
        if source not in self.generated:
            label = f"{graph}: kernel does not compile: {name}"
            self.generated[source] = (label, self.pool.submit(compile_generated, source))

    def compile_own(self, graph: fx.GraphModule) -> list[str]:
        """Run our operators' real launch code on the graph's shapes, with Triton told to compile and not launch.

        It returns the faults.
        """
        from triton import JITFunction

        launch = JITFunction.run

        def compile_only(kernel: Any, *arguments: Any, **options: Any) -> None:
            binary = launch(kernel, *arguments, **options | {"warmup": True})
            check_fits(binary.metadata.shared)
            self.own[binary.hash] = binary.name

        faults: dict[Any, str] = {}
        with mock.patch.object(JITFunction, "run", compile_only), unset_fake_temporarily():
            for node in graph.graph.nodes:
                if getattr(node.target, "namespace", None) != OUR_OPERATORS or node.target in faults:
                    continue
                body = torch._library.custom_ops.OPDEFS[node.target.name()]._init_fn
                try:
                    body(*fx.map_arg(node.args, example), **fx.map_arg(node.kwargs, example))
                except Exception as error:
                    faults[node.target] = f"kernel does not compile: {node.target.name()}: {cause(error)}"
        return list(faults.values())

    def finish(self) -> list[str]:
        """Wait for the worker, and return its faults."""
        self.pool.shutdown()
        faults = []
        for label, outcome in self.generated.values():
            crash = outcome.exception()  # LLVM may abort its process
            if failure := cause(crash) if crash else outcome.result():
                faults.append(f"{label}: {failure}")
        return faults
