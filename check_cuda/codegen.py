"""Take one graph, traced on meta tensors, through Inductor's CUDA code generation."""

import ast
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, ir
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only

from check_cuda.h100 import CUDA
from check_cuda.meta import META

LARGE_BUFFER = 1 << 22  # elements
SETTINGS = {
    "shape_padding": False,  # it decides by timing products on the card
    "joint_graph_constant_folding": False,  # it needs values
    "fx_graph_cache": False,
    "compile_threads": 1,  # kernels.py compiles them
}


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
    # Of our own operators: the launches beyond one a call, and their traffic beyond a product's or attention's.
    further_launches: int = 0
    own: list[Launch] = field(default_factory=list)

    def triton_sources(self) -> dict[str, str]:
        """Each generated kernel's source, by its name."""
        calls = [node for node in ast.walk(ast.parse(self.source)) if isinstance(node, ast.Call)]
        definitions = [call for call in calls if ast.unparse(call.func) == "async_compile.triton"]
        return dict(map(ast.literal_eval, call.args[:2]) for call in definitions)  # type: ignore[misc]


def move_to_cuda(graph: fx.GraphModule, inputs: Sequence[Any], fake_mode: Any) -> list[Any]:
    """Turn meta into CUDA throughout the graph, and return its new inputs. What is on the CPU stays there."""

    def move_device(device: torch.device) -> torch.device:
        return CUDA if device == META else device

    def move_tensor(x: Tensor) -> Tensor:
        if x.device != META:
            return x
        with fake_mode:
            moved = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA)
            return moved.as_strided(x.shape, x.stride(), x.storage_offset())

    for node in graph.graph.nodes:
        node.args = tree_map_only(torch.device, move_device, node.args)
        node.kwargs = tree_map_only(torch.device, move_device, node.kwargs)
    graph.recompile()
    return tree_map_only(Tensor, move_tensor, list(inputs))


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
    return not isinstance(step.node, ir.NopKernel | ir.MultiOutput)


def hinted(size: Any) -> int:
    """A size that may be symbolic, as it was when the graph was traced."""
    expression = size.node.expr if isinstance(size, torch.SymInt) else sympy.sympify(size)
    return int(V.graph.sizevars.shape_env.size_hint(expression))


def describe_launch(step: Any) -> Launch:
    def large(accesses: Any) -> list[str]:
        found = []
        for name in sorted({access.name for access in accesses} - V.graph.removed_buffers):
            buffer: Any = V.graph.try_get_buffer(name)
            shape = list(map(hinted, buffer.get_size())) if buffer else []
            if math.prod(shape) >= LARGE_BUFFER:
                found.append(f"{buffer.get_dtype()}{shape}".removeprefix("torch.").replace(" ", ""))
        return found

    origins = {origin for part in step.get_nodes() for origin in part.node.origins}
    operators = {str(origin.meta.get("original_aten", "")).removeprefix("aten.").split(".")[0] for origin in origins}
    accesses = step.read_writes
    size = step.get_read_write_buffers_sizes()
    return Launch(size, large(accesses.reads), large(accesses.writes), sorted(operators - {""}))


def generate(graph: fx.GraphModule, inputs: Sequence[Any], is_backward: bool, is_inference: bool) -> Code:
    """The steps of Inductor's own compiler, short of loading the result onto a card. It rewrites the graph."""
    fake_mode: Any = detect_fake_mode(inputs)
    inputs = move_to_cuda(graph, inputs, fake_mode)
    compile_fx.view_to_reshape(graph)
    with torch.no_grad():
        compile_fx.fake_tensor_prop(graph, inputs)
    compile_fx._recursive_record_original_output_strides(graph)
    with V.set_fake_mode(fake_mode), DebugContext():
        compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)
        # Sharing the tracer's shape environment makes Inductor's guards count towards recompiles.
        lowering = GraphLowering(graph, inputs, fake_mode.shape_env, is_backward=is_backward, is_inference=is_inference)
        lowering.freeze_runtime_asserts()
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            module, _ = lowering.codegen()
            steps = list(filter(launches, lowering.scheduler.nodes))
            generated = [step for step in steps if not step.is_extern()]
            return Code(
                source=module.value,
                generated=list(map(describe_launch, generated)),
                external_calls=len(steps) - len(generated),
                input_bytes=sum(hinted(x.numel()) * x.element_size() for x in inputs if isinstance(x, Tensor)),
                faults=cpu_kernels(steps),
            )


def shapes_only(graph: fx.GraphModule) -> Callable[[list[Any]], list[Any]]:
    """What runs in place of the generated code: it returns empty tensors of the right shapes."""
    inputs = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    outputs: Any = fx.map_arg(graph.graph.output_node().args[0], lambda node: node.meta["val"])

    def sizes(x: Any) -> list[Any]:
        return [*x.shape, *x.stride()] if isinstance(x, Tensor) else [x]

    def run(arguments: list[Any]) -> list[Any]:
        known = {}
        for traced, given in zip(inputs, arguments, strict=True):
            for size, value in zip(sizes(traced), sizes(given), strict=True):
                if isinstance(size, torch.SymInt):
                    known[size.node.expr] = sympy.Integer(value)

        def concrete(x: Any) -> Any:
            if isinstance(x, torch.SymInt):
                return int(x.node.expr.xreplace(known))
            if isinstance(x, Tensor):
                shape = list(map(concrete, x.shape))
                stride = list(map(concrete, x.stride()))
                return torch.empty_strided(shape, stride, dtype=x.dtype, device=x.device)
            return x

        return list(map(concrete, outputs))

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
