"""Compiles a kernel to object code, and loads that as a Python function."""

import ctypes
import re
import sys
from ctypes import c_char_p, c_int, c_void_p, py_object

from zellige.cpu import toolchain, workers
from zellige.cpu.emit import entry
from zellige.cpu.emit.module import Module
from zellige.cpu.lower import lower
from zellige.cpu.reports import Site, with_reports
from zellige.cpu.target import Cpu
from zellige.errors import DeviceError, ResourceError
from zellige.ir import Kernel
from zellige.runtime.backend import Binary, Caveats, Launch, Options, refuse_cuda_calls

_OPERATIONS_WORTH_THREADS = 200_000
"""A launch with less work than this takes about as long as waking a thread."""

_FASTCALL = 0x80


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = ("name", c_char_p), ("code", c_void_p), ("flags", c_int), ("doc", c_char_p)


_NEW_BUILTIN = ctypes.PYFUNCTYPE(py_object, ctypes.POINTER(_MethodDefinition), py_object, c_void_p)
_new_builtin = _NEW_BUILTIN(("PyCFunction_NewEx", ctypes.pythonapi))


class CpuBackend:
    """Compiles for the host, or for `target`. It loads only what the host can run."""

    device_type = "cpu"
    features: frozenset[str] = frozenset()

    def __init__(self, target: Cpu | None = None) -> None:
        self.target = target or Cpu.host()
        self.fingerprint = f"cpu {self.target} LLVM {toolchain.VERSION}"

    def compile(self, kernel: Kernel, options: Options, caveats: Caveats) -> Binary:
        refuse_cuda_calls(kernel)
        lowered = lower(kernel, self.target, caveats.aliased)
        module = Module(lowered, options.fast_math)
        kinds, most_inline = {site.kind for site in lowered.sites}, sys.maxsize
        if "print" not in kinds:  # Output comes block by block.
            most_inline = max(_OPERATIONS_WORTH_THREADS // max(lowered.operations, 1), 1)
        source = module.source(most_inline, "waiting" in kinds)
        if not options.fuses_products:
            source = re.sub(r"= (fadd|fsub|fmul) contract ", r"= \1 ", source)
        meta = {"scratch_bytes": module.scratch_bytes, "sites": list(map(list, lowered.sites))}
        code = toolchain.object_code(source, self.target)
        return Binary(code, source, meta, disjoint=lowered.disjoint(), notes=tuple(lowered.notes))

    def load(self, kernel: Kernel, binary: Binary, device_index: int) -> Launch:
        host = Cpu.host()
        if self.target.system != host.system or not self.target.features <= host.features:
            raise DeviceError(
                f"this processor ({host.arch}) cannot run code for {self.target.arch}",
                hint="compile with CpuBackend(), which targets the host",
            )

        def out_of_memory() -> None:
            raise ResourceError(
                f"cannot allocate {binary.meta['scratch_bytes']} bytes for the tiles of one block",
                kernel.span,
                hint="use smaller tiles",
            )

        python = {name: toolchain.python_address(name) for name in entry.PYTHON_FUNCTIONS}
        library = toolchain.link(binary.code, [entry.ENTRY_POINT], python)
        method = _MethodDefinition(b"launch", library[entry.ENTRY_POINT], _FASTCALL, None)
        context = entry.Context(workers.team, out_of_memory, None, (library, method))
        launch: Launch = _new_builtin(method, context, None)
        sites = [Site(*fields) for fields in binary.meta.get("sites", ())]
        return with_reports(launch, kernel, sites) if sites else launch
