"""The instructions of `zellige.cuda.isa`, as inline PTX."""

from contextlib import AbstractContextManager

from zellige import dtypes
from zellige.cuda import nvrtc
from zellige.cuda.emit.calls import Calls
from zellige.cuda.emit.formats import PTX_NAMES, to_bits
from zellige.cuda.emit.memory import ARENA_ADDRESS, size_bytes, word_count
from zellige.cuda.emit.source import vector
from zellige.cuda.target import SHARED_BYTES_RESERVED_PER_BLOCK
from zellige.dtypes import int32
from zellige.ir import Call, Const, Expr, Region, arith, build

TEMPLATES = {
    "async_commit": "cp.async.commit_group;",
    "async_wait": "cp.async.wait_group {pending:d};",
    "mbarrier_init": "mbarrier.init.shared.b64 {0}, {count:d};",
    "mbarrier_expect": "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 {0}, {1};",
    "cp_async_arrive": "cp.async.mbarrier.arrive.shared::cta.b64 {0};",
    "cluster_arrive": "barrier.cluster.arrive.release;",
    "cluster_wait": "barrier.cluster.wait.acquire;",
    "tma_store_commit": "cp.async.bulk.commit_group;",
    "tma_store_wait": "cp.async.bulk.wait_group.read 0;",
    "wgmma_commit": "wgmma.commit_group.sync.aligned;",
    "barrier_arrive": "bar.arrive {0}, {count:d};",
    "barrier_wait": "bar.sync {0}, {count:d};",
}
"""They may name integer attributes, and by their positions the operands: integers and shared addresses."""
TENSOR_MAP_NAME = "zl_map{}"
MMA_DEPTH_BYTES = 32
_ARENA_START = f"({ARENA_ADDRESS} & 0x3ffff)"
"""The bits of the address that a matrix descriptor holds."""
_DESCRIPTOR_UNIT_BYTES = 16
_NEVER = ".reg .b32 size; .reg .pred never; mov.u32 size, %%dynamic_smem_size; setp.lt.s32 never, size, 0;"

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


def _types(stmt: Call) -> str:
    c, a, b = (stmt.region(position).dtype for position in range(3))
    factors = ("tf32" if dtype == dtypes.float32 else PTX_NAMES[dtype] for dtype in (a, b))
    return ".".join((PTX_NAMES[c], *factors))


