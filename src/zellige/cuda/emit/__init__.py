"""Thread IR as CUDA C++ that needs no header.

The emitter prints what it is given, in the order given. It only chooses how wide index arithmetic
is and how values sit in registers. The kernel's parameters are its tensor maps, then its arguments.
Narrow floats must be only moved and converted, as `compute_in_float32` leaves them. Each class builds on the
one before: `Source`, `Expressions`, `Accesses`, `Calls`, `Instructions`, `Statements`.
"""

import re
from collections.abc import Iterator

from zellige.cuda.emit.formats import c_type, memory_type
from zellige.cuda.emit.instructions import TENSOR_MAP_NAME
from zellige.cuda.emit.source import string_literal
from zellige.cuda.emit.statements import Statements
from zellige.cuda.isa import CudaProgram
from zellige.dtypes import DType, float32, uint64
from zellige.errors import Located
from zellige.ir import Buffer, Var, build
from zellige.ir.printer import Names
from zellige.ir.target import Target
from zellige.runtime.backend import Options
from zellige.runtime.cache import LINE_INFO

EMPTY_TENSORS = "zl_empty_tensors"
"""A tensor map cannot describe an empty tensor, so each gets one element of this array of zeros instead."""
EMPTY_TENSOR_BYTES = 16

_TENSOR_MAP = "struct __align__(64) zl_tensor_map { unsigned long long opaque[16]; };"


def entry_name(program: CudaProgram) -> str:
    return f"{Names().fresh(program.name)}_kernel"


def passed_as(argument: Buffer | Var) -> DType:
    """The type of the kernel parameter for an argument."""
    if isinstance(argument, Buffer):
        return uint64
    return float32 if argument.dtype.is_narrow_float else build.stored_dtype(argument)


def _parameter(out: Statements, argument: Buffer | Var) -> str:
    if isinstance(argument, Buffer):
        return f"{memory_type(argument.dtype)}* {out.name(argument)}"
    name = out.bind(argument)
    if argument.dtype.is_narrow_float:
        given = out.fresh(f"{argument.name}_value")
        out.line(f"unsigned const {name} = {out.encode(given, argument.dtype)};")
        name = given
    return f"{c_type(passed_as(argument))} {name}"


def emit(program: CudaProgram, target: Target, options: Options) -> str:
    lines = emit_lines(program, target, options)
    return "\n".join(_with_python_lines(lines) if LINE_INFO in options.compile_flags else lines)


def _with_python_lines(lines: list[str]) -> Iterator[str]:
    """A line that comes from no statement counts with the one before it, or with the first."""
    spans = [getattr(line, "span", None) for line in lines]
    span = next(filter(None, spans), None)
    for line, own in zip(lines, spans, strict=True):
        if isinstance(line, Located) and (span := own or span):
            yield f"#line {span.line} {string_literal(span.file)}"
        yield line


def emit_lines(program: CudaProgram, target: Target, options: Options) -> list[str]:
    """The source in pieces. Those of the kernel's body are single lines, each `Located`."""
    macros = re.findall(r"--define-macro=(\w+)", " ".join(options.compile_flags))
    out, maps = Statements(program, target, options.fast_math, macros), len(program.tensor_maps)
    parameters = [f"__grid_constant__ zl_tensor_map const {TENSOR_MAP_NAME.format(i)}" for i in range(maps)]
    parameters += [_parameter(out, argument) for argument in program.arguments]
    for var, axis in zip(program.blocks, "xyz", strict=False):
        out.line(f"int const {out.bind(var)} = blockIdx.{axis};")
    out.line(f"int const {out.bind(program.thread)} = threadIdx.x;")
    out.line(f"__builtin_assume((unsigned){out.name(program.thread)} < {program.threads});")
    out.declare_buffers()
    out.run(program.body)

    parts = list(out.helpers.values())
    if maps:
        empty = f"__device__ __align__(128) unsigned char {EMPTY_TENSORS}[{maps * EMPTY_TENSOR_BYTES}];"
        parts.append(f"{_TENSOR_MAP}\n{empty}")
    # Left to itself, ptxas saves registers for more blocks rather than keep a loop's loads in flight.
    blocks = program.min_blocks or int(out.has_streaming_loop)
    bounds = f"{program.threads}, {blocks}" if blocks else program.threads
    signature = ",".join(f"\n    {parameter}" for parameter in parameters)
    attributes = f"__launch_bounds__({bounds})"
    header = f'extern "C" __global__ void {attributes} {entry_name(program)}({signature}) {{'
    return [*(f"{part}\n" for part in parts), header, *out.lines, "}\n"]
