"""The ways in which lowering is attempted, and the state that the passes of one attempt share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from zellige.cuda.emit.formats import WORD_BITS
from zellige.cuda.pipeline.occupancy import Occupancy, Registers
from zellige.cuda.pipeline.specialize import Roles
from zellige.cuda.pipeline.tma import TensorMaps
from zellige.ir import Block, Buffer, Kernel, Var
from zellige.ir.target import Target
from zellige.layout.spread import Layout
from zellige.passes.uniformity import Uniformity
from zellige.runtime.backend import Options
from zellige.simt.arena import Arena
from zellige.simt.barriers import Hazards
from zellige.simt.grid import GridMap
from zellige.simt.inference import Assignment
from zellige.simt.ledger import Ledger
from zellige.simt.partition import Partitioner

_REGISTERS_BESIDE_FRAGMENTS = 48
"""An allowance for addresses, counters and temporaries."""


@dataclass(frozen=True)
class Attempt:
    uses_wgmma: bool = True
    specialises: bool = False
    """A producer warp may load tiles by TMA."""
    spends_spare_memory: bool = False
    """Shared memory that is left over goes to staged results and deeper pipelines."""
    avoids_exchanges: bool = False
    """Warps repeat a product rather than exchange its parts through shared memory."""
    saves_scratch: bool = False
    """Reductions exchange one value at a time, and idle tiles lend their space. Nothing needs less."""
    has_crews: bool = False
    """The program's own roles run side by side."""
    forks: bool = False
    """The program has no roles, and the arms of its branches stand in for them."""


ATTEMPTS = (
    Attempt(specialises=True, spends_spare_memory=True),
    Attempt(specialises=True),
    Attempt(),
    Attempt(avoids_exchanges=True),
    Attempt(avoids_exchanges=True, saves_scratch=True),
)
"""Each needs less shared memory than the one before. The last succeeds, or raises."""

SPILLABLE = tuple(dict.fromkeys(replace(each, uses_wgmma=False, specialises=False) for each in ATTEMPTS))
"""For when registers run out: without the instructions around which ptxas cannot always spill them."""


class Crew(NamedTuple):
    """A part of the block `whole`, from its thread `first` on. `registers` is what the program gives it."""

    whole: Lowering
    first: int
    barrier: dict[str, int]
    registers: int
    counts_copies: bool


@dataclass
class Lowering:
    """Passes rewrite `body`, which is the consumers' alone from "specialize" until "join_roles".

    `kernel` keeps the user's statements, and `written` lists the buffers that they write.
    The later fields stand in the order in which passes set them. From "split_crews" until "join_crews"
    passes run on each of `crews`, which share the ledger, `viewed` and `panel_limits`.
    """

    attempt: Attempt
    target: Target
    options: Options
    ledger: Ledger
    maps: TensorMaps
    written: list[Buffer]
    kernel: Kernel
    body: Block
    own_vars: list[Var] = field(default_factory=list)
    """Variables that the passes use before they bind them, or that the hardware gives."""
    crews: tuple[Lowering, ...] = ()
    crew: Crew | None = None
    viewed: set[Buffer] = field(default_factory=set)
    panel_limits: dict[Buffer, int] = field(default_factory=dict)
    warpgroup: Var = field(init=False)
    pinned: dict[Buffer, Layout] = field(init=False)
    least_registers: int = 0
    least_stages: int = 1
    roles: Roles | None = None
    renewed: set[Buffer] = field(default_factory=set)
    assignment: Assignment = field(init=False)
    partitioner: Partitioner = field(init=False)
    arena: Arena = field(init=False)
    hazards: Hazards = field(init=False)
    workers: int = 0
    before: Block = ()
    after: Block = ()
    """What a hardware block runs before the first of the user's blocks that it takes, and after the last."""
    uniformity: Uniformity = field(init=False)
    occupancy: Occupancy | None = None
    grid: GridMap = field(init=False)
    blocks: tuple[Var, ...] = field(init=False)
    thread: Var = field(init=False)

    @property
    def everything(self) -> Block:
        return tuple(stmt for part in self.crews or (self,) for stmt in part.body)

    @property
    def current(self) -> Kernel:
        return replace(self.kernel, body=self.body)

    def registers_for(self, layouts: Mapping[Buffer, Layout]) -> Registers:
        bits = sum(layout.slots * fragment.dtype.bits for fragment, layout in layouts.items())
        return Registers(bits // WORD_BITS + _REGISTERS_BESIDE_FRAGMENTS, self.least_registers)
