"""What stands in for torch.compile: the same tracing, then CUDA code whose kernels are compiled and never run."""

import functools
import re
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._dynamo import exc
from torch._inductor.compile_fx import compile_fx

from check_cuda import codegen, counts
from check_cuda.kernels import Kernels
from check_cuda.meta import META

TORCH_COMPILE = torch.compile
NEVER_RUN = types.SimpleNamespace(run=lambda *arguments, stream: None)


class Stopped(BaseException):
    """A fault after which a stage cannot go on. Not an Exception, which train_gpt.py would catch to run uncompiled."""


def explain(error: Exception) -> str:
    """One line from Dynamo's many."""
    lines = [" ".join(line.split()) for line in str(error).splitlines() if line.strip()] or [""]
    if isinstance(error, exc.RecompileError):
        return f"recompile: {' '.join(lines[1:])}"
    if isinstance(error, exc.Unsupported | exc.UserError):
        places = re.findall(r'File ".*?([^/]+)", line (\d+)', str(error))
        place = " at {}:{}".format(*places[-1]) if places else ""
        return f"graph break{place}: {lines[0]}"
    return f"does not compile: {type(error).__name__}: {' '.join(lines[:3])}"


def run_checked(name: str, call: Callable[[list[Any]], Any], arguments: list[Any]) -> Any:
    """The generated module asserts the sizes and strides that it was compiled for."""
    try:
        return call(arguments)
    except AssertionError as error:
        raise Stopped(f"{name}: wrong layout: {str(error).splitlines()[0]}") from error


class Compiler:
    def __init__(self) -> None:
        self.graphs: dict[str, counts.Code] = {}
        self.faults: list[str] = []
        self.kernels = Kernels()
        self.name_call: Callable[[str, Sequence[Any]], str] = lambda function, arguments: function
        self.calling = ""  # the name of the compiled call that is under way
        self.warm = False

    def compile(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """torch.compile, with any graph break an error."""
        options.update(backend=self.backend, fullgraph=True)
        compiled = TORCH_COMPILE(function, **options)

        def call(*arguments: Any, **keywords: Any) -> Any:
            self.calling = self.name_call(function.__name__, arguments)
            try:
                return compiled(*arguments, **keywords)
            except Exception as error:
                raise Stopped(f"{self.calling}: {explain(error)}") from error

        return call

    @contextmanager
    def warmed_up(self) -> Iterator[None]:
        """From here on a real run is on the clock, so every new graph is a fault."""
        self.warm = True
        try:
            with torch._dynamo.config.patch(error_on_recompile=True):
                yield
        finally:
            self.warm = False

    def backend(self, graph: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None) -> Any:
        if self.warm:
            self.faults.append(f"{self.calling}: recompile: the warm-up never called it")
        sources = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        inner = functools.partial(self.generate, self.calling, sources)  # a backward graph may arrive much later
        settings = codegen.SETTINGS | {"joint_graph_constant_folding": False}  # which needs values
        return compile_fx(graph, inputs, inner_compile=inner, config_patches=(options or {}) | settings)

    def generate(self, name: str, sources: list[str], graph: fx.GraphModule, inputs: list[Any], **facts: Any) -> Any:
        is_backward = facts.get("is_backward", False)
        is_inference = facts.get("is_inference", False)
        if not is_inference:
            name += " backward" if is_backward else " forward"
        if namesakes := sum(other.partition(" #")[0] == name for other in self.graphs):
            name += f" #{namesakes + 1}"

        faults = counts.cpu_inputs(graph, [] if is_backward else sources) + self.kernels.compile_own(graph)

        def compile_kernel(kernel: str, source: str) -> Any:
            self.kernels.submit(name, kernel, source)
            return NEVER_RUN

        def load(lowering: Any, source: str) -> Any:
            code = self.graphs[name] = counts.describe_code(lowering, source)
            self.faults += [f"{name}: {fault}" for fault in faults + code.faults]
            module = codegen.load_module(lowering, source, META, compile_kernel)
            module.call = functools.partial(run_checked, name, module.call)
            return module

        try:
            return codegen.compile_as_cuda(load, graph, inputs, **facts)
        except Exception as error:
            raise Stopped(f"{name}: {explain(error)}") from error
