"""Operators that stop a graph whose sizes or indices are not what it was written for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from zellige.errors import ArgumentError
from zellige.graph import dims
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call
from zellige.graph.ops import rules
from zellige.graph.ops.deferred import indices
from zellige.graph.ops.registry import call, operator
from zellige.graph.types import VOID, StructInfo

OUT_OF_RANGE = "an index is out of range"


class Requirement(NamedTuple):
    """What a call of `R.assert_le` demands: that `slack` is not negative."""

    slack: Dim
    text: str

    @staticmethod
    def of(assertion: Call) -> Requirement:
        a, b = (rules.prim_dim(arg.struct_info) for arg in assertion.args)
        return Requirement(b - a, assertion.attrs.message or f"{a} <= {b}")  # type: ignore[operator]

    def check(self, sizes: Mapping[Any, int]) -> None:
        if dims.substitute(self.slack, sizes) < 0:
            raise unmet(self.text, {symbol.name: sizes[symbol] for symbol in dims.symbols(self.slack)})


def unmet(text: str, sizes: Mapping[str, int]) -> ArgumentError:
    got = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    hint = "it is right only for such sizes; export or write it again for the others"
    return ArgumentError(f"the graph requires {text}{f'; got {got}' * bool(got)}", hint=hint)


def _assert_le_type(a: StructInfo, b: StructInfo, message: str = "") -> StructInfo:
    if rules.prim_dim(a) is None or rules.prim_dim(b) is None:
        raise rules.Mismatch("expected integers or symbolic dimensions")
    return VOID


def _run_assert_le(host: Any, call: Call, environment: Mapping[Any, int], *limits: int) -> tuple[()]:
    Requirement.of(call).check(environment)
    return ()


# A build checks every `Requirement` before it launches anything.
@operator("assert_le", _assert_le_type, run=_run_assert_le, lower=lambda call, a, b: (), is_check=True)
def assert_le(a: Any, b: Any, message: str = "") -> Call:
    """Refuse a call unless the dimension `a` is at most `b`."""
    return call("assert_le", a, b, message=str(message))


def _checked_type(
    indices: StructInfo, length: StructInfo, from_end: bool = False, message: str = OUT_OF_RANGE
) -> StructInfo:
    rules.prim_dim(length)
    return rules.index(indices).with_dtype("int64")


def numpy_check_indices(
    indices: np.ndarray, length: int, from_end: bool, message: str = OUT_OF_RANGE
) -> np.ndarray:
    least = -length * from_end
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not least <= index < length:
            raise ArgumentError(f"{message}: expected one from {least} to {length - 1}, got {index}")
    return indices.astype(np.int64) % max(length, 1)


def _lower_check(call: Call, given: Any, length: Dim) -> Any:
    return indices.checked(given, length, **call.attrs)


@operator("check_indices", _checked_type, numpy_check_indices, _lower_check, is_exact=True, is_check=True)
def check_indices(indices: Any, length: Any, from_end: bool = False, message: str = OUT_OF_RANGE) -> Call:
    """The indices in int64, if all are from 0 to `length - 1`. With `from_end`, -1 becomes the last."""
    return call("check_indices", indices, length, from_end=bool(from_end), message=str(message))
