"""The work that is timed: for each row its inputs, its meaning in PyTorch, and how the others do it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from zellige.bench import programs
from zellige.cuda import driver

OURS = "zellige"
_GROUP = 128
_FP8_MAX = 448
_ROOMY_SHARED_BYTES = 220 << 10


@dataclass(frozen=True)
class Row:
    """`build(package)` gives the function as that package has it: ours, or `peer` if there is one.

    Work with `flops` is bound by arithmetic, and any other by the bytes of its inputs and results.
    """

    name: str
    inputs: Callable[[], tuple[torch.Tensor, ...]]
    in_torch: Callable[..., Any]
    build: Callable[[str], Callable[..., Any]]
    peer: str | None = None
    flops: int = 0


def _program(trace: Callable[..., Any], *constants: Any) -> Callable[[str], Callable[..., Any]]:
    def build(package: str) -> Callable[..., Any]:
        language = importlib.import_module(f"{package}.language")
        return importlib.import_module(package).compile(trace(language, *constants), out_idx=[-1])

    return build


def _library(call: Callable[..., Any]) -> Callable[[str], Callable[..., Any]]:
    return lambda package: functools.partial(
        call, importlib.import_module("zellige.kernels" if package == OURS else package)
    )


def _quantise(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    groups = x.float().unflatten(1, (-1, _GROUP))
    peaks = groups.abs().amax(2).clamp(min=1e-4)
    return (groups * (_FP8_MAX / peaks)[..., None]).flatten(1).to(torch.float8_e4m3fn), peaks / _FP8_MAX


def _restore(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (data.float() * scales.repeat_interleave(_GROUP, 1)).bfloat16()


def _gate_and_quantise(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    half = x.shape[1] // 2
    return _quantise(F.silu(x[:, :half].float()) * x[:, half:])


def _attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    kinds = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([kinds.CUDNN_ATTENTION, kinds.FLASH_ATTENTION], set_priority=True):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def matrix_dtype(device: str) -> torch.dtype:
    """On many CPUs PyTorch has no fast bfloat16 matmul, and beating that would say nothing."""
    return torch.bfloat16 if device == "cuda" else torch.float32


def rows_for(device: str) -> Iterator[Row]:
    """The first three are the demo's."""
    on_gpu, dtype = device == "cuda", matrix_dtype(device)
    tokens, hidden, size = (8192, 7168, 4096) if on_gpu else (2048, 4096, 1024)
    batch, heads, length, channels = (4, 32, 4096, 128) if on_gpu else (1, 8, 1024, 64)
    is_roomy = not on_gpu or driver.device_info(0).shared_bytes_per_block > _ROOMY_SHARED_BYTES
    tile = (128, 256, 64) if is_roomy else (128, 128, 32)

    def normal(*shapes: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> Callable[[], Any]:
        return lambda: tuple(torch.randn(shape, dtype=dtype, device=device) for shape in shapes)

    matrix, square = (tokens, hidden), (size, size)
    yield Row(
        f"RMS norm {tokens}x{hidden}",
        normal(matrix, (hidden,)),
        lambda x, weight: F.rms_norm(x, (hidden,), weight, 1e-6),
        _program(programs.rms_norm, hidden),
        "tilelang",
    )
    yield Row(
        f"to fp8 {tokens}x{hidden}",
        normal(matrix),
        _quantise,
        _library(lambda kernels, x: kernels.quant.per_token_cast(x, "e4m3", _GROUP)),
        "tile_kernels",
    )
    yield Row(
        f"matmul + ReLU {size}^3",
        normal(square, square, dtype=dtype),
        lambda a, b: (a @ b).relu_(),
        _program(programs.matmul_relu, size, str(dtype).removeprefix("torch."), *tile),
        "tilelang",
        2 * size**3,
    )
    yield Row(
        f"from fp8 {tokens}x{hidden}",
        lambda: _quantise(*normal(matrix)()),
        _restore,
        _library(lambda kernels, *pair: kernels.quant.per_token_cast_back(pair, "bf16", _GROUP)),
        "tile_kernels",
    )
    yield Row(
        f"SwiGLU to fp8 {tokens}x{hidden}",
        normal((tokens, 2 * hidden)),
        _gate_and_quantise,
        _library(lambda kernels, x: kernels.quant.swiglu_forward_and_per_token_cast(x, "e4m3", _GROUP)),
        "tile_kernels",
    )
    yield Row(
        f"gemm {2 * size}^3",
        normal(*[(2 * size, 2 * size)] * 2, dtype=dtype),
        torch.matmul,
        _library(lambda kernels, a, b: kernels.gemm(a, b)),
        flops=16 * size**3,
    )
    yield Row(
        f"attention {batch}x{heads}x{length}x{channels}",
        normal(*[(batch, heads, length, channels)] * 3, dtype=dtype),
        _attention,
        _library(lambda kernels, q, k, v: kernels.attention(q, k, v, causal=True)),
        flops=2 * batch * heads * length**2 * channels,
    )
