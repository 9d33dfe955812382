"""IR as JSON, so that a loaded kernel checks its arguments as the original does.

Nodes go into a table, operands first, and `["@", n]` stands for row n, which keeps what they share.
Decoding calls only the constructors that are listed here.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from zellige import dtypes, ir
from zellige.errors import Span
from zellige.export.container import ExportError
from zellige.ir.synchronisation import Cooperative, Mbarriers

_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(ir.Call, ir.For, ir.Func, ir.If, ir.Jump, ir.Kernel, ir.Let, ir.Parallel, ir.Region, ir.Store),
        *(ir.While, ir.Role, Cooperative, Span),
    )
}
_CONSTRUCTORS = _RECORDS | {
    kind.__name__: kind for kind in (ir.Buffer, ir.Const, ir.Load, ir.Op, ir.Sum, Mbarriers)
}


def _fields(node: Any) -> tuple[str, dict[str, Any]]:
    def named(*names: str) -> dict[str, Any]:
        return {name: getattr(node, name) for name in names}

    match node:
        case ir.Const():
            return "Const", named("value", "dtype")
        case ir.Op():
            bounds = None if node.dtype.is_float else (node.lo, node.hi)
            return "Op", {**named("op", "args", "dtype", "attr"), "bounds": bounds}
        case ir.Sum():
            return "Sum", named("terms", "offset")
        case ir.Load():
            return "Load", named("buffer", "indices")
        case Span():  # The folders would tell of the machine that made the file.
            return "Span", {**named("line", "caller"), "file": os.path.basename(node.file)}
        case ir.Kernel():  # No compiler reads what it emulates.
            return "Kernel", named(*(f.name for f in dataclasses.fields(node) if f.name != "as_written"))
        case Mbarriers():
            return "Mbarriers", named("name", "counts", "span")
        case ir.Buffer():
            return "Buffer", named("name", "dtype", "shape", "strides", "scope", "base", "span")
    if _RECORDS.get(type(node).__name__) is not type(node):
        raise ExportError(f"a program that holds a {type(node).__name__} cannot be exported")
    return type(node).__name__, named(*(field.name for field in dataclasses.fields(node)))


class Encoder:
    def __init__(self) -> None:
        self._rows: list[Any] = []
        self._numbers: dict[Any, int] = {}
        self._variables: list[ir.Var] = []

    def encode(self, value: Any) -> Any:
        if isinstance(value, dtypes.DType):
            return ["dtype", str(value)]
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            return ["float", value.hex()]
        if isinstance(value, tuple | list):
            return ["tuple", *map(self.encode, value)]
        if isinstance(value, Mapping):
            return {key: self.encode(item) for key, item in value.items()}
        if value not in self._numbers:
            if isinstance(value, ir.Var):
                self._variables.append(value)
                row = None
            else:
                kind, fields = _fields(value)
                row = [kind, self.encode(fields)]
            self._numbers[value] = len(self._rows)
            self._rows.append(row)
        return ["@", self._numbers[value]]

    def table(self) -> dict[str, Any]:
        # A launch passes variables in the order of their making, so they are made again in that order.
        ordered = sorted(self._variables, key=lambda var: var.key)
        variables = [[self._numbers[var], var.name, var.dtype, var.lo, var.hi] for var in ordered]
        return {"variables": variables, "nodes": self._rows}


class Decoder:
    def __init__(self, table: Mapping[str, Any]) -> None:
        self._nodes: dict[int, Any] = {}
        for number, name, dtype, low, high in table["variables"]:
            self._nodes[number] = ir.Var(name, _dtype(dtype), (low, high))
        for number, row in enumerate(table["nodes"]):
            if row is not None:
                self._nodes[number] = _CONSTRUCTORS[row[0]](**self.decode(row[1]))

    def decode(self, data: Any) -> Any:
        match data:
            case ["@", number]:
                return self._nodes[number]
            case ["tuple", *items]:
                return tuple(map(self.decode, items))
            case ["dtype", name]:
                return _dtype(name)
            case ["float", text]:
                return float.fromhex(text)
            case dict():
                return {key: self.decode(item) for key, item in data.items()}
        return data


def _dtype(name: str) -> dtypes.DType:
    return dtypes.index if name == dtypes.index else dtypes.parse(name)
