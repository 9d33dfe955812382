"""Regions: the runs of bindings that a match can lie in."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from zellige.graph import walk
from zellige.graph.module import IRModule, as_module
from zellige.graph.nodes import Binding, BindingBlock, DataflowBlock, Function, SeqExpr


def regions_of(block: BindingBlock) -> Iterator[tuple[Sequence[Binding], bool]]:
    """The block in pieces, each with whether it is a region. Impure calls and `If`s lie between regions."""
    if isinstance(block, DataflowBlock):
        yield block.bindings, True
        return
    for is_region, run in itertools.groupby(block.bindings, lambda b: not walk.why_not_dataflow(b.value)):
        yield list(run), is_region


def all_regions(graph: IRModule | Function | BindingBlock) -> Iterator[Sequence[Binding]]:
    """Every run of bindings that a match can lie in."""
    if isinstance(graph, BindingBlock):
        yield graph.bindings
        return
    for _, function in as_module(graph).items():
        for node in walk.descendants(function):
            for block in node.blocks if isinstance(node, SeqExpr) else ():
                yield from (bindings for bindings, is_region in regions_of(block) if is_region)
