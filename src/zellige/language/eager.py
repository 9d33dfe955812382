"""The eager style of `@jit`, in which the decorated function is itself the kernel.

The function is traced twice. A first trace, with symbols for the `T.const` sizes, stops once every
tensor is declared and tells which extent or stride decides each size. The second has their values.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

from zellige import dtypes
from zellige.errors import ArgumentError, ProgramError, Span, ZelligeError
from zellige.ir import Buffer, Var
from zellige.language import arrays, parameters, program, rewrite, sources, tracer, types, values
from zellige.language.arrays import Array
from zellige.language.frames import Frame
from zellige.language.parameters import Tensor
from zellige.language.program import Interface, PrimFunc
from zellige.language.snapshots import Snapshot
from zellige.language.tracer import Tracer
from zellige.language.values import Value
from zellige.runtime.arrays import view_of

_Arguments = Mapping[str, Any]
_TENSOR_NAMES = ("Tensor", "StridedTensor", "Buffer")


def _declarations(function: Callable[..., Any]) -> tuple[list[ast.AST], dict[str, ast.expr]]:
    """The function's own nodes, and the annotations that its body gives to parameters."""
    nodes = list(rewrite.own_nodes(sources.definition(function)))
    names = inspect.signature(function).parameters
    return nodes, {
        node.target.id: node.annotation
        for node in nodes
        if isinstance(node, ast.AnnAssign) and node.value is None
        if isinstance(node.target, ast.Name) and node.target.id in names
        if getattr(node.annotation, "id", None) not in ("int", "float", "bool", "str")
    }


def declares_in_body(function: Callable[..., Any]) -> bool:
    """Whether a `T.prim_func` annotates parameters in its body, or returns what `T.empty` made there."""
    code = function.__code__
    if len(function.__annotations__) >= code.co_argcount and "empty" not in code.co_names:
        return False
    nodes, declared = _declarations(function)
    returns = any(isinstance(node, ast.Return) and node.value is not None for node in nodes)
    return bool(declared.keys() - function.__annotations__.keys()) or (returns and "empty" in code.co_names)


def is_eager(function: Callable[..., Any]) -> bool:
    """Whether `function` is a kernel itself, rather than a function that returns a `T.prim_func`."""
    if not inspect.isfunction(function) or "prim_func" in function.__code__.co_names:
        return False
    if any(isinstance(given, Tensor) or given is types.ptr for given in function.__annotations__.values()):
        return True
    try:
        nodes, declared = _declarations(function)
    except ZelligeError:
        return "Kernel" in function.__code__.co_names  # Its first call will say that the source is missing.
    contexts = (node.context_expr for node in nodes if isinstance(node, ast.withitem))
    called = (ast.unparse(context.func) for context in contexts if isinstance(context, ast.Call))
    return bool(declared) or any(name.endswith("Kernel") for name in called)


class _Declared(BaseException):
    """The first trace has seen all that it needs."""


