"""The parts of the compiler that operators' lowerings use, each imported when it is first read.

So a lowering can stand beside its type rule, and a program that only rewrites graphs loads no compiler.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["T", "attention_schedules", "factors", "indices", "row_kernels", "sorting", "t"]


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Tools that inspect a module's members ask for these.
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(importlib.import_module(self._module), name))


if TYPE_CHECKING:
    import zellige.language as T
    from zellige.graph.lowering import factors, indices, row_kernels, sorting
    from zellige.graph.lowering import tensors as t
    from zellige.templates import attention_schedules
else:
    T, t = _Deferred("zellige.language"), _Deferred("zellige.graph.lowering.tensors")
    attention_schedules = _Deferred("zellige.templates.attention_schedules")
    for _name in "indices", "factors", "row_kernels", "sorting":
        globals()[_name] = _Deferred(f"zellige.graph.lowering.{_name}")
