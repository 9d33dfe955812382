"""Regions: the runs of bindings that a match can lie in."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from zellige.graph.builder import why_not_dataflow
from zellige.graph.nodes import Binding, BindingBlock, DataflowBlock


def regions_of(block: BindingBlock) -> Iterator[tuple[Sequence[Binding], bool]]:
    """The block in pieces, each with whether it is a region. Impure calls and `If`s lie between regions."""
    if isinstance(block, DataflowBlock):
        yield block.bindings, True
        return
    for is_region, run in itertools.groupby(block.bindings, lambda b: not why_not_dataflow(b.value)):
        yield list(run), is_region
