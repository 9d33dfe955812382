"""A whole module: the function for one block, the loop in which a worker claims blocks, the entry point."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from zellige import dtypes
from zellige.cpu.emit import amx, entry, scalars
from zellige.cpu.emit.function import I1, I64, NULL, PTR, VOID, Function, Type, Value, constant, zero
from zellige.cpu.emit.memory import ZEROS_BYTES
from zellige.cpu.emit.statements import SLACK_BYTES, Statements, bytes_of_copies
from zellige.cpu.isa import Lasting, written_locals
from zellige.cpu.lower import Lowered
from zellige.cpu.reports import WORKER_STARTS, WORKER_STOPS
from zellige.ir import Buffer, For, Jump, Parallel, Stmt, Var, build, walk
from zellige.ir.facts import Facts
from zellige.runtime.backend import kernel_arguments

_LINE_BYTES = 64
_JOB, _TILE_PROMISES = Value(PTR, "%job"), f"noalias align {_LINE_BYTES}"
_MOST_LOOPS_IN_ONE_FUNCTION, _MOST_LOOPS_IN_A_PART = 24, 4
_MOST_LOCAL_BYTES, _MOST_STACK_BYTES = 4096, 48 * 1024
"""A worker's stack may be small, so larger buffers go to its scratch memory, and that to the heap."""


def _passed_as(argument: Buffer | Var) -> Buffer | Var:
    """Python's numbers arrive in 64 bits."""
    if isinstance(argument, Buffer) or argument.dtype == dtypes.index:
        return argument
    return Var(argument.name, dtypes.float64 if argument.dtype.is_float else dtypes.int64)


def _type_of(item: Buffer | Var) -> Type:
    return PTR if isinstance(item, Buffer) else Type(scalars.element_of(item.dtype))


