"""The body of the function that runs one block."""

from collections.abc import Callable

from zellige import dtypes, ir
from zellige.cpu.emit import amx, scalars
from zellige.cpu.emit.function import I64, TRUE, Value, constant
from zellige.cpu.emit.memory import Accesses
from zellige.cpu.emit.values import Mask
from zellige.cpu.isa import Exitable, Run, written_locals
from zellige.ir import build, walk

SLACK_BYTES = 512
"""Room after each tile, which the unused lanes of a vector may read and write back."""


def bytes_of_copies(root: ir.Buffer, loop: ir.Parallel) -> int:
    return root.size * root.dtype.bytes * loop.extents[0].hi


class Statements(Accesses):
    """`%report` is the function that `zellige.cpu.reports` describes."""

    call_apart: Callable[["Statements", ir.Stmt], bool] | None = None
    """It may emit a statement as a call of a function of its own, and says so."""

    def put_on_stack(self, root: ir.Buffer, size_bytes: int) -> None:
        # Unused lanes may read what nothing has written, and LLVM may not branch on that.
        self.bases[root] = self.f.slot(size_bytes + SLACK_BYTES)
        self.f.clear(self.bases[root], size_bytes)

    def run(self, body: ir.Block) -> None:
        """Returns true from the function, unless an assertion fails."""
        with self.f.scope("exit"):
            self._block(body, ())
        self.f.do("ret i1 true")

    def _block(self, block: ir.Block, mask: Mask, given: ir.Expr = build.TRUE) -> None:
        outer, self.facts = self.facts, self.facts.given(given)
        for stmt in block:
            if self.lane or not self.call_apart or not self.call_apart(self, stmt):
                self._statement(stmt, mask)
            if not isinstance(stmt, ir.Let):
                self.epoch += 1
        self.facts = outer

    def _statement(self, stmt: ir.Stmt, mask: Mask) -> None:
        match stmt:
            case ir.Let(var, value):
                self.bind(var, self.value(value, mask))
            case ir.Store(buffer, indices, value):
                self.store(buffer, indices, self.value(value, mask), mask)
            case ir.If():
                self._branch(stmt, mask)
            case Run():
                self.read_run(stmt, mask, lambda: self._loop(stmt, mask))
            case Exitable():
                with self.f.scope("exit"):
                    self._loop(stmt, mask)
            case ir.For():
                self._loop(stmt, mask)
            case ir.While(condition, body):
                outer, self.is_polling, self.epoch = self.is_polling, True, self.epoch + 1
                with self.f.loop():
                    self.f.jump_unless(self.value(condition), "break")
                    self._block(body, mask)
                self.is_polling = outer
            case ir.Jump(kind):
                self.f.jump(kind)
            case ir.Parallel((lane,), _, body):
                private = written_locals(body)
                for root in (root for root in private if root not in self.bases):
                    self.put_on_stack(root, bytes_of_copies(root, stmt))
                with self.on_lanes(lane, frozenset(private)):
                    self._block(body, mask)
            case ir.Call("atomic", results=results):
                old = self.atomic(stmt)
                for result in results:
                    self.bind(result, old)
            case ir.Call("fold_lanes", (ir.Expr() as value,), attrs, (result,)):
                self.bind(result, scalars.fold(self.f, attrs["op"], value.dtype, self.vector(value)))
            case ir.Call("store_run"):
                self.store_run(stmt, mask)
            case ir.Call("prefetch"):
                self.prefetch(stmt, mask)
            case ir.Call("transpose_words"):
                self.transpose_words(stmt.region(0), stmt.region(1))
            case ir.Call("multiply_tiles"):
                boxes = [*map(stmt.region, range(3))]
                corners = [self.address_of(box.origin) for box in boxes]
                amx.multiply(self.f, boxes, corners, self.value(stmt.scalar(3)))
            case ir.Call("assert"):
                self._assert(stmt, mask)
            case ir.Call("print"):
                self._report(stmt, [*map(self._widened, walk.exprs_of(stmt))])
            case _:
                raise AssertionError(f"the CPU emitter cannot take {stmt}")

    def _branch(self, stmt: ir.If, mask: Mask) -> None:
        condition = self.settled(stmt.condition, mask)
        opposite = build.not_(condition)
        if not self.varies(condition):
            self.f.choose(
                self.value(condition),
                lambda: self._block(stmt.then, mask, condition),
                lambda: self._block(stmt.otherwise, mask, opposite),
            )
            return
        for taken, block in ((condition, stmt.then), (opposite, stmt.otherwise)):
            if block:
                parts = build.conjuncts(taken)
                shared = build.all_of(part for part in parts if not self.varies(part))
                with self.f.when(self.anywhere([*mask, *parts])):
                    self._block(block, (*mask, *filter(self.varies, parts)), shared)

    def _loop(self, loop: ir.For, mask: Mask) -> None:
        extent = self.settled(loop.extent, mask)
        self.epoch += 1
        with self.f.counting(constant(I64, 0), self.value(extent)) as count:
            self._block(loop.body, mask, build.compare("lt", self.bind(loop.var, count), extent))

    def _assert(self, call: ir.Call, mask: Mask) -> None:
        """The operands after the condition are reported, from the first lane that fails."""
        f, failing = self.f, (*mask, build.not_(self.settled(call.scalar(0), mask)))
        with f.when(self.anywhere(failing)):
            values = [self._widened(call.scalar(n), failing) for n in range(1, len(call.args))]
            with f.each_lane(self.lanes_of(failing), *values) as (_, *own):
                has_failed = f.compare("ne", self._report(call, own), 0)
                with f.when(has_failed if call.attrs.get("resumes") else TRUE):
                    f.end_with("ret i1 false")

    def _widened(self, value: ir.Expr, mask: Mask = ()) -> Value:
        return self.value(build.cast(value, dtypes.float64 if value.dtype.is_float else dtypes.int64), mask)

    def _report(self, call: ir.Call, values: list[Value]) -> Value:
        slot = self.f.slot(8 * max(len(values), 1))
        for position, value in enumerate(values):
            self.f.store(value, self.f.word(slot, position))
        return self.f.compute(I64, f"call i64 %report(i64 {call.attrs['site']}, {slot}) cold")
