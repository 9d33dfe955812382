"""Compiles a kernel to object code, and loads that as a Python function."""

from __future__ import annotations

import ctypes
import itertools
import struct
import sys
from typing import Any

from zellige.cpu import toolchain, workers
from zellige.cpu.emit import entry
from zellige.cpu.emit.module import Module
from zellige.cpu.isa import is_call
from zellige.cpu.lower import lower, report_sites
from zellige.cpu.target import Target
from zellige.errors import DeadlockError, DeviceError, ExecutionError, ResourceError
from zellige.ir import Buffer, Call, Kernel, Stmt, walk
from zellige.runtime.backend import Binary, Caveats, Launch, Options, kernel_arguments, refuse_cuda_calls

_OPERATIONS_WORTH_THREADS = 200_000
"""A launch with less work than this takes about as long as waking a thread."""

_REPORT = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)
_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDefinition), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class CpuBackend:
    """Compiles for the host, or for `target`. It loads only what the host can run."""

    device_type = "cpu"

    def __init__(self, target: Target | None = None) -> None:
        self.target = target or Target.host()
        self.fingerprint = f"cpu {self.target} LLVM {toolchain.VERSION}"

    def compile(self, kernel: Kernel, options: Options, caveats: Caveats) -> Binary:
        refuse_cuda_calls(kernel)
        arguments = kernel_arguments(kernel)
        lowered = lower(kernel, self.target, caveats.aliased)
        module = Module(lowered.kernel, arguments, self.target, options.fast_math, caveats.aliased)
        # Output comes block by block.
        prints = any(is_call(site, "print", "print_tile") for site in report_sites(kernel))
        most_inline = (
            sys.maxsize if prints else max(_OPERATIONS_WORTH_THREADS // max(lowered.operations, 1), 1)
        )
        source = module.source(most_inline)
        written = walk.written_roots(kernel.body)
        buffers = [position for position, argument in enumerate(arguments) if isinstance(argument, Buffer)]
        pairs = itertools.combinations(buffers, 2) if not caveats.aliased else ()
        return Binary(
            toolchain.object_code(source, self.target),
            source,
            meta={"scratch_bytes": module.scratch_bytes},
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

        def out_of_memory() -> None:
            raise ResourceError(
                f"cannot allocate {binary.meta['scratch_bytes']} bytes for the tiles of one block",
                kernel.span,
                hint="use smaller tiles",
            )

        python = {name: _address(getattr(ctypes.pythonapi, name)) for name in entry.PYTHON_FUNCTIONS}
        library = toolchain.link(binary.code, entry.ENTRY_POINT, python)
        method = _MethodDefinition(b"launch", library[entry.ENTRY_POINT], _FASTCALL, None)
        launch: Launch = _new_builtin(
            method, entry.Context(workers.team, out_of_memory, None, (library, method)), None
        )
        sites = report_sites(kernel)

        def launch_with_reports(stream: int, *arguments: Any) -> None:
            reports = _Reports(kernel, sites)
            receiver = _REPORT(reports.receive)
            launch(_address(receiver), *arguments)
            if reports.errors:
                raise reports.errors[0]

        return launch_with_reports if sites else launch


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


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
