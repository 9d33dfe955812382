"""The error for a name that `T` lacks."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from zellige.errors import UnsupportedError

_BY_COMPILER = "T.copy, T.gemm and T.Pipelined use these instructions by themselves where they can"
_REASONS = {
    (
        "tcgen05",
        "alloc_tmem",
        "clc_",
        "blockscaled",
    ): "it needs a Blackwell GPU, which Zellige does not target",
    ("mfma", "wmma", "rdna", "simdgroup"): "it is for hardware that Zellige does not target",
    ("barrier", "tma_", "wgmma", "warpgroup", "ptx_", "WS"): _BY_COMPILER,
    ("cluster", "Cluster"): "thread-block clusters are not available",
    ("call_extern", "call_pure_extern", "import_source", "call_intrin"): "write the function as a @T.macro",
    ("sync_grid", "sync_global"): "end the kernel there and start another T.Kernel",
}


class UnknownNameError(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr(T, name)` works."""


def missing_name(name: str, known: Iterable[str]) -> UnknownNameError:
    hint = next((reason for parts, reason in _REASONS.items() if any(part in name for part in parts)), None)
    if (
        hint is None
        and not name.startswith("_")
        and (close := difflib.get_close_matches(name, list(known), 1, 0.8))
    ):
        hint = f"did you mean T.{close[0]}?"
    return UnknownNameError(f"T.{name} is not part of Zellige's tile language", hint=hint)
