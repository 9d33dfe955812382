"""The instructions of `zellige.cuda.isa`, as inline PTX."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from zellige import dtypes
from zellige.cuda import nvrtc
from zellige.cuda.emit.calls import Printer
from zellige.cuda.emit.formats import INT_MAX, INT_MIN, PTX_NAMES, fits_int, to_bits
from zellige.cuda.emit.memory import ARENA_ADDRESS, Accesses, size_bytes, word_count
from zellige.cuda.emit.source import bare, call
from zellige.cuda.target import SHARED_BYTES_RESERVED_PER_BLOCK
from zellige.dtypes import DType, int32
from zellige.ir import Call, Const, Expr, Region, arith

MMA_DEPTH_BYTES = 32
_ARENA_START = f"({ARENA_ADDRESS} & 0x3ffff)"
"""The bits of the address that a matrix descriptor holds."""
_DESCRIPTOR_UNIT_BYTES = 16

_MEET = """\
unsigned long long workspace;
asm("{ .reg .b32 low, high; mov.u32 high, %%envreg1; mov.u32 low, %%envreg2; mov.b64 %0, {low, high}; }"
    : "=l"(workspace));
unsigned const others = gridDim.x * gridDim.y * gridDim.z - 1;
unsigned const share = blockIdx.x | blockIdx.y | blockIdx.z ? 1u : 0x80000000u - others;
unsigned before, now;
asm volatile("atom.release.gpu.add.u32 %0, [%1+4], %2;"
    : "=r"(before) : "l"(workspace), "r"(share) : "memory");
