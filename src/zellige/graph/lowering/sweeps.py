"""An optimiser's step in few kernels, which go through each tensor once.

A *sweep* replaces whole inputs of one shape with elementwise functions of inputs and of single numbers.
Updates that read each other's memory share one, so a parameter and its moments do. Sweeps run after all
other kernels, and those of single numbers, such as counts of steps, last.
"""

from collections.abc import Sequence

from zellige.graph import dims
from zellige.graph.lowering import tensors as t
from zellige.graph.lowering.fusion import Group, fuse
from zellige.graph.lowering.overwrites import overwriters
from zellige.graph.lowering.tensors import Tensor
from zellige.graph.types import Dims

_MOST_READS = 200
_MOST_ARRAYS = 30
"""Of one kernel. Its launcher tests each pair of them for an overlap."""
_LARGE = 2**20
"""So many elements hide a launch, and a shorter kernel moves them faster."""


def _reads(update: Tensor) -> list[tuple[Tensor, Dims]]:
    """All that one of its elements is computed from, if that is elementwise work on what a sweep may load."""
    group = Group(update, update.shape)
    found = [(update.inputs[1], group.index)]
    for x, index in found:
        if isinstance(x, t.Map | t.View):
            found += (read for read in dict.fromkeys(group.reads_of(x, index)) if read not in found)
        may_load = x.size == 1 or isinstance(x, t.Map | t.View | t.Input | t.Generated)
        if len(found) > _MOST_READS or not may_load:
            return []
    return found


def fuse_with_sweeps(tensors: Sequence[Tensor], results: Sequence[Tensor], is_gpu: bool) -> list[Group]:
    """As `fuse`."""
    writers, used = overwriters(tensors), {source for x in tensors for source in x.inputs}
    last = [x for x in results if isinstance(x, t.Update) and x not in used and isinstance(x.older, t.Input)]
    whole = [x for x in last if x.size != 0 and (x.extents, x.strides) == (x.shape, t.dense_strides(x.shape))]
    reads: dict[Tensor, list[tuple[Tensor, Dims]]] = {x: found for x in whole if (found := _reads(x))}
    families = {x: [x] for x in reads}
    for x, found in reads.items():
        for writer, index in ((writers[source], index) for source, index in found if source in writers):
            if writer in reads and writer.size == 1 and x.size != 1:
                continue
            if writer not in reads or writer.shape != x.shape or index != t.counters(x.shape):
                return fuse(tensors, results, is_gpu)
            if families[writer] is not families[x]:
                joined = families[writer] + families[x]
                families.update(dict.fromkeys(joined, joined))
    latest: dict[Dims, Group] = {}
    arrays: dict[Group, set[Tensor]] = {}
    for family in dict.fromkeys(map(tuple, families.values())):
        group = latest.get(shape := family[0].shape)
        if group is None or len(arrays[group]) >= _MOST_ARRAYS or dims.bounds(group.root.size)[0] >= _LARGE:
            latest[shape] = group = Group(family[0], shape)
            arrays[group] = set()
        for x in family:
            inside = [y for y, _ in reads[x] if isinstance(y, t.Map | t.View | t.Generated)]
            group.members |= dict.fromkeys((x, *inside))
            group.side_outputs += [(x, group.index)] * (x is not group.root)
            arrays[group] |= {x.inputs[0], *(y for y, _ in reads[x])}.difference(inside)
    needed = [x for x in results if x not in reads] + [x for each in arrays.values() for x in each]
    return [*fuse(tensors, needed, is_gpu), *sorted(arrays, key=lambda group: group.root.size == 1)]
