"""Library functions are tile programs, which are traced on the arguments of a call.

    @tile_function()
    def scale(x: floats(TOKENS, WIDTH), factor: T.float32) -> torch.Tensor:
        out = like(x)
        write_each(tiler().stream(x.shape[1], 8), out, lambda *at: x[at] * factor)
        return out

A parameter's annotation says what the body gets for it:

- A `Form` or a dtype: the kernel's parameter.
- A type with `torch.Tensor` in it: an `Argument`, which the body asks about and then declares.
- `object`: nothing. Any other type: the value, which is compiled in.

None stays None if it is the default or the type allows it. Whatever the body learns of the call, it learns
through this module, which notes it as a *fact*. A later call with the same facts runs the same kernel, so
a check of facts runs once. The launcher checks the rest at every call.
"""

import functools
import inspect
import typing
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

import zellige
import zellige.language as T
from zellige import dtypes
from zellige.ir import Buffer, Expr, Var, arith, walk
from zellige.kernels import config
from zellige.kernels._checks import dtype_among, not_empty, positive, reject, shape_of
from zellige.kernels._dispatch import empty, only_allocates, operator, rehearsal, tiler_of
from zellige.kernels._sources import Condition, HostFunction, Known, Source, applied, finder
from zellige.kernels._tile_sizes import Tiler
from zellige.language import parameters, tracer, values
from zellige.language.arrays import Array
from zellige.language.program import PrimFunc, run_traced
from zellige.language.snapshots import Snapshot
from zellige.templates.machines import Machine, machine_of

_least: dict[Expr, int] = {}


def fixed(name: str, least: int = 1) -> Any:
    """A size that is compiled in: the `int` parameter of that name, or else an extent of some tensor."""
    _least[values.to_index(size := T.dynamic(f"fixed_{name}"))] = least
    return size


def count(name: str) -> Any:
    """The annotation of the parameter `name`, a positive integer that is not compiled in."""
    return values.counting(Var(name, dtypes.index, (1, dtypes.int32.highest)))


TOKENS, STREAMS, HIDDEN, WIDTH = T.dynamic("tokens"), fixed("streams"), fixed("hidden"), fixed("width")


class Form(NamedTuple):
    """A tensor of a dtype, or of any in a tuple. It is contiguous or has `strides`, where None is any."""

    shape: Sequence[Any]
    dtype: Any
    strides: Sequence[Any] | None = None


class Argument(NamedTuple):
    """An argument, or something that each call makes of the one at `position`."""

    name: str
    source: Source
    position: int


