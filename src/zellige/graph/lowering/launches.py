"""A plan's launches as plain data, and the one path from sizes to a generated function over addresses.

Built graphs, `torch.compile` and loaded exports each give a `Routine` their own conditions and kernels.

Calls that give one kernel the same layouts share a `Site`, so new sizes cost one check for each site,
however many layers a model has. The generated function is the same for all sizes:

    def launch(sites, offsets, stream, addresses):
        k0, k1 = sites
        o0, = offsets
        a0, a1, a2, a3, scratch = addresses
        k0(stream, scratch, a0, a1, a3)
        k1(stream, scratch, a3 + o0, a2)
"""

import functools
import itertools
import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from zellige import dtypes, ir
from zellige.cuda import driver, graphs
from zellige.entry import kernel as kernels
from zellige.graph.lowering.memory import ALIGNMENT_BYTES
from zellige.graph.ops.checks import unmet
from zellige.runtime import arrays, host_code
from zellige.runtime.collector import collector_paused
from zellige.templates.integers import align

Size = Callable[[ir.Expr], int]

_MOST_GRAPHS, _MOST_REMEMBERED = 16, 256
_evaluator = functools.lru_cache(maxsize=8192)(host_code.evaluator)
_host_memory = threading.local()


def remember(cache: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(cache) >= _MOST_REMEMBERED:
        cache.pop(next(iter(cache)), None)
    cache[key] = value
    return value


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
    kernel_of: Callable[[int], kernels.JITKernel]
    constants: Sequence[torch.Tensor]


def _compile_together(chosen: Sequence[kernels.JITKernel], device: arrays.Device) -> None:
    """NVRTC and LLVM release the interpreter's lock, so one kernel is lowered while others are assembled."""
    pending = [kernel for kernel in dict.fromkeys(chosen) if not kernels.has_run(kernel)]
    if len(pending) > 1:
        # The longest first, so that none is assembled alone at the end.
        pending.sort(key=lambda k: -sum(1 for _ in ir.walk.statements(k.prim_func.func.body)))
        with ThreadPoolExecutor(min(len(pending), os.cpu_count() or 1, 8)) as pool:
            list(pool.map(lambda k: kernels.prepare(k, kernels.target_on(k, device), device), pending))


class Replays:
    """CUDA graphs for a fixed list of launches.

    A graph's launch has its addresses built in, and copying weights into fixed buffers would cost more
    than it saves. So each set of addresses gets its own graph, once it has come up twice. In a steady
    loop torch's allocator hands out the same few sets again and again.
    """

    def __init__(self, device_index: int) -> None:
        self.device_index, self._has_other_gpus = device_index, driver.device_count() > 1
        self.graphs: dict[tuple[int, ...], graphs.Graph] = {}
        self._seen: dict[tuple[int, ...], None] = {}

    def run(self, launch: Callable[..., None], stream: int, addresses: tuple[int, ...]) -> None:
        """Do what `launch(stream, addresses)` does. It also takes a `graphs.Chain`, and allocates nothing."""
        if self._has_other_gpus and not driver.is_current(self.device_index):
            with driver.on_device(self.device_index):
                return self.run(launch, stream, addresses)
        if not graphs.takes_graphs(stream, self.device_index):
            return launch(stream, addresses)
        graph = self.graphs.get(addresses)
        if graph is None and addresses in self._seen and len(self.graphs) < _MOST_GRAPHS:
            graph = graphs.Graph(lambda chain: launch(chain, addresses), self.device_index)
            self.graphs[addresses] = graph
        if graph is not None:
            return graph.launch(stream)
        launch(stream, addresses)
        remember(self._seen, addresses, None)


class Launches:
    """An agenda at given sizes, on one device. It takes dense inputs; a written one overlaps no other."""

    def __init__(self, agenda: Agenda, size: Size, equipment: Equipment, uses_graphs: bool) -> None:
        device, kernel_of, self.constants = equipment
        place = arrays.Device(device.type, device.index or 0)

        def argument(given: Any) -> Any:
            if not isinstance(given, Array):
                return size(given) if isinstance(given, ir.Expr) else given
            shape, strides = tuple(map(size, given.shape)), tuple(map(size, given.strides))
            return arrays.ArrayView(ALIGNMENT_BYTES, given.dtype, shape, strides, place, True, True, None)

        self.kernels = {n: kernel_of(n) for n, site in enumerate(agenda.sites) if size(site.work)}
        """The kernel of each site that has work."""
        _compile_together(list(self.kernels.values()), place)
        sites, scratch_bytes = [lambda *arguments: None] * len(agenda.sites), 0
        for n, kernel in self.kernels.items():
            sites[n], needed = kernels.bind_layouts(kernel, tuple(map(argument, agenda.sites[n].arguments)))
            scratch_bytes = max(scratch_bytes, needed)
        self._launch = functools.partial(agenda.launch, sites, [size(offset) for offset in agenda.offsets])
        self._allocate, self._writes = arrays.torch_allocator(place), agenda.writes
        results = map(argument, agenda.results)
        self._results = [(x.shape, x.strides, dtypes.parse(x.dtype).as_torch()) for x in results]
        # The last slot is for the scratch buffers of one site at a time.
        lengths = (align(n, ALIGNMENT_BYTES) for n in (*map(size, agenda.slots_bytes), scratch_bytes))
        *self._slot_starts, self.arena_bytes = itertools.accumulate(lengths, initial=0)
        self._constant_addresses = [constant.data_ptr() for constant in self.constants]
        self._is_on_gpu = device.type == "cuda"
        reader = arrays.stream_reader(place)
        self._stream = functools.partial(reader, place.ordinal) if reader else int
        is_replayed = uses_graphs and self._is_on_gpu and len(agenda.calls) > 1
        self.replays = Replays(place.ordinal) if is_replayed else None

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


class Condition(NamedTuple):
    """The sizes must give `expr` a value from `least` to `most`. `error` says why some do not."""

    expr: ir.Expr
    error: Callable[[ir.Expr, Size], Exception]
    least: float = 0
    most: float = math.inf

    def holds(self, size: Size) -> bool:
        try:
            return self.least <= size(self.expr) <= self.most
        except ZeroDivisionError:
            return False


def required(slack: ir.Expr, text: str) -> Condition:
    symbols = sorted(slack.vars, key=lambda var: var.key)
    return Condition(slack, lambda _, size: unmet(text, {var.name: size(var) for var in symbols}))


def equal(a: ir.Expr, b: ir.Expr, error: Callable[[ir.Expr, ir.Expr, Size], Exception]) -> Condition:
    return Condition(ir.arith.sub(a, b), lambda _, size: error(a, b, size), 0, 0)


@dataclass(eq=False, repr=False)
class Routine(dict[tuple[Any, tuple[int, ...]], Launches]):
    """`routine[place, values of the symbols]` gives launches. A dict, so that known sizes run no Python."""

    agenda: Agenda
    symbols: Sequence[ir.Var]
    conditions: Sequence[Condition]
    equip: Callable[[Any, Size], Equipment]
    uses_graphs: bool

    @collector_paused()
    def __missing__(self, key: tuple[Any, tuple[int, ...]]) -> Launches:
        place, sizes = key[0], dict(zip(self.symbols, key[1], strict=True))
        size = functools.cache(lambda expr: _evaluator(expr)(sizes) if expr.vars else expr.lo)
        for condition in self.conditions:
            if not condition.holds(size):
                raise condition.error(condition.expr, size)
        return remember(self, key, Launches(self.agenda, size, self.equip(place, size), self.uses_graphs))
