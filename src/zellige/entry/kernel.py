"""`JITKernel`: a traced program that can be called, and `compile`, which makes one."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

from zellige import dtypes
from zellige.dtypes import DType
from zellige.entry import targets
from zellige.entry.options import Flags, PassConfigs, options_from, with_annotations
from zellige.entry.targets import TargetName
from zellige.errors import ArgumentError
from zellige.ir import Block, Buffer, Const, Expr, Func, Kernel, arith, walk
from zellige.ir.passes import is_watched
from zellige.ir.printer import show
from zellige.runtime import launcher
from zellige.runtime.arrays import Device, is_torch_tensor, torch_allocator
from zellige.runtime.backend import Caveats, Options
from zellige.runtime.collector import collector_paused
from zellige.runtime.dynamo import opaque
from zellige.runtime.signature import Call, Signature
from zellige.runtime.variants import Binaries, LoadedKernel

if TYPE_CHECKING:
    from zellige.explain import Explanation
    from zellige.language.program import PrimFunc
    from zellige.runtime.tensor_kinds import TensorKinds

File = str | Path
OutIdx = int | Iterable[int] | None

on_first_launch: Callable[[JITKernel, tuple[Any, ...]], object] | None = None
"""For tools that list the kernels of a script."""


@dataclass(frozen=True)
class KernelParam:
    """One parameter of a kernel. A scalar has the shape `[]`, and a dynamic extent is an expression."""

    name: str
    dtype: DType
    shape: list[int | Expr]
    is_tensor: bool

    def is_scalar(self) -> bool:
        return not self.is_tensor

    def torch_dtype(self) -> Any:
        return self.dtype.as_torch()


def _described(param: Any) -> KernelParam:
    if isinstance(param, Buffer):
        shape = [extent.lo if isinstance(extent, Const) else extent for extent in param.shape]
        return KernelParam(param.name, param.dtype, shape, True)
    holding = (d for d in dtypes.ALL.values() if d.kind == "int" and d.highest >= param.hi)
    return KernelParam(param.name, next(holding) if param.dtype == dtypes.index else param.dtype, [], False)


@dataclass
class _Launchers:
    """What runs the calls that give the same tensors, on one target and device."""

    after_checks: Callable[..., Any]
    kinds: TensorKinds | None = None
    whole: Callable[..., Any] | None = None


def _output_positions(prim_func: PrimFunc, out_idx: OutIdx) -> list[int]:
    func = prim_func.func
    if out_idx is None:
        return list(prim_func.outputs)
    if prim_func.outputs:
        raise ArgumentError(f"{func.name} returns what T.empty made, so it takes no out_idx", func.span)
    positions: list[int] = []
    for given in out_idx if isinstance(out_idx, Iterable) else [out_idx]:
        count = len(func.params)
        if not hasattr(given, "__index__") or not -count <= given < count:
            raise ArgumentError(
                f"out_idx: expected positions from {-count} to {count - 1} for {func.name}, got {given!r}",
                hint="positions count from 0, and -1 is the last parameter",
            )
        param = func.params[position := operator.index(given) % count]
        if position in positions or not isinstance(param, Buffer):
            problem = "twice" if position in positions else "although it is a scalar"
            raise ArgumentError(f"out_idx: expected distinct tensors, got {param.name!r} {problem}")
        positions.append(position)
    return positions


def _with_threads_of(target: object, program: PrimFunc) -> PrimFunc:
    """TileLang's targets "c" and "llvm" give a block one thread, and ours as many as any other target does.

    So there a kernel that never tells its threads apart gets one, and an atomic counts once.
    """

    def narrowed(kernel: Kernel) -> Block | None:
        levels = {walk.spec(s).level for s in walk.statements(kernel.body) if not walk.is_call(s, "barrier")}
        if kernel.thread in walk.free_vars(kernel.body) or {"warp", "block"} & levels:
            return None
        return (replace(kernel, thread=arith.counter(kernel.thread.name, 1), threads=1),)

    if str(target.get("kind") if isinstance(target, Mapping) else target).strip() not in ("c", "llvm"):
        return program
    body, resized = walk.rewrite_statements(program.func.body, walk.only(Kernel, narrowed)), program.resized
    again = None if resized is None else lambda sizes: _with_threads_of(target, resized(sizes))
    return replace(program, func=replace(program.func, body=body), resized=again)


def launches(func: Func) -> list[Kernel]:
    kernels = (stmt for stmt in walk.statements(func.body) if isinstance(stmt, Kernel))
    return [kernel for kernel in kernels if all(extent.hi > 0 for extent in kernel.grid)]


class JITKernel:
    """A tile program, compiled for each device when it first meets arguments there.

    Call it with every parameter that is not in `out_idx`. It returns those that are: None, one
    array or a tuple. After tuning, `config`, `latency` and `ref_latency` tell the outcome.
    """

    # `__call__` is a slot that holds the launcher of the latest call, so no frame stands before it.
    __slots__ = ("__call__", "__dict__", "__weakref__")
    __call__: Callable[..., Any]

    def __init__(
        self,
        func: PrimFunc,
        out_idx: OutIdx = None,
        execution_backend: str | None = None,
        target: object = None,
        target_host: object = None,
        verbose: bool | None = None,
        pass_configs: PassConfigs = None,
        compile_flags: Flags = None,
    ) -> None:
        """The same as `zellige.compile`."""
        if not is_prim_func(func):
            hint = "decorate the function with @T.prim_func, or call the function that returns one"
            raise ArgumentError(f"compile expected a T.prim_func, got {type(func).__name__}", hint=hint)
        self._adopt(func, out_idx, target, options_from(pass_configs, compile_flags))
        compiled_if_targeted(self)

    def _adopt(self, program: PrimFunc, out_idx: OutIdx, target: object, options: Options) -> None:
        self.prim_func = prim_func = _with_threads_of(target, program)
        self.out_idx = _output_positions(prim_func, out_idx)
        self.config: dict[str, Any] | None = None
        self.latency: float | None = None
        self.ref_latency: float | None = None
        self._target = targets.parse(target)
        self._options = with_annotations(options, launches(prim_func.func))
        self._signature = Signature(prim_func.func, self.out_idx)
        self._signatures = {prim_func.func: self._signature}
        inputs, written = self._signature.inputs, self._signature.written
        self._written_places = [place for place, param in enumerate(inputs) if param in written]
        self._binaries: dict[tuple[TargetName, int], list[Binaries]] = {}
        self._launchers: dict[object, _Launchers] = {}
        self._loaded: dict[tuple[TargetName, Device], dict[Kernel, LoadedKernel]] = {}
        self._on_addresses: dict[tuple[TargetName, Device], Callable[..., Any]] = {}
        self._resized: dict[tuple[int, ...], JITKernel] = {}
        self._latest: tuple[TargetName, Device] | None = None
        self.__call__ = opaque(lambda *args, **named: self._check_and_launch(args, named))

    def __repr__(self) -> str:
        return f"<JITKernel {self.name}({', '.join(p.name for p in self._signature.inputs)})>"

    def __deepcopy__(self, memo: object = None) -> JITKernel:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} cannot be pickled; send the @jit function and its arguments instead")

    @property
    def name(self) -> str:
        return self._signature.func.name

    @property
    def params(self) -> list[KernelParam]:
        return [*map(_described, self._signature.func.params)]

    def get_kernel_source(self, kernel_only: bool = True, *, target: object = None) -> str:
        """The generated code for `target`, else for the latest call, else for the best device."""
        compiled = self._compile(*self._inspected(target))
        return "\n\n".join(binaries.get(Caveats()).source for binaries in compiled)

    @property
    def kernel_source(self) -> str:
        return self.get_kernel_source()

    def get_host_source(self, *, target: object = None) -> str:
        """What a call does on the host: the parameters that it checks, its assertions, and its launches."""
        func = self._legalised(*self._inspected(target)).func
        return show(walk.rewrite_statements((func,), walk.only(Kernel, lambda k: (replace(k, body=()),))))

    host_source = property(get_host_source)

    def get_ptx(self, *, target: object = None) -> str:
        """The PTX for a CUDA `target`, else for the kernel's own GPU, else for the usual one."""
        return self._assembly("ptx", target)

    def get_sass(self, *, target: object = None) -> str:
        """The machine code, as NVIDIA's nvdisasm prints it. `target` is as for `get_ptx`."""
        return self._assembly("sass", target)

    def _assembly(self, kind: str, spelling: object) -> str:
        from zellige.cuda import assembly

        target, device = self._inspected(spelling)
        if target.device_type != "cuda":
            if spelling is not None:
                raise ArgumentError(f"the target {target} has no {kind.upper()}", hint='pass target="cuda"')
            target, device = self._inspected(TargetName("cuda", target.arch))
        binaries = (each.get(Caveats()) for each in self._compile(target, device))
        return "\n".join(map(getattr(assembly, kind), binaries))

    def show_source(self, which: str = "kernel") -> None:
        if which not in ("kernel", "host", "both"):
            raise ArgumentError(f"which: expected 'kernel', 'host' or 'both', got {which!r}")
        for part in ("kernel", "host") if which == "both" else (which,):
            print(getattr(self, f"{part}_source"))

    def print_source_code(self, which: str = "kernel", file: File | None = None) -> None:
        return self.show_source(which) if file is None else self.export_sources(file)

    def show_ptx(self) -> None:
        print(self.get_ptx())

    def show_sass(self) -> None:
        print(self.get_sass())

    def export_sources(self, kernel_path: File | None = None, host_path: File | None = None) -> None:
        if kernel_path is None and host_path is None:
            raise ArgumentError("export_sources expected a kernel_path, a host_path or both")
        _write(kernel_path, self.get_kernel_source)
        _write(host_path, self.get_host_source)

    def export_ptx(self, path: File) -> None:
        _write(path, self.get_ptx)

    def export_sass(self, path: File) -> None:
        _write(path, self.get_sass)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        """Call the kernel, or `func`, on made-up inputs."""
        return self.get_profiler().run_once(func)

    def get_tuner_result(self) -> dict[str, Any]:
        if self.latency is None:
            raise ArgumentError(f"{self.name} has not been tuned", hint="put @autotune above its @jit")
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    def update_tuner_result(self, latency: float, config: dict[str, Any], ref_latency: float | None) -> Self:
        self.latency, self.config, self.ref_latency = latency, config, ref_latency
        return self

    def explain(self, *args: Any, target: object = None) -> Explanation:
        """Which instructions the compiler chose and why not faster ones, for each variant built so far.

        Given arguments, it also runs the GPU simulator on copies of them and counts bank conflicts.
        The result is a string that notebooks show as a page, which its method `html` returns.
        """
        from zellige.explain import explain

        chosen, device = self._inspected(target)
        arranged = self._signature.arrange(args, {}) if args else None
        return explain(self._compile(chosen, device), str(chosen), self._legalised(chosen, device), arranged)

    def get_profiler(self, tensor_supply_type: Any = None) -> Any:
        """A `zellige.profiler.Profiler` that makes inputs for this kernel, checks it and times it."""
        from zellige.profiler import Profiler, TensorSupplyType

        return Profiler(self, tensor_supply_type or TensorSupplyType.Auto)

    def _inspected(self, spelling: object) -> tuple[TargetName, Device]:
        named = targets.parse(spelling)
        if named is None and self._latest:
            return self._latest
        device = targets.default_device(named or self._target)
        return named or self._target or targets.for_device(device), device

    def _check(self, args: Sequence[Any]) -> Call:
        return self._signature.check(self._signature.arrange(tuple(args), {}))

    def _place(self, call: Call) -> tuple[TargetName, Device]:
        device = call.device or targets.default_device(self._target)
        if (target := target_on(self, device)).device_type == device.type:
            return target, device
        needs = "no GPU was found: that needs the NVIDIA driver, a CUDA build of torch and the extra [cuda]"
        raise ArgumentError(
            f"argument {next(iter(call.views)).name!r}: expected device {target.device_type}, "
            f"for the target {str(target)!r}, got {call.device}",
            notes=[needs] if target.device_type == "cuda" and not targets.gpu_count() else [],
            hint="move the tensors, or name no target and let their device choose",
        )

    def _note_launch(self, place: tuple[TargetName, Device], args: tuple[Any, ...]) -> None:
        if self._latest is None and on_first_launch:
            on_first_launch(self, args)
        self._latest = place

    def _legalised(self, target: TargetName, device: Device) -> Signature:
        """Of the function that the target runs, which may have more launches and scratch tensors."""
        from zellige.passes.legalise import legalise

        func = legalise(self.prim_func.func, targets.backend_for(target, device.ordinal).features)
        return self._signatures.get(func) or self._signatures.setdefault(func, Signature(func, self.out_idx))

    @collector_paused()
    def _compile(self, target: TargetName, device: Device) -> list[Binaries]:
        key = target, device.ordinal
        if key not in self._binaries:
            backend, func = targets.backend_for(*key), self._legalised(target, device).func
            fresh = [Binaries(kernel, backend, self._options) for kernel in launches(func)]
            self._binaries.setdefault(key, fresh)
        pending = [binaries for binaries in self._binaries[key] if Caveats() not in binaries.compiled]
        if len(pending) > 1 and target.device_type == "cuda" and not is_watched():
            from concurrent.futures import ThreadPoolExecutor

            # NVRTC releases the interpreter's lock, so a program takes little longer than its largest kernel.
            with ThreadPoolExecutor(4, "zellige-compile") as pool:
                list(pool.map(lambda binaries: binaries.get(Caveats()), pending))
        for binaries in pending:
            binaries.get(Caveats())
        return self._binaries[key]

    def _load(self, target: TargetName, device: Device) -> dict[Kernel, LoadedKernel]:
        if (target, device) not in self._loaded:
            allocated = self._legalised(target, device).allocated
            self._loaded[target, device] = {
                binaries.kernel: LoadedKernel(binaries, device.ordinal, allocated)
                for binaries in self._compile(target, device)
            }
        return self._loaded[target, device]

    def _sized_for(self, args: Sequence[Any]) -> JITKernel:
        """Shared tiles are planned at compile time, so each of their dynamic sizes gets its own kernel."""
        if (resized := self.prim_func.resized) is None:
            return self
        values = self._check(args).values
        sizes = {var: values[var] for var in self.prim_func.sizes}
        if (key := tuple(sizes.values())) not in self._resized:
            program = replace(resized(sizes), resized=None)
            out_idx = None if program.outputs else self.out_idx
            self._resized[key] = uncompiled(program, out_idx, self._target, self._options)
        return self._resized[key]

    def _check_and_launch(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        signature = self._signature
        if named or len(args) != len(signature.inputs):
            args = signature.arrange(args, named)
        if (sized := self._sized_for(args)) is not self:
            return sized(*args)
        if "torch" not in sys.modules or (signature.tensors and not any(map(is_torch_tensor, args))):
            return self._launch(signature.check(args), args)
        autograd, name = _autograd(), signature.func.name
        autograd.refuse_tracers(name)
        written = [args[place] for place in self._written_places if is_torch_tensor(args[place])]
        if sources := autograd.followed(args):
            # With autograd off, the same call is a usual one.
            again = functools.partial(self.__call__, *args)
            return autograd.run_followed(name, again, sources, args, written)
        call = signature.check(args)
        return autograd.run_unseen(name, lambda: self._launch(call, args), (), written)

    def _launch(self, call: Call, args: tuple[Any, ...]) -> Any:
        """Run a call that passed the checks, and get ready for more like it."""
        target, device = self._place(call)
        signature, ambient = self._legalised(target, device), targets.ambient.get()
        kernels = self._load(target, device)
        in_torch = device.type != "cpu" or {view.is_torch for view in call.views.values()} != {False}
        key = target, device, ambient, tuple(call.views), in_torch
        if key not in self._launchers:
            after_checks = launcher.launcher_after_checks(signature, kernels, device, in_torch)
            self._launchers[key] = _Launchers(after_checks)
        launchers, guards = self._launchers[key], None
        # With no array among its arguments, a call follows the current device, which `whole` does not.
        if in_torch and call.views:
            from zellige.runtime.tensor_kinds import TensorKinds

            kinds = launchers.kinds = launchers.kinds or TensorKinds(signature, tuple(call.views))
            guards = kinds.learn(call.views)
        if guards or not (in_torch or launchers.whole):
            setting = None if self._target else (targets.ambient.get, ambient)
            launchers.whole = launcher.whole_launcher(
                signature, kernels, device, call.views, guards, setting, self._check_and_launch
            )
        self._note_launch((target, device), args)
        self.__call__ = launchers.whole or self.__call__
        return launchers.after_checks(call.views, call.values)


def _write(path: File | None, text: Callable[[], str]) -> None:
    if path is not None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text(), "utf-8")


