"""Runs on the host the MLIR that Huawei's compiler has accepted, through LLVM's own MLIR tools.

This checks what we emit. It does not see what Huawei's compiler makes of that, nor how the chip rounds.
"""

import ctypes
import functools
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

from zellige.ascend.backend import AscendBackend
from zellige.ascend.emit.statements import NAME
from zellige.ascend.target import Chip
from zellige.cpu import toolchain
from zellige.cpu.target import Cpu
from zellige.errors import DeviceError
from zellige.ir import Kernel
from zellige.runtime.backend import Binary, Caveats, Launch, Options

_VERSION, _LANES = 22, 64
_PASSES = """
    convert-elementwise-to-linalg empty-tensor-to-alloc-tensor
    one-shot-bufferize=allow-return-allocs-from-loops buffer-deallocation-pipeline
    convert-bufferization-to-memref convert-linalg-to-loops convert-scf-to-cf expand-strided-metadata
    lower-affine arith-expand=include-bf16 convert-arith-to-llvm convert-arith-to-apfloat
    convert-math-to-llvm convert-math-to-libm convert-to-llvm reconcile-unrealized-casts
"""
"""Only fp8 is left for `apfloat`, which is slow, and rounds to an integer where it should truncate."""
_UPDATES = {"add": ("addf", "addi"), "min": ("minnumf", "minsi"), "max": ("maxnumf", "maxsi")}


def tool(name: str) -> str:
    if path := shutil.which(f"{name}-{_VERSION}"):
        return path
    hint = f"apt-get install mlir-{_VERSION}-tools libmlir-{_VERSION}"
    raise DeviceError(f"the Ascend simulator needs {name}-{_VERSION}, which is not on the PATH", hint=hint)


@functools.cache
def _load_runtime() -> None:
    for name in ("c_runner_utils", "apfloat_wrappers"):
        library = Path(tool("mlir-opt")).resolve().parents[1] / f"lib/libmlir_{name}.so.{_VERSION}.1"
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _atomic_as_loop(store: re.Match[str]) -> str:
    """Blocks run one after another here."""
    name, shape, element, target, op = store.groups()
    rank, held, combine = shape.count("x"), f"%held{store.start()}", _UPDATES[op][element[0] == "i"]
    kind = f"memref<{shape}{element}, strided<[{', '.join('?' * rank)}], offset: ?>>"
    axes = ", ".join(f"d{axis}" for axis in range(rank))
    maps, kinds = ", ".join([f"affine_map<({axes}) -> ({axes})>"] * 2), ", ".join(['"parallel"'] * rank)
    return (
        f"{held} = bufferization.to_buffer {name} read_only : tensor<{shape}{element}> to {kind} "
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} ins({held} : {kind}) "
        f"{target} {{ ^body(%term: {element}, %old: {element}): "
        f"%new = arith.{combine} %old, %term : {element} linalg.yield %new : {element} }}"
    )


def _sum_in_lanes(reduction: re.Match[str]) -> str:
    """A vector core sums a row in the lanes of a register. One chain of all its terms would err far more."""
    result, name, rows, length, rest, last = reduction.groups()
    axes = [f"d{axis}" for axis in range(rows.count("x") + 1)]
    lanes = min(int(length), _LANES) if int(last) == len(axes) - 1 else length
    kind, at, kinds = f"tensor<{rows}{lanes}xf32>", ", ".join(axes), ", ".join(['"reduction"'] * len(axes))
    return (
        f"{result}_zeros = arith.constant dense<-0.0> : {kind} {result}_lanes = linalg.generic "
        f"{{indexing_maps = [affine_map<({at}) -> ({at})>, affine_map<({at}) -> ({at} mod {lanes})>], "
        f"iterator_types = [{kinds}]}} ins({name} : tensor<{rows}{length}xf32>) outs({result}_zeros : {kind})"
        " { ^body(%term: f32, %old: f32): %new = arith.addf %old, %term : f32 linalg.yield %new : f32 } "
        f"-> {kind} {result} = linalg.reduce ins({result}_lanes : {kind}) {rest}"
    )


def for_llvm(text: str) -> str:
    """Huawei's dialect is that of MLIR 19, with the name of the chip and an atomic store."""
    text = re.sub(r"attributes \{hacc.target[^}]*\}", "", text)
    text = re.sub(r"(restrict writable : memref(<.*>))", r"\1 to tensor\2", text)
    total = r"(%\w+) = linalg.reduce ins\((%\w+) : tensor<((?:\d+x)*)(\d+)xf32>\) (.*(\d)\] .*addf)"
    text = re.sub(total, _sum_in_lanes, text)
    atomic = r"hivm.hir.store ins\((%\w+) : tensor<((?:[\d?]+x)+)(\w+)>\) (outs\(.*\)) atomic = <(\w+)>"
    return re.sub(atomic, _atomic_as_loop, text)


class AscendSimulator(AscendBackend):
    device_type = "cpu"

    def __init__(self, chip: Chip) -> None:
        super().__init__(chip)
        self._tools = tool("mlir-opt"), tool("mlir-translate")
        self.fingerprint += f" simulated on {Cpu.host()} LLVM {toolchain.VERSION}"

    def compile(self, kernel: Kernel, options: Options, caveats: Caveats) -> Binary:
        binary = super().compile(kernel, options, caveats)
        text = for_llvm(binary.source)
        for tool, flags in zip(self._tools, (_PASSES, "mlir-to-llvmir"), strict=True):
            command = [tool, "--mlir-disable-threading", *(f"--{flag}" for flag in flags.split())]
            done = subprocess.run(command, input=text, capture_output=True, text=True)
            assert done.returncode == 0, f"{tool} rejects what we emit: {done.stderr[:2000]}"
            text = done.stdout
        return replace(binary, code=toolchain.object_code(text, Cpu.host()))

    def load(self, kernel: Kernel, binary: Binary, device_index: int) -> Launch:
        _load_runtime()
        library = toolchain.link(binary.code, [NAME], {})

        def run(stream: int, cores: int, addresses: list[int | None], scalars: list[Any], count: int) -> Any:
            flags = (ctypes.c_int32 * count)()
            pointers = (ctypes.addressof(flags) if at is None else at for at in (0, 0, *addresses))
            # A memref is two addresses, an offset, a size and a stride.
            memrefs = [ctypes.c_int64(field) for at in pointers for field in (at, at, 0, 0, 1)]
            for core in range(cores):
                ctypes.CFUNCTYPE(None)(library[NAME])(*memrefs, *scalars, cores, 1, 1, core, 0, 0)
            return list(flags)

        return self.launcher(kernel, binary, run)
