"""`@jit`: one kernel for each set of compile-time arguments, traced when it is first asked for."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from zellige.entry import keys, targets
from zellige.entry.kernel import JITKernel
from zellige.entry.pass_configs import options_from

if TYPE_CHECKING:
    from zellige.language.program import PrimFunc


class JITFunction:
    """What `@jit` returns."""

    def __init__(self, func: Callable[..., Any], out_idx: Any, target: object, options: Any) -> None:
        functools.update_wrapper(self, func)
        self.func, self.out_idx = func, out_idx
        self.signature = inspect.signature(func)
        self._target, self._options = targets.parse(target), options
        self._kernels: dict[Hashable, JITKernel] = {}
        self._by_spelling: dict[Hashable, JITKernel] = {}

    def __call__(self, *args: Any, **named: Any) -> Any:
        values = (*args, *named.values())
        spelling = (*map(type, values), *named, values)
        try:
            return self._by_spelling[spelling]
        except (KeyError, TypeError):
            pass
        kernel = self.compile(*args, **named)
        if all(map(keys.is_plain, values)):
            self._by_spelling[spelling] = kernel
        return kernel

    def get_tir(self, *args: Any, **named: Any) -> PrimFunc:
        return self.func(*args, **named)

    def compile(self, *args: Any, **named: Any) -> JITKernel:
        bound = self.signature.bind(*args, **named)
        bound.apply_defaults()
        key = tuple(keys.freeze(value, name) for name, value in bound.arguments.items())
        if key not in self._kernels:
            kernel = JITKernel(self.get_tir(*args, **named), self.out_idx, self._target, self._options)
            self._kernels.setdefault(key, kernel)
        return self._kernels[key]

    def get_kernel_source(self, *args: Any, **named: Any) -> str:
        return self.compile(*args, **named).get_kernel_source()


def jit(
    func: Callable[..., Any] | None = None,
    *,
    out_idx: int | Iterable[int] | None = None,
    target: object = None,
    target_host: object = None,
    execution_backend: str | None = None,
    verbose: bool | None = None,
    pass_configs: Mapping[Any, Any] | None = None,
    debug_root_path: str | None = None,
    compile_flags: str | Iterable[str] | None = None,
) -> Any:
    options = options_from(pass_configs, compile_flags)

    def decorate(function: Callable[..., Any]) -> JITFunction:
        return JITFunction(function, out_idx, target, options)

    return decorate if func is None else decorate(func)
