"""The `options` of `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from zellige.entry.kernel import is_prim_func
from zellige.errors import ArgumentError
from zellige.graph.aten.program import Node, Program
from zellige.graph.nodes import Function
from zellige.graph.rewrite.rules import PatternMatchingRewriter
from zellige.torch_backend.operators import KernelCall, as_kernel


@dataclass(frozen=True)
class Settings:
    rules: tuple[Callable[[Function], Function], ...] = ()
    kernels: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    fp8: bool = False
    cuda_graphs: bool = True

    @staticmethod
    def parse(options: Mapping[str, Any] | None) -> Settings:
        given, names = dict(options or {}), [each.name for each in fields(Settings)]
        if unknown := [name for name in given if name not in names]:
            raise ArgumentError(
                f"the backend 'zellige' has no option {unknown[0]!r}", hint=f"it has {', '.join(names)}"
            )
        for name in ("fp8", "cuda_graphs"):
            if not isinstance(given.get(name, False), bool):
                raise ArgumentError(f"option {name!r}: expected True or False, got {given[name]!r}")
        rules, kernels = given.pop("rules", ()), given.pop("kernels", {})
        if not isinstance(kernels, Mapping):
            raise ArgumentError(
                f"option 'kernels': expected a dict from operators to kernels, got {kernels!r}"
            )
        return Settings(
            tuple(map(_rule, rules if isinstance(rules, list | tuple) else [rules])),
            {op: _kernel(op, kernel) for op, kernel in kernels.items()},
            **given,
        )

    def rewrite(self, function: Function) -> Function:
        for rule in self.rules:
            rewritten = rule(function)
            if not isinstance(rewritten, Function) or rewritten.struct_info != function.struct_info:
                raise ArgumentError(
                    f"option 'rules': {rule!r} must return a function of the type that it was given"
                )
            function = rewritten
        return function

    def substitute_kernels(self, program: Program) -> None:
        for node in program.nodes:
            kernel = self.kernels.get(node.op) or self.kernels.get(getattr(node.op, "overloadpacket", None))
            if kernel is not None:
                _substitute(node, kernel)


def _rule(given: Any) -> Callable[[Function], Function]:
    if isinstance(given, tuple) and len(given) == 2:
        return PatternMatchingRewriter.from_pattern(*given)
    if not callable(given) or hasattr(given, "extract_matched_expr"):
        raise ArgumentError(
            "option 'rules': expected a rewriter, a (pattern, callback) pair or a pass, "
            f"got {type(given).__name__}",
            hint="a pair goes inside the list: [(pattern, callback)]",
        )
    return given


def _kernel(op: Any, kernel: Any) -> Callable[..., Any]:
    if not isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise ArgumentError(f"option 'kernels': expected an operator such as torch.ops.aten.silu, got {op!r}")
    if not callable(kernel):
        raise ArgumentError(f"option 'kernels': expected a kernel for {op}, got {type(kernel).__name__}")
    return as_kernel(kernel) if is_prim_func(kernel) else kernel


def _substitute(node: Node, kernel: Callable[..., Any]) -> None:
    """Make `node` call the user's kernel with dense tensors, and lay its results out as torch's would be."""
    if node.is_view or node.op._schema.is_mutable or (node.may_write and not node.is_foreign):
        raise ArgumentError(
            f"option 'kernels': no kernel can stand for {node.op}, a view or a write in place"
        )
    name = node.name

    def call(layouts: list[Any], *args: Any, **kwargs: Any) -> Any:
        result = kernel(*(x.contiguous() if isinstance(x, torch.Tensor) else x for x in args), **kwargs)
        found = list(result) if isinstance(result, tuple | list) else [result]
        types = [(list(getattr(x, "shape", ())), getattr(x, "dtype", None)) for x in found]
        if types != (expected := [(shape, dtype) for shape, _, dtype in layouts]):
            raise ArgumentError(f"the kernel for {name} returned {types}: expected {expected}")
        found = [
            x if list(x.stride()) == strides else x.new_empty_strided(shape, strides).copy_(x)
            for x, (shape, strides, _) in zip(found, layouts, strict=True)
        ]
        return found if isinstance(result, tuple | list) else found[0]

    examples = [value.example for value in node.results]
    node.args = [(list(x.shape), list(x.stride()), x.dtype) for x in examples], *node.args
    node.op = KernelCall(call, name)
