"""Refuses a loop that is sure to run past the end of an on-chip buffer."""

from __future__ import annotations

from collections.abc import Iterator

from zellige.errors import ShapeError
from zellige.ir import Buffer, Call, Expr, Kernel, Region, Stmt, Store, arith, sampling, walk
from zellige.ir.sampling import Counter, Definitions, Path, Points


def kernel_paths(kernel: Kernel) -> Iterator[tuple[Stmt, Path]]:
    launch = (*map(Counter, kernel.blocks, kernel.grid), Counter(kernel.thread, arith.lift(kernel.threads)))
    return sampling.paths(kernel.body, launch)


def refuse_overruns(kernel: Kernel) -> None:
    definitions = Definitions(kernel.body)
    for stmt, path in kernel_paths(kernel):
        for buffer, indices in _elements(stmt):
            for axis, (index, size) in enumerate(zip(indices, buffer.shape, strict=True)):
                if buffer.scope == "global" or (index.lo >= 0 and index.hi < size.lo):
                    continue
                if (reach := _outside(index, size.lo, path, definitions)) is not None:
                    raise ShapeError(
                        f"index {index} reaches {reach}, outside axis {axis} of {buffer.name}, "
                        f"which has {size} elements",
                        stmt.span,
                        hint="only global tensors are guarded; shorten the loop, or test the index",
                    )


def _elements(stmt: Stmt) -> list[tuple[Buffer, tuple[Expr, ...]]]:
    found = [(load.buffer, load.indices) for load in walk.certain_loads(stmt)]
    if isinstance(stmt, Store):
        found.append((stmt.buffer, stmt.indices))
    for box in stmt.args if isinstance(stmt, Call) else ():
        if isinstance(box, Region) and 0 not in box.extents:
            found += [(box.buffer, corner) for corner in corners(box)]
    return found


def corners(box: Region) -> list[tuple[Expr, ...]]:
    """The indices of its first element, and of its last if that is another."""
    moves = zip(box.starts, box.extents, box.steps, strict=True)
    last = tuple(arith.add(start, (extent - 1) * step) for start, extent, step in moves)
    return list(dict.fromkeys((box.starts, last)))


def _outside(index: Expr, size: int, path: Path, definitions: Definitions) -> int | None:
    """A value that `index` takes outside the axis, whenever the outermost loop that it depends on runs."""
    inputs = definitions.inputs([index])
    counters = [step for step in path if isinstance(step, Counter)]
    if not inputs or not inputs <= {var for var, _ in counters} or index.buffers:
        return None
    inside = path[path.index(next(step for step in counters if step.var in inputs)) :]
    conditions = [step for step in inside if isinstance(step, Expr)]
    limits = [step.extent for step in inside if isinstance(step, Counter)]
    wanted = definitions.inputs([index, *conditions, *limits])
    # An inner loop whose length depends on the index's counters is a condition on them.
    counters = [
        c for c in counters if c.var in wanted or not wanted.isdisjoint(definitions.inputs([c.extent]))
    ]
    if any(expr.buffers for expr in definitions.behind([*conditions, *(c.extent for c in counters)])):
        return None
    points = Points(counters, definitions)
    for condition in conditions:
        points.require(condition)
    is_known = all(points.value(extent) is not None for _, extent in counters)
    if not (is_known and points.is_certain) or (value := points.value(index)) is None:
        return None
    reached = points.columns(value)
    beyond = reached[(reached < 0) | (reached >= size)]
    return int(beyond[abs(beyond).argmax()]) if beyond.size else None