do asm volatile("ld.acquire.gpu.u32 %0, [%1+4];" : "=r"(now) : "l"(workspace) : "memory");
while ((int)(before ^ now) >= 0);"""
"""The driver gives a cooperative launch a counter. The blocks' shares add up to its top bit, which so flips
with the last of them, and nothing needs resetting."""


def tensor_map_name(position: int) -> str:
    return f"zl_map{position}"


class _Operands:
    """The operands of one `asm` statement. Outputs must be added first."""

    def __init__(self, out: Accesses) -> None:
        self._out = out
        self._outputs: list[str] = []
        self._inputs: list[str] = []

    def _add(self, operands: list[str], constraint: str, text: str) -> str:
        assert operands is self._inputs or not self._inputs
        operands.append(f'"{constraint}"({bare(text)})')
        return f"%{len(self._outputs) + len(self._inputs) - 1}"

    def input(self, constraint: str, text: str) -> str:
        return self._add(self._inputs, constraint, text)

    def integer(self, value: Expr) -> str:
        if isinstance(value, Const):
            return str(int(value.value))
        return self.input("r", self._out.as_type(value, int32))

    def shared(self, box: Region) -> str:
        return f"[{self.input('r', self._out.shared_address(box))}]"

    def written(self, box: Region, mode: str) -> str:
        words, held = self._out.words(box)
        constraint = mode + _constraint(held)
        return _vector(self._add(self._outputs, constraint, word) for word in words)

    def read(self, box: Region) -> str:
        words, held = self._out.words(box)
        return _vector(self.input("r", to_bits(word, held)) for word in words)

    def emit(self, template: str, memory: bool = True) -> None:
        self._out.source.asm(template, self._outputs, self._inputs, memory)


def _constraint(held: DType) -> str:
    return "f" if held.is_float else "r"


def _vector(operands: Iterable[str]) -> str:
    return f"{{{', '.join(operands)}}}"


def _template(text: str) -> Printer:
    """It may name integer attributes, and by their positions the operands: integers and shared addresses."""

    def printer(out: Accesses, stmt: Call) -> None:
        operands, named = _Operands(out), stmt.args if "{0}" in text else ()
        given = (operands.integer(x) if isinstance(x, Expr) else operands.shared(x) for x in named)
        operands.emit(text.format(*given, **stmt.attrs))

    return printer


def _cp_async(out: Accesses, stmt: Call) -> None:
    operands, src, valid = _Operands(out), stmt.region(1), stmt.scalar(2)
    size = size_bytes(src)
    destination = operands.shared(stmt.region(0))
    origin = operands.input("l", out.global_address(src))
    read = "" if valid.lo else ", " + operands.input("r", f"{out.value(valid)} ? {size} : 0")
    cache = "cg" if size == 16 else "ca"
    operands.emit(f"cp.async.{cache}.shared.global.L2::128B {destination}, [{origin}], {size}{read};")


def _atomic_add_run(out: Accesses, stmt: Call) -> None:
    operands, target, registers = _Operands(out), stmt.region(0), stmt.region(1)
    address, words = operands.input("l", out.global_address(target)), size_bytes(registers) // 4
    rounding, pair = (".noftz", "x2") if target.dtype.bits == 16 else ("", "")
    vector = operands.read(registers)
    width, values = (f".v{words}", vector) if words > 1 else ("", vector[1:-1])
    operands.emit(f"red.global.add{rounding}{width}.{PTX_NAMES[target.dtype]}{pair} [{address}], {values};")


def _matrix_move(out: Accesses, stmt: Call) -> None:
    operands, first, second = _Operands(out), stmt.region(0), stmt.region(1)
    if stmt.op == "ldmatrix":
        count, sides = word_count(first), (operands.written(first, "="), operands.shared(second))
    else:
        count, sides = word_count(second), (operands.shared(first), operands.read(second))
    transpose = ".trans" if stmt.attrs.get("transpose") else ""
    operands.emit(f"{stmt.op}.sync.aligned.m8n8.x{count}{transpose}.shared.b16 {', '.join(sides)};")


def _types(stmt: Call) -> str:
    c, a, b = (stmt.region(position).dtype for position in range(3))
    factors = ("tf32" if dtype == dtypes.float32 else PTX_NAMES[dtype] for dtype in (a, b))
    return ".".join((PTX_NAMES[c], *factors))


def _sparsity(operands: _Operands, stmt: Call, position: int) -> tuple[str, str]:
    """The qualifier of a sparse instruction, and its operands: the metadata and the selector."""
    return (".sp", f", {operands.read(stmt.region(position))[1:-1]}, 0") if stmt.args[position:] else ("", "")


def _mma(out: Accesses, stmt: Call) -> None:
    operands, depth = _Operands(out), 4 * stmt.region(2).extents[0]
    c = operands.written(stmt.region(0), "+")
    a, b = operands.read(stmt.region(1)), operands.read(stmt.region(2))
    mode, metadata = _sparsity(operands, stmt, 3)
    name = f"mma{mode}.sync.aligned.m16n8k{depth}.row.col.{_types(stmt)}.{PTX_NAMES[stmt.region(0).dtype]}"
    operands.emit(f"{name} {c}, {a}, {b}, {c}{metadata};", memory=False)


def _mbarrier_arrive(out: Accesses, stmt: Call) -> None:
    operands = _Operands(out)
    barrier = operands.shared(stmt.region(0))
    if stmt.args[1:]:
        rank, scope = operands.integer(stmt.scalar(1)), ".release.cluster" * ("across_blocks" in stmt.attrs)
        far = f".reg .b32 far; mapa.shared::cluster.u32 far, {barrier[1:-1]}, {rank};"
        return operands.emit(f"{{ {far} mbarrier.arrive{scope}.shared::cluster.b64 _, [far]; }}")
    expected = stmt.attrs.get("expect_bytes", 0)
    suffix, count = (".expect_tx", f", {expected:d}") if expected else ("", "")
    operands.emit(f"mbarrier.arrive{suffix}.shared.b64 _, {barrier}{count};")


def _mbarrier_wait(out: Accesses, stmt: Call) -> None:
    operands = _Operands(out)
    barrier, parity = operands.shared(stmt.region(0)), operands.integer(stmt.scalar(1))
    wait = "try_wait" if "try_wait" in out.target.features else "test_wait"
    scope = ".acquire.cluster" * ("across_blocks" in stmt.attrs)
    operands.emit(
        f"{{ .reg .pred done; again: mbarrier.{wait}.parity{scope}.shared.b64 done, {barrier}, {parity}; "
        "@!done bra again; }"
    )


def _tensor_box(out: Accesses, operands: _Operands, stmt: Call, first: int) -> str:
    """The map and the coordinates, innermost first. Clamping keeps a far coordinate out of range."""
    tensor_map = operands.input("l", f"&{tensor_map_name(stmt.attrs['map'])}")
    coordinates = []
    for position in reversed(range(first, len(stmt.args) - 2 * stmt.attrs.get("im2col", 0))):
        value = stmt.scalar(position)
        if not fits_int(value):
            value = arith.minimum(arith.maximum(value, INT_MIN), INT_MAX)
        coordinates.append(operands.input("r", out.as_type(value, int32)))
    return f"[{tensor_map}, {_vector(coordinates)}]"


def _prefetch_tensor_map(out: Accesses, stmt: Call) -> None:
    out.source.asm("prefetch.tensormap [%0];", (), [f'"l"(&{tensor_map_name(stmt.attrs["map"])})'])


def _tma_load(out: Accesses, stmt: Call) -> None:
    operands = _Operands(out)
    destination, barrier = operands.shared(stmt.region(0)), operands.shared(stmt.region(1))
    # NVRTC takes shared::cta only from 12.8 on. Before that, shared::cluster serves on Hopper.
    space = "cluster" if "old_nvrtc" in out.target.features and nvrtc.version() < (12, 8) else "cta"
    rank, mode, tail = len(stmt.args) - 2, "", ""
    if stmt.attrs.get("im2col"):
        offsets = (operands.input("h", f"(short){out.value(stmt.scalar(position))}") for position in (-1, -2))
        rank, mode, tail = rank - 2, ".im2col", f", {_vector(offsets)}"
    name = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global{mode}.mbarrier::complete_tx::bytes"
    if mask := stmt.attrs.get("mask"):
        name = f"{name.replace('::cta', '::cluster')}.multicast::cluster"
        tail += f", {operands.input('h', f'(unsigned short){mask:#x}')}"
    operands.emit(f"{name} {destination}, {_tensor_box(out, operands, stmt, 2)}, {barrier}{tail};")


def _fence_proxy_async(out: Accesses, stmt: Call) -> None:
    out.source.asm(f"fence.proxy.async.shared::{'cluster' if 'across_blocks' in stmt.attrs else 'cta'};")


def _tma_store(out: Accesses, stmt: Call) -> None:
    operands = _Operands(out)
    origin = operands.shared(stmt.region(0))
    kind, op = (".reduce", ".add") if stmt.attrs.get("adds") else ("", "")
    name = f"cp{kind}.async.bulk.tensor.{len(stmt.args) - 1}d.global.shared::cta{op}.bulk_group"
    operands.emit(f"{name} {_tensor_box(out, operands, stmt, 1)}, {origin};")


def _pin(out: Accesses, stmt: Call) -> None:
    """Keep the compiler from moving a use of the call's registers across this point."""
    for box in stmt.args:
        if isinstance(box, Region) and box.buffer.scope == "local":
            # One statement with every register as an operand would take NVRTC much longer.
            counter = out.source.fresh("word")
            word, held = out.word(box, counter)
            out.source.line("#pragma unroll")
            with out.source.block(f"for (int {counter} = 0; {counter} < {word_count(box)}; ++{counter})"):
                out.source.asm("", [f'"+{_constraint(held)}"({word})'], memory=False)


