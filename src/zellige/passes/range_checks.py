"""The indices into on-chip buffers that loops, conditions and assumptions do not prove in range.

One that is sure to run past the end is refused, and any other is asserted.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from zellige import ir
from zellige.errors import ShapeError
from zellige.ir import build, sampling, walk
from zellige.ir.facts import Facts
from zellige.ir.ops import LAZY
from zellige.ir.sampling import Counter, Definitions, Path, Points
from zellige.passes.simplify import is_worth_inlining

_Uses = Iterable[tuple[ir.Load, ir.Expr]]
"""Elements, each with the condition under which it is touched."""


def _elements(stmt: ir.Stmt, reached: ir.Expr = build.TRUE) -> _Uses:
    """Those on chip, with an index's own loads first. A region stands for its first element and its last."""
    seen: set[tuple[ir.Expr, ir.Expr]] = set()

    def loads(expr: ir.Expr, reached: ir.Expr) -> _Uses:
        if all(buffer.scope == "global" for buffer in expr.buffers) or (expr, reached) in seen:
            return
        seen.add((expr, reached))
        arms = list(build.arms(expr, expr.args[0])) if isinstance(expr, ir.Op) and expr.op in LAZY else []
        for arg in expr.args[:1] if arms else expr.args:
            yield from loads(arg, reached)
        for arm, case in arms:
            yield from loads(arm, build.all_of((reached, case)))
        if isinstance(expr, ir.Load) and expr.buffer.scope != "global":
            yield expr, reached

    yield from loads(reached, build.TRUE)
    for expr in walk.exprs_of(stmt):
        yield from loads(expr, reached)
    if isinstance(stmt, ir.Store) and stmt.buffer.scope != "global":
        yield ir.Load(stmt.buffer, stmt.indices), reached
    for box in stmt.args if isinstance(stmt, ir.Call) else ():
        if isinstance(box, ir.Region) and box.buffer.scope != "global" and 0 not in box.extents:
            last = build.element_indices(box, [extent - 1 for extent in box.tile_shape])
            yield from ((ir.Load(box.buffer, at), reached) for at in dict.fromkeys((box.starts, last)))


