"""Every scalar operation compiles for every architecture and, on a GPU, agrees with the interpreter."""

import itertools

import numpy as np
import pytest

from zellige import dtypes
from zellige.cuda.backend import CudaBackend
from zellige.cuda.isa import CudaProgram
from zellige.interpreter import InterpreterBackend, scalars
from zellige.ir import Kernel, Op, Store, arith, build
from zellige.ir.ops import COMPARISONS, MATH, SCALAR
from zellige.passes.narrow_floats import compute_in_float32
from zellige.runtime.backend import Caveats, Options, kernel_arguments
from zellige.simt.grid import GridMap, hardware_blocks

ARCHS = ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"]
LANES, BLOCKS = 128, 8
COUNT = LANES * BLOCKS

ON_BOTH = {"add", "sub", "mul", "neg", "abs", "min", "max", "truncmod"} | COMPARISONS
ON_INTEGERS = {"floordiv", "floormod", "truncdiv", "shl", "shr", "popcount", "clz"}
ON_INTEGERS |= {"bit_and", "bit_or", "bit_xor", "bit_not"}
ON_BOOLEANS = {"and", "or", "not", "eq", "ne"}
ON_FLOATS = set(SCALAR) - ON_INTEGERS - ON_BOOLEANS - {"select", "cast", "reinterpret", "pack"}
ON_FLOATS -= {"fma_pairs", "min_pairs", "max_pairs", "dot_bytes"}
UNARY = (MATH - {"pow", "atan2"}) | {"neg", "abs", "sqrt", "floor", "ceil", "trunc", "round"}
UNARY |= {"bit_not", "popcount", "clz", "not"}
DTYPES = list(dtypes.ALL.values())


