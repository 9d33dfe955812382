"""`quantized_gemm`: a product with int4 or int8 weights, and the functions that pack and unpack them."""

from typing import Any, NamedTuple

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels._calls import WIDTH, Form, fixed, tile_function
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, one_of, pair, reject, shape_of
from zellige.kernels._macros import like, strided
from zellige.kernels._matmul.dense import ROWS, bias_and_activation
from zellige.templates import quantized
from zellige.templates.grids import launch
from zellige.templates.integers import ceil_div
from zellige.templates.machines import Machine
from zellige.templates.matmul import Band, Factor
from zellige.templates.matvec import Held, choose_held, multiply_held
from zellige.templates.quantized import LEAST_GROUP, PANEL, Weights

_BITS = {"int4": 4, "int8": 8}


class PackedWeight(NamedTuple):
    """A weight of `shape` `(N, K)`. `zellige.templates.quantized` describes the layout."""

    words: torch.Tensor
    scales: torch.Tensor
    shape: tuple[int, int]


def _in_panels(n: int, length: int, dtype: Any) -> Form:
    return Form((ceil_div(n, PANEL), length, PANEL), dtype)


@tile_function(serves="pack_weight")
def pack_words(weight: strided((fixed("height"), WIDTH), MATRIX_FLOATS), fmt: str, group: int) -> Any:
    one_of(fmt, "fmt", _BITS)
    (n, k), bits = weight.shape, _BITS[fmt]
    scale_dtype = T.float16 if weight.dtype == T.float16 else T.bfloat16
    if type(group) is not int or group < 1 or group % LEAST_GROUP or k % group:
        reject("group_size", f"a multiple of {LEAST_GROUP} that divides the {k} columns", group)
    words, scales = like(_in_panels(n, k * bits // 32, T.int32)), like(_in_panels(n, k // group, scale_dtype))
    half, fields, limits = 1 << bits - 1, 16 // bits, torch.finfo(scale_dtype.as_torch())
    least, most = limits.tiny * limits.eps, limits.max / half
    with T.Kernel(k // group, words.shape[0] * PANEL, threads=LEAST_GROUP) as (number, row):
        values = T.alloc_fragment((group,), T.float32)
        low, high, poison = (T.alloc_fragment((1,), T.float32) for _ in range(3))
        T.copy(weight[row, number * group : (number + 1) * group], values)
        T.reduce_min(values, low, dim=0)
        T.reduce_max(values, high, dim=0)
        # Extremes pass over NaN, and this sum does not.
        for i in T.Parallel(group):
            values[i] *= 0.0
        T.reduce_sum(values, poison, dim=0)
        # The weight of the greatest magnitude gets the code -half, which has no opposite.
        size = T.max(high[0], -low[0]) / half
        # A subnormal scale has so few bits that rounding it down would clip the group, or leave zeros.
        size = T.Select(size < limits.tiny, T.ceil(size / least) * least, T.min(size, most))
        scales[row // PANEL, number, row % PANEL] = T.Select(high[0] > -low[0], -size, size) + poison[0]
    with T.Kernel(k // LEAST_GROUP, words.shape[0], threads=64) as (number, panel):
        for word, j in T.Parallel(bits, PANEL):
            row, scale = panel * PANEL + j, T.float32(scales[panel, number * LEAST_GROUP // group, j])
            packed = T.alloc_var(T.int32, 0)
            for field, odd in T.grid(fields, 2):
                inner = number * LEAST_GROUP + 2 * ((word // 4 * fields + field) * 4 + word % 4) + odd
                steps = T.Select(T.abs(scale) > 0, T.round(T.float32(weight[row, inner]) / scale), 0.0)
                packed |= T.int32(T.clamp(steps, -half, half - 1) + half) << field * bits + 16 * odd
            words[panel, number * bits + word, j] = packed
    return words, scales


def pack_weight(weight: torch.Tensor, fmt: str = "int4", group_size: int = 128) -> PackedWeight:
    """A linear layer's weight `(N, K)` in "int4" or "int8". Each group in a row shares a scale."""
    n, k = shape_of(weight, "weight", 2)
    words, scales = pack_words(weight.detach(), fmt, group_size)
    return PackedWeight(words, scales, (n, k))


def _sizes(b: Any, name: str) -> tuple[int, int, int, int]:
    """N, K, the bits of a weight and the size of a group."""
    if not isinstance(b, tuple | list) or len(b) != 3:
        reject(name, "what pack_weight gives", b)
    words, scales, (n, k) = b[0], b[1], pair(b[2], f"{name}_shape")
    length, groups = shape_of(words, f"{name}_words", 3)[1], shape_of(scales, f"{name}_scales", 3)[1]
    dtype_among(scales.dtype, f"{name}_scales", MATRIX_FLOATS)
    if k not in (8 * length, 4 * length) or not k * groups or k % (groups * LEAST_GROUP):
        reject(name, "what pack_weight gives", b)
    return n, k, int(32 * length // k), int(k // groups)


def unpack_weight(packed: PackedWeight) -> torch.Tensor:
    """The float32 weight `(N, K)` that `packed` stands for. This is a reference, in plain PyTorch."""
    (n, k, bits, group), (words, scales, _) = _sizes(packed, "packed"), packed
    inner = torch.arange(k, dtype=torch.int32, device=words.device)
    word, shift = quantized.place(inner // 2, bits)
    codes = words.mT.flatten(0, 1)[:n, word] >> shift + inner % 2 * 16 & (1 << bits) - 1
    return (codes - (1 << bits - 1)) * scales.mT.flatten(0, 1)[:n, inner // group].float()


def _schedule(machine: Machine, m: int, n: int, k: int, in_bytes: int, bits: int, group: int) -> Any:
    held = m == 1 and machine.is_gpu and choose_held(k, in_bytes, bits)
    return held or quantized.choose_quantized(machine, m, n, k, in_bytes, bits, group)


@tile_function()
def quantized_gemm(
    a: torch.Tensor,
    b: PackedWeight,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`activation(a @ b.T + bias)` for activations `(M, K)` and a weight `(N, K)` from `pack_weight`."""
    n, k, bits, group = calls.decided(_sizes, b, "b")
    words, scales, _ = calls.items_of(b, "b_words", "b_scales", "b_shape")
    a = calls.declare(a, strided((ROWS, k), MATRIX_FLOATS))
    dtype_among(out_dtype or a.dtype.as_torch(), "out_dtype", MATRIX_FLOATS)
    words = calls.declare(words, _in_panels(n, k * bits // 32, T.int32))
    scales = calls.declare(scales, _in_panels(n, k // group, MATRIX_FLOATS))
    epilogue = bias_and_activation(calls.declare(bias, Form((n,), MATRIX_FLOATS)), activation)
    right, out = Weights(words, scales, bits, group, a.dtype), like(Form((ROWS, n), out_dtype or a.dtype))
    if calls.launches():
        schedule = calls.scheduled(_schedule, calls.machine(), ROWS, n, k, a.dtype.bytes, bits, group)
        if isinstance(schedule, Held):
            grid = multiply_held(Factor(a, True), right, out, schedule, epilogue, lambda i, _: Band(i, k, ()))
            launch(grid)
        else:
            launch(*quantized.multiply_quantized(a, right, out, schedule, epilogue))
    return out
