"""A function's kernels, and their launches for given sizes."""

from __future__ import annotations

import functools
import math
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

import zellige
from zellige import dtypes
from zellige.graph import dims
from zellige.graph.arrays import to_torch
from zellige.graph.dims import Symbol
from zellige.graph.lowering import formulas, memory, programs
from zellige.graph.lowering.decompose import decompose
from zellige.graph.lowering.formulas import Formula
from zellige.graph.lowering.fusion import Group, fuse, with_own_storage
from zellige.graph.lowering.replay import Replays
from zellige.graph.lowering.tensors import Operand, Tensor, storage_of
from zellige.graph.nodes import Call, Constant, Function, Var
from zellige.graph.ops.registry import op_name
from zellige.kernels._machines import machine_for

_MOST_NAMED_OPS = 4
_ARENA = -1


class Step(NamedTuple):
    """One kernel. `formula` is None for a user's own. `variables` are the graph's values that it computes."""

    name: str
    formula: Formula | None
    operands: Sequence[Operand]
    variables: Sequence[Var]
    root: Tensor


def _step(group: Group, values: Mapping[Var, Any]) -> Step:
    members = sorted({group.root, *group.members}, key=lambda x: x.order)
    variables = list(dict.fromkeys(x.origin for x in members if x.origin in values))
    if group.root.kind == "kernel":
        program, _, results = group.root.attr
        return Step(
            program.func.name, None, [*group.operands, *map(Operand.dense, results)], variables, group.root
        )
    computing = dict.fromkeys(x.origin for x in members if x.kind not in ("affine", "reshape", "literal"))
    calls = [values[var] for var in computing if isinstance(values.get(var), Call)]
    names = list(dict.fromkeys(re.sub(r".*\.", "", str(op_name(call))) for call in calls))
    return Step("_".join(names[:_MOST_NAMED_OPS]) or "copy", *formulas.write(group), variables, group.root)


class Placement:
    """Where a build runs: its target and device, with the kernels and the constants that are there."""

    def __init__(self, target: str, device: torch.device) -> None:
        self.target, self.device = target, device
        self.machine = machine_for(target, device.index or 0)
        self._kernels: dict[Any, zellige.JITKernel] = {}
        self._constants: dict[Constant, torch.Tensor] = {}
        self._threads = threading.local()

    def kernel(self, step: Step, sizes: Mapping[Symbol, int]) -> zellige.JITKernel:
        formula = step.formula
        schedule = formula and programs.choose_schedule(formula, sizes, self.machine)
        key = (formula, type(schedule), schedule) if formula else step.root.attr[0]
        if key not in self._kernels:
            program = programs.trace(formula, schedule, step.name) if formula else key
            options = {
                zellige.PassConfigKey.TL_ENABLE_FAST_MATH: bool(formula and formula.kind == "attention")
            }
            self._kernels[key] = zellige.compile(program, target=self.target, pass_configs=options)
        return self._kernels[key]

    def constant(self, constant: Constant) -> torch.Tensor:
        if constant not in self._constants:
            self._constants[constant] = to_torch(constant.array).to(self.device)
        return self._constants[constant]

    def arena(self, size_bytes: int) -> torch.Tensor:
        if self.device.type == "cuda":
            # torch's allocator keeps streams and captures apart, and hands the same block back.
            return torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
        # Fresh host memory would fault page by page on every call.
        kept = getattr(self._threads, "arena", None)
        if kept is None or len(kept) < size_bytes:
            kept = self._threads.arena = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
        return kept


class Plan:
    """The kernels for a function from tensors to a tuple of tensors, for all values of its symbols."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.results = with_own_storage(decompose(function))
        values = {binding.var: binding.value for binding in function.body.bindings}
        self.steps = [_step(group, values) for group in fuse(self.results)]


class _View(NamedTuple):
    """Elements of source number `source`: an input, then a result, then a constant; or of the arena."""

    source: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Launches:
    """A plan at given sizes, in one place. Calling it with the input tensors returns fresh results."""

    def __init__(
        self, plan: Plan, sizes: Mapping[Symbol, int], placement: Placement, uses_graphs: bool
    ) -> None:
        self.placement = placement
        size = functools.cache(lambda dim: dims.substitute(dim, sizes))
        self.results = [(tuple(map(size, x.shape)), dtypes.parse(x.dtype).as_torch()) for x in plan.results]
        inputs = len(plan.function.params) - 1
        sources = {storage_of(x): inputs + position for position, x in enumerate(plan.results)}
        self.constants: list[torch.Tensor] = []
        lifetimes: dict[Tensor, memory.Lifetime] = {}
        for number, step in enumerate(plan.steps):
            for base in (operand.base for operand in step.operands):
                if base.kind == "input":
                    sources[base] = base.attr
                elif base.kind == "data" and base not in sources:
                    sources[base] = inputs + len(self.results) + len(self.constants)
                    self.constants.append(placement.constant(base.attr))
                elif base not in sources:
                    first = lifetimes[base].first if base in lifetimes else number
                    lifetimes[base] = memory.Lifetime(
                        first, number, size(base.size) * dtypes.parse(base.dtype).bytes
                    )
        offsets, self.arena_bytes = memory.place(lifetimes)

        def view(operand: Operand) -> _View:
            base, dtype = operand.base, dtypes.parse(operand.base.dtype)
            shape, strides = tuple(map(size, operand.shape)), tuple(map(size, operand.strides))
            offset = offsets.get(base, 0) // dtype.bytes + (size(operand.offset) if math.prod(shape) else 0)
            return _View(sources.get(base, _ARENA), dtype.as_torch(), shape, strides, offset)

        self.calls: list[tuple[zellige.JITKernel, list[Any]]] = []
        for step in plan.steps:
            views = [view(operand) for operand in step.operands]
            if step.formula is None:
                tensors = iter(views)
                args = [next(tensors) if given is None else size(given) for given in step.root.attr[1]]
            elif size(step.root.size) or any(
                size(each.base.size)
                for each in step.operands[-len(step.formula.stores) :]
                if step.formula.kind in ("rows", "columns")
            ):
                args = [*map(size, step.formula.symbols), *views]
            else:
                continue
            self.calls.append((placement.kernel(step, sizes), args))
        is_worthwhile = uses_graphs and placement.device.type == "cuda" and len(self.calls) > 1
        self.replays = Replays(placement.device) if is_worthwhile else None

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        device = self.placement.device
        results = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.results]
        sources = [*inputs, *results, *self.constants, self.placement.arena(self.arena_bytes)]
        if self.replays is None:
            self.launch(sources)
        else:
            self.replays.run(self.launch, sources)
        return results

    def launch(self, sources: Sequence[torch.Tensor]) -> None:
        typed: dict[torch.dtype, torch.Tensor] = {}

        def open_view(view: _View) -> torch.Tensor:
            number, dtype, shape, strides, offset = view
            if number != _ARENA:
                source = sources[number]
                return source.as_strided(shape, strides, source.storage_offset() + offset)
            if dtype not in typed:
                typed[dtype] = sources[_ARENA].view(dtype)
            return typed[dtype].as_strided(shape, strides, offset)

        for kernel, args in self.calls:
            kernel(*[open_view(arg) if type(arg) is _View else arg for arg in args])
