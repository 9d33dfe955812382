"""Generates the straight-line Python that a call runs.

For `copy(a: float32[n], out)` with `out` allocated, the launcher for torch tensors is in essence:

    def launch(*args):
        a0, = args
        v0 = a0.numel()
        if not (is_of_a_known_kind(a0) and (p1 := a0.data_ptr())):
            return otherwise(args)
        out0 = allocate((v0,), (1,), float32)
        p2 = out0.data_ptr()
        x = (v0 + 255) // 256
        if x > 0:
            (choose(p1, p2, v0) if p1 % 16 else first_variant)(0, x, 1, 1, p1, p2, v0)
        return out0

Its tests, from `admission`, are cheap and may turn away a valid call. `otherwise` then runs
`Signature.check`, and a second function that starts at the allocations.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from zellige.errors import ArgumentError, UnsupportedError
from zellige.ir import Block, Buffer, Call, Const, Expr, For, If, Kernel, Let, arith, walk
from zellige.ir.addresses import ADDRESS_SPACE, FIRST_ADDRESS
from zellige.ir.synchronisation import Cooperative
from zellige.runtime import arrays, huge_pages
from zellige.runtime.admission import Admission
from zellige.runtime.arrays import ArrayView, Device
from zellige.runtime.backend import GridTooLarge
from zellige.runtime.dynamo import opaque
from zellige.runtime.host_code import HostCode, as_tuple, convert
from zellige.runtime.overlaps import span_bytes
from zellige.runtime.signature import Signature, is_packed
from zellige.runtime.variants import LoadedKernel

if TYPE_CHECKING:
    from zellige.runtime.tensor_kinds import Guards


def _fail_assertion(call: Call) -> NoReturn:
    message = call.attrs.get("message")
    raise _FailedAssertion(f"the arguments fail an assertion{f': {message}' * bool(message)}", call.span)


class _FailedAssertion(ArgumentError, AssertionError):
    """An `assert` outside `T.Kernel` does not hold for this call."""


def _fail_allocation(buffer: Buffer, problem: str, got: tuple[int, ...]) -> NoReturn:
    raise ArgumentError(f"cannot allocate {buffer.name!r}: expected {problem}, got {got}", buffer.span)


class _Generator:
    def __init__(
        self, signature: Signature, kernels: Mapping[Kernel, LoadedKernel], device: Device, in_torch: bool
    ) -> None:
        self.signature, self.kernels, self.device, self.in_torch = signature, kernels, device, in_torch
        self.code = HostCode()
        self.allocator: str | None = None
        self.postponed: dict[Buffer, str] = {}
        """The scratch tensors that only a fallback needs, and the names of their arrays."""

    def round_floats(self) -> None:
        """Give float scalars the values that they have in their dtypes."""
        for var in self.signature.scalars:
            if var.dtype.is_float and var.dtype.bits < 64 and var in self.signature.needed:
                name = self.code.name(var)
                if var.dtype.bits == 32:
                    from ctypes import c_float

                    self.code.line(f"{name} = {self.code.refer(c_float)}({name}).value")
                else:
                    self.code.line(
                        f"{name} = {self.code.refer(convert)}({name}, {self.code.refer(var.dtype)})"
                    )

    def run(self) -> None:
        code, signature = self.code, self.signature
        if ADDRESS_SPACE in signature.touched:
            code.line(f"{code.name(ADDRESS_SPACE)} = {FIRST_ADDRESS}")
        usual = walk.rewrite_statements(signature.func.body, walk.only(Cooperative, lambda stmt: stmt.then))
        rare = signature.touched.difference(walk.root_uses(usual), signature.outputs)
        for position, buffer in enumerate(signature.allocated):
            if buffer in rare:
                self.postponed[buffer] = f"out{position}"
            else:
                self.allocate(buffer, f"out{position}")
        if reader := arrays.stream_reader(self.device):
            code.line(f"stream = {code.refer(reader)}({self.device.ordinal})")
        self.host_block(signature.func.body)
        results = [f"out{position}" for position in range(len(signature.outputs))]
        code.line(f"return {as_tuple(results) if results[1:] else results[0] if results else None}")

    def allocate(self, buffer: Buffer, array: str) -> None:
        code, shape, strides = self.code, buffer.shape, buffer.strides

        def require(problem: str, tests: list[str], shown: Sequence[Expr]) -> None:
            if tests:
                details = f"{code.refer(buffer)}, {code.refer(problem)}, {as_tuple([*map(code.expr, shown)])}"
                code.line(f"if {' or '.join(tests)}: {code.refer(_fail_allocation)}({details})")

        for what, sizes in (("extents", shape), ("strides", strides)):
            require(f"no negative {what}", [f"{code.expr(e)} < 0" for e in sizes if e.lo < 0], sizes)
        if is_packed(buffer):
            if buffer in self.signature.outputs:
                odd = [f"{code.expr(e)} % 2" for e in strides[:-1] if arith.known_factor(e) % 2]
                require(f"even strides for {buffer.dtype}, so that rows start on a byte", odd, strides)
            shape = (*shape[:-1], arith.ceildiv(shape[-1], 2))
            strides = (*(arith.ceildiv(stride, 2) for stride in strides[:-1]), arith.ONE)
        if self.in_torch:
            dtype, address = buffer.dtype.as_torch(), "data_ptr()"
            allocator = code.refer(arrays.small_torch_allocator(self.device))
            elements, most = arith.product(shape), huge_pages.LEAST_BYTES // buffer.dtype.bytes
            if self.device.type == "cpu" and elements.hi >= most:
                large = code.refer(arrays.torch_allocator(self.device))
                allocator = f"({allocator} if {code.expr(elements)} < {most} else {large})"
        else:
            dtype, address = arrays.numpy_storage(buffer.dtype), "ctypes.data"
            allocator = code.refer(arrays.allocate_ndarray)
        allocator = self.allocator or allocator
        layout = ", ".join(as_tuple([*map(code.expr, sizes)]) for sizes in (shape, strides))
        code.line(f"{array} = {allocator}({layout}, {code.refer(dtype)})")
        code.line(f"{code.name(buffer)} = {array}.{address}")

    def host_block(self, block: Block) -> None:
        code = self.code
        for stmt in block:
            match stmt:
                case Kernel():
                    self.launch(stmt)
                case Let(var, value):
                    code.line(f"{code.name(var)} = {code.expr(value)}")
                case Cooperative(_, then, otherwise):
                    with code.block("try:"):
                        self.host_block(then)
                    # Arguments may also overlap in a way that is seen to be safe only launch by launch.
                    with code.block(f"except {code.refer((GridTooLarge, ArgumentError))}:"):
                        for buffer in filter(self.postponed.__contains__, walk.root_uses(otherwise)):
                            self.allocate(buffer, self.postponed[buffer])
                        self.host_block(otherwise)
                case If(condition, then, otherwise):
                    with code.block(f"if {code.expr(condition)}:"):
                        self.host_block(then)
                    with code.block("else:"):
                        self.host_block(otherwise)
                case For(var, extent, body):
                    with code.block(f"for {code.name(var)} in range({code.expr(extent)}):"):
                        self.host_block(body)
                case Call("address"):
                    code.line(f"{code.name(stmt.results[0])} = {code.name(stmt.region(0).buffer)}")
                case Call("assert" | "assume"):
                    failure = f"{code.refer(_fail_assertion)}({code.refer(stmt)})"
                    code.line(f"if not {code.expr(stmt.scalar(0))}: {failure}")
                case _:
                    raise UnsupportedError("this statement cannot run outside T.Kernel", stmt.span)

    def launch(self, kernel: Kernel) -> None:
        if kernel not in self.kernels:
            return
        code, loaded = self.code, self.kernels[kernel]
        grid, not_empty = ["1", "1", "1"], []
        for axis, extent in enumerate(kernel.grid):
            grid[axis] = code.expr(extent)
            if not isinstance(extent, Const):
                not_empty.append(f"(grid{axis} := {grid[axis]}) > 0")
                grid[axis] = f"grid{axis}"
        binaries, function = loaded.binaries, code.refer(loaded.launch)
        if doubts := loaded.doubts(code):
            other = f"{code.refer(loaded.choose)}({', '.join(map(code.name, loaded.state))})"
            function = f"({other} if {' or '.join(doubts)} else {function})"
        stream = "stream" if arrays.DEVICE_KINDS[self.device.type].streams else "0"
        call = f"{function}({', '.join([stream, *grid, *map(code.name, binaries.arguments)])})"
        code.line(f"if {' and '.join(not_empty)}: {call}" if not_empty else call)


def whole_launcher(
    signature: Signature,
    kernels: Mapping[Kernel, LoadedKernel],
    device: Device,
    examples: Mapping[Buffer, ArrayView],
    guards: Guards | None,
    setting: tuple[Callable[[], object], object] | None,
    otherwise: Callable[[tuple[Any, ...], dict[str, Any]], Any],
) -> Callable[..., Any]:
    """The whole call, for arrays like `examples`, with None for every other.

    They are torch's if there are `guards`, and else NumPy's. `setting` pairs a function with the result
    that it must still have.
    """
    generator = _Generator(signature, kernels, device, in_torch=guards is not None)
    code = generator.code
    admission = Admission(code, signature, examples, guards)
    with code.block("try:"):
        test = admission.condition()
        if setting:
            expected = "is None" if setting[1] is None else f"== {code.refer(setting[1])}"
            test += f" and {code.refer(setting[0])}() {expected}"
        code.line(f"is_usual = {test}")
    with code.block("except Exception:"):
        code.line("is_usual = False")
    code.line(f"if named or not is_usual: return {code.refer(otherwise)}(args, named)")
    if written := admission.versioned():
        import torch

        code.line(f"{code.refer(torch._C._increment_version)}({as_tuple(written)})")
    generator.round_floats()
    generator.run()
    return opaque(code.finish("*args, **named"))


def launcher_after_checks(
    signature: Signature,
    kernels: Mapping[Kernel, LoadedKernel],
    device: Device,
    in_torch: bool,
    allocator: arrays.Allocator | None = None,
) -> Callable[..., Any]:
    """The rest of a call, as a function of the `views` and `values` that `Signature.check` found."""
    generator = _Generator(signature, kernels, device, in_torch)
    code = generator.code
    generator.allocator = code.refer(allocator) if allocator else None
    for buffer in signature.tensors:
        if buffer in signature.touched:
            code.line(f"{code.name(buffer)} = views[{code.refer(buffer)}].address")
    for var in signature.needed:
        code.line(f"{code.name(var)} = values[{code.refer(var)}]")
    generator.run()
    return code.finish("views, values")


def launcher_on_addresses(
    signature: Signature, kernels: Mapping[Kernel, LoadedKernel], device: Device
) -> Callable[..., Any]:
    """The launches alone, with nothing allocated.

    Its parameters are the values of `signature.needed`, the offset of each allocated buffer in scratch
    memory, the stream, the address of that memory, and the address of each tensor.
    """
    generator = _Generator(signature, kernels, device, in_torch=True)
    code, allocated = generator.code, [generator.code.name(buffer) for buffer in signature.allocated]
    if ADDRESS_SPACE in signature.touched:
        code.line(f"{code.name(ADDRESS_SPACE)} = {FIRST_ADDRESS}")
    for name in allocated:
        code.line(f"{name} += scratch")
    generator.host_block(signature.func.body)
    needed, tensors = (map(code.name, items) for items in (signature.needed, signature.tensors))
    return code.finish(", ".join([*needed, *allocated, "stream", "scratch", *tensors]))


def scratch_offsets(signature: Signature, values: dict[Any, Any]) -> list[int]:
    """Where each allocated buffer starts in scratch memory, and where the last one ends."""
    offsets, align_bytes = [0], arrays.ALLOCATION_ALIGN_BYTES
    for buffer in signature.allocated:
        shape = tuple(signature.evaluator(extent)(values) for extent in buffer.shape)
        if any(extent < 0 for extent in shape):
            _fail_allocation(buffer, "no negative extents", shape)
        size_bytes = signature.evaluator(span_bytes(buffer))(values) if all(shape) else 0
        offsets.append(offsets[-1] + -(-size_bytes // align_bytes) * align_bytes)
    return offsets
