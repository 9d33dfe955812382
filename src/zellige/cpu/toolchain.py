"""LLVM assembly to object code, and object code into this process."""

import contextlib
import ctypes
import functools
import itertools
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping

import llvmlite.binding as llvm

from zellige.cpu.target import Cpu
from zellige.runtime import forks

VERSION = ".".join(map(str, llvm.llvm_version_info))

_lock = threading.Lock()
_library_numbers = itertools.count()


def _new_machine(target: Cpu) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = [f"+{name}" for name in sorted(target.features)]
    # A processor's name implies features that the host may have switched off, so it only guides the tuning.
    cpu = "x86-64" if target.is_x86 else "generic" if target.is_arm else target.arch
    model = "large" if "windows" in target.triple else "small"
    described = llvm.Target.from_triple(target.triple)
    return described.create_target_machine(cpu, ",".join(features), opt=2, reloc="pic", codemodel=model)


_machine = functools.cache(_new_machine)


def _optimise(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_interleaving = False
    tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # llvmlite's own `close` does not reach this, and would leak 100 KB for each kernel.
    llvm.NewPassManager._dispose(passes)
    passes.detach()


@contextlib.contextmanager
def _optimised(source: str, target: Cpu) -> Iterator[tuple[llvm.TargetMachine, llvm.ModuleRef]]:
    # The module must go before its context, also on Ctrl-C: freeing it afterwards crashes the process.
    with forks.postponed(), _lock, llvm.create_context() as context:
        machine = _machine(target)
        with llvm.parse_assembly(source, context) as module:
            _optimise(module, machine)
            yield machine, module


def object_code(source: str, target: Cpu) -> bytes:
    with _optimised(source, target) as (machine, module):
        return machine.emit_object(module)


def assembly(source: str, target: Cpu) -> str:
    with _optimised(source, target) as (machine, module):
        return machine.emit_assembly(module)


@functools.cache
def _linker() -> llvm.LLJIT:
    # LLVM's older linker may place code and its constants too far apart, and then aborts the process.
    # It is the only one on Windows, where the large code model allows any distance.
    return llvm.create_lljit_compiler(_new_machine(Cpu.host()), use_jit_link=sys.platform != "win32")


def link(code: bytes, symbols: Iterable[str], imports: Mapping[str, int]) -> llvm.ResourceTracker:
    """Load object code. The result maps `symbols` to addresses, and unloads the code when it is freed."""
    library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for symbol in symbols:
        library.export_symbol(symbol)
    for name, address in imports.items():
        library.import_symbol(name, address)
    with forks.postponed(), _lock:
        return library.link(_linker(), f"kernel{next(_library_numbers)}")


_host_object_code = functools.cache(lambda source: object_code(source, Cpu.host()))


def python_address(function: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, function), ctypes.c_void_p).value or 0


def load_glue(source: str, **addresses: int) -> llvm.ResourceTracker:
    """A fresh copy of code between kernels and Python, given the addresses of the globals that it uses.

    It must be machine code. Python runs a pending signal's handler as soon as any function starts, before
    its first `try`. In a ctypes callback, Ctrl-C would so be swallowed, and the callback's work with it.
    Only CPython's stable ABI is used.
    """
    source += "".join(f"\n@{name} = external global i8" for name in addresses)
    python = {name: python_address(name) for name in re.findall(r"declare \S+ @(Py\w+)", source)}
    exported = re.findall(r"define (?!internal)\S+ @(\w+)", source)
    return link(_host_object_code(source), exported, python | addresses)
