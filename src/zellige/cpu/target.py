"""What the code generator needs to know about a processor."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import llvmlite.binding as llvm

from zellige.ir.target import Target
from zellige.runtime import forks

_ARM = "aarch64", "arm64"
_ARCH_PRCTL, _REQUEST_STATE_PERMISSION, _TILE_DATA_STATE = 158, 0x1023, 18

_PREREQUISITES = (
    (r"sse4\.[12]", "ssse3"),
    (r"sse4\.2", "sse4.1"),
    (r"avx", "sse4.2"),
    (r"avx.+|f16c|fma4?|xop|vpclmulqdq", "avx"),
    (r"avx[^2].*|vaes|sha512|sm[34]", "avx2"),
    (r"avx(512|10).+", "fma"),
    (r"avx(512|10).+", "f16c"),
    (r"avx(512|10).+", "avx512f"),
    (r"avx512(bf16|bitalg|fp16|vbmi2?)", "avx512bw"),
    *(
        (r"avx10.+", f"avx512{name}")
        for name in ("bf16", "fp16", "dq", "vl", "cd", "vnni", "vbmi", "vbmi2", "ifma")
    ),
    (r"amx-avx512", "avx10.2"),
    (r"amx.+", "amx-tile"),
    (r"sve.+", "sve"),
    (r"sme.+", "sme"),
)
"""LLVM turns the second on with any of the first, though a virtual machine may have hidden it alone."""

_ARM_EXTENSIONS = {
    "dotprod": ("asimddp", "sdot"),
    "bf16": ("bf16", "bfcvt"),
    "fullfp16": ("asimdhp", r"fadd\s+h"),
}
"""Those that LLVM does not look for, with Linux's name and an instruction that `_ARM_PROBE` then gets."""

_ARM_PROBE = """
define void @probe(ptr %out, <16 x i8> %a, <16 x i8> %b, float %single, half %half) {
  %wide_a = sext <16 x i8> %a to <16 x i32>
  %wide_b = sext <16 x i8> %b to <16 x i32>
  %products = mul <16 x i32> %wide_a, %wide_b
  %dot = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %products)
  %short = fptrunc float %single to bfloat
  %sum = fadd half %half, %half
  store volatile i32 %dot, ptr %out
  store volatile bfloat %short, ptr %out
  store volatile half %sum, ptr %out
  ret void
}
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
"""


def _arm_extensions(triple: str, cpu: str) -> set[str]:
    """What Linux says that the processor has. Other systems hide none, so there its name decides."""
    with contextlib.suppress(OSError):
        if listed := re.search(r"^Features\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            present = listed[1].split()
            return {name for name, (linux_name, _) in _ARM_EXTENSIONS.items() if linux_name in present}
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu)
    with llvm.create_context() as context, llvm.parse_assembly(_ARM_PROBE, context) as module:
        assembly = machine.emit_assembly(module)
    return {name for name, (_, instruction) in _ARM_EXTENSIONS.items() if re.search(instruction, assembly)}


def _may_use_matrix_tiles() -> bool:
    """Linux lets a process use AMX once it has asked."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_STATE_PERMISSION, _TILE_DATA_STATE))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*request) == 0


@dataclass(frozen=True, init=False)
class Cpu(Target):
    """A processor in LLVM's names. `features` lists every feature that generated code may use."""

    triple: str = ""

    def __init__(self, triple: str, arch: str, features: frozenset[str]) -> None:
        vars(self).update(triple=triple, features=features)
        super().__init__(arch, features, 16 if self.has_avx512 else 8 if "avx2" in features else 4)

    @staticmethod
    @functools.cache
    @forks.postponed()
    def host() -> Cpu:
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        try:
            reported = dict(llvm.get_host_cpu_features())
        except RuntimeError:
            reported = {}
        if reported.get("amx-tile") and not _may_use_matrix_tiles():
            reported["amx-tile"] = False
        if triple.startswith(_ARM):
            reported = dict.fromkeys(_arm_extensions(triple, cpu), True) | reported
        for dependents, needed in _PREREQUISITES:
            if not reported.get(needed, True):
                reported |= {name: False for name in reported if re.fullmatch(dependents, name)}
        return Cpu(triple, cpu, frozenset(name for name, is_present in reported.items() if is_present))

    @property
    def system(self) -> tuple[str, str]:
        """The architecture and the operating system, whatever the vendor and the version."""
        architecture, _, system = self.triple.split("-")[:3]
        return architecture.replace("arm64", "aarch64"), system.rstrip("0123456789.")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(_ARM)

    @property
    def has_avx512(self) -> bool:
        return {"avx512f", "avx512bw", "avx512vl", "avx512dq"} <= self.features

    @property
    def registers(self) -> int:
        return 32 if self.has_avx512 or self.is_arm else 16

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or "f16c" in self.features

    def __str__(self) -> str:
        return f"{self.triple} {self.arch} {','.join(sorted(self.features))}"
