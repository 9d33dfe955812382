"""What each NVIDIA architecture offers."""

from __future__ import annotations

import re
from dataclasses import dataclass

from zellige.errors import UnsupportedError

_SHARED_KIB_PER_MULTIPROCESSOR = {80: 164, 87: 164, 90: 228, 100: 228, 101: 228, 103: 228, 110: 228}
_USUAL_SHARED_KIB = 100
_TEGRAS = frozenset({87, 88, 101, 110})
"""These share machine code with no other GPU."""
SHARED_BYTES_RESERVED_PER_BLOCK = 1024
REGISTERS_PER_MULTIPROCESSOR = 65536


def _version(arch: str) -> int:
    return int(arch[3:].rstrip("af"))


def runs_on(built_for: str, device: str) -> bool:
    """Whether machine code for one architecture runs on a GPU of another, as on a later one of its family."""
    built, present = _version(built_for), _version(device)
    if built_for.endswith("a") or _TEGRAS & {built, present}:
        return built == present
    return built // 10 == present // 10 and built <= present


@dataclass(frozen=True)
class Target:
    """An architecture such as "sm_90a". `multiprocessors` changes speed only, as of persistent kernels.

    With `assembled_for`, the instructions of `arch` become machine code for that later architecture.
    """

    arch: str
    multiprocessors: int = 132
    assembled_for: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"sm_\d{2,3}[af]?", self.arch) or self.version < 80:
            raise UnsupportedError(
                f"cannot compile for the CUDA architecture {self.arch!r}",
                hint="Zellige needs sm_80 (Ampere) or later, written like 'sm_80' or 'sm_90a'",
            )

    @property
    def version(self) -> int:
        return _version(self.arch)

    @property
    def machine(self) -> Target:
        """The architecture that NVRTC compiles for, whose faults the source must avoid."""
        return Target(self.assembled_for) if self.assembled_for else self

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_fp8(self) -> bool:
        return self.version >= 89

    @property
    def has_fp8_mma(self) -> bool:
        """Whether an fp8 mma.sync is one instruction. Elsewhere ptxas makes it of float16 ones."""
        return self.machine.version == 89 or self.machine.version >= 120

    @property
    def shared_bytes_per_multiprocessor(self) -> int:
        return 1024 * _SHARED_KIB_PER_MULTIPROCESSOR.get(self.version, _USUAL_SHARED_KIB)

    @property
    def shared_bytes_per_block(self) -> int:
        return self.shared_bytes_per_multiprocessor - SHARED_BYTES_RESERVED_PER_BLOCK
