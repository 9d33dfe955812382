"""Tile kernels as torch operators. The schema, the fake form and the gradient follow from the kernel."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._library.autograd import make_autograd_impl
from torch.autograd import forward_ad

import zellige
from zellige.entry.jit import JITFunction, runtime_names
from zellige.entry.kernel import JITKernel, is_prim_func, signature_of
from zellige.errors import ArgumentError, UnsupportedError, ZelligeError, calling_line
from zellige.graph.aten.program import Node, Program, usual_size, values_in
from zellige.ir import Buffer, Var
from zellige.runtime.arrays import HOST, ArrayView, dense_strides
from zellige.runtime.autograd import is_differentiated, run_unseen
from zellige.runtime.signature import Signature, is_dense, is_packed

_TILE_OPERATORS: set[str] = set()
"""The names of the operators that `custom_op` made."""


class KernelCall:
    """A node's function that launches tile kernels itself, and only reads its arguments."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self.__name__ = function, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def runs_tile_kernels(node: Node) -> bool:
    is_ours = node.name in _TILE_OPERATORS or node.name.startswith("zellige::")
    return is_ours or isinstance(node.op, KernelCall)


def only_reads(node: Node) -> bool:
    """Whether it is one of our own calls, whose schemas follow from their kernels, and writes nothing."""
    is_pure = isinstance(node.op, torch._ops.OpOverload) and not node.op._schema.is_mutable
    return isinstance(node.op, KernelCall) or (is_pure and runs_tile_kernels(node))


def write_in_place(program: Program) -> None:
    """AOTAutograd gives our operators copies to write. What nothing else reads needs no copy."""
    from torch._higher_order_ops.auto_functionalize import (
        auto_functionalized_v2,
        auto_functionalized_v2_dense,
    )

    uses = Counter(values_in([program.outputs, *(node.operands for node in program.nodes)]))
    for node in program.nodes:
        if node.op is auto_functionalized_v2 and getattr(op := node.args[0], "namespace", "") == "zellige":
            bases = node.kwargs["_all_bases"]
            makers = [base.producer if base and uses[base] == 1 else None for base in bases]
            shared = tuple(n for n, each in enumerate(makers) if not each or each.is_view or each.may_write)
            node.op, node.args = KernelCall(auto_functionalized_v2_dense, op.name()), (op, shared)
            for maker in makers:
                if maker and "empty" in maker.name:  # A graph would fill it.
                    maker.op = KernelCall(maker.op, maker.name)


def as_kernel(kernel: Any) -> JITKernel:
    """A program that does not say which parameters it returns returns those that it only writes."""
    if isinstance(kernel, JITKernel):
        return kernel
    if not is_prim_func(kernel):
        raise ArgumentError(f"expected a kernel or a T.prim_func, got {type(kernel).__name__}")
    signature = Signature(kernel.func, kernel.outputs)
    results = [p for p, param in enumerate(kernel.params) if param in signature.written - signature.read]
    return zellige.compile(kernel, None if kernel.outputs else results)


