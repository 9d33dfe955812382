"""A built graph's record in an export: its launches, its constants, and the kernels for some sizes.

A loaded graph takes any size that the original does, and uses the kernels of the nearest sizes that the
original had run. Where such a kernel's sums would grow too long for it, a second one takes over.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from zellige import dtypes, ir
from zellige.entry import targets
from zellige.entry.kernel import JITKernel
from zellige.errors import ArgumentError
from zellige.export import kernels
from zellige.export.container import Blobs, ExportError, blob
from zellige.export.kernels import StoredKernel
from zellige.export.processors import Processor
from zellige.export.programs import Decoder, Encoder
from zellige.graph import dims, types
from zellige.graph.lowering import ahead, arguments, launches
from zellige.graph.lowering.executable import Executable, Segment, writes_of
from zellige.graph.lowering.launches import Agenda, Array, Equipment, Launches, Routine, Site, Size, remember
from zellige.graph.lowering.plan import Placement
from zellige.graph.nodes import Constant, Function, Tuple, Var
from zellige.ir import arith
from zellige.runtime.arrays import Device
from zellige.runtime.signature import Signature

_USUAL_SIZE = 128
"""What a symbol is taken to be if the graph has never run."""


def _refuse(reason: str) -> ExportError:
    hint = "zellige.graph.save stores any module, unbuilt"
    return ExportError(f"this graph cannot be exported: {reason}", hint=hint)


def _only_segment(built: Executable, name: str) -> tuple[Function, Segment]:
    built[name]
    function = built.module[name]
    steps, _ = built.bodies[function.body]
    if len(steps) != 1 or not isinstance(steps[0], Segment):
        raise _refuse("it has control flow, or calls Python")
    for param in function.params:
        type_ = param.struct_info
        if not isinstance(type_, types.TensorStructInfo) or type_.dims is None or not type_.dtype:
            raise _refuse(f"its parameter {param.name!r} is not a tensor of a declared shape and dtype")
    if len(steps[0].writes) != len(writes_of(function)):
        raise _refuse("it writes to its arguments, and the module calls it too")
    if steps[0].general is None:
        raise _refuse("some shape is known only once the arguments are")
    return function, steps[0]


def usual_place(built: Executable, name: str) -> tuple[targets.TargetName, Device]:
    """Where the graph last ran, or else where it would."""
    versions = _only_segment(built, name)[1].generals.values()
    used = [placement for version in versions if version for placement, _ in version.routine]
    if not used:
        device = targets.default_device(built.target)
        return built.target or targets.for_device(device), device
    target = targets.parse(used[-1].target)
    assert target is not None
    return target, Device(used[-1].device.type, used[-1].device.index or 0)


def _interface(function: Function, name: str) -> ir.Func:
    """A function with no body, whose `Signature` checks the arguments and binds the symbols."""
    params = []
    for param in function.params:
        shape, dtype = tuple(map(dims.unwrap, param.struct_info.dims)), dtypes.parse(param.struct_info.dtype)
        params.append(ir.Buffer(param.name, dtype, shape, arith.dense_strides(shape), "global"))
    return ir.Func(name, tuple(params), ())


def _structure(result: Any) -> Any:
    """Nested lists, with None for each tensor."""
    if isinstance(result, Tuple):
        return [_structure(field) for field in result.fields]
    if not isinstance(result, Var | Constant):
        raise _refuse("it returns something other than tensors")
    return None


def record(
    built: Executable, name: str, processor: Processor, device: Device, encoder: Encoder, blobs: Blobs
) -> dict[str, Any]:
    function, segment = _only_segment(built, name)
    version: Any = segment.general_for(str(processor.target).startswith("cpu"))
    source, plan = version.source, version.plan
    place = torch.device(str(Device(processor.device_type, device.ordinal)))
    runs = [run for run in version.routine if run[0].device.type == place.type]
    placement = runs[-1][0] if runs and runs[-1][0].target in (place.type, str(processor.target)) else None
    placement = placement or Placement(str(processor.target), place)
    usual = tuple(min(_USUAL_SIZE, symbol.expr.hi) for symbol in segment.symbols)
    numbers: dict[JITKernel, int] = {}
    choices, limits = [], list[Any]()
    for sizes in dict.fromkeys(sizes for _, sizes in runs) | ahead.span_of(plan, placement).ready or [usual]:
        values = dict(zip(segment.symbols, sizes, strict=True))
        chosen = (placement.kernel(step, values) for step in plan.site_steps)
        choices.append([sizes, [numbers.setdefault(kernel, len(numbers)) for kernel in chosen]])
        limits.append([])
        for site, step in enumerate(plan.site_steps):
            if limit := placement.length_limit(step, values):
                longest = {**values, **{symbol: symbol.expr.hi for symbol in dims.symbols(limit[0])}}
                kernel = numbers.setdefault(placement.kernel(step, longest), len(numbers))
                limits[-1].append((site, dims.unwrap(limit[0]), limit[1], kernel))
    pairs, requirements = list(source.assumed), plan.requirements

    def assume(wanted: dims.Dim, found: dims.Dim) -> bool:
        pairs.append((wanted, found))
        return True

    declared = function.ret_struct_info
    if function.checks_result and not types.fits(source.results[-1].struct_info, declared, assume):
        raise _refuse(f"it is declared to return {declared}, and never does")
    shapes: dict[str, Any] = {
        "interface": _interface(function, name),
        "symbols": [symbol.expr for symbol in segment.symbols],
        "equal": [(dims.unwrap(a), dims.unwrap(b)) for a, b in pairs],
        # Slacks go first, so that each has its text. A reader that knows none still checks them.
        "extents": [*map(dims.unwrap, [*(r.slack for r in requirements), *version.doubtful_extents])],
        "required": [requirement.text for requirement in requirements],
        "limits": limits,
        "layout": [getattr(plan.agenda, part) for part in ("results", "slots_bytes", "sites", "calls")],
    }
    if plan.writes:  # A reader that knows no writes fails on one more field, and so cannot ignore them.
        shapes["layout"].append(plan.agenda.writes)
    return {
        "shapes": encoder.encode(shapes),
        "inputs": [function.params.index(var) for var in segment.inputs],
        "structure": _structure(source.results[-1]),
        "constants": [blobs.add(constant.array.tobytes()) for constant in plan.constants],
        "choices": choices,
        "kernels": [kernels.record(kernel, processor, device, encoder, blobs) for kernel in numbers],
        "cuda_graphs": built.cuda_graphs,
    }


def _agenda(results: Any, slots_bytes: Any, sites: Any, calls: Any, writes: Any = ()) -> Agenda:
    def site(arguments: Any, work: ir.Expr) -> Site:
        return Site(tuple(Array(*each) if isinstance(each, tuple) else each for each in arguments), work)

    arrays, places = tuple(Array(*each) for each in results), tuple(site(*each) for each in sites)
    steps = tuple((number, tuple(launches.Address(*each) for each in given)) for number, given in calls)
    return Agenda(arrays, slots_bytes, places, steps, writes)


def _unequal(a: ir.Expr, b: ir.Expr, size: Size) -> Exception:
    return ArgumentError(f"this graph was exported for {a} equal to {b}, and got {size(a)} and {size(b)}")


def _negative(extent: ir.Expr, size: Size) -> Exception:
    return ArgumentError(f"the extent {extent} is negative for these arguments: {size(extent)}")


class StoredGraph:
    """A loaded graph. Call it, or `graph[name]`, with torch tensors or NumPy arrays, as the original."""

    def __init__(
        self, stored: dict[str, Any], processor: Processor, decoder: Decoder, payload: memoryview
    ) -> None:
        self._others = [StoredGraph(each, processor, decoder, payload) for each in stored.get("others", ())]
        self._stored, self._processor, self._shapes = stored, processor, decoder.decode(stored["shapes"])
        shapes, self._signature = self._shapes, Signature(self._shapes["interface"], ())
        extents = (extent for param in shapes["interface"].params for extent in param.shape)
        self._symbols = list({var for extent in extents for var in extent.vars})
        conditions = [
            *map(launches.required, shapes["extents"], shapes.get("required", ())),
            *(launches.equal(a, b, _unequal) for a, b in shapes["equal"]),
            *(launches.Condition(extent, _negative) for extent in shapes["extents"]),
        ]
        agenda = _agenda(*shapes["layout"])
        self._routine = Routine(agenda, self._symbols, conditions, self._equip, stored["cuda_graphs"])
        self._door = arguments.door(self._run, {n: stored["inputs"][source] for n, source in agenda.writes})
        self._kernels = [StoredKernel(each, processor, decoder, payload) for each in stored["kernels"]]
        data = (np.frombuffer(blob(payload, place), np.uint8).copy() for place in stored["constants"])
        self._constants = {torch.device("cpu"): [torch.from_numpy(each).clone() for each in data]}
        self._launches: dict[Any, Launches] = {}

    def __repr__(self) -> str:
        func = self._signature.func
        return f"<StoredGraph {func.name}({', '.join(param.name for param in func.params)})>"

    def _prepare(self, tensors: Sequence[torch.Tensor]) -> Launches:
        _, values, found = self._signature.check(self._signature.arrange(tuple(tensors), {}))
        target = self._processor.target
        place = found or targets.default_device(target)
        if place.type != target.device_type:
            raise ArgumentError(f"this graph was exported for {target}, and got tensors on {place}")
        return self._routine[torch.device(str(place)), tuple(values[symbol] for symbol in self._symbols)]

    def _equip(self, device: torch.device, size: Size) -> Equipment:
        shapes = self._shapes

        def distance(choice: Any) -> float:
            pairs = zip(choice[0], map(size, shapes["symbols"]), strict=True)
            return sum(abs(math.log((a + 1) / (b + 1))) for a, b in pairs)

        choices = self._stored["choices"]
        nearest = choices.index(min(choices, key=distance))
        chosen = list(choices[nearest][1])
        for site, length, most, kernel in shapes["limits"][nearest] if "limits" in shapes else ():
            if size(length) > most:
                chosen[site] = kernel
        if device not in self._constants:
            self._constants[device] = [each.to(device) for each in self._constants[torch.device("cpu")]]
        return Equipment(device, lambda site: self._kernels[chosen[site]], self._constants[device])

    def __getitem__(self, name: str) -> StoredGraph:
        functions = {each._shapes["interface"].name: each for each in (self, *self._others)}
        if name not in functions:
            raise ExportError(f"the file has no function {name!r}; it has {[*functions]}")
        return functions[name]

    def __call__(self, *args: Any) -> Any:
        return self._door(args)

    def _run(self, tensors: list[Any], device: torch.device | None) -> Any:
        for arg in tensors:
            if type(arg) is not torch.Tensor:
                raise ArgumentError(f"expected torch tensors or NumPy arrays, got {type(arg).__name__}")
        key = device, *[(tensor.shape, tensor.dtype) for tensor in tensors]
        launch = self._launches.get(key) or remember(self._launches, key, self._prepare(tensors))
        results = iter(launch([tensors[position] for position in self._stored["inputs"]]))

        def assemble(structure: Any) -> Any:
            return next(results) if structure is None else tuple(map(assemble, structure))

        return assemble(self._stored["structure"])
