"""Calls, instructions and buffers of thread IR, as NVRTC sees them."""

import re

import pytest

from zellige import dtypes
from zellige.cuda import nvrtc
from zellige.cuda.backend import CudaBackend
from zellige.cuda.emit import emit
from zellige.cuda.emit.instructions import TEMPLATES
from zellige.cuda.emit.statements import Statements
from zellige.cuda.isa import INSTRUCTIONS, CudaProgram, TensorMap
from zellige.cuda.target import gpu
from zellige.dtypes import bfloat16, float32, int32, uint32, uint64
from zellige.errors import UnsupportedError
from zellige.ir import Call, For, If, Jump, Kernel, Let, Store, Var, While, arith, build, walk
from zellige.ir.build import load
from zellige.ir.ops import CALLS
from zellige.passes.narrow_floats import compute_in_float32
from zellige.runtime.backend import Options, kernel_arguments
from zellige.simt.grid import GridMap, hardware_blocks

ARCHS = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
BLOCKS, THREAD = hardware_blocks(), arith.counter("thread", 128)
ALL_LANES = build.const(-1, uint32)


def flat(name, dtype, size, scope, base=None):
    return build.buffer(name, dtype, (size,), scope, base)


def span(buffer, start=0, extent=1):
    return build.region(buffer, (start,), (extent,))


def unrolled(count, body):
    i = arith.counter("i", count)
    return For(i, arith.lift(count), tuple(body(i)), "unroll")


def program_of(body, **fields):
    kernel = Kernel("main", BLOCKS, (arith.ONE,) * 3, THREAD, 128, tuple(body))
    shared = dict.fromkeys(b.root for b in walk.buffers(kernel.body) if b.scope == "shared")
    offsets = {buffer: 1024 * position for position, buffer in enumerate(shared)}
    grid, arguments = GridMap("direct"), kernel_arguments(kernel)
    return kernel, CudaProgram(
        "main",
        arguments,
        grid,
        BLOCKS,
        THREAD,
        128,
        compute_in_float32(kernel.body),
        offsets,
        65536,
        **fields,
    )


def assemble(body, arch="sm_90a", **fields):
    return CudaBackend(arch).assemble(*program_of(body, **fields), Options())


def source_of(body):
    return emit(program_of(body)[1], gpu("sm_90a"), Options())


def assert_in_registers(binary):
    assert (binary.meta["stack_bytes"], binary.meta["warnings"]) == (0, [])
    assert binary.meta["registers"] > 0


def test_every_instruction_has_a_printer():
    methods = {name.removeprefix("print_") for name in dir(Statements) if name.startswith("print_")}
    assert set(INSTRUCTIONS) <= methods | set(TEMPLATES) <= set(CALLS)


@pytest.mark.parametrize("arch", ARCHS)
def test_collectives_atomics_and_printing_compile_for_every_dtype(arch):
    flag, any_flag, votes = Var("flag", dtypes.bool_), Var("any", dtypes.bool_), Var("votes", uint32)
    body = [
        Call("barrier"),
        Call("barrier", attrs={"id": 3, "count": 64}),
        Call("warp_barrier", (ALL_LANES,)),
        Call("block_any", (flag,), results=(any_flag,)),
        Call("ballot", (any_flag, ALL_LANES), results=(votes,)),
        Call("assume", (flag,)),
        Call("assert", (build.compare("ne", votes, ALL_LANES),), {"message": 'a "quoted"\nmessage, 100%'}),
        Call("print", (votes,) * 40, {"texts": ("%s é ??/",) * 41}),
    ]
    for position, dtype in enumerate(dtypes.ALL.values()):
        value, moved = Var("value", dtype), Var("moved", dtype)
        attrs = {"mode": ("idx", "xor", "up", "down")[position % 4], "width": 16}
        body.append(Call("shuffle", (value, arith.ONE, ALL_LANES), attrs, (moved,)))
        body.append(Call("print", (moved,), {"texts": ("",)}))
        ops = ["add", "min", "max", "exchange"] + ["bit_or", "bit_and", "bit_xor"] * dtype.is_integer
        for count, op in enumerate(ops if dtype.kind != "bool" else ["exchange"]):
            old = Var("old", dtype)
            target = span(flat("target", dtype, 128, ("global", "shared")[count % 2]), THREAD)
            body.append(Call("atomic", (target, moved), {"op": op}, (old,)))
            moved = old
        body.append(
            Call(
                "atomic",
                (span(flat("total", dtype, 1, "global")), moved),
                {"op": ops[-1] if dtype.kind == "bool" else "add"},
            )
        )
    assert assemble(body, arch).code