def operations(dtype, a, b, c):
    """(name, expression) for all that can be done with operands of `dtype`."""
    names = ON_BOOLEANS if dtype.kind == "bool" else ON_BOTH | (ON_FLOATS if dtype.is_float else ON_INTEGERS)
    if dtype.is_narrow_float or dtype == dtypes.tfloat32:
        names = names - MATH | {"exp"}
    for name in sorted(names):
        yield name, build.op(name, *(a, b, c)[: 1 if name in UNARY else 3 if name == "fma" else 2])
    yield "select", build.select(build.compare("ne", a, b), c, build.const(-1.5, dtype))
    for other in DTYPES:
        yield f"cast to {other}", build.cast(a, other)
        if other.bytes == dtype.bytes and "bool" not in (dtype, other):
            yield f"reinterpret as {other}", build.reinterpret(a, other)
    if dtype.is_integer:
        for name, number in itertools.product(("floordiv", "floormod", "truncdiv", "shl", "shr"), (1, 4, 7)):
            yield f"{name} {number}", build.op(name, a, build.const(number, dtype))
    if dtype in (dtypes.int16, dtypes.int32, dtypes.uint32):
        x, y = build.cast(a, dtypes.index), build.cast(b, dtypes.index)
        small = arith.floormod(x, 1000)
        for name, value in {
            "sum": arith.combine(((x, 5), (y, -3), (small, 1 << 33), (7, 1))),
            "product": arith.mul(small, y),
            "cancelling": arith.sub(x, arith.mul(arith.floordiv(x, 7), 7)),
            "floordiv": arith.floordiv(arith.mul(x, 3), arith.add(arith.floormod(y, 100), 1)),
            "unsigned": arith.floordiv(arith.maximum(x, 0), arith.maximum(y, 1)),
            "floormod": arith.floormod(arith.combine(((x, 3), (y, 1))), 64),
            "xor": arith.xor(arith.minimum(x, y), small),
        }.items():
            yield f"index {name}", build.cast(value, dtypes.int64)
    if dtype.is_float and dtype.bits == 16:
        low, high = (build.cast(build.reinterpret(x, dtypes.uint16), dtypes.uint32) for x in (a, b))
        shift, factors, terms = (build.const(n, dtypes.uint32) for n in (16, 0x4123BE01, 0x80003C00))
        pair = build.op("bit_or", low, build.op("shl", high, shift))
        yield "packed fma", Op("fma_pairs", (pair, factors, terms), dtypes.uint32, attr=str(dtype))
        for name in ("min_pairs", "max_pairs"):
            yield name, Op(name, (pair, factors), dtypes.uint32, attr=str(dtype))
    if dtype == dtypes.uint32:
        total = build.reinterpret(c, dtypes.int32)
        for factors in ("int8 int8", "uint8 int8", "uint8 uint8"):
            yield f"dot of {factors}", Op("dot_bytes", (a, b, total), dtypes.int32, attr=factors)
    if dtype == dtypes.float32:
        for packed in (d for d in DTYPES if d.is_narrow_float):
            for count in {32 // packed.bits, 2, 1}:
                values = tuple(itertools.islice(itertools.cycle((a, b, c)), count))
                yield f"pack {count} {packed}", Op("pack", values, dtypes.uint32, attr=packed)


def every_operation(chosen):
    """One kernel, as tile IR and as thread IR, that stores each operation to a buffer of its own."""
    blocks, thread = hardware_blocks(), arith.counter("thread", LANES)
    i = arith.add(arith.mul(blocks[0], LANES), thread)
    body, operands = [], {}
    for dtype in chosen:
        inputs = [build.buffer(name, dtype, (COUNT,), "global") for name in "abc"]
        for name, value in operations(dtype, *(build.load(buffer, i) for buffer in inputs)):
            result = build.buffer(name, value.dtype, (COUNT,), "global")
            operands[result] = inputs
            body.append(Store(result, (i,), value))
    kernel = Kernel("scalars", blocks[:1], (arith.lift(BLOCKS),), thread, LANES, tuple(body))
    arguments = kernel_arguments(kernel)
    lowered = compute_in_float32(kernel.body)
    program = CudaProgram("scalars", arguments, GridMap("direct"), blocks, thread, LANES, lowered, {}, 0)
    return kernel, program, operands


def samples(dtype, rng):
    """Random bits, ordinary values and edge cases, as bytes."""
    if dtype.bits <= 8:
        return rng.integers(0, 2 if dtype.kind == "bool" else 256, COUNT, np.uint8)
    edges = [0, 1, -1, 2, dtype.lowest, dtype.highest]
    if dtype.is_float:
        edges += [-0.0, np.nan, np.inf, -np.inf, 0.5, 2.5, 1e-40, 464.0, 2.0**31]
    with scalars.quietly():
        values = scalars.cast(rng.normal(0, 20, COUNT), dtype)
        values[::3] = rng.integers(0, 256, values[::3].nbytes, np.uint8).view(values.dtype)
        values[::4] = [scalars.argument(edges[k], dtype) for k in rng.integers(0, len(edges), COUNT // 4)]
    return values.view(np.uint8)


def check_against_interpreter(dtype, run):
    """`run(kernel, program, memory)` executes the program on a dict from its buffers to byte arrays."""
    kernel, program, operands = every_operation([dtype])
    rng = np.random.default_rng(0)
    expected = {
        buffer: np.zeros(buffer.size_bytes, np.uint8) if buffer in operands else samples(dtype, rng)
        for buffer in program.arguments
    }
    actual = {buffer: array.copy() for buffer, array in expected.items()}
    interpreter = InterpreterBackend()
    launch = interpreter.load(kernel, interpreter.compile(kernel, Options(), Caveats()), 0)
    launch(0, BLOCKS, 1, 1, *(array.ctypes.data for array in expected.values()))
    run(kernel, program, actual)

    def values(memory, buffer):
        data = memory[buffer]
        if buffer.dtype.bits == 4:
            data = np.stack((data & 15, data >> 4), axis=1).ravel()[:COUNT]
        with scalars.quietly():
            typed = data.view(scalars.numpy_type(buffer.dtype))
            return typed.astype(np.float64) if buffer.dtype.is_float else typed

    for result, (a, b, c) in operands.items():
        name = result.name
        defined = np.ones(COUNT, bool)
        if name in ("floordiv", "floormod", "truncdiv", "truncmod") and dtype.is_integer:
            defined = values(expected, b) != 0
        if name.startswith("pack"):  # NaN has several codes.
            defined = ~np.any([np.isnan(values(expected, operand)) for operand in (a, b, c)], axis=0)
        if name == "copysign":
            defined = ~np.isnan(values(expected, b))
        got, wanted = values(actual, result)[defined], values(expected, result)[defined]
        if name in MATH:
            tolerance = 2.0 ** (3 * (dtype.bits >= 32) - dtype.mantissa_bits)
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=1e-37, err_msg=name)
        else:
            np.testing.assert_array_equal(got, wanted, err_msg=name)


def test_the_cases_cover_the_table_of_operations():
    _, program, _ = every_operation(DTYPES)
    assert {stmt.value.op for stmt in program.body if isinstance(stmt.value, Op)} == set(SCALAR)


@pytest.mark.parametrize("arch", ARCHS)
def test_every_operation_compiles_for_every_dtype(arch):
    for chosen in (DTYPES[:6], DTYPES[6:12], DTYPES[12:]):
        kernel, program, _ = every_operation(chosen)
        assert CudaBackend(arch).assemble(kernel, program, Options()).code.startswith(b"\x7fELF")


def test_fast_math_takes_the_approximate_instructions_only_on_request():
    kernel, program, _ = every_operation([dtypes.float32])
    backend = CudaBackend("sm_90a")
    assert "approx" not in backend.assemble(kernel, program, Options()).source
    fast = backend.assemble(kernel, program, Options(fast_math=True)).source
    assert "ex2.approx.ftz" in fast and "exp2f" not in fast and "__fmul_rn" in fast


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [None, "sm_80"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_operation_agrees_with_the_interpreter(dtype, arch):
    import torch

    def run(kernel, program, memory):
        backend = CudaBackend(arch) if arch else CudaBackend.for_device(0)
        launch = backend.load(kernel, backend.assemble(kernel, program, Options()), 0)
        tensors = [torch.from_numpy(array).cuda() for array in memory.values()]
        launch(0, BLOCKS, 1, 1, *(tensor.data_ptr() for tensor in tensors))
        for array, tensor in zip(memory.values(), tensors, strict=True):
            array[:] = tensor.cpu().numpy()

    check_against_interpreter(dtype, run)
