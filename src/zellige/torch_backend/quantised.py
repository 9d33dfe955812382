"""Linear layers that own their weights in fp8, int8 or int4, so that no call has to quantise them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

import zellige
from zellige.errors import ArgumentError
from zellige.graph import ops as R
from zellige.graph.aten import conversions
from zellige.graph.aten.conversions import Output, dtype_of, require, reshape, shape_of
from zellige.graph.dims import product
from zellige.graph.nodes import Expr, as_expr
from zellige.graph.types import MATRIX_DTYPES, TensorStructInfo
from zellige.kernels import PackedWeight, pack_weight, quantized_gemm
from zellige.kernels._matmul.quantized import trace_quantized_gemm
from zellige.templates.machines import machine_for
from zellige.templates.quantized import LEAST_GROUP, choose_quantized
from zellige.torch_backend.fp8 import block_side, fp8_linear, quantised_weight, rows_first_seen
from zellige.torch_backend.operators import refuse_lost_gradients

_FORMATS = ("fp8", "int8", "int4")


@torch.library.custom_op("zellige::packed_linear", mutates_args=())
def packed_linear(
    x: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, n: int, k: int
) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    return quantized_gemm(rows, PackedWeight(words, scales, (n, k)), bias).view(*x.shape[:-1], n)


packed_linear.register_fake(lambda x, words, scales, bias, n, k: x.new_empty((*x.shape[:-1], n)))
refuse_lost_gradients(packed_linear)
_gemm = functools.lru_cache(maxsize=None, typed=True)(
    lambda *constants: as_expr(trace_quantized_gemm(*constants))
)


def _convert(target: Output, x: Expr, words: Any, scales: Any, bias: Expr | None, n: int, k: int) -> Expr:
    example, m = target.node.args[0].example, product(shape_of(x)[:-1])
    require(
        all(type(size) is int for each in (words, scales) for size in shape_of(each)), "its weight may grow"
    )
    require(shape_of(x)[-1:] == (k,) and target.dtype in MATRIX_DTYPES, "its input does not fit its weight")
    require(bias is None or dtype_of(bias) == target.dtype, "its bias has another dtype")
    dtype, layout = example.dtype, (32 * words.struct_info.dims[1] // k, k // scales.struct_info.dims[1])
    machine = machine_for(zellige.default_target(example.device.type), example.device.index or 0)
    tiles = choose_quantized(machine, rows_first_seen(example), n, k, dtype.itemsize, *layout)
    kernel = _gemm(
        tiles, dtype, n, k, *layout, target.node.args[2].example.dtype, None if bias is None else dtype
    )
    operands = (
        reshape(x, (m, k)),
        words,
        scales,
        conversions.filled((n,), 0, target.dtype) if bias is None else bias,
    )
    return R.call_tir(kernel, operands, TensorStructInfo((m, n), target.dtype))


conversions.CONVERTERS[torch.ops.zellige.packed_linear.default] = _convert


class QuantisedLinear(nn.Module):
    """It has no `weight`, since a write to one could not reach `values` and `scales`."""

    values: torch.Tensor
    scales: torch.Tensor

    def __init__(self, layer: nn.Linear, format: str, side: int) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.format, self.side = format, side
        for name, part in self._parts(layer.weight).items():
            self.register_buffer(name, part)
        self.register_parameter("bias", layer.bias)
        self.train(layer.training)

    def _parts(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.format == "fp8":
            parts = quantised_weight(weight, False, self.side)
        else:
            parts = pack_weight(weight.contiguous(), self.format, self.side)
        return {"values": parts[0], "scales": parts[1]}

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.format == "fp8":
            return fp8_linear(input, self.values, self.scales, self.bias, self.side)
        return packed_linear(input, self.values, self.scales, self.bias, self.out_features, self.in_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, format={self.format}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise ArgumentError("a quantised layer has no weight to set", hint="use load_state_dict")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        """`half()` and its like convert only floats, so the buffers pass through as bytes."""
        dtypes = {name: getattr(self, name).dtype for name in self._buffers}
        self._buffers.update({name: getattr(self, name).view(torch.uint8) for name in dtypes})
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers.update({name: getattr(self, name).view(dtype) for name, dtype in dtypes.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (weight := state_dict.pop(f"{prefix}weight", None)) is not None:
            parts = self._parts(weight.to(self.values.device))
            state_dict.update({prefix + name: part for name, part in parts.items()})
        super()._load_from_state_dict(state_dict, prefix, *rest)


def quantise(
    model: nn.Module, format: str = "fp8", *, skip: Iterable[str] = (), group_size: int = 128
) -> nn.Module:
    """Replace the `nn.Linear` layers of `model` by ones that hold only quantised weights, and return it.

    `skip` names layers to leave alone, as `model.named_modules()` does. So are those with hooks, and
    those whose input width is no multiple of 32. If `model` is itself a layer, the result is a new one.
    In "int8" and "int4", `group_size` weights share a scale, or as many as divide that and a layer's width.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if format not in _FORMATS:
        raise ArgumentError(f"expected a format among {_FORMATS}, got {format!r}")
    if type(group_size) is not int or group_size < 1 or group_size % LEAST_GROUP:
        raise ArgumentError(f"group_size: expected a multiple of {LEAST_GROUP}, got {group_size!r}")
    layers = dict(model.named_modules(remove_duplicate=False))
    skipped = [skip] if isinstance(skip, str) else list(skip)
    if unknown := [name for name in skipped if name not in layers]:
        raise ArgumentError(f"skip: the model has no layer {unknown[0]!r}")
    converted: dict[int, nn.Module] = {}
    for name in list(layers):
        layer = layers.pop(name)  # So that each weight is freed as soon as it is converted.
        if (
            type(layer) is not nn.Linear
            or name in skipped
            or layer._forward_hooks
            or layer._forward_pre_hooks
        ):
            continue
        if side := block_side(layer.weight.shape, layer.weight.dtype):
            if id(layer) not in converted:
                side = side if format == "fp8" else math.gcd(group_size, layer.in_features)
                converted[id(layer)] = QuantisedLinear(layer, format, side)
            if not name:
                return converted[id(layer)]
            model.set_submodule(name, converted[id(layer)])
    return model
