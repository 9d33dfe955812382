"""Divides a program into runs of operators that become graphs, and the calls that stay with torch.

Nodes keep their order. A call that torch keeps ends the current run only if it reads one of its results
or writes memory. Views belong to nobody: each run and torch make them again from their base, so results
alias as they do in eager mode, and a view never costs a copy.

A write to an input joins the run too. Nothing then moves past that run, and it reads nothing that might be
the same memory under another name. Whether the inputs themselves overlap is tested at each call.
A write to one of the run's own results only gives that a new expression, since nothing else has seen it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from zellige.graph.aten import conversions
from zellige.graph.aten.conversions import Unsupported, cast, dtype_of, permute, require
from zellige.graph.aten.importer import Importer, Sizes, body_of, parameters_of
from zellige.graph.aten.products import is_faster_in_torch
from zellige.graph.aten.program import Node, Program, Value, aten, dense_order, values_in
from zellige.graph.aten.recording import Recordings, layout_of
from zellige.graph.aten.rehearsal import scalar_constant
from zellige.graph.nodes import Expr, SeqExpr, Var
from zellige.graph.ops.registry import op_name
from zellige.graph.types import TensorStructInfo
from zellige.torch_backend import updates
from zellige.torch_backend.operators import only_reads

_CAST_OF_A_FLOAT = torch.ops.prims.convert_element_type.default
"""Torch passes a float that may change as a CPU tensor, and casts it there. A GPU treats that as a view."""


class Dense(NamedTuple):
    """A graph takes or gives `value` with its axes in `order`, in which it is dense."""

    value: Value
    order: list[int]


@dataclass(eq=False)
class Run:
    importer: Importer
    sources: dict[Var, Dense] = field(default_factory=dict)
    computed: dict[Value, None] = field(default_factory=dict)
    written: dict[Value, Expr] = field(default_factory=dict)
    """The inputs that it writes, and what the memory of each now holds."""


class Graph(NamedTuple):
    params: list[Var]
    body: SeqExpr
    inputs: list[Dense]
    outputs: list[Dense]
    writes: list[int]
    """The inputs that the results after its outputs replace."""
    float32_products: tuple[str, ...]
    """Torch's names for the settings that decide whether its products may use tf32."""


class Kept(NamedTuple):
    """A call that torch makes. A view has no `reason`."""

    node: Node
    reason: str | None


def main_device(program: Program) -> torch.device:
    values = (*program.inputs, *(value for node in program.nodes for value in node.results))
    devices = (value.example.device for value in values if isinstance(value.example, torch.Tensor))
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def _float32_products(run: Run, body: SeqExpr) -> tuple[str, ...]:
    calls = [binding.value for binding in body.bindings if op_name(binding.value) in ("matmul", "nn.conv2d")]
    if not any(dtype_of(call.args[0]) == "float32" for call in calls):
        return ()
    convolves = any(v.producer and v.producer.op is aten.convolution.default for v in run.computed)
    return ("matmul", "conv") if convolves else ("matmul",)


