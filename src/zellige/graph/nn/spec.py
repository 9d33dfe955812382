"""What each exported method takes: `{"forward": {"x": spec.Tensor(("n", 4), "float32"), "steps": int}}`.

A tuple or list of specs stands for a tuple. The key "$" holds the method's `param_mode` and `effect_mode`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from zellige.errors import ArgumentError

__all__ = ["Int", "MethodSpec", "ModuleSpec", "Object", "Tensor"]

_MODES = "plain", "packed", "none"


class Int:
    """A size. The function takes it as a shape of one extent."""


@dataclass
class Tensor:
    """Equal strings in `shape` stand for one size."""

    shape: Sequence[Any]
    dtype: str


@dataclass
class Object:
    object_type: type


@dataclass
class MethodSpec:
    """The modes say how the weights and the state are passed: one by one, as a tuple, or not at all."""

    method: Callable[..., Any]
    arg_names: Sequence[str]
    arg_specs: Sequence[Any]
    param_mode: str = "plain"
    effect_mode: str = "plain"

    def __post_init__(self) -> None:
        if unknown := {self.param_mode, self.effect_mode} - {*_MODES}:
            raise ArgumentError(f"expected one of the modes {_MODES}, got {unknown.pop()!r}")

    @staticmethod
    def from_raw(spec: Any, method: Callable[..., Any]) -> MethodSpec:
        if isinstance(spec, MethodSpec):
            return spec
        given = {name: each for name, each in spec.items() if name != "$"}
        signature = inspect.signature(method)
        try:
            signature.bind(**given)
        except TypeError as error:
            raise ArgumentError(f"the spec does not fit {method.__name__}{signature}: {error}") from None
        names = [*dict.fromkeys([*(name for name in signature.parameters if name in given), *given])]
        return MethodSpec(method, names, [given[name] for name in names], **spec.get("$", {}))


@dataclass
class ModuleSpec:
    module: Any
    method_names: Sequence[str]
    method_specs: Sequence[MethodSpec]

    @staticmethod
    def from_raw(spec: Mapping[str, Any] | ModuleSpec, module: Any) -> ModuleSpec:
        if isinstance(spec, ModuleSpec):
            return spec
        methods = [MethodSpec.from_raw(each, getattr(module, name)) for name, each in spec.items()]
        return ModuleSpec(module, [*spec], methods)


def is_int(spec: Any) -> bool:
    return spec in (int, Int, "int") or isinstance(spec, Int)
