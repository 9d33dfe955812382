"""A function's kernels, with the place of every tensor that they are given."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from zellige import dtypes
from zellige.entry import targets
from zellige.entry.kernel import JITKernel, uncompiled
from zellige.graph import dims
from zellige.graph.arrays import to_torch
from zellige.graph.dims import Dim, Symbol
from zellige.graph.lowering import ahead, formulas, gaps, launches, memory, overwrites, programs, schedules
from zellige.graph.lowering import tensors as t
from zellige.graph.lowering.decompose import decompose
from zellige.graph.lowering.factors import pad_factors
from zellige.graph.lowering.formulas import Step
from zellige.graph.lowering.fusion import Group
from zellige.graph.lowering.launches import Address, Agenda, Array, Condition, Equipment, Routine, Site
from zellige.graph.lowering.sweeps import fuse_with_sweeps
from zellige.graph.lowering.tensors import Tensor, Window
from zellige.graph.nodes import Call, Constant, Function, Var
from zellige.graph.ops import indexing
from zellige.graph.ops.checks import Requirement
from zellige.graph.ops.registry import op_name
from zellige.ir import arith
from zellige.runtime.backend import Options
from zellige.templates.machines import machine_for

_MOST_NAMED_OPS = 4


def _step(group: Group, values: Mapping[Var, Any]) -> Step:
    # Merged groups have members of equal order, which a set would name differently in each run.
    members = sorted({group.root: None} | group.members, key=lambda x: x.order)
    owned = (x.origin for x in members if not isinstance(x, t.View) or x is group.root)
    variables = list(dict.fromkeys(var for var in owned if var in values))
    if isinstance(group.root, t.Kernel):
        program, results = group.root.program, group.root.results
        name = program.trace.__name__ if isinstance(program, t.Tailored) else program.func.name
        operands = [*group.operands, *(Window.dense(x) for x in results if x.older is None)]
        return Step(name, None, operands, variables, group.root)
    computing = dict.fromkeys(x.origin for x in members if not isinstance(x, t.View | t.Literal))
    calls = [values[var] for var in computing if isinstance(values.get(var), Call)]
    names = list(dict.fromkeys(re.sub(r".*\.", "", str(op_name(call))) for call in calls))
    names = ["attention"] if isinstance(group.root, t.Attention) else names
    names = ["check_indices"] if isinstance(group.root, t.Check) else names
    return Step("_".join(names[:_MOST_NAMED_OPS]) or "copy", *formulas.write(group), variables, group.root)


class Plan:
    """The kernels for a function from tensors to a tuple of tensors, for all values of its symbols.

    `writes` maps the positions of results to those of the inputs whose memory they take. A plan that
    `packs_weights` is for the CPU alone.
    """

    def __init__(
        self, function: Function, writes: Mapping[int, int], packs_weights: bool = False, is_gpu: bool = False
    ) -> None:
        self.function, self.symbols = function, function.params[-1].struct_info.dims
        results, checks = decompose(function, packs_weights)
        if is_gpu:
            pad_factors([*results, *checks])
        self.writes, (self.results, tensors) = writes, overwrites.arrange(results, checks, writes)
        values = {binding.var: binding.value for binding in function.body.bindings}
        self.requirements = [Requirement.of(x) for x in values.values() if op_name(x) == "assert_le"]
        for x in (x for x in tensors if isinstance(x, t.Update)):
            slacks = indexing.slacks(x.size, x.offset, x.strides, x.extents)
            self.requirements += (Requirement(s, indexing.OUTSIDE) for s in slacks if dims.bounds(s)[0] < 0)
        self.steps = [_step(x, values) for x in fuse_with_sweeps(tensors, [*self.results, *checks], is_gpu)]
        self.steps = gaps.close_gaps(self.steps, set(writes.values())) if is_gpu else self.steps
        self.agenda = self._lay_out()

    def routine(self, conditions: Sequence[Condition], uses_graphs: bool) -> Routine:
        """Its places are `Placement`s. Its own requirements are checked before `conditions`."""
        own = [launches.required(dims.unwrap(each.slack), each.text) for each in self.requirements]
        symbols, conditions = [symbol.expr for symbol in self.symbols], [*own, *conditions]
        return Routine(self.agenda, symbols, conditions, lambda at, size: at.equip(self, size), uses_graphs)

    def part(self, steps: list[Step], given: Sequence[Tensor], results: list[Tensor]) -> Plan:
        """The plan of some of its steps, whose inputs are `given`."""
        part = copy.copy(self)
        part.steps, part.results = steps, results
        part.agenda = part._lay_out(given)
        return part

    def _lay_out(self, given: Sequence[Tensor] | None = None) -> Agenda:
        inputs = len(self.function.params) - 1 if given is None else len(given)
        fresh = [x for position, x in enumerate(self.results) if position not in self.writes]
        sources = {overwrites.home(x): inputs + position for position, x in enumerate(fresh)}
        sources |= {x: position for position, x in enumerate(given or ())}
        self.constants: list[Constant] = []
        lifetimes: dict[Tensor, memory.Lifetime] = {}
        for number, step in enumerate(self.steps):
            for base in (overwrites.home(operand.base) for operand in step.operands):
                if isinstance(base, t.Input):
                    sources.setdefault(base, base.position)
                elif isinstance(base, t.Data) and base not in sources:
                    sources[base] = inputs + len(fresh) + len(self.constants)
                    self.constants.append(base.constant)
                elif base not in sources:
                    first = lifetimes[base].first if base in lifetimes else number
                    lifetimes[base] = memory.Lifetime(first, number, _bytes(base.size, base))
        places, slots = memory.place(lifetimes)
        first_slot = inputs + len(fresh) + len(self.constants)

        def address(operand: Window) -> Address:
            slot, start = places.get(base := overwrites.home(operand.base), (0, 0))
            offset = dims.unwrap(start + _bytes(operand.offset, operand.base))
            return Address(sources.get(base, first_slot + slot), offset)

        sites: dict[tuple[Any, Site], tuple[int, Step]] = {}
        calls = []
        for step in self.steps:
            number, _ = sites.setdefault((step.formula or step.root.program, _site(step)), (len(sites), step))
            calls.append((number, tuple(map(address, step.operands))))
        self.site_steps = [step for _, step in sites.values()]
        """One of the steps that each site of the agenda stands for."""
        results = tuple(_array(Window.dense(x)) for x in fresh)
        slots_bytes, writes = tuple(map(dims.unwrap, slots)), tuple(sorted(self.writes.items()))
        return Agenda(results, slots_bytes, tuple(site for _, site in sites), tuple(calls), writes)


def _bytes(count: Dim, like: Tensor) -> Dim:
    return dims.as_dim(count * dtypes.parse(like.dtype).bytes)


def _array(operand: Window) -> Array:
    shape, strides = (tuple(map(dims.unwrap, each)) for each in (operand.shape, operand.strides))
    return Array(str(operand.base.dtype), shape, strides)


def _site(step: Step) -> Site:
    arrays, formula = map(_array, step.operands), step.formula
    if formula is None:
        given = (next(arrays) if x is None else x for x in step.root.arguments)
        arguments = (x if isinstance(x, Array | float | bool) else dims.unwrap(x) for x in given)
        return Site(tuple(arguments), arith.ONE)
    written = step.operands[-len(formula.stores) :] if formula.kind in ("rows", "columns") else ()
    stored = step.root.inputs[1] if isinstance(step.root, t.Update) else step.root
    work = sum((operand.base.size for operand in written), stored.size)
    return Site((*map(dims.unwrap, formula.symbols), *arrays), dims.unwrap(work))


class Placement:
    """Where a build runs: its target and device, with the kernels and the constants that are there."""

    def __init__(self, target: str, device: torch.device) -> None:
        self.target, self.device = target, device
        self.machine, self.is_cpu = machine_for(target, device.index or 0), target.startswith("cpu")
        self._kernels: dict[Any, JITKernel] = {}
        self._constants: dict[Constant, torch.Tensor] = {}

    def kernel(self, step: Step, sizes: Mapping[Symbol, int]) -> JITKernel:
        """It is traced, and not yet compiled."""
        formula = step.formula
        schedule = formula and schedules.choose_schedule(formula, sizes, self.machine)
        key: Any = (formula, type(schedule), schedule) if formula else step.root.program
        if isinstance(key, t.Tailored):
            key = key.trace(self.machine, dims.substitute(key.rows, sizes), *key.constants)
        if key not in self._kernels:
            finds_races = self.target.startswith(("interpreter", "simulator"))
            program = programs.trace(formula, schedule, finds_races, step.name) if formula else key
            options = Options(fast_math=bool(formula and schedules.may_approximate(formula, self.machine)))
            self._kernels[key] = uncompiled(program, None, targets.parse(self.target), options)
        return self._kernels[key]

    def length_limit(self, step: Step, sizes: Mapping[Symbol, int]) -> tuple[Dim, int] | None:
        """A length, and the most of it for which the kernel for `sizes` sums accurately."""
        schedule = step.formula and schedules.choose_schedule(step.formula, sizes, self.machine)
        return schedules.length_limit(step.formula, schedule, self.machine) if step.formula else None

    def constant(self, constant: Constant) -> torch.Tensor:
        if constant not in self._constants:
            data, is_packed = to_torch(constant.array).to(self.device), type(constant) is not Constant
            self._constants[constant] = data.clone() if is_packed else data  # A clone is aligned.
        return self._constants[constant]

    def equip(self, plan: Plan, size: launches.Size) -> Equipment:
        sizes = {symbol: size(symbol.expr) for symbol in plan.symbols}
        constants = [self.constant(constant) for constant in plan.constants]
        marks = dict(zip(sizes, ahead.span_of(plan, self).stand_in(tuple(sizes.values())), strict=True))

        def kernel_of(site: int) -> JITKernel:
            step = plan.site_steps[site]
            limit = marks != sizes and self.length_limit(step, marks)
            is_too_long = limit and dims.substitute(limit[0], sizes) > limit[1]
            return self.kernel(step, sizes if is_too_long else marks)

        return Equipment(self.device, kernel_of, constants)
