"""A flat list of ATen calls, which is what torch's tracers are read into.

Sizes that follow from the inputs' shapes are no nodes here. They stand in the arguments as `SymInt`s.
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from zellige.errors import Span

aten = torch.ops.aten
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNDECLARED_VIEWS = aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default
UNDECLARED_WRITERS = frozenset({
    "batch_norm", "_batch_norm_impl_index", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm",
    "batch_norm_update_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts",
    "instance_norm",
})  # fmt: skip
"""In training they update running statistics, which their schemas call read-only."""


@dataclass(eq=False, slots=True)
class Value:
    """`example` is a fake tensor, or whatever else the tracer saw. Only a constant or a number has `data`."""

    example: Any
    producer: Node | None = None
    data: Any = None
    name: str = ""


@dataclass(eq=False, slots=True)
class Node:
    """`result` is a value, None, or a list of these. `origin` is the stack trace of the user's call."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = None
    origin: str | None = None

    def produce(self, example: Any) -> Node:
        """Give it a new value for each item of `example`."""
        if isinstance(example, tuple | list):
            self.result = [None if item is None else Value(item, self) for item in example]
        else:
            self.result = Value(example, self)
        return self

    @property
    def name(self) -> str:
        return self.op.name() if isinstance(self.op, torch._ops.OperatorBase) else self.op.__name__

    @property
    def span(self) -> Span | None:
        places = re.findall(r'File "(.*)", line (\d+)', self.origin or "")
        return Span(places[-1][0], int(places[-1][1])) if places else None

    @property
    def operands(self) -> list[Value]:
        return list(values_in((self.args, self.kwargs)))

    @property
    def results(self) -> list[Value]:
        return list(values_in(self.result))

    @property
    def is_view(self) -> bool:
        return getattr(self.op, "is_view", False) or self.op in _UNDECLARED_VIEWS

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that an operator is given, by their names in its schema."""
        names = (argument.name for argument in self.op._schema.arguments)
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    @property
    def is_foreign(self) -> bool:
        """Whether only its author's word says what it reads, writes and returns."""
        return not isinstance(self.op, torch._ops.OpOverload) or self.op.namespace not in ("aten", "prims")

    @property
    def may_write(self) -> bool:
        if self.is_foreign or self.op._schema.is_mutable:
            return True
        if self.op._opname not in UNDECLARED_WRITERS:
            return False
        given = self.arguments
        has_statistics = any(given.get(name) is not None for name in ("running_mean", "running_var"))
        return has_statistics and given.get("training", given.get("use_input_stats", True))

    @property
    def has_effects(self) -> bool:
        """Whether it must run even if nothing uses its result."""
        if self.may_write or not self.op._schema.returns:
            return True
        return torch.Tag.nondeterministic_seeded in self.op.tags


@dataclass
class Program:
    """`outputs` holds values, sizes and plain Python objects."""

    inputs: list[Value]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)

    def symbol_sources(self) -> dict[Any, tuple[Value, str | None, int]]:
        """Where each symbol is read: an input itself, or its "size" or "stride" along an axis."""
        sources: dict[Any, tuple[Value, str | None, int]] = {}
        for value in sorted(self.inputs, key=lambda value: isinstance(value.example, torch.Tensor)):
            seen = value.example
            places: list[tuple[Any, str | None, int]] = [(seen, None, 0)]
            if isinstance(seen, torch.Tensor) and seen.layout == torch.strided:
                lists = {"size": seen.size(), "stride": seen.stride()}
                places = [(n, how, axis) for how in lists for axis, n in enumerate(lists[how])]
            for size, how, axis in places:
                if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                    sources.setdefault(size.node.expr, (value, how, axis))
        return sources

    def remove_dead_nodes(self) -> set[Value]:
        """Returns the values that are used."""
        used, kept = set(values_in(self.outputs)), []
        for node in reversed(self.nodes):
            if not used.isdisjoint(node.results) or node.has_effects:
                kept.append(node)
                used.update(node.operands)
        self.nodes = kept[::-1]
        return used


