"""`I`: modules in scripts."""

import base64
import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from zellige import dtypes
from zellige.graph.errors import ScriptError
from zellige.graph.nodes import Constant
from zellige.graph.script import definitions

__all__ = ["array", "ir_module", "module_attrs"]


def ir_module(mod: Any = None, **options: Any) -> Any:
    """Read a class of `@R.function`s and kernels as an `IRModule`."""
    is_checked = options.get("check_well_formed", True)
    read = functools.partial(definitions.decorated_module, check_well_formed=is_checked)
    return read if mod is None else read(mod)


def module_attrs(attrs: Mapping[str, Any]) -> None:
    """As a statement of a module's class, set its attributes."""
    frame = sys._getframe(1)
    if "__qualname__" not in frame.f_locals:
        raise ScriptError("I.module_attrs belongs in the body of an @I.ir_module class")
    frame.f_locals[definitions.MODULE_ATTRS] = dict(attrs)


def array(dtype: str, shape: tuple[int, ...], data: str) -> Constant:
    """A constant from its little-endian bytes in base 64, as `script(show_meta=True)` prints it."""
    raw = base64.b64decode(data, validate=True)
    return Constant(np.frombuffer(raw, dtypes.parse(dtype).as_numpy()).reshape(shape))