def _wgmma_fence(out: Accesses, stmt: Call) -> None:
    _pin(out, stmt)
    out.source.asm("wgmma.fence.sync.aligned;")


def _wgmma_wait(out: Accesses, stmt: Call) -> None:
    out.source.asm(f"wgmma.wait_group.sync.aligned {stmt.attrs['pending']:d};")
    _pin(out, stmt)


def _keep_alive(out: Accesses, stmt: Call) -> None:
    box = stmt.region(0)
    words, held = out.words(box)
    never = ".reg .b32 size; .reg .pred never; mov.u32 size, %%dynamic_smem_size; setp.lt.s32 never, size, 0;"
    for first in range(0, len(words), 4):
        inputs = [f'"r"({bare(to_bits(word, held))})' for word in (4 * words)[first : first + 4]]
        out.source.asm(f"{{ {never} @never st.shared.v4.b32 [size], {{%0, %1, %2, %3}}; }}", (), inputs)


def _fix_arena(out: Accesses, stmt: Call) -> None:
    out.arena_start = SHARED_BYTES_RESERVED_PER_BLOCK
    out.source.line(f'if ({_ARENA_START} != {out.arena_start}) asm volatile("trap;");')


def _descriptor(out: Accesses, operands: _Operands, name: str, box: Region, other_bits: int) -> str:
    """PTX that makes the matrix descriptor `name`. Only its low word depends on the address."""
    units = arith.floordiv(out.arena_offset_bytes(box), _DESCRIPTOR_UNIT_BYTES)
    arena = f"{out.arena_start or _ARENA_START} / {_DESCRIPTOR_UNIT_BYTES}"
    low = operands.input("r", f"{arena} + {out.as_type(arith.add(units, other_bits & 0xFFFFFFFF), int32)}")
    return f".reg .b64 {name}; mov.b64 {name}, {{{low}, {other_bits >> 32:#x}}};"