class RangeChecker:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.definitions: dict[ir.Var, ir.Expr] = {}
        self.resolve = walk.substitution(self.definitions)
        """Puts the values of integers and conditions in place of their names, for proofs."""

    def checked(self) -> ir.Kernel:
        facts = Facts().inside_loops(self.kernel.blocks, self.kernel.grid)
        return replace(self.kernel, body=self.block(self.kernel.body, facts))

    def assertion(self, holds: ir.Expr, stmt: ir.Stmt, buffer: ir.Buffer, at: Sequence[ir.Expr]) -> ir.Call:
        message = f"an index of {buffer.name} is out of range: it has shape {buffer.static_shape}"
        return ir.Call("assert", (holds,), {"message": message}, span=stmt.span)

    def block(self, block: ir.Block, facts: Facts) -> ir.Block:
        result: list[ir.Stmt] = []
        for stmt in block:
            result += (checked := self.statement(stmt, facts))
            for promise in checked:
                if walk.is_call(promise, "assume", "assert"):
                    facts = self._given(facts, promise.scalar(0))
            if isinstance(stmt, ir.Let) and is_worth_inlining(value := self.resolve(stmt.value)):
                self.definitions[stmt.var] = value
                self.resolve = walk.substitution(self.definitions)
            elif isinstance(stmt, ir.If) and stmt.then and isinstance(stmt.then[-1], ir.Jump):
                facts = self._given(facts, build.not_(stmt.condition))
        return tuple(result)

    def _given(self, facts: Facts, condition: ir.Expr) -> Facts:
        return facts.given(self.resolve(condition))

    def _unproved(self, element: ir.Load, facts: Facts) -> list[ir.Expr]:
        needed = build.bounds_checks(element.buffer, element.indices)
        return [check for check in needed if not facts.proves(self.resolve(check))]

    def _as_conditional(self, store: ir.Store, facts: Facts) -> ir.If | None:
        """`a[k] = x if test else a[k]` may leave the element alone, and `k` may then lie past the end."""
        value, old = store.value, ir.Load(store.buffer, store.indices)
        value = value.args[0] if isinstance(value, ir.Op) and value.op == "cast" else value
        if store.buffer.scope == "local" and isinstance(value, ir.Op) and value.op == "select":
            arms = [(build.cast(arm, old.dtype), case) for arm, case in build.arms(value, value.args[0])]
            for (new, case), (other, _) in (arms, arms[::-1]):
                if other == old and self._unproved(old, facts):
                    return ir.If(case, (replace(store, value=new),), span=store.span)
        return None

    def statement(self, stmt: ir.Stmt, facts: Facts) -> ir.Block:
        elements = [(at, when) for at, when in _elements(stmt) if build.bounds_checks(at.buffer, at.indices)]
        for element in (at for at, reached in elements if reached == build.TRUE):
            self._refuse_overrun(element, stmt)
        if branch := isinstance(stmt, ir.Store) and self._as_conditional(stmt, facts):
            return *self._assertions(stmt, _elements(branch.then[0], branch.condition), facts), branch
        checks = tuple(self._assertions(stmt, elements, facts))
        match stmt:
            case ir.If(condition, then, otherwise):
                then = self.block(then, self._given(facts, condition))
                otherwise = self.block(otherwise, self._given(facts, build.not_(condition)))
                return *checks, replace(stmt, then=then, otherwise=otherwise)
            case ir.For() | ir.Parallel():
                facts = facts.inside_loops(walk.bound_vars(stmt), map(self.resolve, walk.exprs_of(stmt)))
                return *checks, replace(stmt, body=self.block(stmt.body, facts))
            case ir.While(condition, body):
                body = self.block(body, self._given(facts, condition))
                if checks:
                    leave = ir.If(build.not_(condition), (ir.Jump("break"),))
                    condition, body = build.TRUE, (*checks, leave, *body)
                return (replace(stmt, condition=condition, body=body),)
        return *checks, stmt

    def _assertions(self, stmt: ir.Stmt, uses: _Uses, facts: Facts) -> Iterator[ir.Call]:
        for element, reached in uses:
            doubtful = self._unproved(element, self._given(facts, reached))
            if unproved := [check for check in doubtful if not self._holds_everywhere(check, stmt, reached)]:
                holds = build.any_of((build.not_(reached), build.all_of(unproved)))
                yield self.assertion(holds, stmt, element.buffer, element.indices)
                facts = self._given(facts, holds)

    @functools.cached_property
    def _places(self) -> tuple[Definitions, dict[ir.Stmt, list[Path]]]:
        paths: dict[ir.Stmt, list[Path]] = {}
        for stmt, path in sampling.paths(self.kernel.body, sampling.launch_path(self.kernel)):
            paths.setdefault(stmt, []).append(path)
        return Definitions(self.kernel.body), paths

    def _holds_everywhere(self, check: ir.Expr, stmt: ir.Stmt, reached: ir.Expr) -> bool:
        """By trying all values of its counters. A test of `1 << i` could keep a loop from being unrolled."""
        definitions, paths = self._places
        for path in paths[stmt]:
            wanted = definitions.inputs([check])
            for var, extent in (step for step in reversed(path) if isinstance(step, Counter)):
                wanted |= definitions.inputs([extent] if var in wanted else [])
            steps = [step for step in (*path, reached) if isinstance(step, ir.Expr) or step.var in wanted]
            points = Points(steps, definitions)
            value = points.value(check) if points.is_whole else None
            if value is None or not points.columns(value).all():
                return False
        return True

    def _refuse_overrun(self, element: ir.Load, stmt: ir.Stmt) -> None:
        definitions, paths = self._places
        for axis, (index, size) in enumerate(zip(element.indices, element.buffer.static_shape, strict=True)):
            for path in paths[stmt] if index.lo < 0 or index.hi >= size else ():
                if (reach := _outside(index, size, path, definitions)) is not None:
                    where = f"axis {axis} of {element.buffer.name}, which has {size} elements"
                    hint = "only global tensors are guarded; shorten the loop, or test the index"
                    raise ShapeError(f"index {index} reaches {reach}, outside {where}", stmt.span, hint=hint)


def _outside(index: ir.Expr, size: int, path: Path, definitions: Definitions) -> int | None:
    """A value that `index` takes outside the axis, whenever the outermost loop that it depends on runs."""
    inputs = definitions.inputs([index])
    counters = [step for step in path if isinstance(step, Counter)]
    if not inputs or not inputs <= {var for var, _ in counters} or index.buffers:
        return None
    inside = path[path.index(next(step for step in counters if step.var in inputs)) :]
    conditions = [step for step in inside if isinstance(step, ir.Expr)]
    wanted = definitions.inputs([index, *sampling.tests(inside)])
    # An inner loop whose length depends on the index's counters is a condition on them.
    counters = [c for c in counters if c.var in wanted or wanted & definitions.inputs([c.extent])]
    if any(expr.buffers for expr in definitions.behind(sampling.tests((*conditions, *counters)))):
        return None
    points = Points((*counters, *conditions), definitions)
    is_known = all(points.value(extent) is not None for _, extent in counters)
    if not (is_known and points.is_certain) or (value := points.value(index)) is None:
        return None
    reached = points.columns(value)
    beyond = reached[(reached < 0) | (reached >= size)]
    return int(beyond[abs(beyond).argmax()]) if beyond.size else None
