"""A whole module: the function for one block, the loop of one worker, and the entry point.

    launch(start_workers, workers, report, grid_x, grid_y, grid_z, *arguments) -> status

Every parameter is a pointer, an i64 or a double. `launch` puts them in a job, and each worker claims
runs of blocks from it until none is left.
"""

from __future__ import annotations

from collections.abc import Sequence

from zellige import dtypes
from zellige.cpu.emit import scalars
from zellige.cpu.emit.function import I1, I32, I64, PTR, VOID, Function, Type, Value, constant, zero
from zellige.cpu.emit.memory import ZEROS_BYTES
from zellige.cpu.emit.statements import Statements, lane_copies
from zellige.cpu.target import Target
from zellige.ir import Block, Buffer, Kernel, Parallel, Var, build, walk

ENTRY_POINT = "launch"
FAILED_ASSERTION, OUT_OF_MEMORY = 1, 2

_LINE_BYTES = 64
_SLACK_BYTES = 512
"""Room after each tile, which the unused lanes of a vector may read and write back."""
_MOST_LOCAL_BYTES = 4096
_MOST_STACK_BYTES = 48 * 1024
_CLAIMS_PER_WORKER = 16

_WORKERS, _REPORT, _GRID, _ARGUMENTS = 1, 2, 3, 6
"""Positions among the parameters of `launch`."""


def _parameter_type(argument: Buffer | Var) -> Type:
    return PTR if isinstance(argument, Buffer) else Type("double") if argument.dtype.is_float else I64


def _on_chip_bytes(body: Block) -> dict[Buffer, int]:
    sizes = {b.root: b.root.size_bytes for b in walk.buffers(body) if b.scope != "global"}
    for stmt in walk.statements(body):
        if isinstance(stmt, Parallel):
            for root in lane_copies(stmt):
                sizes[root] = max(sizes[root], root.size * root.dtype.bytes * stmt.extents[0].hi)
    return sizes


