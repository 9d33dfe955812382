"""The binaries of one kernel, and the choice among them at a launch.

The first variant assumes the best of its arguments. A launch that breaks one of a variant's
assumptions moves on to another that makes fewer, compiled when it is first needed.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from zellige.ir import Buffer, Const, Expr, Kernel, Var, arith
from zellige.runtime import cache, forks
from zellige.runtime.arrays import ALLOCATION_ALIGN_BYTES
from zellige.runtime.backend import Backend, Binary, Caveats, Launch, Options, kernel_arguments
from zellige.runtime.cliffs import warn_of_cliffs
from zellige.runtime.host_code import HostCode
from zellige.runtime.overlaps import OverlapCheck, overlap_test, suspect_overlaps


class Binaries:
    """What one backend makes of one kernel. Needs no device."""

    def __init__(self, kernel: Kernel, backend: Backend, options: Options) -> None:
        self.kernel, self.backend, self.options = kernel, backend, options
        self.arguments = kernel_arguments(kernel)
        self.compiled: dict[Caveats, Binary] = {}
        self._spares: list[Caveats] = []
        self._lock = threading.Lock()

    def get(self, caveats: Caveats) -> Binary:
        with forks.postponed(), self._lock:
            if caveats not in self.compiled:
                for spare in self._spares:
                    if spare.unaligned >= caveats.unaligned and not caveats.aliased:
                        return self.compiled[spare]
                binary = cache.compile_kernel(self.backend, self.kernel, self.options, caveats)
                self.compiled[caveats] = binary
                warn_of_cliffs(self.kernel, binary)
            return self.compiled[caveats]

    def add_spares(self, moves: bool) -> None:
        """Compile binaries that then serve in place of any others for misaligned strides, or addresses."""
        assumed = self.get(Caveats()).alignments
        strided = frozenset(p for p, size_bytes in assumed if _doubtful_strides(self.buffer(p), size_bytes))
        for caveats in (Caveats(strided), Caveats(frozenset(p for p, _ in assumed if moves))):
            self.get(caveats)
            self._spares += [caveats] * (caveats in self.compiled)

    def buffer(self, position: int) -> Buffer:
        argument = self.arguments[position]
        assert isinstance(argument, Buffer)
        return argument


def _doubtful_strides(buffer: Buffer, align_bytes: int) -> list[tuple[Expr, int]]:
    """Those that may not be aligned, each with the number of elements that should divide it."""
    elems = max(align_bytes * 8 // buffer.dtype.bits, 1)
    return [(s, elems) for s in buffer.strides if not isinstance(s, Const) and arith.known_factor(s) % elems]


def broken_assumptions(
    code: HostCode, binaries: Binaries, binary: Binary, fresh: Container[Buffer]
) -> list[tuple[int | None, str]]:
    """Tests that are true where `binary` is unfit, each with the misaligned position, or None for overlap.

    `fresh` buffers are allocated by the call, so they are aligned and overlap nothing.
    """
    tests: list[tuple[int | None, str]] = []
    for position, align_bytes in binary.alignments:
        buffer = binaries.buffer(position)
        if buffer not in fresh or ALLOCATION_ALIGN_BYTES % align_bytes:
            tests.append((position, f"{code.name(buffer)} % {align_bytes}"))
        for stride, align_elems in _doubtful_strides(buffer, align_bytes):
            tests.append((position, f"{code.expr(stride)} % {align_elems}"))
    for pair in binary.disjoint:
        a, b = map(binaries.buffer, pair)
        if a not in fresh and b not in fresh:
            tests.append((None, overlap_test(code, a, b)))
    return tests


@dataclass
class _Variant:
    caveats: Caveats
    launch: Launch
    broken: Callable[..., int]
    """From the call's state to a mask: bit 0 for an overlap, and bit `p + 1` if buffer `p` is misaligned."""
    successors: dict[int, _Variant] = field(default_factory=dict)


class LoadedKernel:
    """The variants of one kernel on one device."""

    def __init__(self, binaries: Binaries, device_index: int, fresh: Container[Buffer]) -> None:
        self.binaries, self._device_index, self._fresh = binaries, device_index, fresh
        buffers = [argument for argument in binaries.arguments if isinstance(argument, Buffer)]
        symbols = {var for each in buffers for expr in (*each.shape, *each.strides) for var in expr.vars}
        self.state: Sequence[Buffer | Var] = (*buffers, *sorted(symbols, key=lambda var: var.key))
        """What `choose` takes: addresses, then the symbols of shapes and strides."""
        self._variants: dict[Caveats, _Variant] = {}
        self._first = self._load(Caveats())
        self.launch = self._first.launch

    def doubts(self, code: HostCode) -> list[str]:
        """Tests of which one is true where a call must go through `choose`."""
        binaries, binary = self.binaries, self.binaries.get(Caveats())
        tests = [test for _, test in broken_assumptions(code, binaries, binary, self._fresh)]
        if not binary.meta.get("in_lockstep"):
            passed = [b for b in self.state if isinstance(b, Buffer) and b not in self._fresh]
            tests += suspect_overlaps(code, binaries.kernel, passed, tested=tests)
        return list(dict.fromkeys(tests))

    @functools.cached_property
    def _refuse_races(self) -> OverlapCheck:
        return OverlapCheck(self.binaries.kernel, self.state)

    def choose(self, *state: int) -> Launch:
        self._refuse_races(*state)
        variant = self._first
        while broken := variant.broken(*state):
            if broken not in variant.successors:
                unaligned = {position for position in range(broken.bit_length()) if broken >> position & 2}
                old = variant.caveats
                caveats = Caveats(old.unaligned | unaligned, old.aliased or bool(broken & 1))
                assert caveats != old, f"the backend assumes what {caveats} rules out"
                variant.successors[broken] = self._load(caveats)
            variant = variant.successors[broken]
        return variant.launch

    def _load(self, caveats: Caveats) -> _Variant:
        if caveats not in self._variants:
            binaries, code = self.binaries, HostCode()
            binary = binaries.get(caveats)
            code.line("broken = 0")
            for position, test in broken_assumptions(code, binaries, binary, self._fresh):
                code.line(f"if {test}: broken |= {1 if position is None else 2 << position}")
            code.line("return broken")
            broken = code.finish(", ".join(map(code.name, self.state)))
            with forks.postponed():
                launch = binaries.backend.load(binaries.kernel, binary, self._device_index)
            self._variants[caveats] = _Variant(caveats, launch, broken)
        return self._variants[caveats]
