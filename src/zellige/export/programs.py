"""IR as JSON, so that a loaded kernel checks its arguments as the original does.

Nodes go into a table, operands first, and `["@", n]` stands for row n, which keeps what they share.
Decoding calls only the constructors that are listed here.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from zellige import dtypes, ir
from zellige.errors import Span
from zellige.export.container import ExportError
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.ir.synchronisation import Cooperative, Mbarriers

_RECORDS: list[Any] = [ir.Call, ir.For, ir.Func, ir.If, ir.Jump, ir.Kernel, ir.Let, ir.Parallel, ir.Region]
_RECORDS += ir.Store, ir.While, ir.Role, Cooperative, Span
_FIELDS: dict[Any, Sequence[str]] = {
    # No compiler reads what a kernel emulates.
    **{kind: [f.name for f in dataclasses.fields(kind) if f.name != "as_written"] for kind in _RECORDS},
    ir.Buffer: ("name", "dtype", "shape", "strides", "scope", "base", "span"),
    ir.Const: ("value", "dtype"),
    ir.Load: ("buffer", "indices"),
    ir.Op: ("op", "args", "dtype", "attr"),
    ir.Sum: ("terms", "offset"),
    Mbarriers: ("name", "counts", "span"),
}
_CONSTRUCTORS = {kind.__name__: kind for kind in _FIELDS}


def _fields(node: Any) -> tuple[str, dict[str, Any]]:
    if (kind := type(node)) not in _FIELDS:
        raise ExportError(f"a program that holds a {kind.__name__} cannot be exported")
    fields = {name: getattr(node, name) for name in _FIELDS[kind]}
    if kind is ir.Op:
        fields["bounds"] = None if node.dtype.is_float else (node.lo, node.hi)
    if kind is Span:  # The folders would tell of the machine that made the file.
        fields["file"] = os.path.basename(node.file)
    return kind.__name__, fields


def _is_address_space(node: Any) -> bool:
    """The runtime knows it by identity. No other buffer is as large."""
    return type(node) is ir.Buffer and node.base is None and node.shape == ADDRESS_SPACE.shape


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
            self._nodes[number] = ir.Var(name, dtypes.by_name(dtype), (low, high))
        for number, row in enumerate(table["nodes"]):
            if row is not None:
                node = _CONSTRUCTORS[row[0]](**self.decode(row[1]))
                self._nodes[number] = ADDRESS_SPACE if _is_address_space(node) else node

    def decode(self, data: Any) -> Any:
        match data:
            case ["@", number]:
                return self._nodes[number]
            case ["tuple", *items]:
                return tuple(map(self.decode, items))
            case ["dtype", name]:
                return dtypes.by_name(name)
            case ["float", text]:
                return float.fromhex(text)
            case dict():
                return {key: self.decode(item) for key, item in data.items()}
        return data
