"""A whole module: the function for one block, the loop in which a worker claims blocks, the entry point."""

from __future__ import annotations

from collections.abc import Sequence

from zellige import dtypes
from zellige.cpu.emit import amx, entry, scalars
from zellige.cpu.emit.function import I1, I64, PTR, VOID, Function, Type, Value, constant, zero
from zellige.cpu.emit.memory import ZEROS_BYTES
from zellige.cpu.emit.statements import Statements, lane_copies
from zellige.cpu.isa import is_call
from zellige.cpu.target import Target
from zellige.ir import Block, Buffer, Kernel, Parallel, Var, build, walk

_LINE_BYTES = 64
_SLACK_BYTES = 512
"""Room after each tile, which the unused lanes of a vector may read and write back."""
_MOST_LOCAL_BYTES = 4096
_MOST_STACK_BYTES = 48 * 1024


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
        self.types = [PTR, I64, I64, I64, *map(_parameter_type, arguments)]
        self.declarations: dict[str, None] = {}
        self.sizes = _on_chip_bytes(kernel.body)
        self.offsets: dict[Buffer, int] = {}
        self.scratch_bytes = 0
        for root, size in self.sizes.items():
            if root.scope != "local" or size > _MOST_LOCAL_BYTES:
                self.offsets[root] = self.scratch_bytes
                self.scratch_bytes += -(-size // _LINE_BYTES) * _LINE_BYTES + _SLACK_BYTES

    def source(self, fast_math: bool, aliased: bool, most_inline_blocks: int) -> str:
        launch = entry.define_entry_point(Function(self.declarations), self.types, most_inline_blocks)
        functions = [self._block(fast_math, aliased), self._work(), launch]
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

    def _work(self) -> str:
        f = Function(self.declarations)
        job = entry.Job.at(f, Value(PTR, "%job"), len(self.types))
        fields = [job.parameter(f, position, kind) for position, kind in enumerate(self.types)]
        grid, total, done = fields[entry.GRID : entry.ARGUMENTS], job.blocks(f), f.label()

        def stop_all_workers() -> None:
            f.do(f"store atomic {total}, {job.next_block} monotonic, align 8")
            f.jump(done)
            f.start(f.label())

        uses_tiles = any(is_call(stmt, "multiply_tiles") for stmt in walk.statements(self.kernel.body))
        if uses_tiles:
            amx.configure(f)
        on_heap = self.scratch_bytes > _MOST_STACK_BYTES
        if on_heap:
            allocation = f.call("malloc", PTR, constant(I64, self.scratch_bytes + _LINE_BYTES))
            address = f.convert("ptrtoint", allocation, "i64")
            with f.when(f.compare("eq", address, 0)):
                f.do(f"store atomic i64 1, {job.is_out_of_memory} monotonic, align 8")
                stop_all_workers()
            padding = f.binary("and", f.binary("sub", zero(I64), address), _LINE_BYTES - 1)
            scratch = f.advance(allocation, "i8", padding)
        else:
            scratch = f.slot(self.scratch_bytes)
        # LLVM must not know that the tiles start out undefined; see the local buffers.
        scratch = f.compute(PTR, f'call ptr asm sideeffect "", "=r,0,~{{memory}}"({scratch})')
        tiles = [f.advance(scratch, "i8", offset) for offset in self.offsets.values()]

        axes = range(len(self.kernel.blocks))
        cells = [f.slot(8) for _ in axes]
        with f.loop(zero(I1), lambda state: state):
            first, end = _claim(f, job, total)
            f.leave_unless(f.compare("slt", first, total), done)
            rest = first
            for axis in axes:
                f.store(rest if axis == axes[-1] else f.binary("urem", rest, grid[axis]), cells[axis])
                rest = f.binary("udiv", rest, grid[axis])
            with f.loop(first, lambda number: f.binary("add", number, 1)) as (number, _, after):
                f.leave_unless(f.compare("slt", number, end), after)
                block = [f.load(I64, cell) for cell in cells]
                operands = ", ".join(
                    map(str, (fields[entry.REPORT], *block, *fields[entry.ARGUMENTS :], *tiles))
                )
                with f.when(f.binary("xor", f.compute(I1, f"call i1 @block({operands})"), 1)):
                    stop_all_workers()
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
        if uses_tiles:
            amx.release(f)
        f.do("ret void")
        return f.define("internal void @work(ptr %job) noinline #0")


def _claim(f: Function, job: entry.Job, total: Value) -> tuple[Value, Value]:
    """The next run of blocks. Runs shrink towards the end, so that workers finish together."""
    workers = f.load(I64, job.workers)
    left = f.binary("sub", total, f.compute(I64, f"load atomic i64, {job.next_block} monotonic, align 8"))
    basis = f.intrinsic("smin", left, f.binary("lshr", total, 2))
    share = f.intrinsic("smax", f.binary("sdiv", basis, f.binary("mul", workers, 4)), constant(I64, 1))
    share = f.select(f.compare("eq", workers, 1), total, share)
    first = f.compute(I64, f"atomicrmw add {job.next_block}, {share} monotonic")
    return first, f.intrinsic("smin", f.binary("add", first, share), total)
