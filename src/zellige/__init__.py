"""A tensor compiler for NVIDIA GPUs and CPUs.

Importing it loads neither torch, LLVM nor the GPU driver. Each comes in when a call needs it.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from zellige.entry.debugging import stop_at
from zellige.entry.jit import JITFunction, jit
from zellige.entry.kernel import JITKernel, compile
from zellige.entry.options import PassConfigKey
from zellige.entry.targets import default_target, target
from zellige.runtime.cache import disable_cache, enable_cache

if TYPE_CHECKING:
    from zellige.autotuner import autotune
    from zellige.profiler import TensorSupplyType

__version__ = "0.1.0"

__all__ = [
    "JITFunction", "JITKernel", "PassConfigKey", "TensorSupplyType", "autotune", "compile", "default_target",
    "disable_cache", "enable_cache", "jit", "stop_at", "target",
]  # fmt: skip

_LAZY_MODULES = frozenset(
    {"autotuner", "compat", "export", "graph", "kernels", "language", "profiler", "testing", "torch_backend"}
)
_LAZY_NAMES = {"autotune": "autotuner", "TensorSupplyType": "profiler"}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"zellige.{name}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"zellige.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module 'zellige' has no attribute {name!r}")