@functools.cache
def _autograd() -> Any:
    """It imports torch, and an import statement takes as long as a launch."""
    from zellige.runtime import autograd

    return autograd


def is_prim_func(value: object) -> bool:
    return isinstance(getattr(value, "func", None), Func)


def signature_of(kernel: JITKernel) -> Signature:
    return kernel._signature


def options_of(kernel: JITKernel) -> Options:
    return kernel._options


def device_for(kernel: JITKernel, args: Sequence[Any]) -> Device:
    """Where a call with `args` would run. Raises what that call would for wrong arguments."""
    return kernel._place(kernel._check(args))[1]


def run_on_filled_memory(kernel: JITKernel, args: Sequence[Any], byte: int) -> Any:
    """Call `kernel` on private torch tensors, with `byte` all over the memory that the call allocates."""
    kernel = kernel._sized_for(args)
    call = kernel._signature.check(tuple(args))
    target, device = kernel._place(call)

    def allocate(*layout: Any) -> Any:
        tensor = torch_allocator(device)(*layout)
        tensor.untyped_storage().fill_(byte)
        return tensor

    signature, kernels = kernel._legalised(target, device), kernel._load(target, device)
    return launcher.launcher_after_checks(signature, kernels, device, True, allocate)(call.views, call.values)


def prepare(kernel: JITKernel, target: TargetName, device: Device) -> None:
    """Compile now, and not at the first call."""
    if kernel.prim_func.resized is None:
        kernel._compile(target, device)


