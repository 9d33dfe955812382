"""What the code generator needs to know about a processor."""

from __future__ import annotations

import ctypes
import functools
import sys
from dataclasses import dataclass

import llvmlite.binding as llvm

_ARCH_PRCTL, _REQUEST_STATE_PERMISSION, _TILE_DATA_STATE = 158, 0x1023, 18


def _may_use_matrix_tiles() -> bool:
    """Linux lets a process use AMX once it has asked."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_STATE_PERMISSION, _TILE_DATA_STATE))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*request) == 0


@dataclass(frozen=True)
class Target:
    """A processor in LLVM's names. `features` lists every feature that generated code may use."""

    triple: str
    cpu: str
    features: frozenset[str]

    @staticmethod
    @functools.cache
    def host() -> Target:
        triple = llvm.get_process_triple()
        try:
            features = {name for name, present in llvm.get_host_cpu_features().items() if present}
        except RuntimeError:
            features = set()
        if "amx-tile" in features and not _may_use_matrix_tiles():
            features = {name for name in features if not name.startswith("amx")}
        return Target(triple, llvm.get_host_cpu_name(), frozenset(features))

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
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_avx512(self) -> bool:
        return {"avx512f", "avx512bw", "avx512vl", "avx512dq"} <= self.features

    @property
    def lanes(self) -> int:
        """The 32-bit values in one vector register."""
        return 16 if self.has_avx512 else 8 if "avx2" in self.features else 4

    @property
    def registers(self) -> int:
        return 32 if self.has_avx512 or self.is_arm else 16

    @property
    def converts_float16(self) -> bool:
        return self.is_arm or "f16c" in self.features

    def __str__(self) -> str:
        return f"{self.triple} {self.cpu} {','.join(sorted(self.features))}"
