"""The glue between kernels and Python that must itself be machine code.

Python runs a pending signal's handler as soon as any function starts, before its first `try`. In a ctypes
callback, Ctrl-C would so be swallowed, and the callback's work with it. Only CPython's stable ABI is used.
"""

from __future__ import annotations

import ctypes
import functools
import re

import llvmlite.binding as llvm

from zellige.cpu import toolchain
from zellige.cpu.target import Cpu


@functools.cache
def _object_code(source: str) -> bytes:
    return toolchain.object_code(source, Cpu.host())


def address_of(function: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, function), ctypes.c_void_p).value or 0


def load(source: str, **addresses: int) -> llvm.ResourceTracker:
    """A fresh copy of some LLVM assembly, given the addresses of its external globals."""
    python = {name: address_of(name) for name in re.findall(r"declare \S+ @(Py\w+)", source)}
    exported = re.findall(r"define (?!internal)\S+ @(\w+)", source)
    return toolchain.link(_object_code(source), exported, python | addresses)
