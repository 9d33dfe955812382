"""Iterations of one `T.Parallel`, or blocks, that meet at an element.

Updates that may come in any order, such as `total[0] += x[i]` or `counts[x[i]] += 1`, become atomic, so
each counts. Any other meeting whose outcome depends on the order is refused, where there is a witness of it.
"""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from zellige import dtypes
from zellige.errors import ProgramError
from zellige.ir import arith, blocks, build, sampling, walk
from zellige.ir.expr import Buffer, Const, Expr, Load, Op, Var
from zellige.ir.sampling import Counter, Definitions, Path, Points
from zellige.ir.stmt import Block, Call, For, Let, Parallel, Stmt, Store
from zellige.passes.declarations import Declarations

_IDEMPOTENT = ("min", "max", "bit_and", "bit_or")
_ON_FLAGS = {
    **dict.fromkeys(("or", "bit_or", "max", "add"), "bit_or"),
    **dict.fromkeys(("and", "bit_and", "min"), "bit_and"),
    **dict.fromkeys(("ne", "bit_xor"), "bit_xor"),
}
"""What each update of a boolean comes to."""
_GUESSES = 3, 1_000_003
"""For sizes and other values from outside the loop. A race is certain only if both show it."""


class Update(NamedTuple):
    """`x[i] = op(x[i], term)`, for an op that may be applied in any order."""

    op: str
    term: Expr
    """In the element's type, or in that of the other sign if `op` orders the two in that."""
    is_exact: bool
    """If not, the element is cut short on the way, or changes between float and integer."""
    is_in_range: Expr = build.TRUE
    """If not, the term wins and then wraps, so the result would depend on the order."""

    def keeps_to(self, dtype: dtypes.DType) -> bool:
        return self.is_exact and self.term.dtype == dtype


def self_update(store: Store) -> Update | None:
    old, value = build.load(store.buffer, *store.indices), store.value
    is_flag, is_exact = old.dtype == dtypes.bool_, True
    while isinstance(value, Op) and value.op == "cast" and (is_flag or value.args[0].dtype != dtypes.bool_):
        value = value.args[0]
        is_exact &= value.dtype.is_float == old.dtype.is_float and value.dtype.bits >= old.dtype.bits
    written = getattr(value, "op", "")
    name = "add" if written == "sub" else written

    def terms(expr: Expr) -> list[Expr]:
        if isinstance(expr, Op) and expr.op == "sub" and name == "add":
            return [*terms(expr.args[0]), build.op("neg", expr.args[1])]
        is_chain = getattr(expr, "op", "") == name and expr.args[0].dtype == value.dtype
        return [term for arg in expr.args for term in terms(arg)] if is_chain else [expr]

    if name not in (_ON_FLAGS if is_flag else ("add", "bit_xor", *_IDEMPOTENT)):
        return None
    found = terms(value)
    others = [term for term in found if term != build.cast(old, term.dtype)]
    if len(others) != len(found) - 1 or any(b.root is old.buffer.root for t in others for b in t.buffers):
        return None
    term = functools.reduce(functools.partial(build.op, name), others)
    if is_flag:
        term = build.op(name, build.const(_ON_FLAGS[name] == "bit_and", term.dtype), term)
        return Update(_ON_FLAGS[name], build.cast(term, old.dtype), is_exact and written != "sub")
    if is_exact and name in ("min", "max") and old.dtype.is_integer:
        return Update(name, _rival(name, old, term), True, _cannot_wrap(name, old, term))
    return Update(name, build.cast(term, old.dtype), is_exact)


def _cannot_wrap(name: str, old: Load, term: Expr) -> Expr:
    if build.fits(term, old.dtype) or not build.fits(old, term.dtype):
        return build.TRUE
    least, most = (build.const(limit, term.dtype) for limit in (old.dtype.lowest, old.dtype.highest))
    return build.compare("le", *((least, term) if name == "min" else (term, most)))


