"""The CUDA backend: lowering, printing, NVRTC and loading."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from zellige.cuda import driver, launch, nvrtc, target
from zellige.cuda.cliffs import find_cliffs
from zellige.cuda.emit import emit
from zellige.cuda.isa import CudaProgram
from zellige.errors import ArgumentError, DeviceError, ProgramError
from zellige.ir import Call, Kernel, walk
from zellige.runtime import forks
from zellige.runtime.backend import Binary, Caveats, Launch, Options
from zellige.runtime.cliffs import places

_lowering = threading.Lock()
_MOST_WAIT_SECONDS = 2
"""One kernel that takes very long to lower must not make a tuner give up on the others."""


@contextlib.contextmanager
def _in_turn() -> Iterator[None]:
    """Threads that shared the interpreter would all reach NVRTC late. In turn, each overlaps the next."""
    with forks.postponed():
        has_turn = _lowering.acquire(timeout=_MOST_WAIT_SECONDS)
        try:
            yield
        finally:
            if has_turn:
                _lowering.release()


class CudaBackend:
    """Compiles for one architecture, such as "sm_90a". Only `load` needs a GPU."""

    device_type = "cuda"

    def __init__(
        self, arch: str, multiprocessors: int | None = None, assembled_for: str | None = None
    ) -> None:
        self.target = target.gpu(arch, multiprocessors, assembled_for)
        self.features = target.native_features(self.target)

    @classmethod
    def for_device(cls, index: int) -> CudaBackend:
        info = driver.device_info(index)
        return cls(info.arch, info.multiprocessors)

    @property
    def fingerprint(self) -> str:
        major, minor = nvrtc.version()
        return f"cuda {self.target.arch} x{self.target.multiprocessors} nvrtc {major}.{minor}"

    def compile(self, kernel: Kernel, options: Options, caveats: Caveats) -> Binary:
        from zellige.cuda.attempts import ATTEMPTS, SPILLABLE, Attempt
        from zellige.cuda.lower import lower

        def attempt(attempts: Sequence[Attempt]) -> Binary:
            with _in_turn():
                program = lower(kernel, self.target, options, caveats, attempts)
            return self.assemble(kernel, program, options)

        with contextlib.suppress(nvrtc.RegisterError):
            return attempt(ATTEMPTS)
        binary = attempt(SPILLABLE)
        cause = f"with them, {kernel.threads} threads ran out of registers"
        note = f"wgmma and the producer warp are off: {cause}"
        cliffs = binary.meta["cliffs"] or [[0, f"{note}; use smaller fragments, or fewer threads"]]
        meta = {**binary.meta, "spillable": True, "cliffs": cliffs}
        return replace(binary, meta=meta, notes=(note, *binary.notes))

    def assemble(self, kernel: Kernel, program: CudaProgram, options: Options) -> Binary:
        """The binary of a lowered kernel. Its `meta` has the fields of `nvrtc.Resources` among others."""
        source = emit(program, self.target, options)
        calls = {stmt.op: stmt for stmt in walk.statements(program.body) if isinstance(stmt, Call)}
        foreign = calls.get("extern") or calls.get("extern_reading")
        # The code that we generate needs no header, but one could change what the user's own code means.
        flags = [flag for flag in options.compile_flags if not flag.startswith("--pre-include=")]
        if foreign and len(flags) < len(options.compile_flags):
            raise ArgumentError(
                "compile_flags: Zellige cannot honour -include in a kernel that calls CUDA functions",
                foreign.span or kernel.span,
                hint="give the header's text to T.import_source",
            )
        arch = self.target.assembled_for or self.target.arch
        try:
            cubin, resources = nvrtc.compile_source(source, arch, flags)
        except (ArgumentError, nvrtc.RegisterError) as error:
            error.span = kernel.span
            raise
        except nvrtc.CompilerError as error:
            if not foreign:
                raise
            raise ProgramError(
                "NVRTC refused a kernel that calls CUDA functions",
                foreign.span or kernel.span,
                notes=error.notes,
                hint="define each with T.import_source; no header is available",
            ) from None
        if "set_max_registers" in calls:
            # A warpgroup that asks for registers which the block was never given waits for ever.
            pool = target.REGISTERS_PER_MULTIPROCESSOR // (program.min_blocks * program.threads) // 8 * 8
            ignored = any("setmaxnreg" in warning for warning in resources.warnings)
            assert ignored or resources.registers >= min(pool, 248), f"{resources} for a pool of {pool}"
        may_start_early = "await_earlier_kernels" in calls and "early_launch" in self.target.features
        cliffs = find_cliffs(kernel, program.notes, resources)
        meta = {
            "cliffs": [[places(kernel).index(span), message] for span, message in cliffs],
            "arch": self.target.arch,
            "nvrtc": list(nvrtc.version()),
            "options": {**asdict(options), "compile_flags": list(options.compile_flags), "stated": []},
            **asdict(resources),
            "warnings": list(resources.warnings),
            **launch.describe(kernel, program, may_start_early),
        }
        usage = f"{resources.registers} registers a thread, {program.shared_bytes} bytes of shared memory"
        if resources.stack_bytes:
            usage += f", {resources.stack_bytes} bytes of stack ({resources.spill_bytes} spilled)"
        notes = (*program.notes, usage, *(f"ptxas: {warning}" for warning in resources.warnings))
        return Binary(cubin, source, meta, program.alignments, program.disjoint, notes)

    def load(self, kernel: Kernel, binary: Binary, device_index: int) -> Launch:
        info, built_for = driver.device_info(device_index), binary.meta["arch"]
        if not target.runs_on(built_for, info.arch):
            if target.version(built_for) > target.version(info.arch) or not built_for[-1].isdigit():
                raise DeviceError(
                    f"a kernel for {built_for} cannot run on GPU {device_index}, which is {info.arch}",
                    hint='use the target "cuda", which follows the device',
                )
            # Machine code is tied to one generation, but an older one's instructions still exist.
            binary = CudaBackend(built_for, info.multiprocessors, info.arch)._stand_in(kernel, binary)
        return launch.load(kernel, binary, device_index)

    def _stand_in(self, kernel: Kernel, binary: Binary) -> Binary:
        """The kernel compiled anew, to assume no more of its arguments than `binary` does."""
        stored = binary.meta["options"]
        options = Options(**{**stored, "compile_flags": tuple(stored["compile_flags"])})
        best = self.compile(kernel, options, Caveats())
        if {*best.alignments} <= {*binary.alignments} and {*best.disjoint} <= {*binary.disjoint}:
            return best
        return self.compile(kernel, options, Caveats.every(kernel))
