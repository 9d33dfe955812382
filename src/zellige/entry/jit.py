"""`@jit`: one kernel for each set of compile-time arguments, traced when it is first asked for.

A *lazy* function returns a `T.prim_func`, and calling it gives a kernel. An *eager* function is the
kernel itself, and calling it compiles and runs.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from zellige.entry import keys, targets
from zellige.entry.binding import ABSENT, binder
from zellige.entry.kernel import JITKernel, compile, compiled_if_targeted, is_prim_func
from zellige.entry.pass_configs import options_from
from zellige.errors import ArgumentError, ProgramError, Span
from zellige.runtime.arrays import view_of

if TYPE_CHECKING:
    from zellige.language.eager import Form
    from zellige.language.program import PrimFunc

Sizes = tuple[int, ...]


class Family:
    """An eager function with its compile-time arguments fixed. Its kernels differ in `T.const` sizes."""

    def __init__(self, form: Form, runtime_names: tuple[str, ...]) -> None:
        self.form = form
        self.kernels: dict[Sizes, JITKernel] = {}
        self._sources = [(runtime_names.index(s.parameter), s) for s in form.constants.values()]
        self._axes = [(position, s.axis) for position, s in self._sources]
        self._are_extents = all(not s.is_stride and s.scale == 1 for _, s in self._sources)

    def sizes_of_call(self, runtime: tuple[Any, ...]) -> Sizes:
        if self._are_extents:
            try:
                return tuple([runtime[position].shape[axis] for position, axis in self._axes])
            except (AttributeError, IndexError, TypeError):
                pass
        return self.sizes(runtime, {})

    def sizes(self, runtime: tuple[Any, ...], given: Mapping[str, Any]) -> Sizes:
        """The value of each `T.const`: the one `given` by name, else what its argument shows."""
        for name in sorted(given.keys() - self.form.constants.keys()):
            raise ArgumentError(f"{name!r} is neither a parameter nor a T.const of this function")
        sizes = []
        for name, (position, source) in zip(self.form.constants, self._sources, strict=True):
            if name in given:
                sizes.append(given[name])
                continue
            if runtime[position] is ABSENT:
                raise ArgumentError(f"the size {name!r} is needed: pass {source.parameter!r}, or {name}=...")
            view = view_of(runtime[position], source.parameter)
            if source.axis >= len(view.shape):
                raise ArgumentError(
                    f"argument {source.parameter!r}: expected a rank above {source.axis}, since that axis "
                    f"decides {name!r}, got rank {len(view.shape)}, shape {view.shape}"
                )
            sizes.append((view.strides if source.is_stride else view.shape)[source.axis] * source.scale)
        return tuple(sizes)

    def trace(self, sizes: Sizes) -> PrimFunc:
        return self.form.trace(dict(zip(self.form.constants, sizes, strict=True)))


class JITFunction:
    """What `@jit` returns."""

    # As in JITKernel, `__call__` is a slot: it holds the function for this one's style.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(
        self,
        func: Callable[..., Any],
        out_idx: Any,
        target: object,
        pass_configs: Mapping[Any, Any] | None,
        compile_flags: str | Iterable[str] | None,
    ) -> None:
        from zellige.language.eager import EagerProgram, is_eager

        functools.update_wrapper(self, func)
        self.func, self.out_idx = func, out_idx
        self.name: str = getattr(func, "__name__", type(func).__name__)
        self.signature = inspect.signature(func)
        self._target, self._options = targets.parse(target), options_from(pass_configs, compile_flags)
        self._pass_configs, self._compile_flags = dict(pass_configs or {}), compile_flags
        self._eager = EagerProgram(func) if is_eager(func) else None
        if self._eager and out_idx is not None:
            raise ArgumentError(
                f"{self.name} is the kernel itself, so it takes no out_idx",
                self._span,
                hint="make each output with T.empty and return it",
            )
        self.__call__ = self._call_eager if self._eager else self._call_lazy

    def __repr__(self) -> str:
        return f"<JITFunction {self.name}>"

    def __deepcopy__(self, memo: object) -> JITFunction:
        return self

    def get_tir(self, *args: Any, **named: Any) -> PrimFunc:
        """The traced program. An eager function takes its `T.const` sizes by name in place of tensors."""
        if self._eager:
            family, sizes = locate(self, args, named)
            return family.trace(sizes)
        prim_func = self.func(*args, **named)
        if not is_prim_func(prim_func):
            raise ProgramError(
                f"{self.name} returned {'None' if prim_func is None else type(prim_func).__name__}, "
                "not a T.prim_func",
                self._span,
                hint="return the function that is decorated with @T.prim_func, or open T.Kernel directly",
            )
        return prim_func

    def compile(self, *args: Any, **named: Any) -> JITKernel:
        """The kernel for these arguments, which are those of `get_tir`. It is not run."""
        return self._member(*locate(self, args, named)) if self._eager else self._call_lazy(*args, **named)

    def get_kernel_source(self, *args: Any, **named: Any) -> str:
        return self.compile(*args, **named).get_kernel_source()

    @property
    def _span(self) -> Span | None:
        code = getattr(inspect.unwrap(self.func), "__code__", None)
        return code and Span(code.co_filename, code.co_firstlineno)

    @functools.cached_property
    def _bind(self) -> Callable[..., Any]:
        return binder(self.signature, self.name, runtime_names(self) or ())

    @functools.cached_property
    def _bind_some(self) -> Callable[..., Any]:
        return binder(self.signature, self.name, runtime_names(self) or (), is_partial=True)

    @functools.cached_property
    def _table(self) -> keys.Table[Any]:
        """A kernel, or for an eager function a family, for each set of compile-time arguments."""
        return keys.Table(
            name for name in self.signature.parameters if name not in (runtime_names(self) or ())
        )

    def _kernel_from(self, prim_func: PrimFunc) -> JITKernel:
        return compiled_if_targeted(JITKernel(prim_func, self.out_idx, self._target, self._options))

    def _call_lazy(self, /, *args: Any, **named: Any) -> JITKernel:
        fixed, _ = self._bind(*args, **named)
        return self._table.get(fixed) or self._table.add(
            fixed, self._kernel_from(self.get_tir(*args, **named))
        )

    def _call_eager(self, /, *args: Any, **named: Any) -> Any:
        fixed, runtime = self._bind(*args, **named)
        family = self._table.get(fixed) or self._new_family(fixed)
        sizes = family.sizes_of_call(runtime)
        return (family.kernels.get(sizes) or self._member(family, sizes))(*runtime)

    def _new_family(self, fixed: tuple[Any, ...]) -> Family:
        assert self._eager is not None
        # The family traces again later, by when the caller may have changed a list that it passed.
        values = map(keys.snapshot, fixed)
        static = {name: v for name, v in zip(self._table.names, values, strict=True) if v is not ABSENT}
        return self._table.add(fixed, Family(self._eager.form(static), self._eager.runtime_names))

    def _member(self, family: Family, sizes: Sizes) -> JITKernel:
        if sizes not in family.kernels:
            family.kernels.setdefault(sizes, self._kernel_from(family.trace(sizes)))
        return family.kernels[sizes]


def locate(function: JITFunction, args: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Family, Sizes]:
    """Which kernel of an eager function is meant, by arguments that may name sizes and omit tensors."""
    parameters = function.signature.parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    given = {} if takes_any else {name: named[name] for name in named if name not in parameters}
    fixed, runtime = function._bind_some(*args, **{name: named[name] for name in named if name not in given})
    family = function._table.get(fixed) or function._new_family(fixed)
    return family, family.sizes(runtime, given)


def runtime_names(function: JITFunction) -> tuple[str, ...] | None:
    """The parameters that an eager function takes at run time; None for a lazy one."""
    return None if function._eager is None else function._eager.runtime_names


def variant(function: JITFunction, prim_func: PrimFunc, pass_configs: Mapping[Any, Any] | None) -> JITKernel:
    """A new kernel with the function's options and further `pass_configs`. Nothing is compiled yet."""
    options = options_from({**function._pass_configs, **(pass_configs or {})}, function._compile_flags)
    return JITKernel(prim_func, function.out_idx, function._target, options)


def jit(
    func: Any = None,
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
    """Decorate a function that returns a `T.prim_func`, or one that opens `T.Kernel` itself.

    The keywords are those of `compile`.
    """

    def decorate(function: Any) -> JITFunction | JITKernel:
        if is_prim_func(function):
            return compile(
                function, out_idx, target=target, pass_configs=pass_configs, compile_flags=compile_flags
            )
        if not callable(function):
            raise ArgumentError(
                f"jit expected a function, got {type(function).__name__}",
                hint="give its options by name, as in @jit(out_idx=[-1])",
            )
        return JITFunction(function, out_idx, target, pass_configs, compile_flags)

    return decorate if func is None else decorate(func)
