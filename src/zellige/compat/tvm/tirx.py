"""`tvm.tirx`, the new name of `tvm.tir`."""

from typing import Any

from zellige.compat.tvm import tir
from zellige.compat.tvm.tir import *  # noqa: F403

__all__ = tir.__all__
__path__: list[str] = []  # Lets `stmt_functor` be imported from here.


def __getattr__(name: str) -> Any:
    return getattr(tir, name)
