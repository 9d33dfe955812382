"""Warnings of what makes a binary several times slower than it could be.

A stored binary holds no source position, so `meta["cliffs"]` pairs each message with an index into `places`.
"""

import os
import warnings
from typing import Any

from zellige import errors
from zellige.ir import Kernel, walk
from zellige.runtime.backend import Binary

_OUR_FILES = os.path.dirname(errors.__file__) + os.sep
_warned: dict[Any, Any] = {}


def places(kernel: Kernel) -> list[errors.Span | None]:
    return [stmt.span for stmt in walk.statements((kernel,))] + [b.span for b in walk.buffers(kernel.body)]


def warn_of_cliffs(kernel: Kernel, binary: Binary) -> None:
    """Python's default filter shows each once. The library's lines, which users cannot mend, get none."""
    for place, message in binary.meta.get("cliffs", ()):
        if (span := places(kernel)[place]) and not span.file.startswith(_OUR_FILES):
            warnings.warn_explicit(message, errors.ZelligeWarning, span.file, span.line, registry=_warned)