class Instructions(Calls):
    arena_start: int | None = None

    def _integer(self, value: Expr) -> str:
        return str(value.lo) if isinstance(value, Const) else self.operand("r", self.as_type(value, int32))

    def from_template(self, stmt: Call) -> None:
        named = stmt.args if "{0}" in TEMPLATES[stmt.op] else ()
        given = (self._integer(arg) if isinstance(arg, Expr) else self.address(arg) for arg in named)
        self.asm(TEMPLATES[stmt.op].format(*given, **stmt.attrs))

    # Copies

    def print_cp_async(self, stmt: Call) -> None:
        size, valid = size_bytes(stmt.region(1)), stmt.scalar(2)
        sides = ", ".join(self.address(stmt.region(side)) for side in (0, 1))
        read = "" if valid.lo else ", " + self.operand("r", f"{self.value(valid)} ? {size} : 0")
        self.asm(f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global.L2::128B {sides}, {size}{read};")

    def print_atomic_add_run(self, stmt: Call) -> None:
        dtype, words = stmt.region(0).dtype, word_count(stmt.region(1))
        address, values = self.address(stmt.region(0)), self.registers(stmt.region(1))
        rounding, pair = (".noftz", "x2") if dtype.bits == 16 else ("", "")
        width, values = (f".v{words}", values) if words > 1 else ("", values[1:-1])
        self.asm(f"red.global.add{rounding}{width}.{PTX_NAMES[dtype]}{pair} {address}, {values};")

    def print_ldmatrix(self, stmt: Call) -> None:
        first, second = stmt.region(0), stmt.region(1)
        if stmt.op == "ldmatrix":
            count, sides = word_count(first), (self.registers(first, "="), self.address(second))
        else:
            count, sides = word_count(second), (self.address(first), self.registers(second))
        transpose = ".trans" if stmt.attrs.get("transpose") else ""
        self.asm(f"{stmt.op}.sync.aligned.m8n8.x{count}{transpose}.shared.b16 {', '.join(sides)};")

    print_stmatrix = print_ldmatrix

    def _tensor_map(self, stmt: Call) -> str:
        return self.operand("l", "&" + TENSOR_MAP_NAME.format(stmt.attrs["map"]))

    def _tensor_box(self, stmt: Call, first: int) -> str:
        """The map and the coordinates, innermost first. Clamping keeps a far coordinate out of range."""
        tensor_map, coordinates = self._tensor_map(stmt), []
        for position in reversed(range(first, len(stmt.args) - 2 * stmt.attrs.get("im2col", 0))):
            if not build.fits(value := stmt.scalar(position), int32):
                value = arith.minimum(arith.maximum(value, int32.lowest), int32.highest)
            coordinates.append(self.operand("r", self.as_type(value, int32)))
        return f"[{tensor_map}, {vector(coordinates)}]"

    def print_prefetch_tensor_map(self, stmt: Call) -> None:
        self.asm(f"prefetch.tensormap [{self._tensor_map(stmt)}];")

    def print_tma_load(self, stmt: Call) -> None:
        destination, barrier = self.address(stmt.region(0)), self.address(stmt.region(1))
        # NVRTC takes shared::cta only from 12.8 on. Before that, shared::cluster serves on Hopper.
        space = "cluster" if "old_nvrtc" in self.target.features and nvrtc.version() < (12, 8) else "cta"
        rank, mode, tail = len(stmt.args) - 2, "", ""
        if stmt.attrs.get("im2col"):
            offsets = (self.operand("h", f"(short){self.value(stmt.scalar(axis))}") for axis in (-1, -2))
            rank, mode, tail = rank - 2, ".im2col", f", {vector(offsets)}"
        name = f"cp.async.bulk.tensor.{rank}d.shared::{space}.global{mode}.mbarrier::complete_tx::bytes"
        if mask := stmt.attrs.get("mask"):
            name = f"{name.replace('::cta', '::cluster')}.multicast::cluster"
            tail += f", {self.operand('h', f'(unsigned short){mask:#x}')}"
        self.asm(f"{name} {destination}, {self._tensor_box(stmt, 2)}, {barrier}{tail};")

    def print_tma_store(self, stmt: Call) -> None:
        origin = self.address(stmt.region(0))
        kind, op = (".reduce", ".add") if stmt.attrs.get("adds") else ("", "")
        name = f"cp{kind}.async.bulk.tensor.{len(stmt.args) - 1}d.global.shared::cta{op}.bulk_group"
        self.asm(f"{name} {self._tensor_box(stmt, 1)}, {origin};")

    # Barriers

    def print_mbarrier_arrive(self, stmt: Call) -> None:
        barrier = self.address(stmt.region(0))
        if stmt.args[1:]:
            rank, scope = self._integer(stmt.scalar(1)), ".release.cluster" * ("across_blocks" in stmt.attrs)
            far = f".reg .b32 far; mapa.shared::cluster.u32 far, {barrier[1:-1]}, {rank};"
            return self.asm(f"{{ {far} mbarrier.arrive{scope}.shared::cluster.b64 _, [far]; }}")
        expected = stmt.attrs.get("expect_bytes", 0)
        suffix, count = (".expect_tx", f", {expected:d}") if expected else ("", "")
        self.asm(f"mbarrier.arrive{suffix}.shared.b64 _, {barrier}{count};")

    def print_mbarrier_wait(self, stmt: Call) -> None:
        barrier, parity = self.address(stmt.region(0)), self._integer(stmt.scalar(1))
        wait = "try_wait" if "try_wait" in self.target.features else "test_wait"
        name = f"mbarrier.{wait}.parity{'.acquire.cluster' * ('across_blocks' in stmt.attrs)}.shared.b64"
        self.asm(f"{{ .reg .pred done; again: {name} done, {barrier}, {parity}; @!done bra again; }}")

    def print_fence_proxy_async(self, stmt: Call) -> None:
        self.asm(f"fence.proxy.async.shared::{'cluster' if 'across_blocks' in stmt.attrs else 'cta'};")

    # Matrix products

    def _sparsity(self, stmt: Call, position: int) -> tuple[str, str]:
        """The qualifier of a sparse instruction, and its operands: the metadata and the selector."""
        if not stmt.args[position:]:
            return "", ""
        return ".sp", f", {self.registers(stmt.region(position))[1:-1]}, 0"

    def print_mma(self, stmt: Call) -> None:
        c, a, b = (self.registers(stmt.region(n), mode) for n, mode in enumerate(("+", "", "")))
        depth, total = 4 * stmt.region(2).extents[0], PTX_NAMES[stmt.region(0).dtype]
        mode, metadata = self._sparsity(stmt, 3)
        name = f"mma{mode}.sync.aligned.m16n8k{depth}.row.col.{_types(stmt)}.{total}"
        self.asm(f"{name} {c}, {a}, {b}, {c}{metadata};", memory=False)

    def _pin(self, stmt: Call) -> None:
        """Keep the compiler from moving a use of the call's registers across this point."""
        for box in stmt.args:
            if isinstance(box, Region) and box.buffer.scope == "local":
                # One statement with every register as an operand would take NVRTC much longer.
                self.registers(box, "+", counter := self.fresh("word"))
                self.line("#pragma unroll")
                with self.block(f"for (int {counter} = 0; {counter} < {word_count(box)}; ++{counter})"):
                    self.asm("", memory=False)

    def print_wgmma_fence(self, stmt: Call) -> None:
        self._pin(stmt)
        self.asm("wgmma.fence.sync.aligned;")

    def print_wgmma_wait(self, stmt: Call) -> None:
        self.asm(f"wgmma.wait_group.sync.aligned {stmt.attrs['pending']:d};")
        self._pin(stmt)

    def print_keep_alive(self, stmt: Call) -> None:
        words, held = self.words(stmt.region(0))
        for first in range(0, len(words), 4):
            four = vector(self.operand("r", to_bits(word, held)) for word in (4 * words)[first : first + 4])
            self.asm(f"{{ {_NEVER} @never st.shared.v4.b32 [size], {four}; }}")

    def print_fix_arena(self, stmt: Call) -> None:
        self.arena_start = SHARED_BYTES_RESERVED_PER_BLOCK
        self.line(f'if ({_ARENA_START} != {self.arena_start}) asm volatile("trap;");')

    def _descriptor(self, name: str, box: Region, other_bits: int) -> str:
        """PTX that makes the matrix descriptor `name`. Only its low word depends on the address."""
        units = arith.floordiv(self.arena_offset_bytes(box), _DESCRIPTOR_UNIT_BYTES)
        arena = f"{self.arena_start or _ARENA_START} / {_DESCRIPTOR_UNIT_BYTES}"
        low = self.operand("r", f"{arena} + {self.as_type(arith.add(units, other_bits & 0xFFFFFFFF), int32)}")
        return f".reg .b64 {name}; mov.b64 {name}, {{{low}, {other_bits >> 32:#x}}};"

    def print_wgmma(self, stmt: Call) -> None:
        (c, a, b), attrs = map(stmt.region, range(3)), stmt.attrs
        accumulators, is_a_shared = self.registers(c, "+"), a.buffer.scope == "shared"
        setup = [self._descriptor("b", b, attrs["b_descriptor"])]
        if is_a_shared:
            setup.append(self._descriptor("a", a, attrs["a_descriptor"]))
        left = "a" if is_a_shared else self.registers(a)
        setup.append(f".reg .pred keep; setp.ne.b32 keep, {self._integer(stmt.scalar(3))}, 0;")
        modifiers = [] if c.dtype == int32 else [1, 1]
        if b.dtype.bits == 16:
            modifiers += [attrs.get("transpose_a", 0)] * is_a_shared + [attrs.get("transpose_b", 0)]
        mode, metadata = self._sparsity(stmt, 4)
        depth = MMA_DEPTH_BYTES * (2 if mode else 1) // b.dtype.bytes
        name = f"wgmma.mma_async{mode}.sync.aligned.m64n{2 * c.extents[0]}k{depth}.{_types(stmt)}"
        rest = "".join(f", {int(modifier)}" for modifier in modifiers)
        self.asm(f"{{ {' '.join(setup)} {name} {accumulators}, {left}, b{metadata}, keep{rest}; }}")

    def print_set_max_registers(self, stmt: Call) -> None:
        direction = "inc" if stmt.attrs["increase"] else "dec"
        self.asm(f"setmaxnreg.{direction}.sync.aligned.u32 {stmt.attrs['count']:d};", memory=False)

    # The grid, and the kernels before and after

    def _in_small_grid(self, stmt: Call) -> AbstractContextManager[None]:
        most = stmt.attrs.get("most_blocks", self.target.multiprocessors)
        return self.block(f"if (gridDim.x * gridDim.y * gridDim.z <= {most})")

    def print_prefetch_to_l2(self, stmt: Call) -> None:
        with self._in_small_grid(stmt):
            self.asm(f"prefetch.global.L2 {self.address(stmt.region(0))};")

    def print_await_earlier_kernels(self, stmt: Call) -> None:
        # Elsewhere a kernel starts only once the earlier ones have finished.
        if "early_launch" in self.target.features:
            # In this order: the next kernel may read, before it waits, what kernels before this one wrote.
            self.asm("griddepcontrol.wait;")
            with self._in_small_grid(stmt):
                self.asm("griddepcontrol.launch_dependents;")

    def print_release_next_kernel(self, stmt: Call) -> None:
        if "early_launch" in self.target.features:
            self.asm("griddepcontrol.launch_dependents;")

    def print_grid_meeting(self, stmt: Call) -> None:
        self.line(f"{self.helper('void meet()', _MEET)};")
