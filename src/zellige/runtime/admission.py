"""The start of a generated launcher: cheap tests that admit a usual call, and bind its symbols.

They may turn away a valid call, which `Signature.check` then decides. They never admit an invalid one.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from zellige import dtypes
from zellige.ir import Buffer, Var
from zellige.runtime import arrays
from zellige.runtime.host_code import HostCode, as_tuple
from zellige.runtime.signature import Signature, Slot, Views, is_dense

if TYPE_CHECKING:
    from zellige.runtime.tensor_kinds import Guards


class Admission:
    """Writes the lines that unpack `args`, for calls like the one with the valid arrays `examples`.

    Every other tensor must be None. The arrays are torch's if there are `guards`, and else NumPy's.
    """

    def __init__(self, code: HostCode, signature: Signature, examples: Views, guards: Guards | None) -> None:
        self._code, self._signature, self._examples, self._guards = code, signature, examples, guards
        self._local = {param: f"a{position}" for position, param in enumerate(signature.inputs)}
        self._local |= {var: code.name(var) for var in signature.scalars}
        self._plan = signature.bindings(list(examples))
        self._tests: list[str] = []

    def condition(self) -> str:
        """Write the lines, and return the condition for going on."""
        code, signature, local = self._code, self._signature, self._local
        code.line(f"{as_tuple(list(local.values()))} = args")
        if self._guards:
            self._test_kinds(self._guards)
        self._tests += [f"{local[b]} is None" for b in signature.tensors if b not in self._examples]
        self._tests += map(self._test_scalar, signature.scalars)
        for buffer in self._examples:
            (self._test_tensor if self._guards else self._test_ndarray)(buffer, local[buffer])
            self._test_layout(buffer, local[buffer])
        self._bind_symbols()
        return " and ".join(self._tests)

    def versioned(self) -> list[str]:
        """The locals that hold torch tensors whose versions a launch must raise."""
        written = [b for b in self._examples if b in self._signature.written and self._guards]
        return [self._local[buffer] for buffer in written]

    def _test_kinds(self, guards: Guards) -> None:
        import torch

        code, names = self._code, [self._local[buffer] for buffer in self._examples]
        tensors = ", ".join(names)
        quick = " and ".join(f"{code.refer(g)}({name})" for g, name in zip(guards.apart, names, strict=True))
        owners: list[Any] = [view.owner for view in self._examples.values()]
        if 1 < len(owners) == len(set(map(id, owners))):
            quick = f"({code.refer(guards.together)}({tensors}) or {quick})"
        if any(tensor.requires_grad for tensor in owners) and not torch.is_inference_mode_enabled():
            quick += f" and not {code.refer(torch.is_grad_enabled)}()"
        self._tests.append(f"({quick} or {code.refer(guards.admits)}({tensors}))")
        # The guards overlook torch's own modes, such as make_fx's, and no key marks a tensor with a tangent.
        self._tests.append(f"not {code.refer(torch._C._len_torch_dispatch_stack)}()")
        self._tests.append(f"{code.refer(torch.autograd.forward_ad)}._current_level < 0")

    def _observed(self, slot: Slot) -> str:
        text = f"{self._local[slot.buffer]}_{'stride' if slot.is_stride else 'extent'}{slot.axis}"
        return text if slot.scale == 1 else f"{text} * {slot.scale}"

    def _test_layout(self, buffer: Buffer, array: str) -> None:
        code, slots = self._code, self._signature.slots[buffer]
        extents, strides = slots[: len(buffer.shape)], slots[len(buffer.shape) :]
        if is_dense(buffer) and not any(b.slot in strides for b in self._plan):
            if not self._guards:
                self._tests.append(f"{array}.flags.c_contiguous")
            elif not all(slot.is_fixed for slot in strides):
                self._tests.append(f"{array}.is_contiguous()")
            slots = extents
            if self._guards and sum(not slot.is_fixed for slot in slots) < 2:
                # A nested tensor aborts the process in a guard. Reading its shape or strides raises first.
                self._tests.insert(0, f"not {array}.is_nested")
            if not self._guards and all(slot.is_fixed for slot in slots):
                self._tests.append(f"{array}.shape == {tuple(slot.expr.lo for slot in slots)}")
                return
        else:
            if not self._guards:
                self._tests.insert(0, "False")  # NumPy counts strides in bytes; the full check converts them.
            names = as_tuple([f"{array}_stride{slot.axis}" for slot in strides])
            code.line(f"{names} = {array}.{'stride()' if self._guards else 'strides'}")
            if buffer in self._signature.written and not all(slot.is_fixed for slot in slots):
                self._test_distinct_elements(buffer, array, extents)
        self._read_extents(array, extents)
        known = {*self._signature.scalars, *(binding.var for binding in self._plan)}
        settled = {binding.slot for binding in self._plan if binding.slot.expr is binding.var}
        for slot in slots:
            if slot not in settled and slot.expr.vars <= known and not (self._guards and slot.is_fixed):
                test = f"{self._observed(slot)} == {code.expr(slot.expr)}"
                is_one = f"{self._extent(array, extents[slot.axis])} == 1"
                self._tests.append(f"({test} or {is_one})" if slot.is_stride else test)

    def _extent(self, array: str, slot: Slot) -> str:
        return str(slot.expr.lo) if self._guards and slot.is_fixed else f"{array}_extent{slot.axis}"

    def _read_extents(self, array: str, extents: list[Slot]) -> None:
        unknown = [slot for slot in extents if not (self._guards and slot.is_fixed)]
        others = math.prod(slot.expr.lo for slot in extents if slot.is_fixed)
        if self._guards and len(unknown) == 1 and others:
            # It takes half the time of making a torch.Size.
            quotient = f" // {others}" if others > 1 else ""
            self._code.line(f"{self._extent(array, *unknown)} = {array}.numel(){quotient}")
        elif unknown or not self._guards:
            self._code.line(f"{as_tuple([f'{array}_extent{slot.axis}' for slot in extents])} = {array}.shape")

    def _test_distinct_elements(self, buffer: Buffer, array: str, extents: list[Slot]) -> None:
        """Usually each axis steps over all that the faster ones span, in the example's order."""
        steps, tests, span = self._examples[buffer].strides, [], "1"
        for slot in sorted(reversed(extents), key=lambda slot: steps[slot.axis]):
            extent, stride = self._extent(array, slot), f"{array}_stride{slot.axis}"
            if extent != "1":
                if span != "1" or buffer.strides[slot.axis].lo < 1:
                    tests.append(f"{stride} >= {span}")
                span = f"{stride} * {extent}"
        if tests:
            exact = f"not {self._code.refer(arrays.overlaps_itself)}({array}.shape, {array}.stride())"
            self._tests.append(f"({' and '.join(tests)} or {exact})")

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
        self._tests.append(f"type({array}) is {code.refer(np.ndarray)}")
        self._tests.append(f"{array}.dtype == {code.refer(arrays.numpy_storage(buffer.dtype))}")
        if buffer in self._signature.written:
            self._tests.append(f"{array}.flags.writeable")
        if buffer in self._signature.touched:
            self._tests.append(f"not ({address} := {array}.ctypes.data) % {buffer.dtype.bytes}")

    def _test_tensor(self, buffer: Buffer, array: str) -> None:
        if buffer in self._signature.touched:
            # A tensor whose storage was freed, as FSDP does, has a null address.
            self._tests.append(f"({self._code.name(buffer)} := {array}.data_ptr())")
            if buffer.dtype.bytes > 1:
                self._tests.append(f"not {self._code.name(buffer)} % {buffer.dtype.bytes}")
