"""`quantized_gemm`: a product with int4 or int8 weights, and the functions that pack and unpack them."""

from typing import Any, NamedTuple

import torch

import zellige.language as T
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, not_empty, one_of, pair, reject, shape_of
from zellige.kernels._dispatch import compiled, empty, only_allocates, operator, program
from zellige.kernels._macros import strided
from zellige.kernels._matmul.dense import bias_and_activation, check_epilogue
from zellige.templates.grids import launch
from zellige.templates.integers import ceil_div
from zellige.templates.machines import machine_of
from zellige.templates.matmul import Band, Factor
from zellige.templates.matmul_schedules import Schedule
from zellige.templates.matvec import Held, choose_held, multiply_held
from zellige.templates.quantized import (
    LEAST_GROUP,
    PANEL,
    Weights,
    choose_quantized,
    multiply_quantized,
    place,
)

_BITS = {"int4": 4, "int8": 8}


class PackedWeight(NamedTuple):
    """A weight of `shape` `(N, K)`. `zellige.templates.quantized` describes the layout."""

    words: torch.Tensor
    scales: torch.Tensor
    shape: tuple[int, int]


def _in_panels(n: int, length: int) -> tuple[int, int, int]:
    return ceil_div(n, PANEL), length, PANEL


@program
def _pack_program(tiler: object, dtype: Any, scale_dtype: Any, n: int, k: int, bits: int, group: int) -> Any:
    half, fields, limits = 1 << bits - 1, 16 // bits, torch.finfo(scale_dtype)
    least, most = limits.tiny * limits.eps, limits.max / half

    @T.prim_func
    def pack_weight(
        weight: strided("weight", (n, k), T.dtype(dtype)),
        words: T.Tensor(_in_panels(n, k * bits // 32), T.int32),
        scales: T.Tensor(_in_panels(n, k // group), T.dtype(scale_dtype)),
    ) -> None:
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

    return pack_weight


@operator(serves="pack_weight")
def pack_words(weight: torch.Tensor, fmt: str, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    n, k = weight.shape
    not_empty("weight", n, k)
    dtype_among(weight.dtype, "weight", MATRIX_FLOATS)
    one_of(fmt, "fmt", _BITS)
    if type(group_size) is not int or group_size < 1 or group_size % LEAST_GROUP or k % group_size:
        reject("group_size", f"a multiple of {LEAST_GROUP} that divides the {k} columns", group_size)
    scale_dtype = torch.float16 if weight.dtype == torch.float16 else torch.bfloat16
    words = empty(weight, _in_panels(n, k * _BITS[fmt] // 32), torch.int32)
    scales = empty(weight, _in_panels(n, k // group_size), scale_dtype)
    _pack_program(weight, weight.dtype, scale_dtype, n, k, _BITS[fmt], group_size)(weight, words, scales)
    return words, scales


def pack_weight(weight: torch.Tensor, fmt: str = "int4", group_size: int = 128) -> PackedWeight:
    """A linear layer's weight `(N, K)` in "int4" or "int8". Each group in a row shares a scale."""
    n, k = shape_of(weight, "weight", 2)
    words, scales = pack_words(weight.detach(), fmt, group_size)
    return PackedWeight(words, scales, (n, k))


def _open(b: Any, name: str) -> tuple[torch.Tensor, torch.Tensor, int, int, int, int]:
    """The words, the scales, N, K, the bits of a weight and the size of a group."""
    if not isinstance(b, tuple | list) or len(b) != 3:
        reject(name, "what pack_weight gives", b)
    words, scales, (n, k) = b[0], b[1], pair(b[2], f"{name}_shape")
    length, groups = shape_of(words, f"{name}_words", 3)[1], shape_of(scales, f"{name}_scales", 3)[1]
    dtype_among(scales.dtype, f"{name}_scales", MATRIX_FLOATS)
    if k not in (8 * length, 4 * length) or not k * groups or k % (groups * LEAST_GROUP):
        reject(name, "what pack_weight gives", b)
    return words, scales, n, k, 32 * length // k, k // groups


def unpack_weight(packed: PackedWeight) -> torch.Tensor:
    """The float32 weight `(N, K)` that `packed` stands for. This is a reference, in plain PyTorch."""
    words, scales, n, k, bits, group = _open(packed, "packed")
    inner = torch.arange(k, dtype=torch.int32, device=words.device)
    word, shift = place(inner // 2, bits)
    codes = words.mT.flatten(0, 1)[:n, word] >> shift + inner % 2 * 16 & (1 << bits) - 1
    return (codes - (1 << bits - 1)) * scales.mT.flatten(0, 1)[:n, inner // group].float()


def trace_quantized_gemm(
    schedule: Schedule | Held,
    dtype: torch.dtype,
    n: int,
    k: int,
    bits: int,
    group: int,
    scale_dtype: torch.dtype = torch.bfloat16,
    bias_dtype: torch.dtype | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    check_epilogue(bias_dtype, activation, out_dtype or dtype)
    m = T.dynamic("m")

    @T.prim_func
    def quantized_gemm(
        a: strided("a", (m, k), T.dtype(dtype)),
        b_words: T.Tensor(_in_panels(n, k * bits // 32), T.int32),
        b_scales: T.Tensor(_in_panels(n, k // group), T.dtype(scale_dtype)),
        bias: T.Tensor((n,), T.dtype(bias_dtype or dtype)),
        out: T.Tensor((m, n), T.dtype(out_dtype or dtype)),
    ) -> None:
        epilogue = bias_and_activation(bias if bias_dtype else None, activation)
        b = Weights(b_words, b_scales, bits, group, a.dtype)
        if isinstance(schedule, Held):
            launch(multiply_held(Factor(a, True), b, out, schedule, epilogue, lambda i, _: Band(i, k, ())))
        else:
            launch(*multiply_quantized(a, b, out, schedule, epilogue))

    return quantized_gemm


@operator()
def quantized_gemm(
    a: torch.Tensor,
    b: PackedWeight,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`activation(a @ b.T + bias)` for activations `(M, K)` and a weight `(N, K)` from `pack_weight`."""
    m, _ = shape_of(a, "a", 2)
    dtype_among(a.dtype, "a", MATRIX_FLOATS)
    dtype_among(out_dtype or a.dtype, "out_dtype", MATRIX_FLOATS)
    words, scales, n, k, bits, group = _open(b, "b")
    if bias is not None:
        shape_of(bias, "bias", 1)
    out = empty(a, (m, n), out_dtype or a.dtype)
    if only_allocates():
        return out
    machine = machine_of(a)
    held = m == 1 and machine.is_gpu and choose_held(k, a.itemsize, bits)
    schedule = held or choose_quantized(machine, m, n, k, a.itemsize, bits, group)
    constants = a.dtype, n, k, bits, group, scales.dtype, None if bias is None else bias.dtype
    compiled(a, trace_quantized_gemm, schedule, *constants, activation, out_dtype)(
        a, words, scales, bias, out
    )
    return out
