"""`T.prim_func` and `T.macro`: from a Python function to a traced program."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar

from zellige import dtypes
from zellige.errors import ProgramError, Span, ZelligeError, calling_line
from zellige.ir import Buffer, Call, Func, Var, build, printer, walk
from zellige.ir.verify import verify
from zellige.language import hints, parameters, rewrite, sources, tracer, unknown
from zellige.language.frames import Frame
from zellige.language.snapshots import Snapshot
from zellige.language.tracer import Lessons, Retrace, Tracer
from zellige.passes.legalise import legalise

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Sizes = Mapping[Var, int]
Interface = tuple[Sequence[Buffer | Var], Sequence[int]]
"""A program's parameters, and the positions of the outputs among them."""
Body = Callable[[Tracer], Interface]


@dataclass(frozen=True, eq=False)
class PrimFunc:
    """A traced tile program, ready for `zellige.compile`.

    `outputs` are the positions of the parameters that `T.empty` made, in the order they are returned.
    If dynamic sizes shape its shared tiles, `sizes` lists them. It holds for one value of each, and
    `resized` traces it for others.
    """

    func: Func
    outputs: tuple[int, ...] = ()
    sizes: tuple[Var, ...] = ()
    resized: Callable[[Sizes], PrimFunc] | None = None

    @property
    def params(self) -> tuple[Buffer | Var, ...]:
        return self.func.params

    def script(self) -> str:
        """The program's IR as text."""
        return printer.show(self.func)

    __repr__ = script

    def show(self) -> None:
        print(self.script())

    def with_attr(self, key: str, value: Any) -> PrimFunc:
        """The program with an attribute: its name ("global_symbol"), its options, or a note."""
        return replace(self, func=hints.with_attribute(self.func, key, value))

    def __call__(self, *args: Any, **named: Any) -> Any:
        message = f"the T.prim_func {self.func.name!r} is a program, not yet a kernel"
        hint = "call zellige.compile on it, or return it from a function under @zellige.jit"
        raise ProgramError(message, calling_line(), hint=hint)


def rewind(start: Snapshot, name: str, span: Span | None) -> None:
    """Undo what a trace did to the Python state around it, before it is run again."""
    for slot in reversed(start.slots):
        if slot.write and slot.has_changed:
            slot.write(slot.old)
    for slot in start.changed():
        if slot.write is None:
            message = f"{name} has to be traced more than once, but each time it advances {slot.label!r}"
            hint = "take what it needs from there beforehand, and pass that in"
            raise ProgramError(message, span, hint=hint)


def _size_check(var: Var, size: int, span: Span | None) -> Call:
    message = f"this code has shared tiles for {var.name} = {size} alone; only a kernel's call resizes them"
    return Call("assert", (build.compare("eq", var, size),), {"message": message}, span=span)


def run_traced(name: str, span: Span | None, body: Body, start: Snapshot, sizes: Sizes) -> PrimFunc:
    """Trace `body` until it has nothing more to learn. `start` is the Python state that it reaches."""
    lessons = Lessons(sizes=dict(sizes))

    def resized(others: Sizes) -> PrimFunc:
        for slot in start.changed():
            raise ProgramError(
                f"{name} is traced again for each size of its shared tiles, but {slot.label!r} has changed",
                span,
                hint="make the program in a function that takes it as an argument",
            )
        return run_traced(name, span, body, start, others)

    while True:
        now = Tracer(name, lessons, start, sys._getframe())
        host, token = now.scope, tracer.active.set(now)
        try:
            params, outputs = body(now)
            if now.refusal:
                raise now.refusal
            checks = (_size_check(var, size, span) for var, size in lessons.sizes.items())
            func = Func(name, tuple(params), (*checks, *now.close(host)), tuple(now.scratch), span=span)
            for key, value in now.attributes:
                func = hints.with_attribute(func, key, value)
            verify(func)
            func = replace(func, body=walk.remove_dead_lets(func.body))
            # Only a GPU has roles and clusters. What the other fallbacks refuse runs nowhere.
            legalise(func, features=("roles", "scheduling", "clusters"))
            return PrimFunc(func, tuple(outputs), tuple(lessons.sizes), resized if lessons.sizes else None)
        except Retrace:
            rewind(start, name, span)
        except RecursionError:
            raise tracer.too_deep(now.scope.span or span) from None
        except ZelligeError as error:
            tracer.locate(error)
            error.span = error.span or span
            raise
        except TypeError as error:
            if (diagnostic := unknown.misused_function(error, vars(sys.modules[__package__]))) is None:
                raise
            tracer.locate(diagnostic.with_traceback(error.__traceback__))
            raise diagnostic from None
        finally:
            tracer.active.reset(token)
            now.release_frames()