class Module:
    """Tiles and large local buffers lie at `offsets` in each worker's scratch memory."""

    def __init__(self, lowered: Lowered, fast_math: bool) -> None:
        self.kernel = kernel = lowered.kernel
        self.target, self.fast_math, self.aliased = lowered.target, fast_math, lowered.aliased
        self.passed = {argument: _passed_as(argument) for argument in kernel_arguments(lowered.source)}
        self.types = [PTR, I64, I64, I64, *map(_type_of, self.passed.values())]
        self.written = {root for root in walk.written_roots(kernel.body) if root.scope == "global"}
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
        parts = (text.replace("@part(", f"{name}(", 1) for text, name in self.parts.items())
        group = f'attributes #0 = {{ nounwind "no-builtins" {attributes} }}'
        return "\n".join([zeros, *parts, *functions, *self.declarations, group])

    def _function(self, items: Sequence[Buffer | Var], facts: Facts) -> tuple[Statements, str]:
        """The emitter of a function that takes `%report` and `items`, and its list of parameters."""
        emitter = Statements(Function(self.declarations), self.target, self.fast_math, self.written)
        emitter.facts, parameters = facts, ["ptr %report"]
        for position, item in enumerate(items):
            value, promise = Value(_type_of(item), f"%p{position}"), ""
            if isinstance(item, Var):
                emitter.bind(item, value)
            else:
                emitter.bases[item] = value
                promise = "noalias" * (not self.aliased) if item.scope == "global" else _TILE_PROMISES
            parameters.append(f"{value.type} {promise} {value.text}")
        return emitter, ", ".join(parameters)

    def _block(self) -> str:
        kernel, is_long = self.kernel, len(self.vectors) > _MOST_LOOPS_IN_ONE_FUNCTION
        items = *kernel.blocks, *self.passed.values(), *self.offsets
        emitter, parameters = self._function(items, Facts().inside_loops(kernel.blocks, kernel.grid))
        for argument, passed in self.passed.items():
            if isinstance(argument, Var) and isinstance(passed, Var):
                emitter.bind(argument, emitter.value(build.cast(passed, argument.dtype)))
        for root in self.block_locals:
            emitter.put_on_stack(root, root.size_bytes)
        emitter.call_apart = self._call_apart if is_long else None
        emitter.run(kernel.body)
        inlining = "noinline" if is_long else "alwaysinline"
        return emitter.f.define(f"internal i1 @block({parameters}) {inlining} #0")

    def _call_apart(self, caller: Statements, stmt: Stmt) -> bool:
        """LLVM's time grows faster than a function does. Loops that come out alike share one."""
        inner = list(walk.statements((stmt,)))
        loops = sum(isinstance(part, Parallel) for part in inner)
        if not isinstance(stmt, Parallel | For) or not 0 < loops <= _MOST_LOOPS_IN_A_PART:
            return False
        if caller.is_polling or any(isinstance(part, Jump) or walk.spec(part).reports for part in inner):
            return False
        roots = dict.fromkeys(buffer.root for buffer in walk.buffers((stmt,)) if buffer.root in caller.bases)
        variables = walk.free_vars((stmt,))
        callee, parameters = self._function((*roots, *variables), caller.facts)
        callee.run((stmt,))
        text = callee.f.define(f"internal i1 @part({parameters}) noinline #0")
        name = self.parts.setdefault(text, f"@part{len(self.parts)}")
        caller.f.call(name, I1, NULL, *(caller.bases[root] for root in roots), *map(caller.value, variables))
        return True

    def _work(self, counts_workers: bool) -> str:
        f = Function(self.declarations)
        given = [f.load(kind, f.word(_JOB, entry.GIVEN + n)) for n, kind in enumerate(self.types)]
        report, grid, arguments = given[0], given[1 : 1 + len(self.kernel.blocks)], given[4:]
        total, on_heap = f.load(I64, f.word(_JOB, entry.BLOCKS)), self.scratch_bytes > _MOST_STACK_BYTES

        def stop_all_workers() -> None:
            f.do(f"store atomic {total}, {f.word(_JOB, entry.NEXT_BLOCK)} monotonic, align 8")
            f.jump("done")

        if counts_workers:
            f.call(report.text, I64, constant(I64, WORKER_STARTS), NULL)
        if uses_tiles := walk.calls(self.kernel.body, "multiply_tiles"):
            amx.configure(f)
        with f.scope("done"):
            if on_heap:
                allocation = f.call("malloc", PTR, constant(I64, self.scratch_bytes + _LINE_BYTES))
                address = f.convert("ptrtoint", allocation, "i64")
                with f.when(f.compare("eq", address, 0)):
                    f.do(f"store atomic i64 1, {f.word(_JOB, entry.IS_OUT_OF_MEMORY)} monotonic, align 8")
                    stop_all_workers()
                padding = f.binary("and", f.binary("sub", zero(I64), address), _LINE_BYTES - 1)
            scratch = f.advance(allocation, "i8", padding) if on_heap else f.slot(self.scratch_bytes)
            # LLVM must not know that the tiles start out undefined; see the local buffers.
            scratch = f.compute(PTR, f'call ptr asm sideeffect "", "=r,0,~{{memory}}"({scratch})')
            tiles = {root: f.advance(scratch, "i8", offset) for root, offset in self.offsets.items()}
            lasting = [root for root in tiles if isinstance(root, Lasting)]
            for root in lasting:
                f.clear(tiles[root], root.size_bytes)
            with _claiming(f, total, grid, in_long_runs=bool(lasting)) as block:
                succeeded = f.call("@block", I1, report, *block, *arguments, *tiles.values())
                with f.when(f.binary("xor", succeeded, 1)):
                    stop_all_workers()
        if on_heap:
            f.call("free", VOID, allocation)
        if uses_tiles:
            f.call("llvm.x86.tilerelease", VOID)
        if counts_workers:
            f.call(report.text, I64, constant(I64, WORKER_STOPS), NULL)
        f.do("ret void")
        return f.define(f"internal void @work({_JOB}) noinline #0")


@contextmanager
def _claiming(f: Function, total: Value, grid: list[Value], in_long_runs: bool) -> Iterator[list[Value]]:
    """A loop over the indices of blocks. Their runs shrink towards the end, so workers finish together."""
    cells, next_block = [f.slot(8) for _ in grid], f.word(_JOB, entry.NEXT_BLOCK)
    with f.loop():
        workers = f.load(I64, f.word(_JOB, entry.WORKERS))
        left = f.binary("sub", total, f.compute(I64, f"load atomic i64, {next_block} monotonic, align 8"))
        basis = left if in_long_runs else f.intrinsic("smin", left, f.binary("lshr", total, 2))
        runs = f.binary("mul", workers, 2 if in_long_runs else 4)
        share = f.intrinsic("smax", f.binary("sdiv", basis, runs), constant(I64, 1))
        share = f.select(f.compare("eq", workers, 1), total, share)
        first = rest = f.compute(I64, f"atomicrmw add {next_block}, {share} monotonic")
        f.jump_unless(f.compare("slt", first, total), "break")
        for extent, cell in zip(grid, cells, strict=True):
            f.store(rest if cell is cells[-1] else f.binary("urem", rest, extent), cell)
            rest = f.binary("udiv", rest, extent)
        with f.counting(first, f.intrinsic("smin", f.binary("add", first, share), total)):
            yield (block := [f.load(I64, cell) for cell in cells])
            carry = constant(I64, 1)
            for extent, cell, place in zip(grid, cells, block, strict=True):
                wraps = f.compare("eq", following := f.binary("add", place, carry), extent)
                f.store(f.select(wraps, zero(I64), following), cell)
                carry = f.resize(wraps, "i64", False)
