"""Errors for what the language lacks: names, keywords, and the habits of array libraries."""

from __future__ import annotations

import difflib
import inspect
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from zellige.errors import ArgumentError, DTypeError, UnsupportedError
from zellige.language import tracer

_BY_COMPILER = "T.copy, T.gemm and T.Pipelined use these instructions by themselves where they can"
_REASONS = {
    "tcgen05|alloc_tmem|clc_|blockscaled": "it needs a Blackwell GPU, which Zellige does not target",
    "mfma|wmma|rdna|simdgroup": "it is for hardware that Zellige does not target",
    "barrier|tma_|wgmma|warpgroup|ptx_|WS": _BY_COMPILER,
    "call_.*(extern|intrin)": "use T.call_extern, or write the function as a @T.macro",
    "^(program_id|blockIdx)$": "a block's indices come from `with T.Kernel(...) as bx`",
    "^threadIdx$": "use T.get_thread_binding()",
    "^(load|store|arange)$": "move tiles with T.copy, and reach their elements in a T.Parallel loop",
    "^(dot|matmul)$": "use T.gemm(a, b, accumulator)",
    "^(sum|mean|softmax|argmax)$": "build it from T.reduce_sum, T.reduce_max and T.Parallel",
    "^(zeros|ones|full)$": "use T.alloc_fragment, then T.fill",
}
_PYTHON_COMPLAINTS = {
    "operand type.*'NoneType'|'NoneType' object is not subscriptable": (
        "tile operations such as T.reduce_sum and T.gemm return nothing: they write to a buffer that you pass"
    ),
    "^'(int|float|Value)' object is not iterable": "to count, loop over T.serial(n) or T.Parallel(n)",
    "^'(Array|Slice)' object is not iterable|'(Array|Slice)' has no len": "loop over T.serial(x.shape[0])",
}


class UnknownNameError(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


def _closest(name: str, known: Iterable[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(known), 1, cutoff)), None)


def missing_name(name: str, known: Iterable[str]) -> UnknownNameError:
    hint = next((reason for pattern, reason in _REASONS.items() if re.search(pattern, name)), None)
    if hint is None and not name.startswith("_") and (close := _closest(name, known, 0.8)):
        hint = f"did you mean T.{close}?"
    hint = hint or "dir(T) lists what there is; write anything else as a @T.macro"
    return UnknownNameError(f"T.{name} is not part of Zellige's tile language", hint=hint)


def misused_function(error: TypeError, functions: Mapping[str, Any]) -> ArgumentError | None:
    """The diagnostic for Python's complaint about one of `functions`, or about its result, if it is that."""
    for pattern, hint in _PYTHON_COMPLAINTS.items():
        if re.search(pattern, str(error)):
            return ArgumentError(str(error), hint=hint)
    called = re.match(r"(\w+)(?:\.__init__)?\(\) ((?:got|missing|takes) .*)", str(error))
    if not called or not callable(function := functions.get(called[1])):
        return None
    parameters = inspect.signature(function).parameters
    keyword = re.search(r"unexpected keyword argument '(\w+)'", called[2])
    close = keyword and _closest(keyword[1], parameters, 0.6)
    hint = f"did you mean {close}=?" if close else f"its parameters are {', '.join(parameters)}"
    return ArgumentError(f"T.{called[1]} {called[2]}", hint=hint)


class Traced:
    """A stand-in for run-time data. Says so when it is treated as a torch or NumPy array."""

    __slots__ = ()
    __iter__ = None

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        message = f"the buffers and scalars of a tile program have no attribute {name!r}"
        hint = "use the functions of T, such as T.reduce_sum, T.exp, T.cast and T.transpose"
        raise UnknownNameError(message, hint=hint)

    def __bool__(self) -> bool:
        hint = "test an element, such as x[0]; for an optional buffer, write `is not None`"
        raise DTypeError(f"{self!r} is a whole tile, so it is neither true nor false", hint=hint)

    def __eq__(self, other: Any) -> Any:
        if other is self or not isinstance(other, Traced | numbers.Number):
            return other is self
        hint = "compare an element, such as x[0]; `is` tells whether two buffers are one"
        raise DTypeError(f"{self!r} is a whole tile, so == and != cannot compare it", hint=hint)

    __hash__ = object.__hash__

    def __deepcopy__(self, memo: object) -> Traced:
        if hasattr(self, "shape"):
            raise DTypeError(f"Python cannot copy {self!r}", hint="allocate another buffer, and use T.copy")
        return self

    def __contains__(self, item: Any) -> NoReturn:
        raise DTypeError(f"`in` cannot search {self!r}", hint="compare its elements in a loop")

    def __matmul__(self, other: object) -> NoReturn:
        raise DTypeError("@ is not defined in a tile program", hint="use T.gemm(a, b, accumulator)")

    @classmethod
    def __torch_function__(cls, function: Any, *details: Any, **named: Any) -> NoReturn:
        raise DTypeError(
            f"torch's {function.__name__} runs while the program is traced, so it cannot take run-time data",
            hint="use the functions of T, and pass tensors as parameters instead of capturing them",
        )

    def __array__(self, *details: Any, **named: Any) -> NoReturn:
        message = "NumPy runs while the program is traced, so it cannot take run-time data"
        hint = "use the functions of T, and pass arrays as parameters instead of capturing them"
        raise tracer.uncatchable(DTypeError(message, hint=hint))

    # Makes a NumPy scalar on the left of an operator leave the operation to us.
    __array_priority__ = 1000
