"""Gathers the facts about one variant of a kernel.

Stored binaries hold no source positions, so the kernel is lowered again to find them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from zellige.cuda.attempts import ATTEMPTS, SPILLABLE
from zellige.cuda.backend import CudaBackend
from zellige.cuda.emit import emit_lines
from zellige.cuda.isa import CudaProgram
from zellige.cuda.lower import lower
from zellige.cuda.sim import SimulatorBackend, Traffic, simulate
from zellige.errors import ArgumentError, Located, Span
from zellige.ir import Call, Kernel, walk
from zellige.runtime import launcher
from zellige.runtime.arrays import HOST
from zellige.runtime.backend import Binary, Caveats, Launch
from zellige.runtime.signature import Signature
from zellige.runtime.variants import Binaries, LoadedKernel

_INSTRUCTIONS = {
    **dict.fromkeys(("barrier", "barrier_wait", "block_any"), "block barrier"),
    "warp_barrier": "warp barrier",
    "warp_reduce": "redux",
    "mbarrier_wait": "mbarrier wait",
    "cp_async": "cp.async",
    "async_wait": "cp.async wait",
    "tma_load": "TMA load",
    "tma_store": "TMA store",
    "mma": "mma.sync",
    "wgmma_wait": "wgmma wait",
    "fence_proxy_async": "proxy fence",
    **{name: name for name in ("wgmma", "ldmatrix", "stmatrix", "shuffle", "ballot", "atomic")},
}


@dataclass
class Report:
    """`notes` has those on the whole kernel under None. A line of `code` may be `Located`."""

    title: str
    kernel: Kernel
    code: Sequence[str]
    program: CudaProgram | None = None
    notes: dict[Span | None, list[str]] = field(default_factory=dict)

    def add(self, notes: Iterable[str]) -> None:
        for note in notes:
            here = self.notes.setdefault(line_of(getattr(note, "span", None)), [])
            if note not in here:
                here.append(note)


def line_of(span: Span | None) -> Span | None:
    """The line alone, whichever macro call led to it."""
    return span and Span(span.file, span.line)


def _instructions(program: CudaProgram) -> Iterator[str]:
    found: dict[Span | None, dict[str, None]] = {}
    for stmt in walk.statements(program.body):
        if isinstance(stmt, Call) and stmt.op in _INSTRUCTIONS and stmt.span:
            found.setdefault(line_of(stmt.span), {})[_INSTRUCTIONS[stmt.op]] = None
    return (Located(f"issues: {', '.join(names)}", span) for span, names in found.items())


def report(binaries: Binaries, caveats: Caveats, target_name: str) -> Report:
    kernel, backend, binary = binaries.kernel, binaries.backend, binaries.get(caveats)
    cases = [f"{binaries.buffer(position).name} is unaligned" for position in sorted(caveats.unaligned)]
    cases += ["arguments overlap"] * caveats.aliased
    title = f"kernel {kernel.name} for {target_name}{', when ' * bool(cases)}{' and '.join(cases)}"
    if not isinstance(backend, CudaBackend | SimulatorBackend):
        result = Report(title, kernel, binary.source.splitlines())
        result.add(backend.compile(kernel, binaries.options, caveats).notes or ["no choices to report"])
        return result
    options, attempts = binaries.options, SPILLABLE if binary.meta.get("spillable") else ATTEMPTS
    program = lower(kernel, backend.target, options, caveats, attempts)
    result = Report(title, kernel, emit_lines(program, backend.target, options), program)
    result.add([f"{program.threads} threads a block"])
    result.add([*program.notes, *(note for note in binary.notes if note not in program.notes)])
    result.add(_instructions(program))
    return result


class _Counting(SimulatorBackend):
    """Counts the memory transactions of each kernel that it runs."""

    def __init__(self, arch: str) -> None:
        super().__init__(arch)
        self.traffic: dict[Kernel, Traffic] = {}

    def load(self, kernel: Kernel, binary: Binary, device_index: int) -> Launch:
        program, traffic = binary.lowered, self.traffic.setdefault(kernel, Traffic())
        assert isinstance(program, CudaProgram)
        return lambda stream, x, y, z, *arguments: simulate(program, (x, y, z), arguments, traffic=traffic)


def _traffic_notes(traffic: Traffic) -> Iterator[str]:
    for (span, buffer), count in traffic.counts.items():
        factor = count.transactions / max(count.least, 1)
        if buffer.scope == "shared":
            good, bad = "no bank conflicts", f"bank conflicts, {factor:.1f} times the wavefronts"
        else:
            good, bad = "coalesced", f"not coalesced, {factor:.1f} times the sectors"
        # The compiler's own buffers, such as mbarriers, have no line.
        if where := span or buffer.span:
            yield Located(f"{buffer.name}: {bad if count.excess else good}", where)


def add_traffic(
    reports: Sequence[Report], compiled: Sequence[Binaries], signature: Signature, args: tuple[Any, ...]
) -> None:
    """Run the call in the simulator, on copies of `args`, and note bank conflicts and coalescing."""
    from zellige.profiler.supply import private_copies

    if not compiled:
        return
    backend = compiled[0].backend
    if not isinstance(backend, CudaBackend | SimulatorBackend):
        raise ArgumentError("only a GPU has bank conflicts to count", hint="pass target='cuda' as well")
    counting = _Counting(backend.target.arch)
    loaded = {
        each.kernel: LoadedKernel(Binaries(each.kernel, counting, each.options), 0, signature.allocated)
        for each in compiled
    }
    copies = private_copies(args, device="cpu")
    call = signature.check(tuple(copies))
    run: Callable[..., Any] = launcher.launcher_after_checks(signature, loaded, HOST, in_torch=True)
    run(call.views, call.values)
    for kernel, traffic in counting.traffic.items():
        next(each for each in reports if each.kernel is kernel).add(_traffic_notes(traffic))