@pytest.mark.parametrize("arch", ARCHS)
def test_vectors_and_views_of_registers_need_no_stack(arch):
    body = []
    for dtype in dtypes.ALL.values():
        data, result = flat("data", dtype, 1 << 20, "global"), flat("result", float32, 1 << 20, "global")
        registers = flat("registers", dtype, 256 // dtype.bits, "local")
        as_bytes = flat("as_bytes", dtypes.int8, 32, "local", registers)
        first = arith.mul(THREAD, registers.size)
        for size_bytes in (s for s in (16, 8, 4, 2, 1) if s >= dtype.bytes):
            n = size_bytes * 8 // dtype.bits
            i = arith.counter("i", count := 32 // size_bytes if size_bytes == 16 else 2)
            moved = span(registers, arith.mul(i, n), n), span(data, arith.add(first, arith.mul(i, n)), n)
            body += [
                For(i, arith.lift(count), (Call("move", pair),), "unroll") for pair in (moved, moved[::-1])
            ]
            body.append(Store(registers, (arith.ONE,), build.cast(load(as_bytes, 5), dtype)))
        j = arith.counter("j", 4)
        decoded = Store(result, (arith.add(first, j),), build.cast(load(registers, j), float32))
        body.append(For(j, arith.lift(4), (decoded,), "unroll"))
    assert_in_registers(assemble(body, arch))


FACTORS = [dtypes.float16, bfloat16, dtypes.tfloat32, dtypes.int8, dtypes.uint8]
FP8 = [dtypes.float8_e4m3fn, dtypes.float8_e5m2]


def accumulator(dtype, size):
    c = flat("c", float32 if dtype.is_float else int32, size, "local")
    out = flat("out", c.dtype, 1 << 20, "global")
    clear = unrolled(size, lambda i: [Store(c, (i,), build.const(0, c.dtype))])
    return (
        c,
        clear,
        unrolled(size, lambda i: [Store(out, (arith.add(arith.mul(i, 128), THREAD),), load(c, i))]),
    )


@pytest.mark.parametrize("arch", ARCHS)
def test_the_ampere_instructions_compile(arch):
    barrier = span(flat("barrier", uint64, 1, "shared"))
    body = [
        Call("await_earlier_kernels"),
        Call("mbarrier_init", (barrier,), {"count": 128}),
        Call("mbarrier_arrive", (barrier,)),
        Call("mbarrier_wait", (barrier, arith.ZERO)),
        Call("barrier_arrive", (arith.ONE,), {"count": 64}),
        Call("barrier_wait", (arith.floordiv(THREAD, 64),), {"count": 64}),
    ]
    for dtype in FACTORS + FP8 * ("fp8" in gpu(arch).features):
        n = 16 // dtype.bytes
        tile, data = flat("tile", dtype, 128 * n, "shared"), flat("data", dtype, 128 * n, "global")
        a, b, at = flat("a", dtype, n, "local"), flat("b", dtype, n // 2, "local"), arith.mul(THREAD, n)
        c, clear, save = accumulator(dtype, 4)
        for width, valid in (
            (n, build.TRUE),
            (n // 2, build.compare("lt", THREAD, 9)),
            (n // 4, build.FALSE),
        ):
            body.append(Call("cp_async", (span(tile, at, width), span(data, at, width), valid)))
        body += [
            Call("async_commit"),
            Call("async_wait", attrs={"pending": 0}),
            Call("ldmatrix", (build.whole(a), span(tile, at)), {"transpose": False}),
            Call("ldmatrix", (build.whole(b), span(tile, at)), {"transpose": True}),
            clear,
            Call("mma", (build.whole(c), build.whole(a), build.whole(b))),
            save,
        ]
    assert_in_registers(assemble(body, arch))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100", "sm_120"])
def test_tensor_copies_compile(arch):
    data = build.buffer("data", bfloat16, (1024, 1024), "global")
    tile, barrier = flat("tile", bfloat16, 4096, "shared"), span(flat("full", uint64, 2, "shared"), 1)
    registers, far = flat("registers", bfloat16, 8, "local"), arith.mul(BLOCKS[0], 64)
    body = [
        Call("prefetch_tensor_map", attrs={"map": 0}),
        Call("fence_proxy_async"),
        Call("mbarrier_arrive", (barrier,), {"expect_bytes": 8192}),
        Call("tma_load", (span(tile), barrier, far, arith.ZERO), {"map": 0}),
        Call("mbarrier_wait", (barrier, arith.floormod(BLOCKS[1], 2))),
        Call("move", (build.whole(registers), span(flat("row", bfloat16, 8, "global", data), 0, 8))),
        Call("stmatrix", (span(tile, arith.mul(THREAD, 8)), build.whole(registers)), {"transpose": False}),
        Call("tma_store", (span(tile), BLOCKS[1], arith.lift(64)), {"map": 0}),
        Call("tma_store_commit"),
        Call("tma_store_wait", (span(tile),)),
    ]
    binary = assemble(body, arch, tensor_maps=(TensorMap(data, (64, 64), 128),))
    assert_in_registers(binary)
    assert '"r"(64), "r"(block_y)' in binary.source, "PTX lists the innermost coordinate first"


def wgmma_loop(dtype, a_in_registers, wait=True):
    tile, a = flat("tile", dtype, 1 << 14, "shared"), flat("a", dtype, 16 // dtype.bytes, "local")
    (c, clear, save), step = accumulator(dtype, 32), arith.counter("step", 1000)
    attrs = dict.fromkeys(("a_descriptor", "b_descriptor"), 1 << 62 | 64 << 32 | 1 << 16)

    def multiply(k):
        b = span(tile, arith.combine(((k, 32 // dtype.bytes), (arith.floormod(step, 2), 4096))))
        left = build.whole(a) if a_in_registers else span(tile)
        return [Call("wgmma", (build.whole(c), left, b, build.compare("lt", 0, arith.add(step, k))), attrs)]

    batch = (
        Call("wgmma_fence", (build.whole(c), build.whole(a))),
        unrolled(4, multiply),
        Call("wgmma_commit"),
        Call("wgmma_wait", (build.whole(c),), {"pending": 0}) if wait else save,
    )
    fill = Call("ldmatrix", (build.whole(a), span(tile, arith.mul(THREAD, 16))))
    return [clear, fill, For(step, arith.lift(1000), batch, "pipelined"), save]


@pytest.mark.parametrize("a_in_registers", [False, True])
def test_wgmma_compiles_without_being_serialised(a_in_registers):
    body = [Call("set_max_registers", attrs={"count": 136, "increase": True})]
    body += [stmt for dtype in FACTORS + FP8 for stmt in wgmma_loop(dtype, a_in_registers)]
    assert_in_registers(assemble(body, min_blocks=4))


def test_the_log_reports_a_misused_wgmma_and_a_stack_frame():
    assert any("C75" in line for line in assemble(wgmma_loop(bfloat16, False, wait=False)).meta["warnings"])
    table, data = flat("table", float32, 1000, "local"), flat("data", float32, 1000, "global")
    i = arith.counter("i", 1000)
    fill = For(i, arith.lift(1000), (Store(table, (i,), load(data, i)),))
    assert assemble([fill, Store(data, (THREAD,), load(table, THREAD))]).meta["stack_bytes"] == 4000


def test_any_name_is_safe():
    names = [
        "int",
        "threadIdx",
        "expf",
        "NULL",
        "zl_arena",
        "x; //",
        "名前",
        "3d",
        "uint4",
        "atomicAdd",
        "max",
    ]
    data, values = flat("float", float32, 128, "shared"), [Var(name, float32) for name in names]
    body = [Let(var, build.op("exp", load(data, position))) for position, var in enumerate(values)]
    body += [Call("atomic", (span(data), build.op("exp", var)), {"op": "add"}) for var in values]
    assert assemble(body).code


def test_offsets_take_64_bits_only_where_they_need_them():
    data = flat("data", dtypes.int8, 1, "global")

    def store(i):
        position = arith.combine(((BLOCKS[0], 4096), (THREAD, 4), (i, 512), (3, 1)))
        return [Store(data, (position,), build.const(1, dtypes.int8))]

    assert "data + ((long long)block_x * 4096ll) + (thread * 4) + (i * 512) + 3" in source_of(
        [unrolled(8, store)]
    )


def test_an_unrolled_comparison_has_its_constants_on_one_side():
    data, n = flat("data", int32, 128, "global"), Var("n", dtypes.index, (0, 1 << 20))

    def store(i):
        inside = build.compare("lt", arith.combine(((THREAD, 2), (i, 8), (1, 1))), n)
        return [If(inside, (Store(data, (THREAD,), build.const(1, int32)),))]

    assert "if ((i * 8 + 1) < (-thread * 2 + n))" in source_of([unrolled(4, store)])


def test_a_shared_load_is_printed_once_and_stays_behind_its_guard():
    data, n = flat("data", float32, 128, "global"), Var("n", dtypes.index, (0, 128))
    x = load(data, THREAD)
    guarded = build.select(build.compare("lt", THREAD, n), build.op("mul", x, x), build.const(0, float32))
    positive = build.compare("lt", build.const(0, float32), guarded)
    body = [While(positive, (If(build.compare("eq", n, 0), (Jump("break"),)),))]
    source = source_of(body)
    assert source.count("(data + thread)") == 1
    assert re.search(r"while \(true\) \{.*if \(thread < n\) \{[^}]*data \+ thread", source, re.DOTALL)
    assert assemble(body).code


def test_a_chain_of_shared_values_prints_in_linear_space():
    data = flat("data", float32, 128, "global")
    value = load(data, THREAD)
    for _ in range(12):
        value = build.select(build.compare("lt", value, load(data, 0)), build.op("add", value, value), value)
    assert len(source_of([Store(data, (THREAD,), value)])) < 2000


def test_flags_that_nvrtc_lacks_are_dropped():
    source = source_of([])
    plain, _ = nvrtc.compile_source(source, "sm_90a")
    assert nvrtc.compile_source(source, "sm_90a", ["-O3", "--ptxas-options=--no-such-thing"])[0] == plain


def test_a_refused_source_or_architecture_is_a_short_diagnostic():
    with pytest.raises(nvrtc.CompilerError, match=r"(?s)internal error.*undeclared.*report") as caught:
        nvrtc.compile_source("__global__ void f() { undeclared = 1; }", "sm_90a")
    assert "undeclared = 1" in caught.value.source
    with pytest.raises(UnsupportedError, match="cannot compile for sm_999"):
        nvrtc.compile_source("", "sm_999")