class _Trace:
    """One run of a function's body. `given` has the arguments of the call."""

    def __init__(self, body: Callable[..., Any], given: dict[str, Any], schedule: Any) -> None:
        self.body, self.given, self.schedule = body, given, schedule
        self.stages: list[dict[Source, Any]] = [{}]
        """The facts and their values. A call looks those of a stage up before it computes the next."""
        self.sizes: dict[Any, Expr] = {}
        self.homes: dict[Any, Source] = {}
        """Where a call finds each buffer, scalar and dynamic size."""
        self.inputs: dict[Buffer | Var, Argument] = {}
        self.results: dict[Buffer, tuple[Any, ...] | None] = {}
        """With the arguments of `empty`, unless the tensor is contiguous and just as it is declared."""
        self.first: Any = None
        """The source of a tensor, whose device is the call's."""

    def evaluate(self, source: Source) -> Any:
        code = HostFunction(self.body)
        return code.returning(code.text(source))(**self.given)

    def ask(self, source: Source) -> Any:
        facts = next((stage for stage in self.stages if source in stage), self.stages[-1])
        if source not in facts:
            facts[source] = self.evaluate(source)
        return facts[source]

    def source_of(self, item: Any) -> Any:
        if isinstance(item, values.Value):
            item = item.scalar.exact or item.scalar.expr
            return self.homes[item] if isinstance(item, Var) else item
        if isinstance(item, Array):
            return item.buffer
        if type(item) is tuple:
            return tuple(map(self.source_of, item))
        return item.source if isinstance(item, Argument) else item

    def run(self) -> Any:
        signature = inspect.signature(self.body).parameters.values()
        opened = {each.name: _opened(each, position) for position, each in enumerate(signature)}
        forms = {each.name: each.annotation for each in signature if _is_declaration(each.annotation)}
        tensors = [name for name, form in forms.items() if isinstance(form, Form) and opened[name]]
        # The tensor with most of the fixed sizes goes first, so that few shapes are read.
        for name in sorted(tensors, key=lambda name: -len(_fixed_axes(forms[name]))):
            _read_sizes(opened[name], forms[name])
        declared = {name: declare(opened[name], form) for name, form in forms.items()}
        return self.source_of(_macro(self.body)(**opened | declared))

    def caller(self, program: PrimFunc, returned: Any, kernel_for: Any, is_rehearsed: bool) -> Any:
        """A function of the call's arguments that allocates, launches and returns."""
        code = HostFunction(self.body, self.homes)
        # The launcher need not check what it has allocated itself, but a rehearsal must see it.
        left = [buffer for buffer, layout in self.results.items() if layout is None and not is_rehearsed]
        for param, argument in self.inputs.items():
            code.line(f"{code.name(param)} = {code.text(argument.source)}")
        for buffer in (buffer for buffer in self.results if buffer not in left):
            layout = self.results[buffer] or (buffer.shape, buffer.dtype.as_torch())
            code.line(f"{code.name(buffer)} = {code.refer(empty)}(*{code.text((self.first, *layout))})")
        outputs = tuple(map(program.params.index, left))
        operands = ", ".join(code.name(param) for param in program.params if param not in left)
        if is_rehearsed:
            code.line(f"if not {code.refer(only_allocates)}(): {code.refer(kernel_for)}(())({operands})")
        else:
            targets = ", ".join(map(code.name, left)) or "_"
            code.line(f"{targets} = {code.refer(kernel_for(outputs))}.__call__({operands})")
        return code.returning(code.text(returned))


_trace: ContextVar[_Trace] = ContextVar("zellige.kernels.trace")
_macro = functools.cache(T.macro)


def _is_declaration(annotation: Any) -> bool:
    return isinstance(annotation, Form | T.dtype | values.Value)


def _has_tensor(annotation: Any) -> bool:
    parts = typing.get_args(annotation) or getattr(annotation, "__annotations__", {}).values()
    return annotation is torch.Tensor or any(map(_has_tensor, parts))


def _opened(parameter: inspect.Parameter, position: int) -> Any:
    """An `Argument`, None, or a value to compile in."""
    trace, name, kind = _trace.get(), parameter.name, parameter.annotation
    argument = Argument(name, source := Source(name), position)
    if _is_declaration(kind) or _has_tensor(kind):
        is_optional = parameter.default is None or type(None) in typing.get_args(kind)
        return optional(argument) if is_optional else argument
    if kind is object:
        return None
    if kind is bool:
        return decided(bool, argument)
    # Types are facts too, since 1, 1.0 and True are equal.
    if decided(type, argument) in (tuple, list):
        trace.ask(Source("tuple(map(type, {}))", (source,)))
        return decided(tuple, argument)
    value = trace.ask(source)
    if kind is int and (size := values.to_index(T.dynamic(f"fixed_{name}"))) in _least:
        positive(value, name)
        trace.sizes[size] = arith.lift(value)
    return value


def example(argument: Any) -> Any:
    """Its value in the call that is being traced. That is no fact, so a body may use it only for errors."""
    return _trace.get().evaluate(argument.source)


