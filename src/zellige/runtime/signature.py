"""What a function asks of its arguments, and the full check of one call against that.

The generated launcher accepts the usual calls by itself. Whatever it does not accept comes here,
so this module alone decides what is valid and words the errors.
"""

import functools
import numbers
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from zellige.errors import ArgumentError, ProgramError, UnsupportedError
from zellige.ir import Buffer, Const, Expr, Func, Var, arith, walk
from zellige.runtime import arrays, host_code
from zellige.runtime.arrays import ArrayView, Device, expected

Views = Mapping[Buffer, ArrayView]


class Slot(NamedTuple):
    """One extent or stride of a parameter. What the array reports, times `scale`, must equal `expr`."""

    buffer: Buffer
    axis: int
    is_stride: bool
    expr: Expr
    scale: int

    def __str__(self) -> str:
        return f"{'stride' if self.is_stride else 'axis'} {self.axis} of {self.buffer.name!r}"

    @property
    def is_fixed(self) -> bool:
        return isinstance(self.expr, Const) and self.scale == 1

    def read(self, view: ArrayView) -> int:
        return (view.strides if self.is_stride else view.shape)[self.axis] * self.scale


class Binding(NamedTuple):
    """`var` is `(slot - offset) // factor`; both mention only variables that are bound earlier."""

    var: Var
    slot: Slot
    factor: Expr
    offset: Expr


class Call(NamedTuple):
    """Arguments that passed the checks. `device` is None if there is no array among them."""

    views: dict[Buffer, ArrayView]
    values: dict[Var, Any]
    device: Device | None


def is_dense(buffer: Buffer) -> bool:
    return buffer.strides == arith.dense_strides(buffer.shape)


def is_packed(buffer: Buffer) -> bool:
    """Whether each element of the array holds two of the buffer, along the last axis."""
    return buffer.dtype.bits == 4 and bool(buffer.shape)


def _slots(buffer: Buffer) -> Iterator[Slot]:
    last = len(buffer.shape) - 1
    pair = 2 if is_packed(buffer) else 1
    for axis, extent in enumerate(buffer.shape):
        if pair == 2 and last == 0 and isinstance(extent, Const):
            extent = arith.lift(extent.lo + extent.lo % 2)
        yield Slot(buffer, axis, False, extent, pair if axis == last else 1)
    for axis, stride in enumerate(buffer.strides):
        yield Slot(buffer, axis, True, stride, 1 if axis == last else pair)


def _solve(slot: Slot, var: Var) -> Binding | None:
    if slot.expr is var:
        return Binding(var, slot, arith.ONE, arith.ZERO)
    offset = walk.substitute(slot.expr, {var: arith.ZERO})
    factor = arith.sub(walk.substitute(slot.expr, {var: arith.ONE}), offset)
    is_linear = arith.add(arith.mul(factor, var), offset) == slot.expr
    return Binding(var, slot, factor, offset) if is_linear else None


def _plan_bindings(slots: Sequence[Slot], given: Iterable[Var]) -> list[Binding]:
    """Bind each symbol from the first slot that decides it. A product is a last resort: it may be zero."""
    known, plan = set(given), list[Binding]()
    while True:
        unknowns = ((slot, slot.expr.vars - known) for slot in slots)
        solved = [binding for slot, rest in unknowns if len(rest) == 1 and (binding := _solve(slot, *rest))]
        if not solved:
            return plan
        plan.append(min(solved, key=lambda binding: not isinstance(binding.factor, Const)))
        known.add(plan[-1].var)


def _scalar(var: Var, value: Any) -> Any:
    if getattr(value, "ndim", None) == 0 and (not arrays.is_torch_tensor(value) or value.is_cpu):
        arrays.refuse_other_meanings(value, var.name)
        value = value.item()
    if var.dtype.is_float:
        if isinstance(value, numbers.Real):
            return host_code.convert(value if isinstance(value, int) else float(value), var.dtype)
        raise expected(var.name, f"a number, got {type(value).__name__}")
    kind = "a bool" if var.dtype.kind == "bool" else f"an integer from {var.lo} to {var.hi}"
    if not isinstance(value, numbers.Integral):
        raise expected(var.name, f"{kind}, got {type(value).__name__}")
    if not var.lo <= operator.index(value) <= var.hi:
        raise expected(var.name, f"{kind}, got {value}")
    return bool(value) if var.dtype.kind == "bool" else int(value)