def values_in(tree: Any) -> Iterator[Value]:
    if type(tree) is Value:
        yield tree
    elif isinstance(tree, tuple | list | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from values_in(item)


def map_leaves(tree: Any, rule: Callable[[Any], Any]) -> Any:
    if isinstance(tree, list):
        return [map_leaves(item, rule) for item in tree]
    if isinstance(tree, tuple):
        items = [map_leaves(item, rule) for item in tree]
        return type(tree)(items) if type(tree).__module__ == "torch.return_types" else tuple(items)
    if isinstance(tree, dict):
        return {key: map_leaves(item, rule) for key, item in tree.items()}
    if isinstance(tree, slice):
        return slice(*(rule(item) for item in (tree.start, tree.stop, tree.step)))
    return rule(tree)


def map_values(tree: Any, rule: Callable[[Value], Any]) -> Any:
    return map_leaves(tree, lambda leaf: rule(leaf) if type(leaf) is Value else leaf)


def size_key(size: Any) -> Hashable:
    """An integer, or the SymPy expression of a symbolic number."""
    if isinstance(size, SYMBOLIC):
        expr = size.node.expr
        return int(expr) if expr.is_Integer else expr
    return size


def usual_size(size: Any) -> int:
    """What a size was in the call that is being compiled. Only choices of speed may depend on it."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def usual_bytes(tensor: torch.Tensor) -> int:
    return usual_size(tensor.numel()) * tensor.element_size()


def _is_step(stride: Any, step: Any, extents: list[Any]) -> bool:
    """Torch's strides take each of the `extents` inside them for at least 1."""
    padded = (torch.sym_max(1, extent) for extent in extents)
    return statically_known_true(stride == step) or statically_known_true(stride == math.prod(padded))


def dense_order(tensor: torch.Tensor) -> list[int] | None:
    """The axes from the outermost in memory, if the tensor has neither gaps nor overlaps."""
    shape, strides = tensor.shape, tensor.stride()
    if any(type(size) is int and size == 0 for size in shape):
        return list(range(len(shape)))
    units = [axis for axis, size in enumerate(shape) if size_key(size) == 1]
    left, order, step = [axis for axis in range(len(shape)) if axis not in units], list[int](), 1
    while left:
        fitting = (a for a in reversed(left) if _is_step(strides[a], step, [shape[n] for n in order]))
        if (axis := next(fitting, None)) is None:
            return None
        left.remove(axis)
        order.insert(0, axis)
        step = step * shape[axis]
    for axis in units:
        order.insert(axis, axis)
    return order


def from_fx(module: torch.fx.GraphModule) -> Program:
    """Read a graph of ATen operators whose nodes carry example values."""
    placeholders = module.graph.find_nodes(op="placeholder")
    program = Program([Value(node.meta.get("val"), name=node.name) for node in placeholders])
    known: dict[torch.fx.Node, Any] = dict(zip(placeholders, program.inputs, strict=True))
    symbols = program.symbol_sources().keys()

    def read(tree: Any) -> Any:
        return map_leaves(tree, lambda leaf: known[leaf] if isinstance(leaf, torch.fx.Node) else leaf)

    for node in module.graph.nodes:
        example = node.meta.get("val")
        if isinstance(example, SYMBOLIC) and example.node.expr.free_symbols <= symbols:
            known[node] = example
        elif node.op == "get_attr":
            data = operator.attrgetter(node.target)(module)
            known[node] = Value(data if example is None else example, data=data)
        elif node.op == "output":
            program.outputs = list(read(node.args[0]))
        elif node.op == "call_function":
            args = read(node.args)
            if node.target is operator.getitem and isinstance(args[0], list):
                known[node] = args[0][args[1]]
            else:
                call = Node(node.target, args, read(node.kwargs), origin=node.meta.get("stack_trace"))
                program.nodes.append(call.produce(example))
                known[node] = call.result
    return program
