"""What the passes of one attempt at lowering work on, and what they record beside the IR."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from zellige.errors import Span
from zellige.ir import Block, Buffer, Kernel, Parallel, Var
from zellige.ir.target import Target
from zellige.layout.spread import Layout
from zellige.passes.uniformity import Uniformity
from zellige.simt.addresses import Addresses
from zellige.simt.assumptions import Assumptions

if TYPE_CHECKING:
    from zellige.simt.arena import Arena
    from zellige.simt.fitting import Placement
    from zellige.simt.grid import GridMap


@dataclass
class State:
    """A pass takes this and gives the new `body`.

    `kernel` keeps the user's statements, and `written` lists the buffers that they write.
    The later fields stand in the order in which passes set them.
    """

    target: Target
    kernel: Kernel
    body: Block
    written: list[Buffer]
    addresses: Addresses
    assumptions: Assumptions
    notes: dict[tuple[str, Span | None], None]
    saves_scratch: bool = field(init=False, default=False)
    """Whether shared memory is so short that reductions exchange one value at a time."""
    thread: Var = field(init=False)
    pinned: dict[Buffer, Layout] = field(init=False)
    """The layouts that inference may not choose."""
    renewed: set[Buffer] = field(init=False, default_factory=set)
    """Shared tiles that carry nothing between the trips of a loop that holds their first use."""
    layouts: dict[Buffer, Layout] = field(init=False)
    placements: dict[Parallel, Placement] = field(init=False)
    registers: Callable[[Buffer], Buffer] = field(init=False)
    """The array in which a thread holds its part of a fragment."""
    transient: set[Buffer] = field(init=False)
    """Shared scratch, whose contents never outlast its few statements."""
    arena: Arena = field(init=False)
    self_ordered: Collection[Buffer] = field(init=False)
    """The buffers that need no barriers, since something else orders their uses."""
    workers: int = field(init=False, default=0)
    """If set, at most that many blocks are launched, and each runs the body for several of the user's."""
    uniformity: Uniformity = field(init=False)
    grid: GridMap = field(init=False)
    blocks: tuple[Var, ...] = field(init=False, default=())
    """The hardware's block indices."""

    @property
    def current(self) -> Kernel:
        return replace(self.kernel, body=self.body)

    @property
    def whole(self) -> State:
        """The block's state, if this is that of only some of its warps."""
        return self

    def note(self, text: str, span: Span | None = None) -> None:
        """Record a choice for `explain`, which reports each once and in order."""
        self.notes[text, span] = None

    def is_constant(self, buffer: Buffer) -> bool:
        return self.assumptions.is_constant(buffer, self.written)
