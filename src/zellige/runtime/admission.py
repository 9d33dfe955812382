"""The start of a generated launcher: cheap tests that admit a usual call, and bind its symbols.

They may turn away a valid call, which `Signature.check` then decides. They never admit an invalid one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zellige import dtypes
from zellige.ir import Buffer, Const, Var, arith
from zellige.runtime import arrays
from zellige.runtime.arrays import ArrayView, Device
from zellige.runtime.host_code import HostCode, as_tuple
from zellige.runtime.signature import Signature, Slot, is_dense


def _is_fixed(slot: Slot) -> bool:
    return isinstance(slot.expr, Const) and slot.scale == 1


def _torch_guard(signature: Signature, examples: Mapping[Buffer, ArrayView]) -> Callable[..., bool] | None:
    """One call that tells whether tensors are of the examples' kinds, with the fixed extents and strides.

    A kind is a type, dtype, device, rank and dispatch keys. Dynamo's guard compares all that in a fifth
    of the time that Python takes. The interface is private: without it calls are slower, and as right.
    """
    import torch

    def fixed(buffer: Buffer, strides: bool) -> list[int | None]:
        slots = [slot for slot in signature.slots[buffer] if slot.is_stride == strides]
        return [slot.expr.lo if _is_fixed(slot) else None for slot in slots]

    tensors = [view.owner for view in examples.values()]
    if not tensors or any(type(tensor) not in (torch.Tensor, torch.nn.Parameter) for tensor in tensors):
        return None
    sizes, strides = ([fixed(buffer, kind) for buffer in examples] for kind in (False, True))
    try:
        guards: Any = torch._C._dynamo.guards
        check = guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        return check if check(*tensors) else None
    except (AttributeError, TypeError):
        return None


class Admission:
    """Writes the lines that unpack `args`, for calls like the one with the valid arrays `examples`.

    Every other tensor must be None. `_fixed` collects the tests that torch's guard can stand in for.
    """

    def __init__(
        self,
        code: HostCode,
        signature: Signature,
        examples: Mapping[Buffer, ArrayView],
        device: Device,
        in_torch: bool,
    ) -> None:
        self._code, self._signature, self._examples = code, signature, examples
        self._device, self._in_torch = device, in_torch
        self._local = {
            param: code.name(param) if isinstance(param, Var) else f"a{position}"
            for position, param in enumerate(signature.inputs)
        }
        self._plan = signature.bindings(list(examples))
        self._fixed: list[str] = []
        self._tests: list[str] = []

    def condition(self) -> str:
        """Write the lines, and return the condition for going on."""
        code, signature, local = self._code, self._signature, self._local
        code.line(f"{as_tuple(list(local.values()))} = args")
        self._tests += [f"{local[b]} is None" for b in signature.tensors if b not in self._examples]
        self._tests += map(self._test_scalar, signature.scalars)
        for buffer in self._examples:
            (self._test_tensor if self._in_torch else self._test_ndarray)(buffer, local[buffer])
            self._test_layout(buffer, local[buffer])
        self._bind_symbols()
        fixed = " and ".join(self._fixed) or "True"
        if self._in_torch and (guard := _torch_guard(signature, self._examples)):
            fixed = f"({code.refer(guard)}({', '.join(local[b] for b in self._examples)}) or {fixed})"
        return " and ".join([fixed, *self._tests])

    def _observed(self, slot: Slot) -> str:
        text = f"{self._local[slot.buffer]}_{'stride' if slot.is_stride else 'extent'}{slot.axis}"
        return text if slot.scale == 1 else f"{text} * {slot.scale}"

    def _test_layout(self, buffer: Buffer, array: str) -> None:
        code, slots, axes = self._code, self._signature.slots[buffer], range(len(buffer.shape))
        by_flag = is_dense(buffer) and not any(
            b.slot.is_stride and b.slot.buffer is buffer for b in self._plan
        )
        if by_flag:
            tests = self._fixed if all(_is_fixed(slot) for slot in slots if slot.is_stride) else self._tests
            tests.append(f"{array}.is_contiguous()" if self._in_torch else f"{array}.flags.c_contiguous")
            slots = [slot for slot in slots if not slot.is_stride]
            if all(map(_is_fixed, slots)):
                self._fixed.append(f"{array}.shape == {tuple(slot.expr.lo for slot in slots)}")
                return
        elif self._in_torch:
            code.line(f"{as_tuple([f'{array}_stride{axis}' for axis in axes])} = {array}.stride()")
        else:
            self._tests.insert(0, "False")  # NumPy counts strides in bytes, and the full check converts them.
            code.line(f"{as_tuple([f'{array}_stride{axis}' for axis in axes])} = {array}.strides")
        code.line(f"{as_tuple([f'{array}_extent{axis}' for axis in axes])} = {array}.shape")
        known = {*self._signature.scalars, *(binding.var for binding in self._plan)}
        settled = {binding.slot for binding in self._plan if binding.slot.expr is binding.var}
        for slot in slots:
            if slot not in settled and slot.expr.vars <= known:
                test = f"{self._observed(slot)} == {code.expr(slot.expr)}"
                test = f"({test} or {array}_extent{slot.axis} == 1)" if slot.is_stride else test
                (self._fixed if _is_fixed(slot) else self._tests).append(test)

    def _bind_symbols(self) -> None:
        code = self._code
        for var, slot, factor, offset in self._plan:
            name, value = code.name(var), self._observed(slot)
            if slot.expr is not var:
                value = f"({value} - {code.expr(offset)}) // {code.expr(factor)}"
            code.line(f"{name} = {value}")
            if slot.expr is not var or var.lo > 0:
                self._tests.append(f"{name} >= {max(var.lo, 0)}")
            if var.hi < dtypes.int64.highest:
                self._tests.append(f"{name} <= {var.hi}")

    def _test_scalar(self, var: Var) -> str:
        name, dtype = self._code.name(var), var.dtype
        if dtype.kind == "bool":
            return f"type({name}) is bool"
        if not dtype.is_float:
            return f"type({name}) is int and {var.lo} <= {name} <= {var.hi}"
        if dtype.bits == 32:
            # As in `scale=1`. An integer this small becomes a double exactly, so it is rounded once.
            return f"(type({name}) is float or type({name}) is int and abs({name}) <= {2**53})"
        return f"type({name}) is float"

    def _test_ndarray(self, buffer: Buffer, array: str) -> None:
        import numpy as np

        code, address = self._code, self._code.name(buffer)
        self._fixed.append(f"type({array}) is {code.refer(np.ndarray)}")
        self._fixed.append(f"{array}.dtype == {code.refer(arrays.numpy_storage(buffer.dtype))}")
        if buffer in self._signature.written:
            self._tests.append(f"{array}.flags.writeable")
        if buffer in self._signature.touched:
            self._tests.append(f"not ({address} := {array}.ctypes.data) % {buffer.dtype.bytes}")

    def _test_tensor(self, buffer: Buffer, array: str) -> None:
        import torch

        code, device = self._code, self._device
        accepted: Sequence[Any] = [getattr(torch, name) for name in arrays.storage_dtypes(buffer.dtype)]
        dtype = f"in {code.refer(accepted)}" if accepted[1:] else f"is {code.refer(accepted[0])}"
        place = "is_cpu" if device.type == "cpu" else f"get_device() == {device.ordinal}"
        self._fixed += f"{array}.dtype {dtype}", f"{array}.{place}"
        if buffer in self._signature.touched:
            # Tensors without memory, such as fake and distributed ones, have a null address.
            self._tests.append(f"({code.name(buffer)} := {array}.data_ptr())")
            if buffer.dtype.bytes > 1:
                self._tests.append(f"not {code.name(buffer)} % {buffer.dtype.bytes}")
            # The imaginary part of a conjugate is negated lazily, and contiguous only as one element.
            if buffer.dtype.is_float and (not is_dense(buffer) or arith.product(buffer.shape).hi == 1):
                self._fixed.append(f"not {array}.is_neg()")