def derived(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    """An argument that each call computes from others, from dynamic sizes and from constants."""
    trace = _trace.get()
    position = next((each.position for each in operands if isinstance(each, Argument)), len(trace.given))
    sources = (trace.source_of(each) for each in operands)
    homes = (trace.homes[each] if isinstance(each, Buffer) else each for each in sources)
    return Argument(name, applied(function, *homes), position)


def decided(function: Callable[..., Any], *operands: Any) -> Any:
    """The same as a fact: each call computes it, and each value has its own trace."""
    return _trace.get().ask(derived("", function, *operands).source)


def scheduled(choose: Callable[..., Any], *operands: Any) -> Any:
    """As `decided`, for operands that hold earlier facts' values. `traced` may give a schedule instead."""
    _trace.get().stages.append({})
    return _trace.get().schedule or decided(choose, *operands)


def optional(argument: Argument) -> Argument | None:
    """None, if that is its value."""
    is_absent = example(argument) is None
    _trace.get().ask(Condition("{} is None" if is_absent else "{} is not None", (argument.source,)))
    return None if is_absent else argument


def rank_of(tensor: Any, *ranks: int) -> int:
    """It must be one of `ranks`, if any are given."""
    trace, rank = _trace.get(), len(shape_of(example(tensor), tensor.name, *ranks))
    trace.first = trace.first or tensor.source
    trace.ask(Condition(f"len({{}}) == {rank}", (Source("{}.shape", (tensor.source,)),)))
    return rank


def extent_of(tensor: Any, axis: int, *ranks: int) -> int:
    rank_of(tensor, *ranks)
    return _trace.get().ask(Source(f"int({{}}[{axis}])", (Source("{}.shape", (tensor.source,)),)))


def dtype_of(tensor: Any, allowed: Collection[torch.dtype]) -> torch.dtype:
    shape_of(example(tensor), tensor.name)
    dtype_among(dtype := _trace.get().ask(Source("{}.dtype", (tensor.source,))), tensor.name, allowed)
    return dtype


def items_of(argument: Any, *names: str) -> list[Any]:
    """The items of a tuple or list, which has one for each of `names` if any are given."""
    value = example(argument)
    if not isinstance(value, tuple | list) or len(value) != len(names or value):
        reject(argument.name, "a pair" if len(names) == 2 else "a list", value)
    template = f"isinstance({{0}}, {{1}}) and len({{0}}) == {len(value)}"
    _trace.get().ask(Condition(template, (argument.source, tuple | list)))
    return [
        Argument(name, Source(f"{{}}[{index}]", (argument.source,)), argument.position)
        for index, name in enumerate(names or (f"{argument.name}[{n}]" for n in range(len(value))))
    ]


def tiler() -> Tiler:
    return decided(tiler_of, _trace.get().first)


def machine() -> Machine:
    return decided(machine_of, _trace.get().first)


def num_sms() -> int:
    return decided(config.get_num_sms)


def launches() -> bool:
    """False if the call only allocates its results. Its dynamic sizes must then decide nothing."""
    _trace.get().ask(Condition(f"{{}}() is {only_allocates()}", (only_allocates,)))
    return not only_allocates()


def _fixed_axes(form: Form) -> dict[Expr, int]:
    extents = [values.to_index(extent) for extent in form.shape]
    return {extent: extents.index(extent) for extent in extents if extent in _least}


def _read_sizes(tensor: Argument, form: Form) -> None:
    trace = _trace.get()
    for size, axis in _fixed_axes(form).items():
        if size not in trace.sizes:
            trace.sizes[size] = arith.lift(extent := extent_of(tensor, axis, len(form.shape)))
            not_empty(tensor.name, *[extent] * _least[size])


def known(size: Any) -> Any:
    """`size`, with the values of the fixed sizes in it."""
    return values.from_index(walk.substitute(values.to_index(size), _trace.get().sizes))


def _annotation(name: str, form: Form) -> T.Tensor:
    strides = form.strides and [
        T.dynamic(f"{name}_stride{axis}", "int64") if stride is None else known(stride)
        for axis, stride in enumerate(form.strides)
    ]
    return T.Tensor([*map(known, form.shape)], form.dtype, strides=strides)


def declare(argument: Any, form: Any) -> Any:
    """The kernel's parameter for a tensor of a `Form`, or for a scalar of a dtype. None stays None."""
    if argument is None:
        return None
    trace, (name, source, _) = _trace.get(), argument
    if isinstance(form, Form):
        _read_sizes(argument, form)
        if trace.first is None:
            rank_of(argument, len(form.shape))
        dtype = dtype_of(argument, form.dtype) if isinstance(form.dtype, tuple) else form.dtype
        form = _annotation(name, form._replace(dtype=dtype))
    param, declared = parameters.make_parameter(name, form, None)
    trace.inputs[param], trace.homes[param] = argument, source
    for axis, extent in enumerate(param.shape if isinstance(param, Buffer) else ()):
        shape = applied(shape_of, source, name, len(form.shape))
        trace.homes.setdefault(extent, Source(f"{{}}[{axis}]", (shape,)))
    return declared


def result(name: str, form: Form, given: Any = None, layout: tuple[Any, ...] | None = None) -> Any:
    """The argument `given`, or else a new tensor. That is contiguous, unless `layout` tells `empty` more."""
    if given is not None:
        return declare(given, form)
    trace, (buffer, declared) = _trace.get(), parameters.make_parameter(name, _annotation(name, form), None)
    assert isinstance(buffer, Buffer)
    layout = layout or (None if form.strides is None else (declared.shape, buffer.dtype.as_torch()))
    trace.results[buffer] = trace.source_of(layout)
    return declared


def _traced(body: Any, args: Any, named: Any, schedule: Any = None) -> tuple[PrimFunc, _Trace, Any]:
    bound, name, runs = inspect.signature(body).bind(*args, **named), body.__name__.lstrip("_"), []
    bound.apply_defaults()

    def run(_: tracer.Tracer) -> Any:
        token = _trace.set(trace := _Trace(body, bound.arguments, schedule))
        try:
            runs.append((trace, trace.run()))
        finally:
            _trace.reset(token)
        return [*sorted(trace.inputs, key=lambda param: trace.inputs[param].position), *trace.results], ()

    return run_traced(name, None, run, Snapshot([(name, body)]), {}), *runs[-1]


def traced(function: Any, *args: Any, schedule: Any = None, **named: Any) -> PrimFunc:
    """The program for such a call. Its parameters are the arguments that it declares, then its results."""
    return _traced(inspect.unwrap(function), args, named, schedule)[0]


class Program:
    """Makes a function's body a tile program. A call launches it, and returns the tensors that it returns."""

    # `__call__` is a slot that holds generated code, so no frame stands before that.
    __slots__ = ("__call__", "__dict__")
    __call__: Callable[..., Any]

    def __init__(self, body: Callable[..., Any]) -> None:
        functools.update_wrapper(self, body)
        self._body, self._known = body, defaultdict[Any, Known](dict)
        self.__call__ = self._trace_and_call

    def _trace_and_call(self, *args: Any, **named: Any) -> Any:
        program, trace, returned = _traced(self._body, args, named)
        kernel_for = functools.cache(lambda outputs: zellige.compile(program, out_idx=outputs))
        callers = entries = [trace.caller(program, returned, kernel_for, each) for each in (False, True)]
        while trace.stages:
            facts = trace.stages.pop()
            known = self._known[tuple(tuple(earlier.items()) for earlier in trace.stages)]
            key = tuple(value for fact, value in facts.items() if not isinstance(fact, Condition))
            known.setdefault(tuple(facts), {})[key] = entries
            entries = [finder(self._body, known, self._trace_and_call)] * 2
        self.__call__ = entries[0]
        return callers[rehearsal.get() is not None](*args, **named)


def tile_function(*writes: str, only_if: str | None = None, serves: str = "") -> Callable[[Any], Any]:
    """An `operator` that is a `Program`."""
    return lambda body: operator(*writes, only_if=only_if, serves=serves)(Program(body))