def _rival(name: str, old: Load, term: Expr) -> Expr:
    """`term` in the bits of `old`, ranked as it was: one that loses must not wrap round to one that wins."""
    dtype = old.dtype
    least, most = (build.const(limit, term.dtype) for limit in (dtype.lowest, dtype.highest))
    if build.fits(old, term.dtype):
        limited = build.op(name, term, most if name == "min" else least)
        return build.cast(term if build.fits(term, dtype) else limited, dtype)
    if term.dtype.bits == dtype.bits:
        return term
    # In a wider unsigned type, the negative elements lie at the top, beyond a gap.
    limited = build.select(build.compare("lt", term, least), build.op("min", term, most), term)
    return build.cast(limited, dtypes.unsigned(dtype.bits))


def settle_races(body: Block, launch: Declarations) -> Block:
    definitions = Definitions(body)
    rule = walk.only(Parallel, lambda loop: (_Loop(loop, definitions).settled(),))
    return walk.rewrite_statements(body, rule)


def as_atomic(store: Store) -> Call | None:
    update, buffer = self_update(store), store.buffer
    if update is None or not update.is_exact or buffer.dtype.bits < 8:
        return None
    term = build.cast(update.term, dtypes.uint8) if buffer.dtype == dtypes.bool_ else update.term
    if term.dtype != buffer.dtype:
        buffer = Buffer(buffer.name, term.dtype, buffer.shape, buffer.strides, buffer.scope, buffer)
    return Call("atomic", (build.region(buffer, store.indices), term), {"op": update.op}, span=store.span)


def made_atomic(update: Store) -> Block:
    """For an update that others may make at the same time, and which would be lost as it is."""
    if call := as_atomic(update):
        found = self_update(update)
        assert found
        message = f"a term of this atomic {found.op} does not fit {update.buffer.dtype}"
        check = Call("assert", (found.is_in_range,), {"message": message}, span=update.span)
        return (call,) if found.is_in_range == build.TRUE else (check, call)
    name, dtype = update.buffer.name, update.buffer.dtype
    message = f"updates may meet at an element of {name}, and no atomic on {dtype} computes this one"
    hint = "give the element and the term one type of 8 bits or more, as with T.cast"
    raise ProgramError(message, update.span, hint=hint)


def share_between_blocks(body: Block, launch: Declarations) -> Block:
    """Make an update of a tensor atomic if several blocks may make it to one element."""
    definitions, thread = Definitions(body), launch.thread
    everything, axes = list(walk.statements(body)), {var for var in launch.blocks if var.hi}
    lanes = {var for loop in everything if isinstance(loop, Parallel) for var in loop.vars}
    results = {var for call in everything if isinstance(call, Call) for var in call.results}
    atomics: dict[Stmt, Block] = {}
    for store, path in sampling.paths(body) if axes else ():
        if not (isinstance(store, Store) and store.buffer.scope == "global" and self_update(store)):
            continue
        deciding = definitions.inputs([*store.indices, *sampling.tests(path)])
        # What a thread keeps, or gets from an atomic, is taken for the number of its block's own tile.
        tables = {buffer.scope for expr in definitions.behind(store.indices) for buffer in expr.buffers}
        if "local" in tables or results & definitions.inputs(store.indices):
            continue
        if axes <= deciding and not _blocks_may_meet(store, path, body, launch):
            continue
        in_parallel = any(isinstance(step, Counter) and step.var in lanes for step in path)
        is_spread = any(arith.stride_along(index, thread) for index in store.indices)
        if in_parallel or is_spread or _picks_one_thread(_conditions(path), thread):
            atomics[store] = made_atomic(store)
        elif deciding.isdisjoint((thread, sampling.UNKNOWN)):
            atomics[store] = blocks.when(build.compare("eq", thread, 0), made_atomic(store))
    body = walk.replaced(body, atomics) if atomics else body
    # With the result of an atomic, blocks may take turns.
    if not any(walk.is_call(stmt, "atomic") and walk.bound_vars(stmt) for stmt in everything):
        for block in (var for var, extent in zip(launch.blocks, launch.grid, strict=True) if extent.lo > 1):
            _refuse_rival_stores(body, block, definitions)
    return body


