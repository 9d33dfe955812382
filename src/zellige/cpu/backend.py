"""Compiles a kernel to object code, and loads that as a Python function."""

from __future__ import annotations

import ctypes
import itertools
import struct
from typing import Any

from zellige.cpu import toolchain, workers
from zellige.cpu.emit.module import ENTRY_POINT, OUT_OF_MEMORY, Module
from zellige.cpu.isa import is_call
from zellige.cpu.lower import lower, report_sites
from zellige.cpu.target import Target
from zellige.errors import DeadlockError, DeviceError, ExecutionError, ResourceError
from zellige.ir import Buffer, Call, Kernel, Stmt, Var, walk
from zellige.runtime.backend import Binary, Caveats, Launch, Options, kernel_arguments

_OPERATIONS_WORTH_THREADS = 200_000
"""A launch with less work than this takes about as long as waking a thread."""

_REPORT = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)


class CpuBackend:
    """Compiles for the host, or for `target`. It loads only what the host can run."""

    device_type = "cpu"

    def __init__(self, target: Target | None = None) -> None:
        self.target = target or Target.host()
        self.fingerprint = f"cpu {self.target} LLVM {toolchain.VERSION}"

    def compile(self, kernel: Kernel, options: Options, caveats: Caveats) -> Binary:
        arguments = kernel_arguments(kernel)
        lowered = lower(kernel, self.target, caveats.aliased)
        module = Module(lowered.kernel, arguments, self.target)
        source = module.source(options.fast_math, caveats.aliased)
        written = walk.written_roots(kernel.body)
        buffers = [position for position, argument in enumerate(arguments) if isinstance(argument, Buffer)]
        pairs = itertools.combinations(buffers, 2) if not caveats.aliased else ()
        return Binary(
            toolchain.object_code(source, self.target),
            source,
            meta={"operations": lowered.operations, "scratch_bytes": module.scratch_bytes},
            disjoint=tuple((a, b) for a, b in pairs if arguments[a] in written or arguments[b] in written),
            notes=tuple(lowered.notes),
        )

    def load(self, kernel: Kernel, binary: Binary, device_index: int) -> Launch:
        host = Target.host()
        if self.target.triple != host.triple or not self.target.features <= host.features:
            raise DeviceError(
                f"this processor ({host.cpu}) cannot run code for {self.target.cpu}",
                hint="compile with CpuBackend(), which targets the host",
            )
        library = toolchain.link(binary.code, ENTRY_POINT)
        types = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int64] * 3]
        types += map(_c_type, kernel_arguments(kernel))
        function: Any = ctypes.CFUNCTYPE(ctypes.c_int64, *types)(library[ENTRY_POINT])
        function.library = library
        sites, team = report_sites(kernel), workers.team
        most_inline = _OPERATIONS_WORTH_THREADS // max(binary.meta["operations"], 1)

        def run(report: Any, x: int, y: int, z: int, arguments: tuple[Any, ...], most_workers: int) -> None:
            start, count = team() if most_workers > 1 else (0, 1)
            if function(start, min(count, most_workers), report, x, y, z, *arguments) == OUT_OF_MEMORY:
                raise ResourceError(
                    f"cannot allocate {binary.meta['scratch_bytes']} bytes for the tiles of one block",
                    kernel.span,
                    hint="use smaller tiles",
                )

        def launch(stream: int, x: int, y: int, z: int, *arguments: Any) -> None:
            blocks = x * y * z
            run(None, x, y, z, arguments, blocks if blocks > most_inline else 1)

        def launch_with_reports(stream: int, x: int, y: int, z: int, *arguments: Any) -> None:
            reports, blocks = _Reports(kernel, sites), x * y * z
            # Output comes block by block.
            is_serial = blocks <= most_inline or any(is_call(site, "print", "print_tile") for site in sites)
            run(_REPORT(reports.receive), x, y, z, arguments, 1 if is_serial else blocks)
            if reports.errors:
                raise reports.errors[0]

        return launch_with_reports if sites else launch


def _c_type(argument: Buffer | Var) -> Any:
    if isinstance(argument, Buffer):
        return ctypes.c_void_p
    return ctypes.c_double if argument.dtype.is_float else ctypes.c_int64


class _Reports:
    """Receives the prints and failed assertions of one launch. Each value takes eight bytes."""

    def __init__(self, kernel: Kernel, sites: list[Stmt]) -> None:
        self.kernel, self.sites = kernel, sites
        self.errors: list[BaseException] = []

    def receive(self, site: int, address: int) -> None:
        try:
            self._show(self.sites[site], address)
        except BaseException as error:  # ctypes would swallow it.
            self.errors.append(error)

    def _show(self, call: Stmt, address: int) -> None:
        def read(codes: str) -> list[str]:
            numbers = struct.unpack(codes, ctypes.string_at(address, 8 * len(codes)))
            return [f"{number:g}" if isinstance(number, float) else str(number) for number in numbers]

        def code(dtype: Any) -> str:
            return "d" if dtype.is_float else "q" if dtype.is_signed else "Q"

        if not isinstance(call, Call):
            raise DeadlockError(
                "this loop never ends: nothing in it changes its condition",
                call.span,
                hint="the CPU runs a block's threads in lockstep, so none can wait for a later statement",
            )
        message = call.attrs.get("message")
        if call.op == "assert":
            block = ", ".join(read("q" * len(self.kernel.blocks)))
            detail = f": {message}" if message else ""
            raise ExecutionError(f"an assertion failed{detail}", call.span, notes=[f"in block ({block})"])
        if call.op == "print_tile":
            tile = call.region(0).buffer
            *indices, value = read("q" * len(tile.shape) + code(tile.dtype))
            print(f"{f'{message} ' if message else ''}{tile.name}[{', '.join(indices)}] = {value}")
            return
        values = read("".join(code(arg.dtype) for arg in call.args))
        pieces = zip(call.attrs["texts"], (*values, ""), strict=False)
        print("".join(text + value for text, value in pieces).removesuffix("\n"))