class _Partition:
    def __init__(self, program: Program, sizes: Sizes, recordings: Recordings) -> None:
        self.program, self.sizes, self.recordings = program, sizes, recordings
        updates.forward_targets(program)
        self.used, self.device = program.remove_dead_nodes(), main_device(program)
        self.steps: list[Run | Kept] = []
        self.views: set[Node] = set()
        """The views that graphs can make, and that torch has not made yet."""
        self._convertible: set[Node] = set()
        self._imported: set[Node] = set()
        """The other nodes that graphs compute, into new memory."""
        self._views_of: dict[Value, list[Value]] = defaultdict(list)
        self._inputs = {value for value in program.inputs if isinstance(value.example, torch.Tensor)}
        # Only plain memory that stays where it is can be tested for overlaps.
        is_plain = all(v.example.layout == torch.strided and not v.example.is_nested for v in self._inputs)
        moves = any(torch.Tag.inplace_view in getattr(node.op, "tags", ()) for node in program.nodes)
        self._takes_writes = is_plain and not moves
        self._has_written = False
        self._orders: dict[int, list[int] | None] = {}
        self.run = self._new_run()

    def _new_run(self) -> Run:
        return Run(Importer(self.sizes, self.recordings, self.used, self._fetch))

    def order_of(self, value: Value) -> list[int] | None:
        if id(value.example) not in self._orders:
            self._orders[id(value.example)] = dense_order(value.example)
        return self._orders[id(value.example)]

    def _is_host_scalar(self, value: Value) -> bool:
        return self.device.type != "cpu" and value.example.is_cpu and value.example.dim() == 0

    def _fetch(self, value: Value) -> Expr:
        if value.producer and value.producer in self._convertible:
            self.run.importer.add(value.producer)
            return self.run.importer.expressions[value]
        type_ = self.sizes.type_of(value.example)
        if not self._has_written and (number := scalar_constant(value)) is not None:
            return cast(number, conversions.dtype_name(value.example.dtype))
        is_readable = value.example.device == self.device or self._is_host_scalar(value)
        require(is_readable, f"an operand is on {value.example.device}")
        shape, order = type_.dims or (), self.order_of(value) or list(range(value.example.dim()))
        param = Var(value.name or "x", TensorStructInfo([shape[axis] for axis in order], type_.dtype))
        self.run.sources[param] = Dense(value, order)
        return permute(param, [order.index(axis) for axis in range(len(order))])

    def _owner(self, value: Value) -> Value:
        """The value below the views that graphs can make."""
        while value.producer is not None and value.producer in self._convertible:
            value = value.producer.args[0]
        return value

    def _may_alias(self, value: Value) -> bool:
        """Whether torch may have made it in an input's memory."""
        maker = self._owner(value).producer
        return maker is not None and maker not in self._imported and (maker.is_view or maker.may_write)

    def _update(self, node: Node) -> None:
        target, *others = node.operands
        owner = self._owner(target)
        is_private = owner in self.run.computed
        is_ours = (is_private or owner in self._inputs) and owner.example.device == self.device
        require(self._takes_writes and is_ours and self.order_of(owner) is not None, "it writes in place")
        for value in others:
            is_shifted = self._owner(value) is owner and layout_of(value.example) != layout_of(target.example)
            require(not is_shifted and not self._may_alias(value), "it may read what it writes")
        is_written = is_private or owner in self.run.written
        if node.op is aten.copy_.default and self._owner(others[0]) is owner and is_written:
            return  # `x[a:b] += y` ends by copying the slice to itself.
        if not is_private and any(self._may_alias(source.value) for source in self.run.sources.values()):
            self._hand_to_torch([], True)
        importer, order = self.run.importer, self.order_of(owner) or []
        memory = updates.updated(importer, node, owner, permute(importer.expression(owner), order))
        if is_private:
            self._has_written |= owner.example.dim() == 0  # It may have looked like a constant.
        else:
            self.run.written[owner] = memory
        importer.expressions[owner] = permute(memory, [order.index(axis) for axis in range(len(order))])
        for view in self._views_of[owner]:
            importer.expressions.pop(view, None)

    def _import(self, node: Node) -> None:
        if updates.is_update(node):
            return self._update(node)
        if self.run.written and any(map(self._may_alias, node.operands)):
            self._hand_to_torch([], True)
        require(not node.is_view or node.op in conversions.CONVERTERS, "it has no lowering")
        require(not is_faster_in_torch(node), "torch's is faster")
        results = [value for value in node.results if value in self.used]
        self.run.importer.add(node)
        is_remade = node.is_view or (node.op is _CAST_OF_A_FLOAT and self._is_host_scalar(node.result))
        try:
            require(results or not node.has_effects, "it has effects")
            for value in results:
                is_here = value.example.device == self.device or (is_remade and not node.is_view)
                require(is_here, f"its result is on {value.example.device}")
                require(node.is_view or self.order_of(value) is not None, "its result has gaps in memory")
        except Unsupported:
            for value in results:
                del self.run.importer.expressions[value]
            raise
        if is_remade:
            self.views.add(node)
            self._convertible.add(node)
            self._views_of[self._owner(node.args[0])] += results
        else:
            self._imported.add(node)
            self.run.computed.update(dict.fromkeys(results))

    def _hand_to_torch(self, values: list[Value], ends_run: bool) -> None:
        views: list[Kept] = []
        for value in values:
            chain = []
            while value.producer and value.producer in self.views:
                self.views.remove(value.producer)
                chain.append(Kept(value.producer, None))
                value = value.producer.args[0]
            views += reversed(chain)
            ends_run |= value in self.run.computed
        if ends_run:
            self.steps.append(self.run)
            self.run = self._new_run()
        self.steps += views

    def divide(self) -> None:
        for node in self.program.nodes:
            try:
                self._import(node)
            except Unsupported as obstacle:
                writes = node.may_write and not only_reads(node)
                self._has_written |= writes
                self._hand_to_torch(node.operands, writes or bool(self.run.written))
                self.steps.append(Kept(node, str(obstacle)))
        self._hand_to_torch(list(values_in(self.program.outputs)), True)

    def finish(self) -> list[Graph | Kept]:
        """Only now is it known which results of each run something later reads."""
        needed, steps = set(values_in(self.program.outputs)), list[Graph | Kept]()
        for step in reversed(self.steps):
            if isinstance(step, Kept):
                if step.node.has_effects or not needed.isdisjoint(step.node.results):
                    needed.update(step.node.operands)
                    steps.append(step)
            elif (
                outputs := [Dense(v, self.order_of(v) or []) for v in step.computed if v in needed]
            ) or step.written:
                results = [permute(step.importer.expressions[value], order) for value, order in outputs]
                params = parameters_of(body := body_of([*results, *step.written.values()]))
                inputs = [step.sources[param] for param in params]
                writes = [[operand.value for operand in inputs].index(value) for value in step.written]
                steps.append(Graph(params, body, inputs, outputs, writes, _float32_products(step, body)))
                needed.update(operand.value for operand in inputs)
        return steps[::-1]


def partition(program: Program, sizes: Sizes, recordings: Recordings) -> list[Graph | Kept]:
    state = _Partition(program, sizes, recordings)
    state.divide()
    return state.finish()
