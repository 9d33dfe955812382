"""A plan's launches as plain data, and as one generated function over addresses.

Calls that give one kernel the same layouts share a `Site`, so new sizes cost one check for each site,
however many layers a model has. The generated function is the same for all sizes:

    def launch(sites, offsets, stream, addresses):
        k0, k1 = sites
        o0, = offsets
        a0, a1, a2, a3, scratch = addresses
        k0(stream, scratch, a0, a1, a3)
        k1(stream, scratch, a3 + o0, a2)
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from zellige import dtypes, ir
from zellige.entry import kernel as kernels
from zellige.entry.kernel import JITKernel
from zellige.graph.lowering import memory
from zellige.graph.lowering.replay import Replays
from zellige.runtime import arrays, host_code
from zellige.runtime.arrays import ArrayView, Device
from zellige.templates.integers import align

Size = Callable[[ir.Expr], int]

_host_memory = threading.local()


class Array(NamedTuple):
    dtype: str
    shape: tuple[ir.Expr, ...]
    strides: tuple[ir.Expr, ...]


class Site(NamedTuple):
    """A kernel's arguments, without their addresses. It is not launched where `work` is zero."""

    arguments: tuple[Array | ir.Expr | float | bool, ...]
    work: ir.Expr


class Address(NamedTuple):
    """Sources are numbered through the inputs, the fresh results, the constants and the arena's slots."""

    source: int
    offset_bytes: ir.Expr


@dataclass(frozen=True, eq=False)
class Agenda:
    """`calls` are in order. Each has the number of its site, and an address for each array there.

    `results` are the fresh ones. `writes` has the position of each other, and of the input that it is.
    """

    results: tuple[Array, ...]
    slots_bytes: tuple[ir.Expr, ...]
    sites: tuple[Site, ...]
    calls: tuple[tuple[int, tuple[Address, ...]], ...]
    writes: tuple[tuple[int, int], ...] = ()

    @functools.cached_property
    def offsets(self) -> list[ir.Expr]:
        """The offsets that depend on symbols."""
        every = (address.offset_bytes for _, addresses in self.calls for address in addresses)
        return list(dict.fromkeys(offset for offset in every if offset.vars))

    @functools.cached_property
    def launch(self) -> Callable[..., None]:
        code, numbers = host_code.HostCode(), {offset: n for n, offset in enumerate(self.offsets)}
        sources = max((address.source + 1 for _, addresses in self.calls for address in addresses), default=0)
        for letter, count, name in (("k", len(self.sites), "sites"), ("o", len(numbers), "offsets")):
            code.line(f"[{', '.join(f'{letter}{n}' for n in range(count))}] = {name}")
        code.line(f"[{''.join(f'a{n}, ' for n in range(sources))}] = addresses[:{sources}]")
        code.line("scratch = addresses[-1]")

        def spell(source: int, offset: ir.Expr) -> str:
            added = f"o{numbers[offset]}" if offset.vars else offset.lo
            return f"a{source:d} + {added}" if added else f"a{source:d}"

        for site, addresses in self.calls:
            code.line(f"k{site:d}(stream, scratch, {', '.join(itertools.starmap(spell, addresses))})")
        return code.finish("sites, offsets, stream, addresses")


class Equipment(NamedTuple):
    """What an agenda runs with: the kernel for each site's number, and the constants."""

    device: torch.device
    kernel_of: Callable[[int], JITKernel]
    constants: Sequence[torch.Tensor]


def _skip(*arguments: object) -> None:
    pass


def _compile_together(chosen: Sequence[JITKernel], device: Device) -> None:
    """NVRTC and LLVM release the interpreter's lock, so one kernel is lowered while others are assembled."""
    pending = [kernel for kernel in dict.fromkeys(chosen) if not kernels.has_run(kernel)]
    if len(pending) > 1:
        # The longest first, so that none is assembled alone at the end.
        pending.sort(key=lambda k: -sum(1 for _ in ir.walk.statements(k.prim_func.func.body)))
        with ThreadPoolExecutor(min(len(pending), os.cpu_count() or 1, 8)) as pool:
            list(pool.map(lambda k: kernels.prepare(k, kernels.target_on(k, device), device), pending))


class Launches:
    """An agenda at given sizes, on one device. It takes dense inputs; a written one overlaps no other."""

    def __init__(self, agenda: Agenda, size: Size, equipment: Equipment, uses_graphs: bool) -> None:
        device, kernel_of, self.constants = equipment
        place = Device(device.type, device.index or 0)

        def argument(given: Any) -> Any:
            if not isinstance(given, Array):
                return size(given) if isinstance(given, ir.Expr) else given
            shape, strides = tuple(map(size, given.shape)), tuple(map(size, given.strides))
            return ArrayView(memory.ALIGNMENT_BYTES, given.dtype, shape, strides, place, True, True, None)

        self.kernels = {n: kernel_of(n) for n, site in enumerate(agenda.sites) if size(site.work)}
        """The kernel of each site that has work."""
        _compile_together(list(self.kernels.values()), place)
        bound = [
            kernels.bind_layouts(self.kernels[n], tuple(map(argument, site.arguments)))
            if n in self.kernels
            else (_skip, 0)
            for n, site in enumerate(agenda.sites)
        ]
        sites, scratch_bytes = [site for site, _ in bound], max((size for _, size in bound), default=0)
        self._launch = functools.partial(agenda.launch, sites, [size(offset) for offset in agenda.offsets])
        self._allocate, self._writes = arrays.torch_allocator(place), agenda.writes
        self._results = [
            (view.shape, view.strides, dtypes.parse(view.dtype).as_torch())
            for view in map(argument, agenda.results)
        ]
        # The last slot is for the scratch buffers of one site at a time.
        lengths = (align(n, memory.ALIGNMENT_BYTES) for n in (*map(size, agenda.slots_bytes), scratch_bytes))
        *self._slot_starts, self.arena_bytes = itertools.accumulate(lengths, initial=0)
        self._constant_addresses = [constant.data_ptr() for constant in self.constants]
        self._is_on_gpu = device.type == "cuda"
        reader = arrays.stream_reader(place)
        self._stream = functools.partial(reader, place.ordinal) if reader else int
        self.replays = (
            Replays(place.ordinal) if uses_graphs and self._is_on_gpu and len(agenda.calls) > 1 else None
        )

    def _arena(self) -> torch.Tensor:
        # On a GPU, torch's allocator keeps streams and captures apart, and hands the same block back.
        # Fresh host memory would fault page by page on every call.
        kept = None if self._is_on_gpu else getattr(_host_memory, "arena", None)
        if kept is None or kept.shape[0] < self.arena_bytes:
            kept = self._allocate((self.arena_bytes,), (1,), torch.uint8)
            if not self._is_on_gpu:
                _host_memory.arena = kept
        return kept

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results, arena = list(itertools.starmap(self._allocate, self._results)), self._arena()
        address_of, start = torch.Tensor.data_ptr, arena.data_ptr()
        slots = [start + slot for slot in self._slot_starts]
        addresses = (*map(address_of, inputs), *map(address_of, results), *self._constant_addresses, *slots)
        if self.replays is None:
            self._launch(self._stream(), addresses)
        else:
            self.replays.run(self._launch, self._stream(), addresses)
        if self._writes:
            for position, source in self._writes:
                results.insert(position, inputs[source])
            torch.autograd.graph.increment_version([inputs[source] for _, source in self._writes])
        return results
