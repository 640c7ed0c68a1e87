"""What Inductor made of one graph: its kernels, their traffic, and any work that it left on the CPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._inductor.virtualized import V

LARGE_BUFFER = 1 << 22  # elements


class Launch(NamedTuple):
    """One kernel, at the sizes that it was traced with."""

    bytes: int
    reads: list[str]  # the large buffers, like bfloat16[98304,512]
    writes: list[str]
    operators: list[str]


@dataclass
class Code:
    """What Inductor made of a graph."""

    source: str  # the module that a GPU would run
    generated: list[Launch]
    external_calls: int  # products, attention and our own operators
    input_bytes: int  # of a backward graph, these are what the forward pass saved
    faults: list[str]


def describe(node: fx.Node) -> str:
    """A node, and the last line of train_gpt.py that led to it."""
    lines = [line.strip() for line in (node.stack_trace or "").splitlines() if line.strip(" ^~")]
    return f"{node.name} at `{lines[-1]}`" if lines else node.name


def cpu_inputs(graph: fx.GraphModule, names: Sequence[str]) -> list[str]:
    """`names` are the script's own for a forward graph's inputs. A Python float may have become such a tensor."""
    faults = []
    for index, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        x = node.meta.get("val")
        if isinstance(x, Tensor) and x.device.type == "cpu":
            name = names[index] if index < len(names) else node.name
            faults.append(f"CPU input: {name}, a {x.dtype} tensor of shape {list(x.shape)}")
    return faults


def cpu_kernels(steps: Sequence[Any]) -> list[str]:
    faults = []
    for step in steps:
        if (device := step.get_device()) and device.type == "cpu":
            origins = {describe(origin) for part in step.get_nodes() for origin in part.node.origins}
            faults.append(f"CPU kernel: {', '.join(sorted(origins))}")
    return faults


def launches(step: Any) -> bool:
    """Some steps of a schedule only name a buffer, or pick one result of an earlier call."""
    return not (isinstance(step, NopKernelSchedulerNode) or isinstance(step.node, ir.MultiOutput))


def hinted(size: Any) -> int:
    """A size that may be symbolic, as it was when the graph was traced."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)
    return int(V.graph.sizevars.shape_env.size_hint(expression))


def describe_launch(step: Any) -> Launch:
    def large(accesses: Any) -> list[str]:
        found = []
        for name in sorted({access.name for access in accesses} - V.graph.removed_buffers):
            buffer: Any = V.graph.try_get_buffer(name)
            shape = list(map(hinted, buffer.get_size())) if buffer and buffer.has_tensor_output() else []
            if math.prod(shape) >= LARGE_BUFFER:
                found.append(f"{buffer.get_dtype()}{shape}".removeprefix("torch.").replace(" ", ""))
        return found

    origins = {origin for part in step.get_nodes() for origin in part.node.origins}
    operators = {str(origin.meta.get("original_aten", "")).removeprefix("aten.").split(".")[0] for origin in origins}
    accesses = step.read_writes
    size = step.get_read_write_buffers_sizes()
    return Launch(size, large(accesses.reads), large(accesses.writes), sorted(operators - {""}))


def describe_code(lowering: GraphLowering, source: str) -> Code:
    steps = list(filter(launches, lowering.scheduler.nodes))
    generated = [step for step in steps if not step.is_extern()]
    tensors = [x for x in lowering.example_inputs or () if isinstance(x, Tensor)]
    return Code(
        source=source,
        generated=list(map(describe_launch, generated)),
        external_calls=len(steps) - len(generated),
        input_bytes=sum(hinted(x.numel()) * x.element_size() for x in tensors),
        faults=cpu_kernels(steps),
    )