def trace(name: str, params: Mapping[str, Any], body: Callable[..., Any]) -> PrimFunc:
    """The program that `body` builds, given one argument for each annotation in `params`.

    This is `T.prim_func` for generated programs: `body` is plain Python, which may call macros.
    """

    def run(now: Tracer) -> Interface:
        made = [parameters.make_parameter(key, annotation, None) for key, annotation in params.items()]
        body(*(argument for _, argument in made))
        return [param for param, _ in made], ()

    return run_traced(name, None, run, Snapshot([(name, body)]), {})


def span_of(function: Callable[..., Any]) -> Span:
    return Span(function.__code__.co_filename, function.__code__.co_firstlineno)


def evaluate_annotation(annotation: Any, function: Callable[..., Any], scope: Mapping[str, Any]) -> Any:
    """The object behind an annotation that is quoted, or postponed by `from __future__`."""
    while type(annotation) is str and annotation not in dtypes.ALL:
        closure = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                closure[name] = cell.cell_contents
        try:
            annotation = eval(annotation, {**function.__globals__, **scope, **closure})
        except NameError as error:
            message = f"the annotation {annotation} cannot be evaluated: {error}"
            hint = "if that name belongs to an outer function, mention it in this function's body too"
            raise ProgramError(message, span_of(function), hint=hint) from None
    return annotation


def prim_func(function: Callable[..., Any] | None = None, *, private: bool = False) -> Any:
    """Trace a function into a tile program, now. Each parameter is a `T.Tensor` or a scalar dtype."""
    if function is None:
        return prim_func
    from zellige.language import eager

    if eager.declares_in_body(function):
        return eager.EagerProgram(function).trace({})
    annotations = function.__annotations__
    is_postponed = any(type(annotation) is str for annotation in annotations.values())
    scope = rewrite.defining_scope(function) if is_postponed else {}
    span, body = span_of(function), rewrite.rewritten(function, Frame, {})
    signature = inspect.signature(function)

    def run(now: Tracer) -> Interface:
        params, arguments = list[Buffer | Var](), dict[str, Any]()
        for name in signature.parameters:
            annotation = evaluate_annotation(annotations.get(name), function, {**arguments, **scope})
            is_list = isinstance(annotation, list)  # That gives several parameters, and the body a list.
            items = {f"{name}[{n}]": x for n, x in enumerate(annotation)} if is_list else {name: annotation}
            made = [parameters.make_parameter(key, item, span) for key, item in items.items()]
            params += (param for param, _ in made)
            arguments[name] = [argument for _, argument in made] if is_list else made[0][1]
        bound = inspect.BoundArguments(signature, arguments)
        if body(*bound.args, **bound.kwargs) is not None:
            nodes = rewrite.own_nodes(sources.definition(function))
            lines = (node.lineno for node in nodes if isinstance(node, ast.Return) and node.value)
            message = f"the T.prim_func {function.__name__!r} returns a value"
            hint = "write results to a tensor parameter, and name it in out_idx"
            raise ProgramError(message, Span(span.file, min(lines, default=span.line)), hint=hint)
        return params, ()

    return run_traced(function.__name__, span, run, Snapshot([(function.__name__, function)]), {})


def macro(function: Callable[Parameters, Result] | None = None) -> Callable[Parameters, Result]:
    """A function that is traced where it is called, with run-time control flow like a kernel's own.

    Scalars are passed by value, unless the parameter is annotated `T.Ref`.
    """
    if function is None:
        return macro  # type: ignore[return-value]
    if inspect.isfunction(function):
        sources.source_of(function)
    traced = functools.cache(lambda: rewrite.rewritten(function, Frame, {}))

    @functools.wraps(function)
    def inline(*args: Parameters.args, **named: Parameters.kwargs) -> Result:
        is_plain = tracer.active.get() is None or function.__name__ == "<lambda>"
        return (function if is_plain else traced())(*args, **named)

    return inline


def meta_class(cls: type[Result]) -> type[Result]:
    """A class whose plain methods are macros. It keeps its run-time state in buffers."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("__") and not hasattr(method, "__wrapped__"):
            setattr(cls, name, macro(method))
    return cls
