"""Where code comes from: whose it is, and the text that it was compiled from.

That text is kept, since its file may have been edited or reloaded since.
"""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from zellige.errors import ProgramError, Span
from zellige.language import bytecode

_PROCESS_START = time.time() - time.process_time()
_MOST_VERSIONS = 8
_ZELLIGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SETTINGS = os.path.join(_ZELLIGE, "kernels", "config.py")
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")


@dataclass(eq=False)
class Source:
    """The `versions` of a file that some code may stem from, newest first.

    Code that was compiled from a rewritten function has `owners`: the frames of the names around it.
    """

    versions: list[list[str]]
    is_certain: bool
    owners: Mapping[str, str] | None = None
    rewritten: dict[Hashable, CodeType] = field(default_factory=dict)


# By identity: code objects are equal when only the annotations in their bodies differ.
_sources: dict[int, Source] = {}
_versions: dict[str, list[list[str]]] = {}


def register(code: CodeType, source: Source) -> None:
    if _sources.setdefault(id(code), source) is source:
        weakref.finalize(code, _sources.pop, id(code), None).atexit = False


def source_of(function: Callable[..., Any]) -> Source:
    """Decorators call this at once, so that it reads the file while that still holds the function."""
    code, file = function.__code__, function.__code__.co_filename
    if id(code) not in _sources:
        linecache.checkcache(file)
        lines = linecache.getlines(file, function.__globals__)
        older = [version for version in _versions.get(file, ()) if version is not lines]
        versions = _versions[file] = [lines, *older][:_MOST_VERSIONS]
        is_edited = os.path.isfile(file) and os.stat(file).st_ctime >= _PROCESS_START
        for one in bytecode.nested(code):
            register(one, Source(versions, bool(lines) and not is_edited))
    return _sources[id(code)]


def future_flags(code: CodeType) -> int:
    return code.co_flags & __future__.annotations.compiler_flag


@functools.lru_cache(maxsize=4)
def _compiled(text: str, flags: int) -> frozenset[CodeType]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return frozenset(bytecode.nested(compile(text, "", "exec", flags, dont_inherit=True)))
    except (SyntaxError, ValueError):
        return frozenset()


def _stems_from(code: CodeType, lines: list[str]) -> bool:
    if any(name.startswith("@py") for one in bytecode.nested(code) for name in one.co_names):
        return True  # pytest has rewritten its assertions, so there is nothing to compare.
    return code in _compiled("".join(lines), future_flags(code))


def definition(function: Callable[..., Any]) -> ast.FunctionDef:
    """A fresh syntax tree of the function, with the lines and columns of its file."""
    code, source = function.__code__, source_of(function)
    span = Span(code.co_filename, code.co_firstlineno)
    if not source.is_certain and any(source.versions):
        source.versions = [lines for lines in source.versions if _stems_from(code, lines)][:1] or [[]]
        source.is_certain = True
    if source.is_certain and not source.versions[0]:
        message = f"the source of {code.co_name} has been edited since Python loaded it"
        raise ProgramError(message, span, hint="reload its module, or start the program again")
    if lines := source.versions[0][code.co_firstlineno - 1 :]:
        block = inspect.getblock(lines)
        is_indented = block[0][0].isspace()
        text = "\n" * (code.co_firstlineno - 1 - is_indented) + "if 1:\n" * is_indented + "".join(block)
        node = ast.parse(text, code.co_filename).body[0]
        node = node.body[0] if isinstance(node, ast.If) else node
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            return node
    message = f"the source of {code.co_name} cannot be read, and a tile program is traced from its source"
    raise ProgramError(message, span, hint="define it with `def`, in a file or a notebook cell")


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