class _Source:
    """Where an operator's kernels come from. An eager function has one for each set of static sizes."""

    def __init__(self, kernel: Any, example: Sequence[Any] | None) -> None:
        is_eager = isinstance(kernel, JITFunction) and runtime_names(kernel) is not None
        self._eager: JITFunction | None = kernel if is_eager else None
        if self._eager is None:
            self._first = as_kernel(kernel)
        else:
            try:
                self._first = self._eager.compile(**self._named(example or ()))
            except ZelligeError as error:
                error.hint = error.hint if example else "pass example=(...), the arguments of one call"
                raise
        self.signature = signature_of(self._first)

    def _named(self, args: Sequence[Any]) -> dict[str, Any]:
        assert self._eager is not None
        return dict(zip(runtime_names(self._eager) or (), args, strict=False))

    def run(self, *args: Any) -> Any:
        inputs, written = self.signature.inputs, self.signature.written
        given = [
            arg.contiguous() if isinstance(param, Buffer) and is_dense(param) else arg
            for param, arg in zip(inputs, args, strict=True)
        ]
        result = self._first(*given) if self._eager is None else self._eager(**self._named(given))
        for param, arg, copy in zip(inputs, args, given, strict=True):
            if copy is not arg and param in written:
                arg.copy_(copy)
        return result

    def fake(self, *args: Any) -> Any:
        signature = self.signature
        if self._eager is not None:
            signature = signature_of(self._eager.compile(**self._named(self._stand_ins(args))))
        given = dict(zip(signature.inputs, args, strict=True))
        values = {param: arg for param, arg in given.items() if isinstance(param, Var)}
        for buffer in signature.tensors:
            if given[buffer].dim() != len(buffer.shape):
                raise ArgumentError(
                    f"argument {buffer.name!r}: expected rank {len(buffer.shape)}, got {given[buffer].dim()}"
                )
        for var, slot, factor, offset in signature.bindings(signature.tensors):
            tensor = given[slot.buffer]
            seen = (tensor.stride() if slot.is_stride else tensor.shape)[slot.axis] * slot.scale
            values[var] = (seen - signature.evaluator(offset)(values)) // signature.evaluator(factor)(values)
        results, device = [], given[signature.tensors[0]].device
        for buffer in signature.outputs:
            shape = [signature.evaluator(extent)(values) for extent in buffer.shape]
            strides = [signature.evaluator(stride)(values) for stride in buffer.strides]
            if is_packed(buffer):
                shape, strides = [*shape[:-1], (shape[-1] + 1) // 2], [*(s // 2 for s in strides[:-1]), 1]
            results.append(torch.empty_strided(shape, strides, dtype=buffer.dtype.as_torch(), device=device))
        return tuple(results) if results[1:] else next(iter(results), None)

    def _stand_ins(self, args: Sequence[Any]) -> list[Any]:
        """Arguments to trace with. Only the sizes that the program holds as constants are specialised."""

        def stand_in(param: Buffer | Var, arg: Any) -> Any:
            if not isinstance(param, Buffer) or arg.dim() != len(param.shape):
                return arg if not isinstance(arg, torch.SymInt) else 1
            extents = zip(param.shape, arg.shape, strict=True)
            shape = [usual_size(size) if extent.vars else int(size) for extent, size in extents]
            sizes, dtype = tuple(size or 1 for size in shape), str(arg.dtype).removeprefix("torch.")
            return ArrayView(0, dtype, sizes, dense_strides(sizes), HOST, True, True, None)

        return list(map(stand_in, self.signature.inputs, args))


def _schema(signature: Signature) -> str:
    def declare(position: int, param: Buffer | Var) -> str:
        name = param.name if re.fullmatch(r"[A-Za-z]\w*", param.name, re.ASCII) else f"_{position}"
        if isinstance(param, Buffer):
            return f"Tensor{f'(a{position}!)' * (param in signature.written)} {name}"
        kind = "float" if param.dtype.is_float else "bool" if param.dtype.kind == "bool" else "SymInt"
        return f"{kind} {name}"

    results = ", ".join(["Tensor"] * len(signature.outputs))
    params = ", ".join(declare(position, param) for position, param in enumerate(signature.inputs))
    return f"({params}) -> {results if len(signature.outputs) == 1 else f'({results})'}"


def _register_backward(operator: Any, name: str, signature: Signature, backward: Any, results: int) -> None:
    """`backward` takes that many results after the inputs."""
    is_tensor = [isinstance(param, Buffer) for param in signature.inputs] + [True] * results
    has_gradient = [isinstance(param, Buffer) and param.dtype.is_float for param in signature.inputs]

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        inputs += (output if isinstance(output, tuple) else (output,))[:results]
        ctx.save_for_backward(*(arg for arg, kept in zip(inputs, is_tensor, strict=True) if kept))
        ctx.scalars = [arg for arg, kept in zip(inputs, is_tensor, strict=True) if not kept]

    def differentiate(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        tensors, scalars = iter(ctx.saved_tensors), iter(ctx.scalars)
        wanted = [grad for grad, out in zip(incoming, signature.outputs, strict=True) if out.dtype.is_float]
        result = backward(*(next(tensors if kept else scalars) for kept in is_tensor), *wanted)
        gradients = list(result) if isinstance(result, tuple | list) else [result]
        if len(gradients) != sum(has_gradient):
            raise ArgumentError(
                f"the backward of {name} returned {len(gradients)} gradients: "
                f"expected {sum(has_gradient)}, one for each floating-point input"
            )
        return tuple(gradients.pop(0) if wants else None for wants in has_gradient)

    operator.register_autograd(differentiate, setup_context=remember)


def refuse_lost_gradients(operator: Any, written: Sequence[int] = ()) -> None:
    """Torch's own handling of a custom operator drops tangents, and gradients through what it writes."""
    name, usual = operator._qualname, make_autograd_impl(operator._opoverload, operator)

    def differentiate(keyset: Any, *args: Any) -> Any:
        tensors = (arg for arg in args if isinstance(arg, torch.Tensor))
        if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x)[1] is not None for x in tensors):
            raise UnsupportedError(
                f"{name} has no forward-mode derivative",
                calling_line(),
                hint="call it from a torch.autograd.Function that has a jvp, or use backward mode",
            )
        if written and is_differentiated(args):
            hint = "return the result and give a backward, or detach the arguments"
            return run_unseen(name, lambda: usual(keyset, *args), args, [args[p] for p in written], hint)
        return usual(keyset, *args)

    for key in ("AutogradCPU", "AutogradCUDA"):
        operator._lib.impl(operator._name, differentiate, key, with_keyset=True)


