"""Operators that stop a graph whose sizes or indices are not what it was written for.

They run though nothing reads their results.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from zellige.errors import ArgumentError
from zellige.graph import dims
from zellige.graph.dims import Dim
from zellige.graph.nodes import Call
from zellige.graph.ops.registry import Mismatch, call, prim_dim, rule, tensor
from zellige.graph.types import VOID, StructInfo

__all__ = ["assert_le", "check_indices"]

OUT_OF_RANGE = "an index is out of range"


def assert_le(a: Any, b: Any, message: str = "") -> Call:
    """Refuse a call unless the dimension `a` is at most `b`."""
    return call("assert_le", a, b, message=str(message))


@rule("assert_le")
def _assert_le(a: StructInfo, b: StructInfo, message: str = "") -> StructInfo:
    if prim_dim(a) is None or prim_dim(b) is None:
        raise Mismatch("expected integers or symbolic dimensions")
    return VOID


class Requirement(NamedTuple):
    """What a call of `R.assert_le` demands: that `slack` is not negative."""

    slack: Dim
    text: str

    @staticmethod
    def of(assertion: Call) -> Requirement:
        a, b = (prim_dim(arg.struct_info) for arg in assertion.args)
        return Requirement(b - a, assertion.attrs.message or f"{a} <= {b}")  # type: ignore[operator]

    def check(self, sizes: Mapping[Any, int]) -> None:
        if dims.substitute(self.slack, sizes) < 0:
            raise unmet(self.text, {symbol.name: sizes[symbol] for symbol in dims.symbols(self.slack)})


def unmet(text: str, sizes: Mapping[str, int]) -> ArgumentError:
    got = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    return ArgumentError(
        f"the graph requires {text}{f'; got {got}' * bool(got)}",
        hint="it is right only for such sizes; export or write it again for the others",
    )


def check_indices(indices: Any, length: Any, from_end: bool = False, message: str = OUT_OF_RANGE) -> Call:
    """The indices in int64, if all are from 0 to `length - 1`. With `from_end`, -1 becomes the last."""
    return call("check_indices", indices, length, from_end=bool(from_end), message=str(message))


@rule("check_indices")
def _check_indices(
    indices: StructInfo, length: StructInfo, from_end: bool = False, message: str = OUT_OF_RANGE
) -> StructInfo:
    prim_dim(length)
    if tensor(indices).dtype and "int" not in tensor(indices).dtype:
        raise Mismatch(f"the indices must be integers, not {tensor(indices).dtype}")
    return tensor(indices).with_dtype("int64")
