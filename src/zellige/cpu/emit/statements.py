"""The body of the function that runs one block."""

from collections.abc import Callable

from zellige import dtypes, ir
from zellige.cpu.emit import amx, scalars
from zellige.cpu.emit.function import I1, I8, I64, TRUE, VOID, Function, Value, constant, zero
from zellige.cpu.emit.memory import Accesses
from zellige.cpu.emit.values import Mask
from zellige.cpu.isa import Exitable, Run, written_locals
from zellige.cpu.target import Cpu
from zellige.ir import build

SLACK_BYTES = 512
"""Room after each tile, which the unused lanes of a vector may read and write back."""


def bytes_of_copies(root: ir.Buffer, loop: ir.Parallel) -> int:
    return root.size * root.dtype.bytes * loop.extents[0].hi


class Statements(Accesses):
    """`%report` is the function that `zellige.cpu.reports` describes.

    If there is a `call_apart`, it may emit a statement as a call of a function of its own, and says so.
    """

    def __init__(self, function: Function, target: Cpu, fast_math: bool, written: set[ir.Buffer]) -> None:
        super().__init__(function, target, fast_math)
        self.call_apart: Callable[[Statements, ir.Stmt], bool] | None = None
        self._written_globals = frozenset(root for root in written if root.scope == "global")
        self._jumps: dict[str, str] = {}

    def put_on_stack(self, root: ir.Buffer, size_bytes: int) -> None:
        # Unused lanes may read what nothing has written, and LLVM may not branch on that.
        slot = self.bases[root] = self.f.slot(size_bytes + SLACK_BYTES)
        self.f.call("llvm.memset.p0.i64", VOID, slot, zero(I8), constant(I64, size_bytes), zero(I1))

    def run(self, body: ir.Block) -> None:
        """Returns true from the function, unless an assertion fails."""
        end = self._jumps["exit"] = self.f.label()
        self._block(body, ())
        self.f.jump(end)
        self.f.start(end)
        self.f.do("ret i1 true")

    def _block(self, block: ir.Block, mask: Mask) -> None:
        for stmt in block:
            if self.lane or not self.call_apart or not self.call_apart(self, stmt):
                self._statement(stmt, mask)
            if not isinstance(stmt, ir.Let):
                self.epoch += 1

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
            case ir.For() | ir.While():
                self._loop(stmt, mask)
            case ir.Jump(kind):
                self.f.end_with(f"br label %{self._jumps[kind]}")
            case ir.Parallel((lane,), _, body):
                private = written_locals(body)
                for root in (root for root in private if root not in self.bases):
                    self.put_on_stack(root, bytes_of_copies(root, stmt))
                with self.on_lanes(lane, frozenset(private)):
                    self._block(body, mask)
            case ir.Call():
                self._call(stmt, mask)
            case _:
                raise AssertionError(f"the CPU emitter cannot take {stmt}")

    def _block_given(self, condition: ir.Expr, block: ir.Block, mask: Mask) -> None:
        outer = self.facts
        self.facts = outer.given(condition)
        self._block(block, mask)
        self.facts = outer

    def _branch(self, stmt: ir.If, mask: Mask) -> None:
        condition = self.settled(stmt.condition, mask)
        opposite = build.not_(condition)
        if not self.varies(condition):
            self.f.choose(
                self.value(condition),
                lambda: self._block_given(condition, stmt.then, mask),
                lambda: self._block_given(opposite, stmt.otherwise, mask),
            )
            return
        for taken, block in ((condition, stmt.then), (opposite, stmt.otherwise)):
            if block:
                parts = build.conjuncts(taken)
                shared = build.all_of(part for part in parts if not self.varies(part))
                with self.f.when(self.anywhere([*mask, *parts])):
                    self._block_given(shared, block, (*mask, *filter(self.varies, parts)))

    def _loop(self, stmt: ir.For | ir.While, mask: Mask) -> None:
        f, outer = self.f, (self._jumps, self.volatile)
        if isinstance(stmt, ir.For):
            extent = self.settled(stmt.extent, mask)
            trips = self.value(extent)
        else:
            self.volatile = self._written_globals
        self.epoch += 1
        with f.loop(constant(I64, 0), lambda n: f.binary("add nuw nsw", n, 1)) as (count, latch, after):
            self._jumps = {**self._jumps, "continue": latch, "break": after}
            if isinstance(stmt, Exitable):
                self._jumps["exit"] = after
            if isinstance(stmt, ir.For):
                f.leave_unless(f.compare("slt", count, trips), after)
                self._block_given(build.compare("lt", self.bind(stmt.var, count), extent), stmt.body, mask)
            else:
                f.leave_unless(self.value(stmt.condition), after)
                self._block(stmt.body, mask)
        self._jumps, self.volatile = outer

    def _call(self, call: ir.Call, mask: Mask) -> None:
        f, boxes = self.f, [arg for arg in call.args if isinstance(arg, ir.Region)]
        origins = [box.origin for box in boxes]
        values = [arg for arg in call.args if isinstance(arg, ir.Expr)]
        match call.op:
            case "atomic":
                old = self.atomic(call)
                for result in call.results:
                    self.bind(result, old)
            case "fold_lanes":
                (value,) = values
                self.bind(call.results[0], scalars.fold(f, call.attrs["op"], value.dtype, self.vector(value)))
            case "store_run":
                self.store_run(origins, values, mask)
            case "prefetch":
                self.prefetch(origins[0], call.attrs["ahead_bytes"], call.attrs["level"], mask)
            case "multiply_tiles":
                c, a, b = (amx.TileOperand(box, self.address_of(box.origin)) for box in boxes)
                amx.multiply(f, c, a, b, self.value(values[0]))
            case "transpose_words":
                self.transpose_words(origins[0], origins[1], boxes[0].extents[-1])
            case "assert":
                self._assert(call, mask)
            case "print":
                self._report(call.attrs["site"], list(map(self._widened, values)))
            case _:
                raise AssertionError(f"the CPU emitter cannot take {call}")

    def _assert(self, call: ir.Call, mask: Mask) -> None:
        """The operands after the condition are reported, from the first lane that fails."""
        f, failing = self.f, (*mask, build.not_(self.settled(call.scalar(0), mask)))
        with f.when(self.anywhere(failing)):
            values = [self._widened(call.scalar(n), failing) for n in range(1, len(call.args))]
            if any(value.lanes for value in values):
                with f.each_lane(self.lanes_of(failing)) as lane:
                    self._stop(call, [self._spill(v)[1](lane) if v.lanes else v for v in values])
            else:
                self._stop(call, values)

    def _stop(self, call: ir.Call, values: list[Value]) -> None:
        has_failed = self.f.compare("ne", self._report(call.attrs["site"], values), 0)
        with self.f.when(has_failed if call.attrs.get("resumes") else TRUE):
            self.f.end_with("ret i1 false")

    def _widened(self, value: ir.Expr, mask: Mask = ()) -> Value:
        return self.value(build.cast(value, dtypes.float64 if value.dtype.is_float else dtypes.int64), mask)

    def _report(self, site: int, values: list[Value]) -> Value:
        f = self.f
        slot = f.slot(8 * max(len(values), 1))
        for position, value in enumerate(values):
            f.store(value, f.advance(slot, "i64", position))
        return f.compute(I64, f"call i64 %report(i64 {site}, {slot}) cold")
