"""Compiles a kernel for an Ascend chip, and loads it on a card."""

from collections.abc import Callable, Sequence
from ctypes import c_float, c_int64
from typing import Any

from zellige.ascend import acl, toolchain
from zellige.ascend.emit import statements
from zellige.ascend.lower import ATTEMPTS, FAILURES, lower, needs_one_core
from zellige.ascend.target import Chip
from zellige.errors import DeviceError, ExecutionError, ResourceError, UnsupportedError
from zellige.ir import Kernel, Var, walk
from zellige.passes.range_checks import RangeChecker
from zellige.runtime.backend import Binary, Caveats, Launch, Options, kernel_arguments, refuse_cuda_calls


class AscendBackend:
    device_type = "npu"
    features: frozenset[str] = frozenset()

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.fingerprint = f"ascend {chip.soc} {toolchain.package().version} {toolchain.last_stage(chip)}"

    def compile(self, kernel: Kernel, options: Options, caveats: Caveats) -> Binary:
        refuse_cuda_calls(kernel)
        kernel = RangeChecker(kernel).checked()
        arguments = kernel_arguments(kernel)
        scalars = [argument for argument in arguments if isinstance(argument, Var)]
        written = walk.written_roots(kernel.body)
        errors: list[ResourceError | UnsupportedError] = []
        for attempt in ATTEMPTS:
            if attempt is not ATTEMPTS[-1] and any(isinstance(error, UnsupportedError) for error in errors):
                continue
            lowered = lower(kernel, self.chip, caveats.aliased, attempt)
            function = statements.function(lowered.kernel, scalars, self.chip, caveats.aliased)
            # The compiler orders two accesses only if they go through one pointer.
            may_overlap = caveats.aliased or any(function.tensors.count(tensor) > 1 for tensor in written)
            flags = [f"--enable-auto-multi-buffer={attempt.runs_ahead}"]
            flags += ["--enable-hivm-inject-barrier-all-sync"] * may_overlap
            try:
                compiled = toolchain.compile_function(function, self.chip, flags, kernel.span)
                break
            except (ResourceError, UnsupportedError) as error:
                errors.append(error)
        else:
            raise max(errors, key=lambda error: isinstance(error, ResourceError))
        uses_cube, is_alone = bool(walk.calls(lowered.body, "matmul")), needs_one_core(kernel)
        meta = {
            "most_cores": 1 if is_alone else self.chip.multiprocessors * (1 if uses_cube else 2),
            "tensors": [None if each is FAILURES else arguments.index(each) for each in function.tensors],
            "uses_cube": uses_cube,
            "workspace_bytes": compiled.workspace_bytes,
        }
        notes = [*(f"an attempt failed: {error.message}" for error in errors), *function.notes]
        if walk.calls(kernel.body, "gemm"):
            notes.append(f"T.gemm runs on the {'cube unit' if uses_cube else 'far slower vector unit'}")
        if is_alone:
            notes.append("one core runs all blocks, since the chip lacks one of their atomic operations")
        return Binary(compiled.code, function.text, meta, disjoint=lowered.disjoint(), notes=tuple(notes))

    def load(self, kernel: Kernel, binary: Binary, device_index: int) -> Launch:
        if not binary.code:
            cause = "Huawei's compiler accepted this kernel, but its last stage, hivmc, is not on the PATH"
            raise DeviceError(cause, hint="set up CANN, or use the target 'simulator:ascend950'")
        return self.launcher(kernel, binary, acl.load(binary, self.chip, device_index))

    def launcher(self, kernel: Kernel, binary: Binary, run: Callable[..., Sequence[int]]) -> Launch:
        """`run(stream, cores, addresses, scalars, count)` gives the `count` flags of the assertions, whose
        tensor it allocates and passes for an address of None."""
        variables = ((n, var) for n, var in enumerate(kernel_arguments(kernel)) if isinstance(var, Var))
        scalars = [(n, c_float if var.dtype.is_float else c_int64) for n, var in variables]
        has_flags = None in binary.meta["tensors"]
        asserted = walk.calls(RangeChecker(kernel).checked().body, "assert") if has_flags else []

        def launch(stream: int, x: int, y: int, z: int, *arguments: Any) -> None:
            addresses = [None if n is None else arguments[n] for n in binary.meta["tensors"]]
            numbers = [kind(arguments[n]) for n, kind in scalars]
            flags = run(stream, min(x * y * z, binary.meta["most_cores"]), addresses, numbers, len(asserted))
            for call, has_failed in zip(asserted, flags, strict=True):
                if has_failed:
                    detail = f": {message}" if (message := call.attrs.get("message")) else ""
                    raise ExecutionError(f"an assertion failed{detail}", call.span)

        return launch
