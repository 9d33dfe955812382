"""Statements, and the function around them, in the form that Triton-Ascend gives to Huawei's compiler.

Its arguments are some that the compiler uses, the tensors, the scalars, the size of the launch
and a core's place in it, on three axes of which we use one. The cores take the kernel's blocks in turn.
"""

from typing import NamedTuple

from zellige import dtypes, ir
from zellige.ascend import numbers
from zellige.ascend.emit.accesses import Accesses
from zellige.ascend.emit.text import Value
from zellige.ascend.target import Chip
from zellige.errors import Span, UnsupportedError
from zellige.ir import arith, build, walk

NAME, _MOST_CORES = "kernel", 65535


class Function(NamedTuple):
    """`tensors` has the buffer behind each pointer, and `spans` the statement behind each line."""

    text: str
    tensors: list[ir.Buffer]
    spans: list[Span | None]
    notes: list[str]


def function(kernel: ir.Kernel, scalars: list[ir.Var], chip: Chip, is_aliased: bool) -> Function:
    tensors = {buffer.root for buffer in walk.buffers(kernel.body) if buffer.scope == "global"}
    body = _Statements(chip, tensors if is_aliased else tensors & walk.written_roots(kernel.body))
    given = [Value(f"%scalar{n}", "f32" if var.dtype.is_float else "i64") for n, var in enumerate(scalars)]
    body.span = kernel.span
    for var, value in zip(scalars, given, strict=True):
        passed = body.named(value, dtypes.float32 if var.dtype.is_float else dtypes.int64)
        own = numbers.index_type(var) if var.dtype == dtypes.index else var.dtype
        body.run(ir.Let(var, build.cast(passed, own)))
    launch = [Value(f"%{name}{axis}", "i32") for name in ("cores", "core") for axis in range(3)]
    cores = body.named(launch[0], ir.Var("cores", bounds=(1, _MOST_CORES)))
    core = body.named(launch[3], arith.counter("core", cores))
    turns = arith.ceildiv(arith.sub(arith.product(kernel.grid), core), cores)
    turn = arith.counter("turn", turns)
    with body.count(turn, turns, []):
        places = arith.unravel(arith.mul_add(turn, cores, core), kernel.grid[::-1])
        for var, place in zip(kernel.blocks, places[::-1], strict=True):
            body.known[var] = body.value(body.integer(place, numbers.index_type(var)))
        body.facts = body.facts.inside_loops(kernel.blocks, kernel.grid)
        body.block(kernel.body)
    pointers = [f"{name}: memref<?x{element}>" for (_, element, _), name in body.pointers.items()]
    parameters = ["%lock: memref<?xi8>", "%workspace: memref<?xi8>", *pointers, *map(str, given + launch)]
    mode = "mix" if walk.calls(kernel.body, "matmul") else "aiv"
    head = [
        f'module attributes {{hacc.target = #hacc.target<"{chip.soc}">}} {{',
        f"  func.func @{NAME}({', '.join(parameters)}) attributes {{SyncBlockLockArgIdx = 0, "
        f'WorkspaceArgIdx = 1, global_kernel = "local", mix_mode = "{mode}", parallel_mode = "simd"}} {{',
    ]
    lines = [*head, *(text for text, _ in body.lines), "    return", "  }", "}", ""]
    spans = [None] * len(head) + [span for _, span in body.lines]
    return Function("\n".join(lines), [root for root, *_ in body.pointers], spans, [*body.looped])


class _Statements(Accesses):
    mask: tuple[ir.Expr, ...] = ()
    """The conditions on the iterations that run the current statement. They read no memory."""

    def block(self, block: ir.Block, *conditions: ir.Expr) -> None:
        outside, self.mask = self.mask, (*self.mask, *conditions)
        for stmt in block:
            self.run(stmt)
        self.mask = outside

    def run(self, stmt: ir.Stmt) -> None:
        self.span = stmt.span or self.span
        try:
            self._statement(stmt)
        except UnsupportedError as error:
            error.span = error.span or self.span
            raise

    def _statement(self, stmt: ir.Stmt) -> None:
        match stmt:
            case ir.Let(var, value):
                self.known[var] = self.value(value)
            case ir.Store(buffer, indices, value):
                self.store(ir.Load(buffer, indices), value, self.mask)
            case ir.Call("accumulate"):
                self.store(stmt.region(0).origin, stmt.scalar(1), self.mask, stmt.attrs["op"])
            case ir.Call("matmul"):
                self.known[stmt.results[0]] = self._matmul(stmt)
            case ir.Parallel(variables, _, body):
                known, self.known, self.lanes = self.known, dict(self.known), variables
                self.block(body)
                self.known, self.lanes = known, ()
                self.forget(walk.written_roots(body))
            case ir.If(condition, then, otherwise):
                if self.axes_of(condition := self.read_now(condition)):
                    self.block(then, *build.conjuncts(condition))
                    self.block(otherwise, build.not_(condition))
                else:
                    for holds in self.arms(condition, walk.roots(walk.writes((stmt,)))):
                        self.block(then if holds else otherwise)
            case ir.For(var, extent, body):
                extent = self.read_now(extent)
                trips, conditions = extent, []
                if self.axes_of(extent):
                    own = build.select(build.all_of(self.mask), extent, arith.ZERO)
                    most = self.fold("max", build.cast(own, numbers.index_type(own)), self.axes_of(own))
                    trips, conditions = build.cast(most, dtypes.index), [build.compare("lt", var, extent)]
                with self.count(var, trips, walk.roots(walk.writes(body))):
                    self.block(body, *conditions)
            case ir.While(condition, body):
                # It goes on while any iteration does.
                over = self.axes_of(own := build.all_of((*self.mask, condition)))
                with self.repeat(lambda: self.fold("max", own, over), walk.roots(walk.writes(body))):
                    self.block((ir.If(condition, body),) if over else body)
            case _:
                raise AssertionError(f"cannot emit {stmt}")

    def _matmul(self, call: ir.Call) -> Value:
        m, n, k = self.lanes
        operands = (self.value(call.scalar(position)) for position in range(3))
        total, left, right = map(self.spread, operands, ((m, n), (m, k), (k, n)))
        text = f"ins({left.name}, {right.name} : {left.type}, {right.type}) outs({total})"
        return self.pure(f'linalg.matmul {{input_precision = "ieee"}} {text} -> $', *total[1:])