class _WithFloatScalars(torch.library.CustomOpDef):
    """Torch turns a tensor that stands for a scalar into its number, ahead of autograd."""

    floats: list[tuple[int, str]]

    def __call__(self, *args: Any, **named: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            for place, name in self.floats:
                if is_differentiated(args[place : place + 1] or [named.get(name)]):
                    raise UnsupportedError(
                        f"{self._qualname} has no gradient for its scalar {name!r}",
                        calling_line(),
                        hint="declare it as a tensor of one element, or detach it",
                    )
        return self._opoverload(*args, **named)


def custom_op(
    name: str,
    kernel: Any,
    backward: Any = None,
    *,
    example: Sequence[Any] | None = None,
    keeps_results: bool = False,
) -> Any:
    """Register `kernel` as the torch operator `name`, such as "mylib::rms_norm", and return it.

    `backward` is a kernel or a function. It takes the inputs, with `keeps_results` the results, and then
    the gradient of each floating-point result. It returns that of each floating-point input. `example`, the
    arguments of one call, is needed under `@zellige.jit` if sizes or dtypes come from tensors.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*::[A-Za-z_]\w*", name, re.ASCII):
        raise ArgumentError(f"an operator's name has the form 'library::operator', got {name!r}")
    source = _Source(kernel, example)
    signature = source.signature
    if not signature.tensors:
        raise ArgumentError(
            f"{name} needs a tensor among its inputs, to decide its device", signature.func.span
        )
    mutated = [p for p, param in enumerate(signature.inputs) if param in signature.written]
    if mutated and backward is not None:
        raise ArgumentError(
            f"{name} writes its input {signature.inputs[mutated[0]].name!r}, so it can have no backward",
            signature.func.span,
            hint="return the result: name it in out_idx, or make it with T.empty",
        )
    schema = _schema(signature)
    arguments = torch._C.parse_schema(name + schema).arguments
    operator = torch.library.custom_op(
        name, source.run, mutates_args=[arguments[p].name for p in mutated], schema=schema
    )
    if floats := [(place, each.name) for place, each in enumerate(arguments) if str(each.type) == "float"]:
        operator.__class__ = _WithFloatScalars
        vars(operator).update(floats=floats)
    operator.register_fake(source.fake)
    refuse_lost_gradients(operator, mutated)
    _TILE_OPERATORS.add(name)
    if isinstance(backward, JITKernel | JITFunction) or is_prim_func(backward):
        if example is not None:
            results = source.fake(*example)
            results = results if isinstance(results, tuple) else (results,)
            example = *example, *results * keeps_results, *filter(torch.is_floating_point, results)
        backward = custom_op(f"{name}_backward", backward, example=example)
    if backward is not None:
        _register_backward(operator, name, signature, backward, len(signature.outputs) * keeps_results)
    return operator
