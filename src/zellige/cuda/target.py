"""What each NVIDIA architecture offers."""

from __future__ import annotations

import re
from dataclasses import dataclass

from zellige.errors import UnsupportedError

_SHARED_KIB_PER_MULTIPROCESSOR = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}
_USUAL_SHARED_KIB = 100
SHARED_BYTES_RESERVED_PER_BLOCK = 1024
REGISTERS_PER_MULTIPROCESSOR = 65536


@dataclass(frozen=True)
class Target:
    """An architecture such as "sm_90a". `multiprocessors` only sizes the grids of persistent kernels."""

    arch: str
    multiprocessors: int = 132

    def __post_init__(self) -> None:
        if not re.fullmatch(r"sm_\d{2,3}[af]?", self.arch) or self.version < 80:
            raise UnsupportedError(
                f"cannot compile for the CUDA architecture {self.arch!r}",
                hint="Zellige needs sm_80 (Ampere) or later, written like 'sm_80' or 'sm_90a'",
            )

    @property
    def version(self) -> int:
        return int(self.arch[3:].rstrip("af"))

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_fp8(self) -> bool:
        return self.version >= 89

    @property
    def has_fp8_mma(self) -> bool:
        """Whether an fp8 mma.sync is one instruction. Elsewhere ptxas makes it of float16 ones."""
        return self.version == 89 or self.version >= 120

    @property
    def shared_bytes_per_multiprocessor(self) -> int:
        return 1024 * _SHARED_KIB_PER_MULTIPROCESSOR.get(self.version, _USUAL_SHARED_KIB)

    @property
    def shared_bytes_per_block(self) -> int:
        return self.shared_bytes_per_multiprocessor - SHARED_BYTES_RESERVED_PER_BLOCK