def loaded(kernel: JITKernel, device: Device) -> list[LoadedKernel]:
    """Its launches, compiled and loaded now."""
    return list(kernel._load(target_on(kernel, device), device).values())


def bind_layouts(kernel: JITKernel, args: tuple[Any, ...]) -> tuple[Callable[..., Any], int]:
    """Check `args`, whose arrays may be `ArrayView`s.

    Returns `launch(stream, scratch_address, *addresses)`, and the bytes of scratch memory that it needs.
    """
    call = kernel._check(args)
    place = _, device = kernel._place(call)
    signature = kernel._legalised(*place)
    if place not in kernel._on_addresses:
        kernel._on_addresses[place] = launcher.launcher_on_addresses(signature, kernel._load(*place), device)
    kernel._note_launch(place, ())
    *offsets, scratch_bytes = launcher.scratch_offsets(signature, call.values)
    needed = (call.values[var] for var in signature.needed)
    return functools.partial(kernel._on_addresses[place], *needed, *offsets), scratch_bytes


def uncompiled(prim_func: PrimFunc, out_idx: OutIdx, target: object, options: Options) -> JITKernel:
    kernel = JITKernel.__new__(JITKernel)
    kernel._adopt(prim_func, out_idx, target, options)
    return kernel


def compiled_if_targeted(kernel: JITKernel) -> JITKernel:
    """A kernel that names its target reports its errors when it is made."""
    named = kernel._target
    if named is not None and target_on(kernel, device := targets.default_device(named)) == named:
        prepare(kernel, named, device)
    return kernel