class _Undeclared:
    """A run-time argument whose annotation has not been reached yet."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        self._refuse()

    def _refuse(self, *args: Any) -> None:
        hint = f"write `{self._name}: T.Tensor(shape, dtype)` first"
        raise ProgramError(f"{self._name!r} is used before its annotation", hint=hint)

    __getitem__ = __setitem__ = _refuse


class _Run:
    """One trace of an eager function. Without `constants` it is the first."""

    def __init__(self, source: EagerProgram, given: _Arguments, constants: _Arguments | None) -> None:
        self.source, self.given, self.constants = source, given, constants
        self.params: dict[str, Buffer | Var] = {}
        self.outputs: list[Array] = []
        self.symbols: dict[str, tuple[Var, Span | None]] = {}

    def trace(self, now: Tracer) -> Interface:
        now.eager, source, arguments = self, self.source, {}
        for name, parameter in source.signature.parameters.items():
            if name in source.annotations:
                arguments[name] = _Undeclared(name)
                if (annotation := source.annotations[name]) is not None:
                    arguments[name] = self.declare(name, annotation, arguments[name])
            elif name in self.given or parameter.default is not parameter.empty:
                arguments[name] = self.given.get(name, parameter.default)
            elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise ArgumentError(f"{now.name} is missing the argument {name!r}")
        bound = inspect.BoundArguments(source.signature, arguments)
        returned = rewrite.rewritten(source.function, Frame, source.scope)(*bound.args, **bound.kwargs)
        self.end_survey()
        outputs = _returned_buffers(returned, self.outputs)
        for unknown in sorted(self.given.keys() - source.signature.parameters.keys() - self.symbols.keys()):
            raise ArgumentError(f"{now.name} has no parameter or T.const called {unknown!r}")
        # A parameter whose annotation is skipped is never touched, and so may be None.
        params = [self.params.get(key) or Tensor((0,)).buffer(key, source.span) for key in source.annotations]
        return [*params, *outputs], range(len(params), len(params) + len(outputs))

    def constant(self, name: str, dtype: dtypes.DType) -> Any:
        fresh = Var(name, dtypes.index, (0, dtype.highest)), tracer.current().span()
        symbol, _ = self.symbols.setdefault(name, fresh)
        if self.constants is None:
            return values.counting(symbol, dtype)
        if name not in self.constants and name not in self.given:
            message = f"the T.const {name!r} comes after the tensors are declared, so none of them decides it"
            hint = "declare it first and use it in a shape, or make it a compile-time parameter"
            raise ProgramError(message, hint=hint)
        return self.constants[name] if name in self.constants else operator.index(self.given[name])

    def declare(self, name: str, annotation: Any, value: Any) -> Any:
        if isinstance(value, _Undeclared):
            self.params[name], value = parameters.make_parameter(name, annotation, tracer.current().span())
            if len(self.params) == len(self.source.annotations):
                self.end_survey()
        return value

    def end_survey(self) -> None:
        if self.constants is None:
            raise _Declared


class EagerProgram:
    """An eager function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.span = function, program.span_of(function)
        self.signature, self.scope = inspect.signature(function), rewrite.defining_scope(function)

    @functools.cached_property
    def annotations(self) -> dict[str, Any]:
        """The run-time parameters, which each launch passes. Those that the body annotates map to None."""
        declared, found = _declarations(self.function)[1], dict[str, Any]()
        for name, parameter in self.signature.parameters.items():
            annotation: Any = None if name in declared else parameter.annotation
            try:
                annotation = program.evaluate_annotation(annotation, self.function, self.scope)
            except ProgramError:
                if any(f"{word}{mark}" in annotation for word in _TENSOR_NAMES for mark in "(["):
                    raise
            if name in declared or isinstance(annotation, Tensor | types.dtype | Value):
                found[name] = annotation
        mentioned = {n.id for node in declared.values() for n in ast.walk(node) if isinstance(n, ast.Name)}
        self.scope = {name: self.scope[name] for name in mentioned & self.scope.keys()}
        return found

    def trace(self, arguments: Mapping[str, Any]) -> PrimFunc:
        """The program for these arguments. `T.const` sizes come from the tensors, or are given by name.

        Its parameters are the run-time ones, in order, and then the outputs.
        """
        name, span, survey = self.function.__name__, self.span, _Run(self, arguments, None)
        fixed = {key: value for key, value in arguments.items() if key not in self.annotations}
        start = Snapshot([(name, self.function), *fixed.items()])
        with contextlib.suppress(_Declared):
            program.run_traced(name, span, survey.trace, start, {})
        program.rewind(start, name, span)
        constants = {key: _size(key, survey) for key in survey.symbols}
        # The program may keep what traces it, which must not keep the tensors.
        given = dict.fromkeys(arguments) | fixed
        return program.run_traced(name, span, lambda now: _Run(self, given, constants).trace(now), start, {})

    @functools.cached_property
    def annotations_in_body(self) -> Callable[..., Any]:
        """A function that names what they use, as the bytecode of the program's own does not."""
        code = self.function.__code__
        own = ", ".join(dict.fromkeys((*code.co_varnames, *code.co_cellvars, *code.co_freevars)))
        tree: Any = ast.parse(f"lambda {own}: ()", mode="eval")
        tree.body.body.elts = list(_declarations(self.function)[1].values())
        return eval(compile(tree, code.co_filename, "eval"), self.function.__globals__)


