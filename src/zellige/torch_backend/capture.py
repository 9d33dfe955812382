"""From Dynamo's graph straight to ATen calls, for graphs that need no gradients.

AOTAutograd runs every node on fake tensors several times, which takes seconds for a model. Here each
kind of call is recorded once. A graph with anything unusual in it is left to AOTAutograd.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_symbols

from zellige.graph.aten.program import SYMBOLIC, Node, Program, Value, aten, map_leaves
from zellige.graph.aten.recording import Recordings, Unrecordable
from zellige.graph.aten.writes import remove_hidden_writes

KEPT_WHOLE = {
    torch.nn.functional.linear: aten.linear.default,
    torch.nn.functional.scaled_dot_product_attention: aten.scaled_dot_product_attention.default,
}
_RESULTS = torch.Tensor, tuple, list, int, torch.dtype, torch.device
_OF_AUTOGRAD = "requires_grad_", "backward"


def _wants_gradient(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.requires_grad and torch.is_grad_enabled()


@functools.cache
def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *args, **kwargs: getattr(owner, name)(*args, **kwargs)


class _Capture:
    def __init__(self, program: Program, recordings: Recordings) -> None:
        self.program, self.recordings = program, recordings
        self._symbols = program.symbol_sources().keys()

    def call(self, node: torch.fx.Node, args: Any, kwargs: Any) -> Any:
        example = node.meta.get("example_value")
        if isinstance(example, SYMBOLIC):
            if not example.node.expr.free_symbols <= self._symbols:
                raise Unrecordable
            return example
        if node.target is operator.getitem and isinstance(args[0], tuple | list):
            return args[0][args[1]]
        if node.target is torch._C._log_api_usage_once or (
            node.target is torch._C._set_grad_enabled and args == (False,) and not torch.is_grad_enabled()
        ):
            return None
        is_higher = isinstance(node.target, torch._ops.HigherOrderOperator)
        is_known = node.target is operator.setitem or isinstance(example, _RESULTS)
        if is_higher or node.target in _OF_AUTOGRAD or not is_known or _wants_gradient(example):
            raise Unrecordable
        function = _method(node.target) if isinstance(node.target, str) else node.target
        nodes, result = self.recordings.call(function, args, kwargs, node.meta.get("stack_trace"))
        for each in nodes:
            self._append(each)
        return result

    def _append(self, node: Node) -> None:
        if node.name.startswith("aten::_foreach") and node.may_write:  # AOTAutograd leaves one write to each.
            raise Unrecordable
        for example in (value.example for value in node.results if value.example is not None):
            if not isinstance(example, torch.Tensor) or not set(free_symbols(example)) <= self._symbols:
                raise Unrecordable
        self.program.nodes.append(node)


def _is_plain(example: Any) -> bool:
    if type(example) is not FakeTensor:
        return isinstance(example, torch.SymInt)
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(example)
    is_lazy = example.is_conj() or example.is_neg() or is_wrapped
    return example.layout == torch.strided and not _wants_gradient(example) and not is_lazy


def capture(module: torch.fx.GraphModule) -> tuple[Program, Recordings] | None:
    """The program of Dynamo's graph, or None if the graph needs AOTAutograd."""
    placeholders = module.graph.find_nodes(op="placeholder")
    program = Program([Value(node.meta.get("example_value"), name=node.name) for node in placeholders])
    tensors = [value.example for value in program.inputs if isinstance(value.example, FakeTensor)]
    are_plain = all(_is_plain(value.example) for value in program.inputs)
    if not tensors or torch._C._is_any_autocast_enabled() or not are_plain:
        return None
    # Running an operator whose result has a size from data would leave a stray symbol behind.
    if any(node.meta.get("unbacked_bindings") for node in module.graph.nodes):
        return None
    state = _Capture(program, Recordings(tensors[0].fake_mode, KEPT_WHOLE))
    known: dict[Any, Any] = {
        node: value if isinstance(value.example, FakeTensor) else value.example
        for node, value in zip(placeholders, program.inputs, strict=True)
    }

    def read(tree: Any) -> Any:
        return map_leaves(tree, lambda leaf: known[leaf] if isinstance(leaf, torch.fx.Node) else leaf)

    try:
        for node in module.graph.nodes:
            if node.op in ("call_function", "call_method"):
                known[node] = state.call(node, read(node.args), read(node.kwargs))
            elif node.op == "output":
                program.outputs = list(read(node.args[0]))
            elif node.op != "placeholder":
                return None
        remove_hidden_writes(program, state.recordings)
    except Exception:  # AOTAutograd meets the same call, and words the error if there is one.
        return None
    return program, state.recordings
