"""The contract between the launcher and a backend.

A backend compiles one `Kernel` at a time into a `Binary`, which is plain data, and loads a binary
as a function of addresses and numbers. Checking arguments, allocating outputs, choosing among
variants and caching are the launcher's job, and the same for every backend.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from zellige.errors import ResourceError, UnsupportedError
from zellige.ir import Buffer, Call, Kernel, Var, walk


@dataclass(frozen=True)
class Options:
    """What a user can choose about compilation. Every field but `stated` is part of the cache key."""

    fast_math: bool = False
    automatic_barriers: bool = True
    tma: bool = True
    wgmma: bool = True
    warp_specialization: bool = True
    compile_flags: tuple[str, ...] = ()
    stated: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The fields that the caller chose, which a program's own annotations do not change."""

    @property
    def fuses_products(self) -> bool:
        """Whether a multiplication may fuse with the addition that uses it."""
        return "--fmad=false" not in self.compile_flags


def kernel_arguments(kernel: Kernel) -> tuple[Buffer | Var, ...]:
    """What a launch passes, in order: the address of each global buffer, then each free variable."""
    roots = dict.fromkeys(buffer.root for buffer in walk.buffers(kernel.body) if buffer.scope == "global")
    return (*roots, *walk.free_vars((kernel,)))


def refuse_cuda_calls(kernel: Kernel) -> None:
    """For a backend that cannot run the user's own CUDA functions."""
    for stmt in walk.statements(kernel.body):
        if isinstance(stmt, Call) and stmt.op.startswith("extern"):
            raise UnsupportedError(
                f"{stmt.attrs['name']} is a CUDA function, so this kernel runs on a GPU only",
                stmt.span,
                hint="write it as a @T.macro to run anywhere",
            )


@dataclass(frozen=True)
class Caveats:
    """What a backend may not assume in one variant of a kernel. The first variant has none.

    `unaligned` holds positions in `kernel_arguments` of buffers that are aligned to their element
    only. If `aliased`, any two buffers may overlap.
    """

    unaligned: frozenset[int] = frozenset()
    aliased: bool = False

    @staticmethod
    def every(kernel: Kernel) -> Caveats:
        buffers = (p for p, argument in enumerate(kernel_arguments(kernel)) if isinstance(argument, Buffer))
        return Caveats(frozenset(buffers), aliased=True)


@dataclass(frozen=True)
class Binary:
    """A compiled kernel, and what the launcher must check before each use of it.

    `alignments` pairs a position in `kernel_arguments` with a number of bytes. That buffer's address,
    and each of its declared strides that is not a constant, must be a multiple of it.
    `disjoint` pairs positions of buffers that must not overlap.
    `meta` is the backend's own and must survive JSON; like `code`, it holds no source position.
    `notes` tell a reader which instructions were chosen, and why a faster one was not.
    `lowered` is never stored: it is for a backend that runs IR rather than code.
    """

    code: bytes
    source: str
    meta: Mapping[str, Any] = field(default_factory=dict)
    alignments: tuple[tuple[int, int], ...] = ()
    disjoint: tuple[tuple[int, int], ...] = ()
    notes: tuple[str, ...] = ()
    lowered: object = None


class GridTooLarge(ResourceError):
    """A launch did nothing, since its kernel has a grid barrier and the device cannot hold all its blocks."""


Launch = Callable[..., None]
"""`launch(stream, grid_x, grid_y, grid_z, *arguments)`, all of them Python numbers.

Grid extents are positive, and 1 on unused axes. A backend for host memory ignores `stream` and
returns when the kernel is done. Any thread may call it.
"""


class Backend(Protocol):
    @property
    def device_type(self) -> str:
        """Where its arguments live: a key of `arrays.DEVICE_KINDS`, which has its stream and allocator."""

    @property
    def fingerprint(self) -> str | None:
        """The target and the toolchain's version, for the cache key; None if binaries are not stored."""

    @property
    def features(self) -> frozenset[str]:
        """What it runs natively. Tile IR that needs a feature which is not here is emulated first."""

    def compile(self, kernel: Kernel, options: Options, caveats: Caveats) -> Binary:
        """Needs no device, and may run on several threads at once."""

    def load(self, kernel: Kernel, binary: Binary, device_index: int) -> Launch: ...