def _size(name: str, survey: _Run) -> int:
    """The value of a `T.const`: as given, or from the first extent, else stride, that is exactly it."""
    arguments, names, (symbol, span) = survey.given, survey.source.annotations, survey.symbols[name]
    if name in arguments and name not in names:
        return operator.index(arguments[name])
    tensors = [buffer for key in names if isinstance(buffer := survey.params.get(key), Buffer)]
    homes = [
        (buffer, is_stride, slots.index(symbol))
        for is_stride in (False, True)
        for buffer in tensors
        if symbol in (slots := buffer.strides if is_stride else buffer.shape)
    ]
    for buffer, is_stride, axis in homes:
        if (given := arguments.get(buffer.name)) is None:
            continue
        # An annotation stands for a tensor that need not exist yet.
        form = given.buffer(buffer.name, None) if isinstance(given, Tensor) else None
        if form and len(form.shape) == len(buffer.shape):
            size = (form.strides if is_stride else form.shape)[axis]
            return values.to_constant(values.from_index(size), f"the T.const {name!r}")
        view = view_of(given, buffer.name)
        if len(view.shape) != len(buffer.shape):
            raise ArgumentError(
                f"argument {buffer.name!r}: expected rank {len(buffer.shape)}, "
                f"shape {arrays.shape_text(buffer.shape)}, got rank {len(view.shape)}, shape {view.shape}"
            )
        is_packed = buffer.dtype.bits == 4 and (axis == len(view.shape) - 1) != is_stride
        return (view.strides if is_stride else view.shape)[axis] * (2 if is_packed else 1)
    if homes:
        message = f"the size {name!r} is missing: pass the tensor {homes[0][0].name!r}, or {name}=..."
        raise ArgumentError(message)
    message = f"no extent or stride of a tensor parameter is exactly the T.const {name!r}"
    raise ProgramError(message, span, hint="use it alone on some axis, or make it a compile-time parameter")


def _returned_buffers(returned: Any, made: list[Array]) -> list[Buffer]:
    items = [] if returned is None else list(returned) if isinstance(returned, tuple | list) else [returned]
    for position, item in enumerate(items):
        if not any(item is array for array in made) or any(item is other for other in items[:position]):
            raise ProgramError(f"a kernel may return only what T.empty made, each once; got {item!r}")
    for array in made:
        if not any(item is array for item in items):
            message = f"{array.name!r} is made by T.empty but not returned"
            hint = "return it, or use T.alloc_global for scratch memory"
            raise ProgramError(message, array.buffer.span, hint=hint)
    return [item.buffer for item in items]


def _running(what: str) -> _Run:
    if (state := tracer.current(what).eager) is None:
        raise ProgramError(f"{what} belongs in the body of a @jit function, not in a T.prim_func")
    return state


def const(name: str, dtype: Any = "int32") -> Any:
    """A size that is read from the arguments and compiled in. Several names, as in "m, n", give a tuple."""
    return parameters.for_each_name(name, lambda one: _running("T.const").constant(one, dtypes.parse(dtype)))


def empty(*shape: Any, dtype: Any = "float32") -> Array:
    """An uninitialised tensor that each call allocates. The function must return it."""
    state, now = _running("T.empty"), tracer.current()
    if len(shape) == 2 and not values.is_scalar(shape[1]):
        dtype, shape = shape[1], shape[:1]
    form = Tensor(shape[0] if len(shape) == 1 else shape, dtype)
    now.unnamed.add(buffer := form.buffer("output", now.span()))
    state.outputs.append(form.array(buffer))
    return state.outputs[-1]
