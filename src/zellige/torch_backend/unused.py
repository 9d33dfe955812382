"""Results that the loss does not use. As in eager mode, what only they depend on gets no gradient.

AOTAutograd would give them zeros, and zero times an infinite derivative is NaN. Here they get None, and the
backward graph is built without whatever follows from those alone. That is exact for torch's own derivatives,
which are linear. One written in Python need not be, and a constant one follows from nothing. Those are
*tied* to their gradients: they run whole, or not at all.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor, mb_unwrap_functional_tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from zellige.graph.aten.program import Node, Program, Value, aten, map_values
from zellige.ir.walk import reached


@torch.library.custom_op("zellige_graphs::tie", mutates_args=())
def _tie(value: torch.Tensor, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    return value.clone()


_tie.register_fake(lambda value, _: value.new_empty_strided(value.shape, value.stride()))


def _with_later_steps(steps: Iterable[Any]) -> list[Any]:
    return reached(filter(None, steps), lambda step: (later for later, _ in step.next_functions if later))


def _is_python(step: Any) -> bool:
    return isinstance(step, torch.autograd.function.BackwardCFunction)


def _traced_nodes(tensors: Iterable[Any]) -> set[torch.fx.Node]:
    tracer = getattr(get_proxy_mode(), "tracer", None)
    plain = (mb_unwrap_functional_tensor(x) for x in tensors if type(x) is FunctionalTensor)
    return {slot.proxy.node for x in plain if tracer and (slot := get_proxy_slot(x, tracer, None))}


def _ignores(result: Any, gradients: Sequence[Any]) -> bool:
    """Whether a derivative is a constant, such as the zeros of `x ** 0`."""
    if not (given := _traced_nodes(gradients)):
        return False
    first = min(given)  # Nothing that was traced before it can depend on it.
    sources = reached(_traced_nodes([result]), lambda node: node.all_input_nodes if node > first else ())
    return given.isdisjoint(sources)


def _tie_derivatives(*tensors: Any) -> None:
    steps = _with_later_steps(x.grad_fn for x in tensors if type(x) is FunctionalTensor)
    causes: dict[Any, list[torch.Tensor]] = {step: [] for step in steps}

    def tied(step: Any, x: Any) -> Any:
        return _tie(x, causes[step]) if type(x) is FunctionalTensor and causes[step] else x

    def before(step: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
        causes[step] += (x for x in gradients if x is not None)
        return tuple(tied(step, x) for x in gradients)

    def after(step: Any, results: Sequence[Any], gradients: Sequence[Any]) -> tuple[Any, ...]:
        if not _is_python(step):
            causes[step] += (x for x in gradients if x is not None)
        # Eager mode runs the later steps even where it gives them None.
        edges = zip(step.next_functions, results, strict=False)
        for later in filter(_is_python, _with_later_steps(edge for (edge, _), x in edges if x is None)):
            causes[later] += causes[step]
        return tuple(tied(step, x) if _is_python(step) or _ignores(x, gradients) else x for x in results)

    for step in steps:
        step.register_hook(functools.partial(after, step))
        if _is_python(step):
            step.register_prehook(functools.partial(before, step))


def differentiated_results(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """The results and written inputs of Dynamo's graph that may be given a gradient."""
    inputs = module.graph.find_nodes(op="placeholder")
    written = [node for node in inputs if getattr(node.meta.get("example_value"), "_version", 0)]
    nodes = dict.fromkeys((*module.graph.output_node().all_input_nodes, *written))
    return [node for node in nodes if getattr(node.meta.get("example_value"), "requires_grad", False)]


def tie_derivatives(module: torch.fx.GraphModule) -> None:
    if len(results := differentiated_results(module)) > 1:
        with module.graph.inserting_before(module.graph.output_node()):
            module.graph.call_function(_tie_derivatives, tuple(results))
        module.recompile()


def leave_out(program: Program, gradients: Collection[int], absent: Collection[int]) -> None:
    """Make the backward `program` take None for the `absent` ones of the inputs `gradients`."""
    unused = {program.inputs[position] for position in absent}
    used = {program.inputs[position] for position in gradients} - unused
    nodes: list[Node] = []
    renamed: dict[Value, Value] = {}

    def operand(value: Value) -> Value:
        if value in unused and value not in renamed:
            with value.example.fake_mode:
                x = torch.empty_like(value.example)
            place = {"dtype": x.dtype, "device": x.device}
            empty = Node(aten.empty_strided.default, (x.shape, x.stride()), place).produce(x)
            nodes.extend((empty, Node(aten.zero.default, (empty.result,), {}).produce(x)))
            renamed[value] = nodes[-1].result
        return renamed.get(value, value)

    for node in program.nodes:
        if not used.isdisjoint(node.operands):
            used.update(node.results)
        elif not unused.isdisjoint(node.operands):
            unused.update(node.results)
            continue
        if node.op is torch.ops.zellige_graphs.tie.default:
            renamed[node.result] = operand(node.args[0])
        else:
            node.args, node.kwargs = map_values((node.args, node.kwargs), operand)
            nodes.append(node)
    program.nodes = nodes
    program.outputs = map_values(program.outputs, lambda x: None if x in unused else operand(x))
    for position in absent:
        program.inputs[position] = Value(None)