class Module:
    def __init__(self, kernel: Kernel, arguments: Sequence[Buffer | Var], target: Target) -> None:
        self.kernel, self.arguments, self.target = kernel, arguments, target
        self.types = [PTR, I64, PTR, I64, I64, I64, *map(_parameter_type, arguments)]
        self.declarations: dict[str, None] = {}
        self.sizes = _on_chip_bytes(kernel.body)
        self.offsets: dict[Buffer, int] = {}
        self.scratch_bytes = 0
        for root, size in self.sizes.items():
            if root.scope != "local" or size > _MOST_LOCAL_BYTES:
                self.offsets[root] = self.scratch_bytes
                self.scratch_bytes += -(-size // _LINE_BYTES) * _LINE_BYTES + _SLACK_BYTES

    def source(self, fast_math: bool, aliased: bool) -> str:
        functions = [self._block(fast_math, aliased), self._work(), self._launch()]
        vector_bits = 32 * self.target.lanes
        attributes = f'"prefer-vector-width"="{vector_bits}" "min-legal-vector-width"="{vector_bits}"'
        return "\n".join(
            [
                f"@zeros = internal constant [{ZEROS_BYTES} x i8] zeroinitializer, align {_LINE_BYTES}\n",
                *functions,
                *self.declarations,
                f'attributes #0 = {{ nounwind "no-builtins" {attributes} }}',
            ]
        )

    def _block(self, fast_math: bool, aliased: bool) -> str:
        kernel, f = self.kernel, Function(self.declarations)
        emitter = Statements(f, self.target, fast_math, walk.written_roots(kernel.body))
        parameters = ["ptr %report"]
        for position, item in enumerate((*kernel.blocks, *self.arguments, *self.offsets)):
            value = Value(_parameter_type(item), f"%p{position}")
            if isinstance(item, Buffer):
                emitter.bases[item] = value
                is_alone = item.scope != "global" or not aliased
                aligned = f"align {_LINE_BYTES} " * (item.scope != "global")
                parameters.append(f"ptr {'noalias ' * is_alone}{aligned}{value.text}")
                continue
            parameters.append(str(value))
            if item.dtype.is_float:
                wide = emitter.bind(Var(item.name, dtypes.float64), value)
                emitter.bind(item, emitter.value(build.cast(wide, item.dtype)))
            else:
                emitter.bind(item, f.resize(value, scalars.element_of(item.dtype), True))
        for root, size in self.sizes.items():
            if root not in self.offsets:
                # Unused lanes may read what nothing has written, and LLVM may not branch on that.
                slot = emitter.bases[root] = f.slot(size + _SLACK_BYTES)
                f.call("llvm.memset.p0.i64", VOID, slot, zero(Type("i8")), constant(I64, size), zero(I1))
        for var, extent in zip(kernel.blocks, kernel.grid, strict=True):
            emitter.facts = emitter.facts.inside_loop(var, extent)
        emitter.run(kernel.body)
        return f.define(f"internal i1 @block({', '.join(parameters)}) alwaysinline #0")

    def _field(self, f: Function, job: Value, position: int) -> Value:
        return f.advance(job, "i64", position)

    def _counter(self, f: Function, job: Value) -> Value:
        """The number of the next free block, on a cache line of its own. The status follows it."""
        return self._field(f, job, len(self.types) + _LINE_BYTES // 8)

    def _work(self) -> str:
        f, job = Function(self.declarations), Value(PTR, "%job")
        fields = [f.load(kind, self._field(f, job, position)) for position, kind in enumerate(self.types)]
        grid, counter = fields[_GRID:_ARGUMENTS], self._counter(f, job)
        total = f.binary("mul", f.binary("mul", grid[0], grid[1]), grid[2])
        done = f.label()

        def fail(status: int) -> None:
            f.do(f"store atomic i64 {status}, {f.advance(counter, 'i64', 1)} monotonic, align 8")
            f.do(f"store atomic {total}, {counter} monotonic, align 8")
            f.jump(done)
            f.start(f.label())

        on_heap = self.scratch_bytes > _MOST_STACK_BYTES
        if on_heap:
            allocation = f.call("malloc", PTR, constant(I64, self.scratch_bytes + _LINE_BYTES))
            address = f.convert("ptrtoint", allocation, "i64")
            with f.when(f.compare("eq", address, 0)):
                fail(OUT_OF_MEMORY)
            padding = f.binary("and", f.binary("sub", zero(I64), address), _LINE_BYTES - 1)
            scratch = f.advance(allocation, "i8", padding)
        else:
            scratch = f.slot(self.scratch_bytes)
        # LLVM must not know that the tiles start out undefined; see the local buffers.
        scratch = f.compute(PTR, f'call ptr asm sideeffect "", "=r,0,~{{memory}}"({scratch})')
        tiles = [f.advance(scratch, "i8", offset) for offset in self.offsets.values()]

        share = f.binary("udiv", total, f.binary("mul", fields[_WORKERS], _CLAIMS_PER_WORKER))
        share = f.intrinsic("umax", share, constant(I64, 1))
        axes = range(len(self.kernel.blocks))
        cells = [f.slot(8) for _ in axes]
        with f.loop(zero(I1), lambda state: state):
            first = f.compute(I64, f"atomicrmw add {counter}, {share} monotonic")
            f.leave_unless(f.compare("slt", first, total), done)
            end, rest = f.intrinsic("smin", f.binary("add", first, share), total), first
            for axis in axes:
                f.store(rest if axis == axes[-1] else f.binary("urem", rest, grid[axis]), cells[axis])
                rest = f.binary("udiv", rest, grid[axis])
            with f.loop(first, lambda number: f.binary("add", number, 1)) as (number, _, after):
                f.leave_unless(f.compare("slt", number, end), after)
                block = [f.load(I64, cell) for cell in cells]
                operands = ", ".join(map(str, (fields[_REPORT], *block, *fields[_ARGUMENTS:], *tiles)))
                with f.when(f.binary("xor", f.compute(I1, f"call i1 @block({operands})"), 1)):
                    fail(FAILED_ASSERTION)
                carry = constant(I64, 1)
                for axis in axes:
                    following = f.binary("add", block[axis], carry)
                    wraps = f.compare("eq", following, grid[axis])
                    f.store(f.select(wraps, zero(I64), following), cells[axis])
                    carry = f.resize(wraps, "i64", False)
        f.jump(done)
        f.start(done)
        if on_heap:
            f.call("free", VOID, allocation)
        f.do("ret void")
        return f.define("internal void @work(ptr %job) noinline #0")

    def _launch(self) -> str:
        f = Function(self.declarations)
        parameters = [Value(kind, f"%p{position}") for position, kind in enumerate(self.types)]
        job = f.slot(8 * len(parameters) + 2 * _LINE_BYTES)
        for position, parameter in enumerate(parameters):
            f.store(parameter, self._field(f, job, position))
        counter = self._counter(f, job)
        f.store(zero(Type("i64", 2)), counter)
        workers = f.resize(parameters[_WORKERS], I32.element, False)
        f.choose(
            f.compare("sgt", workers, 1),
            lambda: f.do(f"call void {parameters[0].text}(ptr @work, {job}, {workers}, i32 0)"),
            lambda: f.do(f"call void @work({job})"),
        )
        f.do(f"ret {f.load(I64, f.advance(counter, 'i64', 1))}")
        return f.define(f"i64 @{ENTRY_POINT}({', '.join(map(str, parameters))}) #0")
