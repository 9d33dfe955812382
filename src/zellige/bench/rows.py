"""The work that is timed: for each row its inputs, its meaning in PyTorch, and how the others do it."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from zellige import kernels
from zellige.bench import programs
from zellige.cuda import driver

Function = Callable[..., Any]


class Row(NamedTuple):
    """`build(package)` gives the function as that package has it: "zellige", or `peer` if there is one.

    Work with `flops` is bound by arithmetic, and any other by the bytes of its inputs and results.
    """

    name: str
    inputs: Callable[[], tuple[torch.Tensor, ...]]
    in_torch: Function
    build: Callable[[str], Function]
    peer: str = ""
    flops: int = 0


def program(trace: Function, *constants: Any, **options: Any) -> Callable[[str], Function]:
    return lambda package: import_module(package).compile(
        trace(import_module(f"{package}.language"), *constants), **{"out_idx": [-1], **options}
    )


def library(call: Function) -> Callable[[str], Function]:
    return lambda package: partial(call, kernels if package == "zellige" else import_module(package))


def scales(x: torch.Tensor) -> torch.Tensor:
    return x.float().unflatten(1, (-1, 128)).abs().amax(2).clamp(min=1e-4) / 448


def quantise(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    sf = scales(x)
    return (x.float().unflatten(1, (-1, 128)) / sf[..., None]).flatten(1).to(torch.float8_e4m3fn), sf


def restore(data: torch.Tensor, sf: torch.Tensor) -> torch.Tensor:
    return (data.float().unflatten(1, (-1, 128)) * sf[..., None]).flatten(1).bfloat16()


def swiglu(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.float().chunk(2, dim=1)
    return F.silu(gate) * up


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = True) -> torch.Tensor:
    kinds = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([kinds.CUDNN_ATTENTION, kinds.FLASH_ATTENTION], set_priority=True):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.size(1) != k.size(1))


def rows_for(device: str) -> Iterator[Row]:
    """The first three are the demo's. Many CPUs have no fast bfloat16 matmul in PyTorch, so get float32."""
    on_gpu = device == "cuda"
    tokens, hidden, size, dtype = (8192, 7168, 4096, "bfloat16") if on_gpu else (2048, 4096, 1024, "float32")
    is_roomy = not on_gpu or driver.device_info(0).shared_bytes_per_block > 220 << 10
    tile = (128, 256, 64) if is_roomy else (128, 128, 32)

    def normal(*shapes: tuple[int, ...], dtype: str = "bfloat16") -> Callable[[], Any]:
        return lambda: tuple(torch.randn(s, dtype=getattr(torch, dtype), device=device) for s in shapes)

    matrix, by = (tokens, hidden), f"{tokens}x{hidden}"
    build, in_torch = program(programs.rms_norm, hidden), lambda x, w: F.rms_norm(x, (hidden,), w, 1e-6)
    yield Row(f"RMS norm {by}", normal(matrix, (hidden,)), in_torch, build, "tilelang")

    build = library(lambda k, x: k.quant.per_token_cast(x, "e4m3", 128))
    yield Row(f"to fp8 {by}", normal(matrix), quantise, build, "tile_kernels")

    build = program(partial(programs.matmul, relu=True), size, size, size, dtype, *tile)
    inputs = normal(*[(size, size)] * 2, dtype=dtype)
    yield Row(f"matmul + ReLU {size}^3", inputs, lambda a, b: (a @ b).relu_(), build, "tilelang", 2 * size**3)

    build = library(lambda k, *pair: k.quant.per_token_cast_back(pair, "bf16", 128))
    yield Row(f"from fp8 {by}", lambda: quantise(*normal(matrix)()), restore, build, "tile_kernels")

    build = library(lambda k, x: k.quant.swiglu_forward_and_per_token_cast(x, "e4m3", 128))
    inputs = normal((tokens, 2 * hidden))
    yield Row(f"SwiGLU to fp8 {by}", inputs, lambda x: quantise(swiglu(x)), build, "tile_kernels")

    build, inputs = library(lambda k, a, b: k.gemm(a, b)), normal(*[(2 * size, 2 * size)] * 2, dtype=dtype)
    yield Row(f"gemm {2 * size}^3", inputs, torch.matmul, build, flops=16 * size**3)

    b, h, n, d = shape = (4, 32, 4096, 128) if on_gpu else (1, 8, 1024, 64)
    build, inputs = library(lambda k, *qkv: k.attention(*qkv, causal=True)), normal(*[shape] * 3, dtype=dtype)
    yield Row(f"attention {b}x{h}x{n}x{d}", inputs, attention, build, flops=2 * b * h * n**2 * d)
