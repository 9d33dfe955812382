"""`tvm`, in the spellings of versions 0.19 and 0.27. Tile programs import it too, so it loads lazily."""

import importlib
from typing import Any

from zellige.compat.aliases import missing_names
from zellige.errors import ZelligeError as TVMError

__version__ = "0.19.0"

_MODULES = "dlight", "error", "ir", "nd", "relax", "relay", "runtime", "script", "target", "testing", "tir"
_NAMES = {
    "DataType": ("zellige.compat.tilelang.tirx", "DataType"),
    "IRModule": ("zellige.graph.module", "IRModule"),
    "compile": ("zellige.compat.tvm.relax", "build"),
    "cpu": ("zellige.compat.tvm.runtime", "cpu"),
    "cuda": ("zellige.compat.tvm.runtime", "cuda"),
    "device": ("zellige.compat.tvm.runtime", "device"),
    "register_func": ("zellige.graph.ops.calls", "register_func"),
    "register_global_func": ("zellige.graph.ops.calls", "register_func"),
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _NAMES:
        return getattr(importlib.import_module(_NAMES[name][0]), _NAMES[name][1])
    return missing_names("tvm")(name)