def _conditions(path: Path) -> list[Expr]:
    return [part for step in path if isinstance(step, Expr) for part in build.conjuncts(step)]


def _refuse_rival_stores(body: Block, block: Var, definitions: Definitions) -> None:
    """Refuse a store that all blocks along one axis make to the same place, each with a value of its own."""
    own: set[Var | Buffer] = {block}
    for stmt, path in sampling.paths(body):
        accesses, differs = walk.own_accesses(stmt), not own.isdisjoint(walk.inputs(stmt))
        if isinstance(stmt, Let) and differs:
            own.add(stmt.var)
        for write in (access for access in accesses if access.is_write):
            if write.buffer.scope != "global":
                own = own | {write.buffer.root} if differs else own - {write.buffer.root}
                continue
            is_rewritten = any(read[:2] == write[:2] for read in accesses if not read.is_write)
            if not (differs or is_rewritten) or not (isinstance(stmt, Store) or walk.is_call(stmt, "copy")):
                continue
            around = definitions.behind([*write.indices, *sampling.tests(path)])
            if not any(expr.buffers or expr.vars & {block, sampling.UNKNOWN} for expr in around):
                message = f"several blocks store values of their own to one element of {write.buffer.name}"
                hint = "index it by the block, store from one block only, or use += or T.atomic_add"
                raise ProgramError(message, stmt.span, hint=hint)


def _blocks_may_meet(store: Store, path: Path, body: Block, launch: Declarations) -> bool:
    def has_own_stretch(block: Var, index: Expr) -> bool:
        stride = arith.stride_along(index, block) or 0
        rest = arith.combine(((index, 1), (block, -stride)))
        return rest.hi - rest.lo < abs(stride)

    if all(any(has_own_stretch(var, index) for index in store.indices) for var in launch.blocks if var.hi):
        return False
    threads = Counter(launch.thread, arith.lift(launch.thread.hi + 1))
    grid = _Loop(Parallel(launch.blocks, launch.grid, (For(*threads, body),)), Definitions(body))
    access = walk.Access(store.buffer, store.indices, True, store)
    used = grid.definitions.inputs([*store.indices, *sampling.tests(path)])
    outer = *map(Counter, launch.blocks, launch.grid), *(threads,) * (launch.thread in used)
    return any(grid.meet(_Touch(access, (*outer, *path), 0), guess) is not False for guess in _GUESSES)


def _picks_one_thread(conditions: list[Expr], thread: Var) -> bool:
    own = build.all_of(test for test in conditions if test.vars == {thread} and not test.buffers)
    return not thread.hi or (own != build.TRUE and sum(sampling.tabulated(own, thread)) == 1)


class _Touch(NamedTuple):
    access: walk.Access
    path: Path
    order: int


def _refuse(touch: _Touch, problem: str) -> NoReturn:
    message = f"an iteration of T.Parallel {problem}, and they run in no order"
    hint = "write to another buffer, or use T.serial, a T.reduce_* operation, T.cumsum or T.atomic_add"
    raise ProgramError(message, touch.access.stmt.span, hint=hint)


