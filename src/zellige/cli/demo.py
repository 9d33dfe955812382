"""`zellige demo`: three kernels, compiled for the best device, checked against PyTorch and timed."""

# mypy: disable-error-code="no-untyped-def, valid-type, index"

import time

import torch
import torch.nn.functional as F

import zellige
import zellige.language as T
from zellige.cuda import driver
from zellige.entry import targets
from zellige.profiler import do_bench
from zellige.runtime.arrays import torch_with_cuda

_MOST_ERROR = 0.01


@zellige.jit(out_idx=-1)
def rms_norm(hidden):
    tokens = T.dynamic("tokens")

    @T.prim_func
    def kernel(
        x: T.Tensor((tokens, hidden), "bfloat16"),
        weight: T.Tensor((hidden,), "bfloat16"),
        out: T.Tensor((tokens, hidden), "bfloat16"),
    ):
        with T.Kernel(tokens, threads=128) as token:
            row = T.alloc_fragment((hidden,), "float32")
            squares = T.alloc_fragment((hidden,), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.copy(x[token, :], row)
            for i in T.Parallel(hidden):
                squares[i] = row[i] * row[i]
            T.reduce_sum(squares, total, dim=0)
            for i in T.Parallel(hidden):
                out[token, i] = row[i] * T.rsqrt(total[0] / hidden + 1e-6) * weight[i]

    return kernel


@zellige.jit(out_idx=-1)
def matmul_relu(size, dtype, rows, columns, depth=64):
    matrix = T.Tensor((size, size), dtype)

    @T.prim_func
    def kernel(a: matrix, b: matrix, out: matrix):
        with T.Kernel(T.ceildiv(size, columns), T.ceildiv(size, rows), threads=256) as (x, y):
            a_tile = T.alloc_shared((rows, depth), dtype)
            b_tile = T.alloc_shared((depth, columns), dtype)
            sums = T.alloc_fragment((rows, columns), "float32")
            T.use_swizzle(8)
            T.clear(sums)
            for step in T.Pipelined(T.ceildiv(size, depth), num_stages=3):
                T.copy(a[y * rows, step * depth], a_tile)
                T.copy(b[step * depth, x * columns], b_tile)
                T.gemm(a_tile, b_tile, sums)
            for i, j in T.Parallel(rows, columns):
                sums[i, j] = T.max(sums[i, j], 0)
            T.copy(sums, out[y * rows, x * columns])

    return kernel


def _quantise_in_torch(x):
    groups = x.float().unflatten(1, (-1, 128))
    peaks = groups.abs().amax(2).clamp(min=1e-4)
    return (groups * (448 / peaks)[..., None]).flatten(1).to(torch.float8_e4m3fn), peaks / 448


def _rows(device):
    """For each kernel: its name, our function, PyTorch's, and their arguments."""
    from zellige.kernels.quant import per_token_cast

    tokens, hidden, size = (8192, 4096, 4096) if device == "cuda" else (2048, 4096, 1024)
    roomy = device == "cuda" and driver.device_info(0).shared_bytes_per_block > 160 << 10
    # On many CPUs PyTorch has no fast bfloat16 matmul, and beating that would say nothing.
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    x, weight = (torch.randn(shape, device=device).bfloat16() for shape in ((tokens, hidden), (hidden,)))
    a, b = torch.randn(2, size, size, dtype=dtype, device=device)
    yield (
        f"RMS norm {tokens}x{hidden}",
        lambda x, weight: rms_norm(hidden)(x, weight),
        lambda x, weight: F.rms_norm(x, (hidden,), weight, 1e-6),
        (x, weight),
    )
    yield (
        f"fp8 quantise {tokens}x{hidden}",
        lambda x: per_token_cast(x, "e4m3", 128),
        _quantise_in_torch,
        (x,),
    )
    yield (
        f"matmul + ReLU {size}^3",
        lambda a, b: matmul_relu(size, dtype, 128, 256 if roomy else 128)(a, b),
        lambda a, b: (a @ b).relu_(),
        (a, b),
    )


def _relative_error(got, want) -> float:
    pairs = zip(*(each if isinstance(each, tuple) else (each,) for each in (got, want)), strict=True)
    return float(torch.stack([(a.float() - b.float()).norm() / b.float().norm() for a, b in pairs]).max())


def run(device: str | None) -> int:
    device = device or targets.default_device().type
    if device == "cuda":
        driver.api()
        where = torch_with_cuda().cuda.get_device_name()
    else:
        where = f"the CPU, {torch.get_num_threads()} threads"
    print(f"Zellige {zellige.__version__} on {where}, beside eager PyTorch {torch.__version__}\n")
    print(f"{'':24}{'first call':>11}{'Zellige':>12}{'PyTorch':>12}{'speed':>8}{'error':>9}")
    torch.manual_seed(0)
    wrong = []
    for name, ours, theirs, args in _rows(device):
        start = time.perf_counter()
        got = ours(*args)
        first_call_s = time.perf_counter() - start
        error = _relative_error(got, theirs(*args))
        wrong += [] if error < _MOST_ERROR else [name]
        our_ms, their_ms = (
            do_bench(lambda f=f, args=args: f(*args), device=device, return_mode="median")  # type: ignore[misc]
            for f in (ours, theirs)
        )
        times = f"{first_call_s:9.2f} s{our_ms:9.3f} ms{their_ms:9.3f} ms"
        print(f"{name:24}{times}{their_ms / our_ms:7.2f}x{error:9.1e}", flush=True)
    print(f"\nWrong results: {', '.join(wrong)}." if wrong else "\nAll results match PyTorch.")
    return 1 if wrong else 0
