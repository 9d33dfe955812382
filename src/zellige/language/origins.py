"""Whose code a file or a module holds: the user's, Zellige's, Python's or some library's."""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig
from typing import Any

_ZELLIGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SETTINGS = os.path.join(_ZELLIGE, "kernels", "config.py")
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


@functools.cache
def package_of(file: str) -> str | None:
    """The library that a file belongs to, or None for the user's own."""
    if file.startswith(_ZELLIGE):
        return None if file == _SETTINGS else "zellige"
    installed = re.search(r"(?:site|dist)-packages[/\\](\w+)", file)
    return installed[1] if installed else "python" if file.startswith(_STANDARD) else None


def package_of_module(module: Any) -> str | None:
    if getattr(module, "__name__", None) in sys.builtin_module_names:
        return "python"
    return package_of(getattr(module, "__dict__", {}).get("__file__") or "")


def is_ours(file: str) -> bool:
    """Whether the file is Zellige's or Python's, whose code is known to keep to the tracer's rules."""
    return package_of(file) in ("zellige", "python")