def _wgmma(out: Accesses, stmt: Call) -> None:
    operands, attrs = _Operands(out), stmt.attrs
    c, a, b = (stmt.region(position) for position in range(3))
    accumulators, is_a_shared = operands.written(c, "+"), a.buffer.scope == "shared"
    setup = [_descriptor(out, operands, "b", b, attrs["b_descriptor"])]
    if is_a_shared:
        setup.append(_descriptor(out, operands, "a", a, attrs["a_descriptor"]))
    left = "a" if is_a_shared else operands.read(a)
    setup.append(f".reg .pred keep; setp.ne.b32 keep, {operands.integer(stmt.scalar(3))}, 0;")
    modifiers = [] if c.dtype == int32 else [1, 1]
    if b.dtype.bits == 16:
        modifiers += [attrs.get("transpose_a", 0)] * is_a_shared + [attrs.get("transpose_b", 0)]
    mode, metadata = _sparsity(operands, stmt, 4)
    depth = MMA_DEPTH_BYTES * (2 if mode else 1) // b.dtype.bytes
    name = f"wgmma.mma_async{mode}.sync.aligned.m64n{2 * c.extents[0]}k{depth}.{_types(stmt)}"
    rest = "".join(f", {int(modifier)}" for modifier in modifiers)
    operands.emit(f"{{ {' '.join(setup)} {name} {accumulators}, {left}, b{metadata}, keep{rest}; }}")


def _set_max_registers(out: Accesses, stmt: Call) -> None:
    direction = "inc" if stmt.attrs["increase"] else "dec"
    out.source.asm(f"setmaxnreg.{direction}.sync.aligned.u32 {stmt.attrs['count']:d};", memory=False)


def _in_small_grid(out: Accesses, stmt: Call) -> AbstractContextManager[None]:
    most = stmt.attrs.get("most_blocks", out.target.multiprocessors)
    return out.source.block(f"if (gridDim.x * gridDim.y * gridDim.z <= {most})")


def _prefetch(out: Accesses, stmt: Call) -> None:
    with _in_small_grid(out, stmt):
        out.source.asm("prefetch.global.L2 [%0];", (), [f'"l"({out.global_address(stmt.region(0))})'])


def _await_earlier_kernels(out: Accesses, stmt: Call) -> None:
    # Elsewhere a kernel starts only once the earlier ones have finished.
    if "early_launch" in out.target.features:
        # In this order: the next kernel may read, before it waits, what kernels before this one wrote.
        out.source.asm("griddepcontrol.wait;")
        with _in_small_grid(out, stmt):
            out.source.asm("griddepcontrol.launch_dependents;")


def _release_next_kernel(out: Accesses, stmt: Call) -> None:
    if "early_launch" in out.target.features:
        out.source.asm("griddepcontrol.launch_dependents;")


INSTRUCTIONS: dict[str, Printer] = {
    "cp_async": _cp_async,
    "async_commit": _template("cp.async.commit_group;"),
    "async_wait": _template("cp.async.wait_group {pending:d};"),
    "atomic_add_run": _atomic_add_run,
    "ldmatrix": _matrix_move,
    "stmatrix": _matrix_move,
    "mma": _mma,
    "mbarrier_init": _template("mbarrier.init.shared.b64 {0}, {count:d};"),
    "mbarrier_arrive": _mbarrier_arrive,
    "mbarrier_expect": _template("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 {0}, {1};"),
    "cp_async_arrive": _template("cp.async.mbarrier.arrive.shared::cta.b64 {0};"),
    "mbarrier_wait": _mbarrier_wait,
    "fence_proxy_async": _fence_proxy_async,
    "cluster_arrive": _template("barrier.cluster.arrive.release;"),
    "cluster_wait": _template("barrier.cluster.wait.acquire;"),
    "remote_store": lambda out, stmt: out.send(stmt.region(0), stmt.args[1], stmt.scalar(2)),
    "prefetch_to_l2": _prefetch,
    "prefetch_tensor_map": _prefetch_tensor_map,
    "tma_load": _tma_load,
    "tma_store": _tma_store,
    "tma_store_commit": _template("cp.async.bulk.commit_group;"),
    "tma_store_wait": _template("cp.async.bulk.wait_group.read 0;"),
    "wgmma_fence": _wgmma_fence,
    "wgmma": _wgmma,
    "wgmma_commit": _template("wgmma.commit_group.sync.aligned;"),
    "wgmma_wait": _wgmma_wait,
    "fix_arena": _fix_arena,
    "keep_alive": _keep_alive,
    "set_max_registers": _set_max_registers,
    "barrier_arrive": _template("bar.arrive {0}, {count:d};"),
    "barrier_wait": _template("bar.sync {0}, {count:d};"),
    "grid_meeting": lambda out, _: out.source.line(call(out.source.helper("meet", "void", "", _MEET)) + ";"),
    "await_earlier_kernels": _await_earlier_kernels,
    "release_next_kernel": _release_next_kernel,
}
