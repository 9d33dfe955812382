"""The option `fp8`: linear layers on the block-scaled e4m3 GEMM.

A weight has a scale for each square block, and activations one for each row of as many channels. The
activations are quantised by graph operators, which fuse with whatever produces them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Sequence
from typing import Any

import torch

import zellige
from zellige import dtypes
from zellige.graph import ops as R
from zellige.graph.aten import conversions
from zellige.graph.aten.conversions import Output, cast, dtype_of, require, reshape, shape_of
from zellige.graph.aten.program import Node, Program, Value, aten, usual_size
from zellige.graph.dims import product
from zellige.graph.nodes import Expr, as_expr
from zellige.graph.types import TensorStructInfo
from zellige.kernels import fp8_gemm, quant
from zellige.kernels._calls import traced
from zellige.kernels._matmul.scaled import choose_scaled
from zellige.templates.machines import machine_for
from zellige.torch_backend.operators import KernelCall, refuse_lost_gradients

_BLOCK_SIDES = (128, 64, 32)
_LEAST_PEAK = 1e-4
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def block_side(shape: Sequence[Any], dtype: torch.dtype) -> int:
    """The side of the blocks for an (outputs, inputs) weight, or 0 if it cannot be quantised."""
    fits = len(shape) == 2 and dtype in _FLOATS and all(type(size) is int and size for size in shape)
    return next((side for side in _BLOCK_SIDES if fits and shape[1] % side == 0), 0)


def _castable(x: torch.Tensor) -> torch.Tensor:
    """The library's casts take no float16."""
    return (x.float() if x.dtype == torch.float16 else x).contiguous()


def quantised_weight(weight: torch.Tensor, is_transposed: bool, side: int) -> Any:
    """The data and scales. Nothing is kept: torch sees only some of the ways in which a weight changes."""
    matrix = weight.detach().T if is_transposed else weight.detach()
    return quant.per_block_cast(_castable(matrix), "e4m3", (side, side))


@torch.library.custom_op("zellige::fp8_linear", mutates_args=())
def fp8_linear(
    x: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, side: int
) -> torch.Tensor:
    rows = quant.per_token_cast(_castable(x.reshape(-1, x.shape[-1])), "e4m3", side)
    result = fp8_gemm(rows, (data, scales), bias, None, (1, side), (side, side), x.dtype)
    return result.view(*x.shape[:-1], data.shape[0])


fp8_linear.register_fake(lambda x, data, scales, bias, side: x.new_empty((*x.shape[:-1], data.shape[0])))
refuse_lost_gradients(fp8_linear)
_QUANTISE, _LINEAR = KernelCall(quantised_weight, "quantised_weight"), torch.ops.zellige.fp8_linear.default


@functools.cache
def _gemm(tiles: Any, n: int, k: int, side: int, has_bias: bool, dtype: torch.dtype) -> Expr:
    blank = functools.partial(torch.empty, device="meta")
    # This stands for either factor, since only the weight's sizes and the scales' layout are compiled in.
    x = blank(n, k, dtype=torch.float8_e4m3fn), blank(2, 2, dtype=torch.float32)
    bias = blank(n, dtype=dtype) if has_bias else None
    return as_expr(traced(fp8_gemm, x, x, bias, None, (1, side), (side, side), dtype, schedule=tiles))


def _convert(target: Output, x: Expr, data: Expr, scales: Expr, bias: Expr | None, side: int) -> Expr:
    (n, k), m, example = shape_of(data), product(shape_of(x)[:-1]), target.node.args[0].example
    require(shape_of(x)[-1:] == (k,) and example.dtype in _FLOATS, "its input does not fit its weight")
    require(bias is None or dtype_of(bias) == target.dtype, "its bias has another dtype")
    highest = dtypes.float8_e4m3fn.highest
    groups = cast(reshape(x, (m, k // side, side)), "float32")
    peak = R.maximum(R.max(R.abs(groups), -1, True), cast(_LEAST_PEAK, "float32"))
    scale = peak / cast(highest, "float32")
    narrow = cast(R.clip(groups / scale, -highest, highest), "float8_e4m3fn")
    machine = machine_for(zellige.default_target(example.device.type), example.device.index or 0)
    rows = math.prod(usual_size(size) or 1 for size in example.shape[:-1])  # The tiles are right for any.
    tiles = choose_scaled(machine, rows, n, k, example.dtype.itemsize, side)
    operands = [reshape(narrow, (m, k)), reshape(scale, (m, k // side)), data, scales]
    operands += [] if bias is None else [bias]
    kernel = _gemm(tiles, n, k, side, bias is not None, example.dtype)
    return R.call_tir(kernel, operands, TensorStructInfo((m, n), target.dtype))


conversions.CONVERTERS[_LINEAR] = _convert


def _linear_parts(node: Node) -> tuple[Value, Value, bool, Value | None] | None:
    """The input, the weight, whether it is stored as (inputs, outputs), and the bias."""
    x: Any
    weight: Any
    if node.kwargs:
        return None
    if node.op is aten.linear.default:
        x, weight, bias = (*node.args, None)[:3]
        return x, weight, False, bias
    if node.op not in (aten.mm.default, aten.addmm.default):
        return None
    bias, x, weight = (None, *node.args)[-3:]
    if weight.producer is not None and weight.producer.op is aten.t.default:
        return x, weight.producer.args[0], False, bias
    return x, weight, True, bias


def quantise_linear_layers(program: Program, parameters: Container[Value]) -> None:
    """Replace each product with a parameter whose input width is a multiple of a block's side."""
    nodes = []
    for node in program.nodes:
        if (parts := _linear_parts(node)) and parts[1] in parameters:
            x, weight, is_transposed, bias = parts
            like = weight.example
            shape = like.shape[::-1] if is_transposed else like.shape
            side = block_side(shape, like.dtype)
            if side and (bias is None or bias.example.shape == shape[:1]):
                with like.fake_mode:
                    data = like.new_empty(shape, dtype=torch.float8_e4m3fn)
                    scales = like.new_empty([-(-size // side) for size in shape], dtype=torch.float32)
                nodes.append(Node(_QUANTISE, (weight, is_transposed, side), {}).produce([data, scales]))
                node.op, node.args = _LINEAR, (x, *nodes[-1].result, bias, side)
        nodes.append(node)
    program.nodes = nodes
