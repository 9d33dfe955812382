"""Operators that stop a graph whose sizes or indices are not what it was written for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from zellige.errors import ArgumentError
from zellige.graph import dims, nodes, types
from zellige.graph.ops import rules
from zellige.graph.ops.deferred import indices as proofs
from zellige.graph.ops.registry import typed

OUT_OF_RANGE = "an index is out of range"


class Requirement(NamedTuple):
    """What a call of `R.assert_le` demands: that `slack` is not negative."""

    slack: dims.Dim
    text: str

    @staticmethod
    def of(assertion: nodes.Call) -> Requirement:
        a, b = (rules.prim_dim(arg.struct_info) for arg in assertion.args)
        return Requirement(b - a, assertion.attrs.message or f"{a} <= {b}")  # type: ignore[operator]

    def check(self, sizes: Mapping[Any, int]) -> None:
        if dims.substitute(self.slack, sizes) < 0:
            raise unmet(self.text, {symbol.name: sizes[symbol] for symbol in dims.symbols(self.slack)})


def unmet(text: str, sizes: Mapping[str, int]) -> ArgumentError:
    got = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    hint = "it is right only for such sizes; export or write it again for the others"
    return ArgumentError(f"the graph requires {text}{f'; got {got}' * bool(got)}", hint=hint)


def _run_assert_le(host: Any, call: nodes.Call, environment: Mapping[Any, int], *limits: int) -> tuple[()]:
    Requirement.of(call).check(environment)
    return ()


# A build checks every `Requirement` before it launches anything.
@typed("assert_le", run=_run_assert_le, lower=lambda call, a, b: (), is_check=True)
def assert_le(a: rules.Size, b: rules.Size, message: str = "") -> types.StructInfo:
    """Refuse a call unless the dimension `a` is at most `b`."""
    rules.demand(a is not None and b is not None, "expected integers or symbolic dimensions")
    return types.VOID


def numpy_checked(indices: np.ndarray, length: int, from_end: bool, message: str = OUT_OF_RANGE) -> Any:
    least = -length * from_end
    for index in (int(indices.min()), int(indices.max())) if indices.size else ():
        if not least <= index < length:
            raise ArgumentError(f"{message}: expected one from {least} to {length - 1}, got {index}")
    return indices.astype(np.int64) % max(length, 1)


def _lower_check(call: nodes.Call, given: Any, length: dims.Dim) -> Any:
    return proofs.checked(given, length, **call.attrs)


@typed("check_indices", numpy_checked, _lower_check, is_exact=True, is_check=True)
def check_indices(
    indices: rules.Indices, length: rules.Size, from_end: bool = False, message: str = OUT_OF_RANGE
) -> types.StructInfo:
    """The indices in int64, if all are from 0 to `length - 1`. With `from_end`, -1 becomes the last."""
    return indices.with_dtype("int64")