class _Loop:
    def __init__(self, loop: Parallel, definitions: Definitions) -> None:
        self.loop, self.definitions = loop, definitions
        self.lanes = [var for var in loop.vars if var.hi]
        self.inner = walk.all_bound_vars((loop,))
        self.changing = walk.written_roots(loop.body)
        self.touches = [
            _Touch(access, path, order)
            for order, (stmt, path) in enumerate(sampling.paths((loop,)))
            for access in walk.own_accesses(stmt)
            if path and access.buffer.scope != "local" and access.buffer.root in self.changing
            if access.extents is None or walk.is_call(stmt, "atomic")
        ]

    def settled(self) -> Parallel:
        atomics: dict[Stmt, Block] = {}
        for write in (touch for touch in self.touches if touch.access.is_write and self.lanes):
            stmt, buffer = write.access.stmt, write.access.buffer
            others = [t for t in self.touches if t.access.buffer.root is buffer.root and t is not write]
            if isinstance(stmt, Store) and not self._keeps_to_itself(write, write):
                atomics |= self._shared_store(stmt, write, others)
            for other in (touch for touch in others if not (touch.access.is_write or touch.access.extents)):
                is_same = (other.access.buffer, other.access.indices) == (buffer, write.access.indices)
                if is_same or self._keeps_to_itself(write, other):
                    continue
                if all(self._passes_on(write, other, guess) for guess in _GUESSES):
                    _refuse(other, f"reads an element of {buffer.name} that another one writes")
        return replace(self.loop, body=walk.replaced(self.loop.body, atomics)) if atomics else self.loop

    def _shared_store(self, store: Store, write: _Touch, others: list[_Touch]) -> dict[Stmt, Block]:
        """The atomic, if any, that replaces a store which several iterations may make to one element."""
        if isinstance(store.value, Const):
            return {}
        meetings = [self.meet(write, guess) for guess in _GUESSES]
        if all(meeting is False for meeting in meetings):
            return {}
        update, is_certain = self_update(store), all(meetings)
        reads = [t for t in others if t.access.indices == store.indices and not t.access.is_write]
        reads = [t for t in reads if t.access.buffer is store.buffer and not t.access.extents]
        differs = any(self.meet(write, guess, [store.value]) is not False for guess in _GUESSES)
        if update and update.op in _IDEMPOTENT and not differs and len(write.path) == len(self.loop.vars):
            return {}
        if update and not (reads := [t for t in reads if not self._updates(t, update.op)]):
            return {store: made_atomic(store)}
        early = [read for read in reads if update or read.order <= write.order]
        if is_certain and early:
            _refuse(early[0], f"reads an element of {store.buffer.name} that others change as well")
        is_plain = all(isinstance(step, Counter) for step in write.path)
        if (is_plain or reads) and all(self.meet(write, guess, [store.value]) for guess in _GUESSES):
            _refuse(write, f"stores to an element of {store.buffer.name} that others give another value")
        return {}

    def _updates(self, touch: _Touch, op: str) -> bool:
        store = touch.access.stmt
        update = isinstance(store, Store) and store.buffer is touch.access.buffer and self_update(store)
        return bool(update and update.op == op)

    def _varies(self, expr: Expr) -> bool:
        """Whether it may differ between iterations."""
        return any(
            any(var in self.inner and var not in self.definitions for var in part.vars)
            or any(buffer.root in self.changing for buffer in part.buffers)
            for part in self.definitions.behind([expr])
        )

    def _pinned(self, path: Path) -> set[Var]:
        """The counters that a condition such as `j == 0` or `j == choice[i]` holds to one value."""
        equations = (test for test in _conditions(path) if isinstance(test, Op) and test.op == "eq")
        sides = [equation.args[::way] for equation in equations for way in (1, -1)]
        return {
            var
            for side, other in sides
            for var in self.lanes
            if not side.dtype.is_float and var not in self.definitions.inputs([other])
            if (own := side.args[0] if getattr(side, "op", "") == "cast" else side).dtype == var.dtype
            if arith.stride_along(own, var) and len(own.vars & self.inner) == 1
        }

    def _keeps_to_itself(self, a: _Touch, b: _Touch) -> bool:
        """The usual case, in which each counter has an axis of its own."""
        if a.access.buffer is not b.access.buffer:
            return False
        fixed = self._pinned(a.path) if a is b else set()
        for index, other in zip(a.access.indices, b.access.indices, strict=True):
            moving = [atom for atom, _ in arith.linear(index)[0] if self._varies(atom)]
            if index == other and len(moving) == 1 and isinstance(moving[0], Var):
                fixed.add(moving[0])
        return fixed.issuperset(self.lanes)

    def _outer(self, exprs: Iterable[Expr]) -> set[Expr]:
        """What `exprs` take from outside the loop and cannot be worked out: variables, and loads."""
        parts = walk.reached(exprs, lambda e: () if isinstance(e, Load) else self.definitions.operands(e))
        leaves = (e for e in parts if isinstance(e, Var | Load) and e not in self.definitions)
        return {leaf for leaf in leaves if not (self._varies(leaf) or leaf.dtype.is_float)}

    def _points(self, touch: _Touch, guess: int, values: Iterable[Expr] = ()) -> Points:
        """The iterations that may get to the access."""
        outer = self._outer((*touch.access.indices, *sampling.tests(touch.path), *values))
        given = {leaf: max(min(guess, leaf.hi), leaf.lo) for leaf in outer}
        return Points(touch.path, self.definitions, given)

    def meet(self, write: _Touch, guess: int, values: Iterable[Expr] = ()) -> bool | None:
        """Whether two iterations share the element, and differ in any `values`. None if unknown."""
        points, pinned = self._points(write, guess, values), self._pinned(write.path)
        lanes = [points.value(var) for var in self.lanes if var not in pinned]
        place = [points.value(index) for index in write.access.indices]
        known = [axis for axis in place if axis is not None]
        for axis in known:
            points.holds = points.holds & (axis >= 0)
        marks = [mark for value in values for mark in self._marks(value, points)]
        rows = points.columns(0, *known, *lanes, *(mark for mark in marks if mark is not None))
        places, iterations = 1 + len(known), 1 + len(known) + len(lanes)
        if sampling.count_distinct(rows[:, :iterations]) == sampling.count_distinct(rows[:, :places]):
            return False
        if values:
            # One iteration may store several values in turn, so the values alone prove nothing.
            kept = [*range(places), *range(iterations, rows.shape[1])]
            if sampling.count_distinct(rows[:, kept]) == sampling.count_distinct(rows[:, :places]):
                return None if any(mark is None for mark in marks) else False
        return True if len(known) == len(place) else None

    def _marks(self, value: Expr, points: Points) -> list[Any]:
        """Numbers that decide `value` in each iteration, with None for a part that is unknown."""

        def decides(expr: Expr) -> bool:
            is_state = isinstance(expr, Var) or (isinstance(expr, Load) and expr.buffer.scope == "local")
            return points.value(expr) is not None or (is_state and expr not in self.definitions)

        operands = self.definitions.operands
        parts = walk.reached([value], lambda e: operands(e) if self._varies(e) and not decides(e) else ())
        return [points.value(part) for part in parts if self._varies(part) and decides(part)]

    def _passes_on(self, write: _Touch, read: _Touch, guess: int) -> bool:
        """Whether an iteration is sure to read what another writes, and it does not write itself."""
        if self._outer(write.access.indices) != self._outer(read.access.indices):
            return False
        if Load(read.access.buffer, read.access.indices) not in walk.certain_loads(read.access.stmt):
            return False
        sides, widest = [], max(touch.access.buffer.dtype.bits for touch in (write, read))
        for touch in (write, read):
            buffer, indices = touch.access[:2]
            sizes = buffer.shape
            if write.access.buffer is not read.access.buffer:
                offset_bits = arith.mul(arith.dot(indices, buffer.strides), buffer.dtype.bits)
                indices, sizes = (arith.floordiv(offset_bits, widest),), ()
            points = self._points(touch, guess, indices)
            place = [points.value(index) for index in indices]
            if not points.is_certain or any(axis is None for axis in place):
                return False
            for axis, size in zip(place, sizes, strict=False):
                points.holds = points.holds & (axis >= 0) & (axis < size.hi)
            sides.append(points.columns(0, *place, *map(points.value, self.lanes)))
        return sampling.crosses(sides[0], sides[1], units=len(self.lanes))
