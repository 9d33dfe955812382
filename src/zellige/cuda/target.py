"""What each NVIDIA architecture offers. A new one needs one entry in `_GENERATIONS`."""

import re
from typing import NamedTuple

from zellige.errors import UnsupportedError
from zellige.ir.ops import WARP
from zellige.ir.target import Target

SHARED_BYTES_RESERVED_PER_BLOCK = 1024
REGISTERS_PER_MULTIPROCESSOR = 65536
PORTABLE_CLUSTER_SIZE = 8
_H100_MULTIPROCESSORS = 132


class _Generation(NamedTuple):
    """`exclusive` features need a name that ends in `a` or `f`, such as "sm_90a".

    `traits` are features of the machine code and its compiler, whichever generation the source is for.
    """

    shared_kib: int
    features: tuple[str, ...] = ("mma",)
    exclusive: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()


_HOPPER = ("mma", "fp8", "tma", "stmatrix", "try_wait", "early_launch", "vector_atomics", "bfloat16_atomics")
_BLACKWELL = ("distrusts_padding",)
_GENERATIONS = {
    80: _Generation(164),
    86: _Generation(100),
    87: _Generation(164, traits=("tegra",)),
    88: _Generation(100, traits=("tegra",)),
    89: _Generation(100, ("mma", "fp8"), traits=("fp8_mma",)),
    90: _Generation(228, _HOPPER, ("setmaxnreg", "wgmma", "wide_clusters"), ("old_nvrtc",)),
    100: _Generation(228, _HOPPER, ("setmaxnreg", "wide_clusters"), _BLACKWELL),
    101: _Generation(228, _HOPPER, ("setmaxnreg",), (*_BLACKWELL, "tegra")),
    103: _Generation(228, _HOPPER, ("setmaxnreg", "wide_clusters"), _BLACKWELL),
    110: _Generation(228, _HOPPER, ("setmaxnreg",), (*_BLACKWELL, "tegra")),
    120: _Generation(100, _HOPPER, ("setmaxnreg",), (*_BLACKWELL, "fp8_mma")),
}
"""By compute capability. One that is not here is taken for the last before it.

"fp8_mma": an fp8 mma.sync is one instruction; elsewhere ptxas makes it of float16 ones.
"distrusts_padding": NVRTC may delete a branch on a register that was never written.
"old_nvrtc": it has TMA, and versions of NVRTC before 12.8 compile for it.
"wide_clusters": a cluster may have 16 blocks, and a multicast is fast.
"tegra": it shares machine code with no other GPU.
"""


def version(arch: str) -> int:
    """The compute capability, such as 90."""
    return int(arch[3:].rstrip("af"))


def native_arch(major: int, minor: int) -> str:
    """What to compile for, given a device. Only wgmma is worth machine code that no later GPU runs."""
    known = _GENERATIONS.get(10 * major + minor)
    return f"sm_{major}{minor}" + "a" * bool(known and "wgmma" in known.exclusive)


def _generation(arch: str) -> _Generation:
    if not re.fullmatch(r"sm_\d{2,3}[af]?", arch) or version(arch) < min(_GENERATIONS):
        raise UnsupportedError(
            f"cannot compile for the CUDA architecture {arch!r}",
            hint="Zellige needs sm_80 (Ampere) or later, written like 'sm_80' or 'sm_90a'",
        )
    return _GENERATIONS[max(known for known in _GENERATIONS if known <= version(arch))]


def gpu(arch: str, multiprocessors: int | None = None, assembled_for: str | None = None) -> Target:
    source, machine = _generation(arch), _generation(assembled_for or arch)
    exclusive = source.exclusive if arch.endswith(("a", "f")) else ()
    shared_bytes = 1024 * min(source.shared_kib, machine.shared_kib)
    return Target(
        arch,
        frozenset(("fma", *source.features, *exclusive, *machine.traits)),
        WARP,
        multiprocessors=multiprocessors or _H100_MULTIPROCESSORS,
        shared_bytes_per_multiprocessor=shared_bytes,
        shared_bytes_per_block=shared_bytes - SHARED_BYTES_RESERVED_PER_BLOCK,
        assembled_for=assembled_for,
    )


def native_features(target: Target) -> frozenset[str]:
    """What lowering takes unemulated, of `ir.synchronisation.FEATURES`."""
    by_hand = ("roles", "scheduling", "clusters") if "tma" in target.features else ()
    return frozenset({"grid_barrier", "scan", "sparse_gemm", "warp_matrices", *by_hand})


def runs_on(built_for: str, device: str) -> bool:
    """Whether machine code for one architecture runs on a GPU of another, as on a later one of its family."""
    built, present = version(built_for), version(device)
    is_tegra = any(v in _GENERATIONS and "tegra" in _GENERATIONS[v].traits for v in (built, present))
    if built_for.endswith("a") or is_tegra:
        return built == present
    return built // 10 == present // 10 and built <= present
