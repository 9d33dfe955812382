"""`@jit`: one kernel for each set of compile-time arguments, traced when it is first asked for.

A *lazy* function returns a `T.prim_func`, and calling it gives a kernel. An *eager* function is the
kernel itself, and calling it compiles and runs.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from zellige.entry import keys, targets
from zellige.entry.binding import ABSENT, binder
from zellige.entry.kernel import JITKernel, accepts, compile, compiled_if_targeted, is_prim_func, uncompiled
from zellige.entry.options import Flags, PassConfigs, options_from
from zellige.entry.staleness import Reach
from zellige.errors import ArgumentError, ProgramError, Span, ZelligeWarning
from zellige.ir.printer import show
from zellige.runtime.dynamo import opaque

if TYPE_CHECKING:
    from zellige.language.eager import EagerProgram
    from zellige.language.program import PrimFunc

_MOST_REMEMBERED_SHAPES = 1024


class Specialisations:
    """The kernels of an eager function that differ only in the tensors that they take."""

    def __init__(self) -> None:
        self._kernels: list[JITKernel] = []
        self._by_shapes: dict[Hashable, JITKernel] = {}

    def find(self, args: tuple[Any, ...], build: Callable[[], JITKernel]) -> JITKernel:
        for kernel in reversed(self._kernels):
            if accepts(kernel, args):
                return kernel
        kernel = build()
        if kernel not in self._kernels:
            self._kernels.append(kernel)
        return kernel

    def run(self, args: tuple[Any, ...], build: Callable[..., JITKernel], *details: Any) -> Any:
        """Call the kernel that takes `args`; `build(*details)` makes it if there is none."""
        shapes = None if len(self._kernels) == 1 else self._shapes_of(args)
        try:
            guess = self._by_shapes.get(shapes)
        except TypeError:
            return self.find(args, lambda: build(*details))(*args)
        if guess is not None:
            try:
                return guess(*args)
            except ArgumentError:
                if accepts(guess, args):
                    raise
        kernel = self.find(args, lambda: build(*details))
        self._remember(shapes, kernel)
        return kernel(*args)

    def _shapes_of(self, args: tuple[Any, ...]) -> Hashable:
        return tuple([getattr(arg, "shape", None) for arg in args])

    def _remember(self, shapes: Hashable, kernel: JITKernel) -> None:
        if len(self._by_shapes) >= _MOST_REMEMBERED_SHAPES:
            self._by_shapes.clear()
        self._by_shapes[shapes] = kernel


class JITFunction:
    """What `@jit` returns."""

    # As in JITKernel, `__call__` is a slot. The first call generates what it holds from then on.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(
        self, func: Callable[..., Any], out_idx: Any, target: object, configs: PassConfigs, flags: Flags
    ) -> None:
        from zellige.language.eager import EagerProgram, is_eager
        from zellige.language.sources import source_of

        if inspect.isfunction(func):
            source_of(func)
        functools.update_wrapper(self, func)
        self.name: str = getattr(func, "__name__", type(func).__name__)
        self.func, self.out_idx, self._target = func, out_idx, target
        self.signature = inspect.signature(func)
        targets.parse(target), options_from(configs, flags)  # A mistake in them raises at once.
        self._pass_configs, self._compile_flags = dict(configs or {}), flags
        self._built: dict[Hashable, JITKernel] = {}
        self._eager = eager = EagerProgram(func) if is_eager(func) else None
        self._reach = Reach(self.name, lambda: [func, eager.annotations_in_body] if eager else [func])
        if self._eager and out_idx is not None:
            message = f"{self.name} is the kernel itself, so it takes no out_idx"
            raise ArgumentError(message, self._span, hint="make each output with T.empty and return it")
        self.__call__ = opaque(self._first_call)

    def __repr__(self) -> str:
        return f"<JITFunction {self.name}>"

    def __reduce__(self) -> str:
        """Pickled by name and never copied, as a function is."""
        return getattr(self.func, "__qualname__", self.name)

    def get_tir(self, /, *args: Any, **named: Any) -> PrimFunc:
        """The traced program. An eager function takes its `T.const` sizes by name in place of tensors."""
        if self._eager is not None:
            arguments = self._eager_arguments(args, named)
            with self._reach.tracing(list(arguments.items())):
                return self._eager.trace(arguments)
        with self._reach.tracing([("an argument", value) for value in (*args, *named.values())]):
            prim_func = self.func(*args, **named)
        if not is_prim_func(prim_func):
            returned = "None" if prim_func is None else type(prim_func).__name__
            hint = "return the function that is decorated with @T.prim_func, or open T.Kernel directly"
            raise ProgramError(f"{self.name} returned {returned}, not a T.prim_func", self._span, hint=hint)
        return prim_func

    def compile(self, /, *args: Any, **named: Any) -> JITKernel:
        """The kernel for these arguments, which are those of `get_tir`. It is not run."""
        if self._eager is None:
            return self(*args, **named)
        prim_func = self.get_tir(*args, **named)
        key = _text(prim_func)
        return self._built.get(key) or self._built.setdefault(key, self._kernel_from(prim_func))

    def get_kernel_source(self, /, *args: Any, **named: Any) -> str:
        return self.compile(*args, **named).get_kernel_source()

    def par_compile(
        self, configs: Iterable[Any], num_workers: int | None = None, ignore_error: bool = False
    ) -> list[JITKernel | None]:
        """`compile` for each dict of keywords or tuple of arguments, on several threads."""

        def make(config: Any) -> JITKernel:
            return self.compile(**config) if isinstance(config, Mapping) else self.compile(*config)

        return compiled_together(make, configs, num_workers, ignore_error)

    @property
    def _span(self) -> Span | None:
        code = getattr(inspect.unwrap(self.func), "__code__", None)
        return code and Span(code.co_filename, code.co_firstlineno)

    def _kernel_from(self, prim_func: PrimFunc) -> JITKernel:
        return compiled_if_targeted(variant(self, prim_func, None))

    def _eager_arguments(self, args: tuple[Any, ...], named: Mapping[str, Any]) -> dict[str, Any]:
        """Those that are given or have a default, and the sizes that are given by name."""
        parameters = self.signature.parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        sizes = {} if takes_any else {name: named[name] for name in named if name not in parameters}
        values, _ = self._bind_some(*args, **{name: named[name] for name in named if name not in sizes})
        return sizes | {name: x for name, x in zip(parameters, values, strict=True) if x is not ABSENT}

    @functools.cached_property
    def _bind_some(self) -> Callable[..., Any]:
        return binder(self.signature, self.name, is_partial=True)

    def _first_call(self, /, *args: Any, **named: Any) -> Any:
        self.__call__ = opaque(self._eager_call(self._eager) if self._eager else self._lazy_call())
        return self(*args, **named)

    def _lazy_call(self) -> Callable[..., JITKernel]:
        bind = binder(self.signature, self.name)
        kernels: keys.Table[JITKernel] = table_for(self, self.signature.parameters)

        def build(values: tuple[Any, ...], prim_func: PrimFunc) -> JITKernel:
            # Python state may change and leave the program as it was.
            same = (k for k in kernels.earlier(values) if _text(k.prim_func) == _text(prim_func))
            return kernels.add(values, next(same, None) or self._kernel_from(prim_func))

        def call(*args: Any, **named: Any) -> JITKernel:
            try:
                values, _ = bind(*args, **named)
            except TypeError as error:
                if any(hasattr(arg, "__dlpack__") for arg in args):
                    error.add_note(f"hint: {self.name}(...) makes a kernel; pass the tensors to that kernel")
                raise
            return kernels.get(values) or build(values, self.get_tir(*args, **named))

        return call

    def _eager_call(self, program: EagerProgram) -> Callable[..., Any]:
        bind = binder(self.signature, self.name, tuple(program.annotations))
        fixed_names = [name for name in self.signature.parameters if name not in program.annotations]
        families: keys.Table[Specialisations] = table_for(self, fixed_names)

        def build(args: tuple[Any, ...], named: dict[str, Any]) -> JITKernel:
            return self.compile(*args, **named)

        def call(*args: Any, **named: Any) -> Any:
            fixed, runtime = bind(*args, **named)
            family = families.get(fixed) or families.add(fixed, Specialisations())
            return family.run(runtime, build, args, named)

        return call


def compiled_together(
    make: Callable[[Any], JITKernel], items: Iterable[Any], workers: int | None, ignore_error: bool
) -> list[JITKernel | None]:
    """The kernel of each item, ready for its usual device. An ignored error gives None, and a warning."""
    from concurrent.futures import ThreadPoolExecutor

    def finish(item: Any) -> JITKernel | None:
        try:
            (kernel := make(item)).get_kernel_source()  # This compiles it.
        except Exception as error:
            if not ignore_error:
                raise
            warnings.warn(f"a kernel was left out: {error}", ZelligeWarning, stacklevel=1)
            return None
        return kernel

    with ThreadPoolExecutor(workers, "zellige-compile") as pool:
        return [job.result() for job in [pool.submit(copy_context().run, finish, item) for item in items]]


def _text(prim_func: PrimFunc) -> Hashable:
    return show(prim_func.func), tuple(prim_func.outputs), prim_func.resized


def table_for(function: JITFunction, names: Iterable[str]) -> keys.Table[Any]:
    """A table for what is built from `function`, which forgets an item once it would trace differently."""
    return keys.Table(names, function._reach)


def runtime_names(function: JITFunction) -> tuple[str, ...] | None:
    """The parameters that an eager function takes at run time; None for a lazy one."""
    return None if function._eager is None else tuple(function._eager.annotations)


def variant(function: JITFunction, prim_func: PrimFunc, pass_configs: PassConfigs) -> JITKernel:
    """A new kernel with the function's options and further `pass_configs`. Nothing is compiled yet."""
    options = options_from({**function._pass_configs, **(pass_configs or {})}, function._compile_flags)
    return uncompiled(prim_func, function.out_idx, function._target, options)


def jit(
    func: Any = None,
    *,
    out_idx: int | Iterable[int] | None = None,
    target: object = None,
    target_host: object = None,
    execution_backend: str | None = None,
    verbose: bool | None = None,
    pass_configs: PassConfigs = None,
    debug_root_path: str | None = None,
    compile_flags: Flags = None,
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
            hint = "give its options by name, as in @jit(out_idx=[-1])"
            raise ArgumentError(f"jit expected a function, got {type(function).__name__}", hint=hint)
        return JITFunction(function, out_idx, target, pass_configs, compile_flags)

    return decorate if func is None else decorate(func)
