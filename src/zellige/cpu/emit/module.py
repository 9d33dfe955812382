"""A whole module: the function for one block, the loop in which a worker claims blocks, the entry point."""

from collections.abc import Sequence

from zellige import dtypes
from zellige.cpu.emit import amx, entry, scalars
from zellige.cpu.emit.function import I1, I8, I64, PTR, VOID, Function, Type, Value, constant, zero
from zellige.cpu.emit.memory import ZEROS_BYTES
from zellige.cpu.emit.statements import SLACK_BYTES, Statements, bytes_of_copies
from zellige.cpu.isa import Lasting, written_locals
from zellige.cpu.reports import WORKER_STARTS, WORKER_STOPS
from zellige.cpu.target import Cpu
from zellige.ir import Buffer, For, Jump, Kernel, Parallel, Stmt, Var, build, walk

_LINE_BYTES = 64
_MOST_LOOPS_IN_ONE_FUNCTION, _MOST_LOOPS_IN_A_PART = 24, 4
_MOST_LOCAL_BYTES, _MOST_STACK_BYTES = 4096, 48 * 1024
"""A worker's stack may be small, so larger buffers go to its scratch memory, and that to the heap."""


def _parameter_type(argument: Buffer | Var) -> Type:
    return PTR if isinstance(argument, Buffer) else Type("double") if argument.dtype.is_float else I64