def target_on(kernel: JITKernel, device: Device) -> TargetName:
    if kernel._target is None or (targets.cuda_means_cpu and kernel._target.device_type == "cuda"):
        return targets.for_device(device)
    return kernel._target


def usual_device(kernel: JITKernel) -> Device:
    """Where the kernel last ran, or else where it would if no argument said."""
    return kernel._latest[1] if kernel._latest else targets.default_device(kernel._target)


def has_run(kernel: JITKernel) -> bool:
    return kernel._latest is not None


def latest_target(kernel: JITKernel) -> TargetName:
    return kernel._latest[0] if kernel._latest else target_on(kernel, usual_device(kernel))


def accepts(kernel: JITKernel, args: tuple[Any, ...]) -> bool:
    """Whether `args` pass the kernel's argument checks."""
    try:
        kernel._check(args)
    except ArgumentError:
        return False
    return True


def compile(
    func: PrimFunc,
    out_idx: OutIdx = None,
    execution_backend: str | None = None,
    target: object = None,
    target_host: object = None,
    verbose: bool | None = None,
    pass_configs: PassConfigs = None,
    compile_flags: Flags = None,
) -> JITKernel:
    """Make a `T.prim_func` callable.

    With a `target` it is compiled now; otherwise at the first call on each device. `out_idx` names
    the parameters that a call allocates and returns. `execution_backend`, `target_host` and
    `verbose` are accepted for TileLang's sake and change nothing.
    """
    return JITKernel(func, out_idx, target=target, pass_configs=pass_configs, compile_flags=compile_flags)
