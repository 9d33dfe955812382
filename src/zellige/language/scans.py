"""Scans along one axis of a tile, or of several tiles together."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from zellige.errors import ProgramError, ShapeError, UnsupportedError
from zellige.ir import Call, Const, Expr, Let, Load, Var, arith, build, walk
from zellige.ir.synchronisation import MOST_SCANNED_TILES
from zellige.language import boxes, copies, identity, reductions, tracer, values
from zellige.language.arrays import Tile
from zellige.passes import networks

Tiles = Tile | Sequence[Tile]
_Operator = Callable[[list[Var], list[Var]], list[Expr]]


def _listed(items: Any) -> list[Any]:
    return [*items] if isinstance(items, tuple | list) else [items]


def _scan(
    what: str, op: str, operator: _Operator, src: Tiles, dst: Tiles | None, dim: int, reverse: bool
) -> None:
    """`op` is the reduction whose rule for dtypes applies."""
    now = tracer.in_kernel(what)
    sources = [boxes.box_of(tile, f"the source of {what}") for tile in _listed(src)]
    targets = sources if dst is None else [boxes.box_of(t, f"the result of {what}") for t in _listed(dst)]
    if len(sources) != len(targets) or len({box.region(what).tile_shape for box in sources + targets}) != 1:
        sides = (", ".join(map(str, side)) or "nothing" for side in (sources, targets))
        raise ShapeError("{} has the source {} and the result {}, which must be alike".format(what, *sides))
    first, pairs = sources[0], [*zip(sources, targets, strict=True)]
    if (axis := reductions.axis_of(first, dim, what)) not in first.axes or arith.ZERO in first.extents:
        for source, target in pairs:
            copies.move(source, target)
        return
    kinds = [reductions.folding_dtype(s.buffer.dtype, reductions.working_dtype(t), op) for s, t in pairs]
    earlier, later = ([Var(f"{side}{n}", kind) for n, kind in enumerate(kinds)] for side in "ab")
    results, outer = _closed(operator(earlier, later), {*earlier, *later})
    # What else the operator reads goes along as further tiles, whose elements are all equal.
    earlier, later = [*earlier, *(Var("unused", v.dtype) for v in outer.values())], [*later, *outer.values()]
    if len(later) > MOST_SCANNED_TILES:
        raise UnsupportedError(f"{what} takes {MOST_SCANNED_TILES} tiles and run-time values at most")
    attrs = {"axis": first.axes.index(axis), "reverse": bool(reverse), "operands": (*earlier, *later)}
    attrs["results"] = (*results, *outer.values())

    def emit(alone: bool) -> None:
        is_staged = alone or bool(outer) or not all(copies.are_plain(*pair) for pair in pairs)
        scope = "local" if alone else "fragment"
        staged = [copies.temporary(first, v.dtype, scope) for v in later * is_staged]
        for source, tile in zip(sources, staged, strict=False):
            copies.move(source, tile, per_thread=alone)
        for value, tile in zip(outer, staged[len(sources) :], strict=True):
            tile.fill(lambda at, value=value: value, alone)  # type: ignore[misc]
        regions = (box.region(what) for pair in [(t, t) for t in staged] or pairs for box in pair[::-1])
        call = Call("scan", tuple(regions), attrs, span=now.span())
        now.emit(*networks.expand(call, "local") if alone else (call,))
        for tile, target in zip(staged, targets, strict=False):
            copies.move(tile, target, per_thread=alone)

    boxes.operate(what, targets[0], [*sources, *targets[1:], *outer], emit)


def _closed(results: list[Expr], operands: set[Var]) -> tuple[list[Expr], dict[Expr, Var]]:
    """`results` with a variable for each run-time value that does not come from the operands."""
    outer: dict[Expr, Var] = {}

    @functools.cache
    def visit(expr: Expr) -> Expr:
        if expr.vars.isdisjoint(operands) and not isinstance(expr, Const):
            outer[expr] = Var(f"c{len(outer)}", build.stored_dtype(expr))
            return build.cast(outer[expr], expr.dtype)
        if isinstance(expr, Load):
            message = f"the operator of a scan looks its operands up in {expr.buffer.name}"
            raise UnsupportedError(message, hint="compute its results from them")
        return build.with_args(expr, tuple(map(visit, expr.args)))

    return [*map(visit, results)], outer


def associative_scan(
    src: Tiles, combine: Callable[..., Any], dst: Tiles | None = None, dim: int = 0, reverse: bool = False
) -> None:
    """Running results of the associative `combine(earlier, later)` along `dim`. Without `dst`, in place.

    For a tuple of tiles, it takes two tuples of their elements and returns one.
    """

    def operator(*sides: list[Var]) -> list[Expr]:
        given = [tuple(map(values.from_expr, side)) for side in sides]
        scope, count = tracer.current().open("branch"), len(given[0])
        made = _listed(identity.callee(combine)(*(g if isinstance(src, Sequence) else g[0] for g in given)))
        if len(made) != count:
            raise ShapeError(f"the operator of a scan of {count} tiles returns {len(made)} values")
        results = [values.to_expr(value, var.dtype) for value, var in zip(made, sides[0], strict=True)]
        for stmt in reversed(tracer.current().close(scope)):
            if not isinstance(stmt, Let):
                message = "the operator of a scan must not store, branch or loop"
                raise ProgramError(message, stmt.span, hint="use plain names, and choose with T.if_then_else")
            results = [*map(walk.substitution({stmt.var: stmt.value}), results)]
        return results

    _scan("T.associative_scan", "max", operator, src, dst, dim, reverse)


def cumsum(
    src: Tile, dst: Tile | None = None, dim: int = 0, reverse: bool = False, annotations: Any = None
) -> None:
    """Running sums along `dim`, each including its own element. Without `dst`, in place."""
    _scan("T.cumsum", "add", lambda a, b: [build.op("add", *a, *b)], src, dst, dim, reverse)


def cummax(
    src: Tile, dst: Tile | None = None, dim: int = 0, reverse: bool = False, annotations: Any = None
) -> None:
    """Running maxima along `dim`, each including its own element. Without `dst`, in place."""
    _scan("T.cummax", "max", lambda a, b: [build.op("max", *a, *b)], src, dst, dim, reverse)