class Module:
    """Tiles and large local buffers lie at `offsets` in each worker's scratch memory."""

    def __init__(
        self, kernel: Kernel, arguments: Sequence[Buffer | Var], target: Cpu, fast_math: bool, aliased: bool
    ) -> None:
        self.kernel, self.arguments, self.target = kernel, arguments, target
        self.fast_math, self.aliased = fast_math, aliased
        self.types = [PTR, I64, I64, I64, *map(_parameter_type, arguments)]
        self.written = walk.written_roots(kernel.body)
        self.declarations: dict[str, None] = {}
        self.parts: dict[str, str] = {}
        """From the text of each function that holds one loop to its name."""

        self.vectors = [stmt for stmt in walk.statements(kernel.body) if isinstance(stmt, Parallel)]
        copies = {b: bytes_of_copies(b, loop) for loop in self.vectors for b in written_locals(loop.body)}
        on_chip = dict.fromkeys(b.root for b in walk.buffers(kernel.body) if b.scope != "global")
        self.offsets: dict[Buffer, int] = {}
        self.scratch_bytes = 0
        for root in on_chip:
            size_bytes = copies.get(root, root.size_bytes)
            if root.scope != "local" or size_bytes > _MOST_LOCAL_BYTES:
                self.offsets[root] = self.scratch_bytes
                self.scratch_bytes += -(-size_bytes // _LINE_BYTES) * _LINE_BYTES + SLACK_BYTES
        self.block_locals = [root for root in on_chip if root not in self.offsets and root not in copies]

    def source(self, most_inline_blocks: int, counts_workers: bool) -> str:
        """With `counts_workers`, each reports when it starts and stops."""
        launch = entry.define_entry_point(Function(self.declarations), self.types, most_inline_blocks)
        functions = [self._block(), self._work(counts_workers), launch]
        vector_bits = 32 * self.target.lanes
        attributes = f'"prefer-vector-width"="{vector_bits}" "min-legal-vector-width"="{vector_bits}"'
        attributes += f' "tune-cpu"="{self.target.arch}"'
        zeros = f"@zeros = internal constant [{ZEROS_BYTES} x i8] zeroinitializer, align {_LINE_BYTES}\n"
        parts = (text.replace("@part(", f"@{name}(", 1) for text, name in self.parts.items())
        group = f'attributes #0 = {{ nounwind "no-builtins" {attributes} }}'
        return "\n".join([zeros, *parts, *functions, *self.declarations, group])

    def _emitter(self) -> Statements:
        return Statements(Function(self.declarations), self.target, self.fast_math, self.written)

    def _parameter(self, item: Buffer | Var, value: Value) -> str:
        if isinstance(item, Var) or (self.aliased and item.scope == "global"):
            return str(value)
        return f"ptr noalias {f'align {_LINE_BYTES} ' * (item.scope != 'global')}{value.text}"

    def _block(self) -> str:
        kernel, emitter = self.kernel, self._emitter()
        parameters = ["ptr %report"]
        for position, item in enumerate((*kernel.blocks, *self.arguments, *self.offsets)):
            value = Value(_parameter_type(item), f"%p{position}")
            parameters.append(self._parameter(item, value))
            if isinstance(item, Buffer):
                emitter.bases[item] = value
            elif item.dtype.is_float:
                wide = emitter.bind(Var(item.name, dtypes.float64), value)
                emitter.bind(item, emitter.value(build.cast(wide, item.dtype)))
            else:
                emitter.bind(item, emitter.f.resize(value, scalars.element_of(item.dtype), True))
        for root in self.block_locals:
            emitter.put_on_stack(root, root.size_bytes)
        emitter.facts = emitter.facts.inside_loops(kernel.blocks, kernel.grid)
        is_long = len(self.vectors) > _MOST_LOOPS_IN_ONE_FUNCTION
        emitter.call_apart = self._call_apart if is_long else None
        emitter.run(kernel.body)
        inlining = "noinline" if is_long else "alwaysinline"
        return emitter.f.define(f"internal i1 @block({', '.join(parameters)}) {inlining} #0")

    def _call_apart(self, caller: Statements, stmt: Stmt) -> bool:
        """LLVM's time grows faster than a function does. Loops that come out alike share one."""
        inner = list(walk.statements((stmt,)))
        loops = sum(isinstance(part, Parallel) for part in inner)
        if not isinstance(stmt, Parallel | For) or not 0 < loops <= _MOST_LOOPS_IN_A_PART or caller.volatile:
            return False
        if any(isinstance(part, Jump) or walk.spec(part).reports for part in inner):
            return False
        callee, parameters, operands = self._emitter(), [], []
        callee.facts = caller.facts
        roots = dict.fromkeys(buffer.root for buffer in walk.buffers((stmt,)) if buffer.root in caller.bases)
        items: list[Buffer | Var] = [*roots, *walk.free_vars((stmt,))]
        for position, item in enumerate(items):
            operands.append(caller.bases[item] if isinstance(item, Buffer) else caller.value(item))
            value = Value(operands[-1].type, f"%p{position}")
            parameters.append(self._parameter(item, value))
            if isinstance(item, Buffer):
                callee.bases[item] = value
            else:
                callee.bind(item, value)
        callee.run((stmt,))
        text = callee.f.define(f"internal i1 @part({', '.join(parameters)}) noinline #0")
        name = self.parts.setdefault(text, f"part{len(self.parts)}")
        caller.f.compute(I1, f"call i1 @{name}({', '.join(map(str, operands))})")
        return True

    def _work(self, counts_workers: bool) -> str:
        f = Function(self.declarations)
        job = entry.Job.at(f, Value(PTR, "%job"), len(self.types))
        fields = [job.parameter(f, position, kind) for position, kind in enumerate(self.types)]
        grid, total, done = fields[entry.GRID : entry.ARGUMENTS], job.blocks(f), f.label()

        def stop_all_workers() -> None:
            f.do(f"store atomic {total}, {job.next_block} monotonic, align 8")
            f.end_with(f"br label %{done}")

        def announce(event: int) -> None:
            if counts_workers:
                f.compute(I64, f"call i64 {fields[entry.REPORT].text}(i64 {event}, ptr null)")

        announce(WORKER_STARTS)
        uses_tiles = walk.calls(self.kernel.body, "multiply_tiles")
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

        placed = zip(self.offsets, tiles, strict=True)
        lasting = {root: tile for root, tile in placed if isinstance(root, Lasting)}
        for root, tile in lasting.items():
            f.call("llvm.memset.p0.i64", VOID, tile, zero(I8), constant(I64, root.size_bytes), zero(I1))

        axes = range(len(self.kernel.blocks))
        cells = [f.slot(8) for _ in axes]
        with f.loop(zero(I1), lambda state: state):
            first, end = _claim(f, job, total, in_long_runs=bool(lasting))
            f.leave_unless(f.compare("slt", first, total), done)
            rest = first
            for axis in axes:
                f.store(rest if axis == axes[-1] else f.binary("urem", rest, grid[axis]), cells[axis])
                rest = f.binary("udiv", rest, grid[axis])
            with f.counting(first, end):
                block = [f.load(I64, cell) for cell in cells]
                operands = map(str, (fields[entry.REPORT], *block, *fields[entry.ARGUMENTS :], *tiles))
                with f.when(f.binary("xor", f.compute(I1, f"call i1 @block({', '.join(operands)})"), 1)):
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
        announce(WORKER_STOPS)
        f.do("ret void")
        return f.define("internal void @work(ptr %job) noinline #0")


def _claim(f: Function, job: entry.Job, total: Value, in_long_runs: bool) -> tuple[Value, Value]:
    """The next run of blocks. Runs shrink towards the end, so that workers finish together."""
    workers = f.load(I64, job.workers)
    left = f.binary("sub", total, f.compute(I64, f"load atomic i64, {job.next_block} monotonic, align 8"))
    basis = left if in_long_runs else f.intrinsic("smin", left, f.binary("lshr", total, 2))
    runs = f.binary("mul", workers, 2 if in_long_runs else 4)
    share = f.intrinsic("smax", f.binary("sdiv", basis, runs), constant(I64, 1))
    share = f.select(f.compare("eq", workers, 1), total, share)
    first = f.compute(I64, f"atomicrmw add {job.next_block}, {share} monotonic")
    return first, f.intrinsic("smin", f.binary("add", first, share), total)
