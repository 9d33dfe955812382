"""The ways in which lowering is attempted, and the state that the passes of one attempt share."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from zellige.cuda.isa import WARPGROUP, TensorMap
from zellige.ir import Block, Buffer, arith
from zellige.runtime.backend import Options
from zellige.simt.state import State

if TYPE_CHECKING:
    from zellige.cuda.pipeline.occupancy import Occupancy
    from zellige.cuda.pipeline.specialize import Roles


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
class Lowering(State):
    """`body` is the consumers' alone from "specialize" until "join_roles".

    From "split_crews" until "join_crews" passes run on each of `crews`. Those are copies of the whole,
    and share its addresses, assumptions, notes and the three collections below.
    """

    attempt: Attempt
    options: Options
    tensor_maps: list[TensorMap] = field(default_factory=list)
    viewed: set[Buffer] = field(default_factory=set)
    """Shared roots that must not be swizzled."""
    panel_limits: dict[Buffer, int] = field(default_factory=dict)
    """The widest panels that a shared tile may have, in bytes."""
    crew: Crew | None = None
    crews: tuple[Lowering, ...] = ()
    has_many_gemms: bool = False
    """Then each loops over K, where it would be unrolled."""
    least_registers: int = 0
    least_stages: int = 1
    roles: Roles | None = None
    before: Block = ()
    after: Block = ()
    """What a hardware block runs before the first of the user's blocks that it takes, and after the last."""
    occupancy: Occupancy | None = None

    def __post_init__(self) -> None:
        self.thread, self.saves_scratch = self.kernel.thread, self.attempt.saves_scratch
        self.warpgroup = arith.counter("warpgroup", self.kernel.threads // WARPGROUP)

    @property
    def whole(self) -> Lowering:
        return self.crew.whole if self.crew else self

    @property
    def everything(self) -> Block:
        return tuple(stmt for part in self.crews or (self,) for stmt in part.body)