def _tuple_text(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


class Signature:
    """The parameters of `func`, of which the call allocates those at the positions `outputs`."""

    def __init__(self, func: Func, outputs: Sequence[int]) -> None:
        self.func = func
        self.outputs = [param for p in outputs if isinstance(param := func.params[p], Buffer)]
        self.inputs = [param for position, param in enumerate(func.params) if position not in outputs]
        self.scalars = [param for param in self.inputs if isinstance(param, Var)]
        self.tensors = [param for param in self.inputs if isinstance(param, Buffer)]
        self.allocated = [*self.outputs, *func.scratch]
        accesses = walk.accesses(func.body)
        self.touched = {access.buffer.root for access in accesses}
        self.written = {access.buffer.root for access in accesses if access.is_write}
        self.read = {access.buffer.root for access in accesses if not access.is_write}
        self.slots = {buffer: list(_slots(buffer)) for buffer in self.tensors}
        self.evaluator = functools.cache(host_code.evaluator)
        self._plans: dict[tuple[Slot, ...], list[Binding]] = {}

        declared = [*self.allocated, *(buffer for buffer in self.tensors if buffer in self.touched)]
        mentioned = [expr.vars for buffer in declared for expr in (*buffer.shape, *buffer.strides)]
        self.needed = sorted(set(walk.free_vars(func.body)).union(*mentioned), key=lambda var: var.key)
        """The scalars and symbols whose values a launch uses."""
        self._refuse_what_no_call_can_pass()

    def _refuse_what_no_call_can_pass(self) -> None:
        for buffer in (*self.tensors, *self.outputs):
            if is_packed(buffer) and buffer.strides[-1] != arith.ONE:
                message = f"{buffer.name!r} is {buffer.dtype}, so its last stride must be 1"
                raise UnsupportedError(message, buffer.span)
        bound = {*self.scalars, *(binding.var for binding in self.bindings(self.tensors))}
        for var in self.needed:
            if var not in bound:
                raise ProgramError(
                    f"no argument of {self.func.name!r} decides the dynamic size {var.name!r}",
                    self.func.span,
                    hint="use it in the shape or strides of an input, or pass it as a scalar parameter",
                )

    def bindings(self, present: Iterable[Buffer], views: Mapping[Buffer, ArrayView] = {}) -> list[Binding]:
        """Where the symbols come from: extents, then strides, and last the strides that mean nothing."""

        def rank(slot: Slot) -> int:
            view = views.get(slot.buffer)
            return slot.is_stride and 1 + (view is not None and not _stride_matters(view, slot.axis))

        slots = tuple(sorted((s for b in present for s in self.slots[b] if s.expr.vars), key=rank))
        if slots not in self._plans:
            self._plans[slots] = _plan_bindings(slots, self.scalars)
        return self._plans[slots]

    def arrange(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
        """The arguments in the order of `inputs`."""
        rest = [param.name for param in self.inputs[len(args) :]]
        if len(args) <= len(self.inputs) and sorted(named) == sorted(rest):
            return (*args, *(named[name] for name in rest))
        names = ", ".join(param.name for param in self.inputs)
        got = f"{len(args)}{f' and the keywords {list(named)}' * bool(named)}"
        returned = ", ".join(buffer.name for buffer in self.outputs)
        raise ArgumentError(
            f"{self.func.name}({names}) takes {len(self.inputs)} arguments, got {got}",
            hint=returned and f"the kernel allocates and returns {returned}",
        )

    def check(self, args: tuple[Any, ...]) -> Call:
        """Check arranged arguments, and bind the symbols."""
        views: dict[Buffer, ArrayView] = {}
        values: dict[Var, Any] = {}
        for param, arg in zip(self.inputs, args, strict=True):
            if isinstance(param, Var):
                values[param] = _scalar(param, arg)
            elif arg is not None or param in self.touched:
                views[param] = arrays.view_of(arg, param.name)
                self._check_kind(param, views[param])
        device = _common_device(views)
        plan = self.bindings(views, views)
        for binding in plan:
            values[binding.var] = self._bind(binding, views[binding.slot.buffer], values)
        for var in self.needed:
            if var not in values:
                unseen = (slot for b in self.tensors if b not in views for slot in self.slots[b])
                absent = next(slot.buffer for slot in unseen if var in slot.expr.vars)
                raise expected(absent.name, f"a tensor, which decides {var.name!r}, got None")
        for buffer, view in views.items():
            self._check_layout(buffer, view, values, plan)
        return Call(views, values, device)

    def _check_kind(self, buffer: Buffer, view: ArrayView) -> None:
        problem = hint = None
        if view.dtype not in (accepted := arrays.storage_dtypes(buffer.dtype)):
            problem = f"dtype {' or '.join(accepted)}, got {view.dtype}"
            hint = "convert the argument, or build the kernel for its dtype"
        elif len(view.shape) != len(buffer.shape):
            got = f"rank {len(view.shape)}, shape {view.shape}"
            problem = f"rank {len(buffer.shape)}, shape {_tuple_text(buffer.shape)}, got {got}"
            hint = "reshape the argument"
        elif view.device.type not in arrays.DEVICE_KINDS:
            problem = f"device {' or '.join(arrays.DEVICE_KINDS)}, got {view.device}"
        elif buffer in self.written and not view.is_writable:
            problem = "a writable array, since the kernel writes it, got a read-only one"
        elif buffer in self.written and arrays.overlaps_itself(view.shape, view.strides):
            problem = f"distinct elements, since the kernel writes it, got the strides {view.strides}"
            hint = "pass a contiguous copy, not a broadcast or overlapping view"
        elif buffer in self.touched and all(view.shape):
            if not view.address:
                problem = f"a tensor with memory, got a {type(view.owner).__name__} without"
            elif view.address % buffer.dtype.bytes:
                problem = f"an address that is a multiple of {buffer.dtype.bytes}, got {view.address:#x}"
        if problem:
            raise expected(buffer.name, problem, hint=hint)

    def _bind(self, binding: Binding, view: ArrayView, values: dict[Var, Any]) -> int:
        var, slot = binding.var, binding.slot
        factor = self.evaluator(binding.factor)(values)
        value = (slot.read(view) - self.evaluator(binding.offset)(values)) // factor if factor else 0
        lowest = max(var.lo, 0) if slot.is_stride else var.lo
        if lowest <= value <= var.hi:
            return value
        if slot.is_stride and not _stride_matters(view, slot.axis):
            return lowest
        problem = f"{var.name} from {lowest} to {var.hi}, got {value} from {slot}"
        hint = f"declare it as T.dynamic({var.name!r}, 'int64')" if value > var.hi else None
        raise expected(slot.buffer.name, problem, hint=hint)

    def _check_layout(
        self, buffer: Buffer, view: ArrayView, values: dict[Var, Any], plan: list[Binding]
    ) -> None:
        for slot in self.slots[buffer]:
            if slot.is_stride and not _stride_matters(view, slot.axis):
                continue
            if not slot.expr.vars <= values.keys() or self.evaluator(slot.expr)(values) == slot.read(view):
                continue
            peers = [peer for peer in self.slots[buffer] if peer.is_stride == slot.is_stride]
            what, got = ("strides", view.strides) if slot.is_stride else ("shape", view.shape)
            sources = *((var, "its argument") for var in self.scalars), *(binding[:2] for binding in plan)
            notes = [f"{v.name} is {values[v]}, from {place}" for v, place in sources if v in slot.expr.vars]
            if is_packed(buffer):
                notes.append(f"each element of the array holds two {buffer.dtype} values of the last axis")
            wanted = _tuple_text(self._expected(peer, values) for peer in peers)
            is_strided = slot.is_stride and is_dense(buffer)
            hint = "pass a contiguous copy, or declare a T.StridedTensor" if is_strided else None
            raise expected(buffer.name, f"{what} {wanted}, got {got}", notes=notes, hint=hint)

    def _expected(self, slot: Slot, values: dict[Var, Any]) -> str:
        if not slot.expr.vars <= values.keys():
            return str(slot.expr)
        value = self.evaluator(slot.expr)(values)
        text = str(value / slot.scale if value % slot.scale else value // slot.scale)
        return f"{slot.expr} = {text}" if slot.expr.vars and slot.scale == 1 else text


def _stride_matters(view: ArrayView, axis: int) -> bool:
    return view.shape[axis] > 1 and all(view.shape)


def _common_device(views: Views) -> Device | None:
    first = next(iter(views), None)
    for buffer, view in views.items():
        if first and view.device != (device := views[first].device):
            problem = f"device {device}, where {first.name!r} is, got {view.device}"
            raise expected(buffer.name, problem, hint="move all the tensors to one device")
    return views[first].device if first else None
