"""`kernels.gemm` and `kernels.fp8_gemm` beside `torch.matmul`, which is cuBLAS on a GPU.

python benchmarks/gemm.py            # the projections of Llama-3-8B, then float32 and fp8
python benchmarks/gemm.py --sweep    # every likely schedule for each shape; * marks the chosen one
"""

import functools
import statistics

import torch
from contest import DEVICE, GPU, check, compile_all, main, microseconds, race, randn, rotation

import zellige
from zellige.kernels import fp8_gemm, gemm, quant
from zellige.kernels._matmul import dense, scaled
from zellige.kernels.quant._formats import scale_layout
from zellige.templates import matmul_schedules as schedules
from zellige.templates.machines import machine_for

BF16, F32 = torch.bfloat16, torch.float32
TOLERANCES = {BF16: 0.006, F32: 2e-5}
PROJECTIONS = {"qkv": (6144, 4096), "output": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
TOKENS = (1, 16, 128, 1000, 8192) if GPU else (1, 16, 128)
SQUARE = 8192 if GPU else 1024

# Name, tokens, outputs, inputs, dtype, and whether the weight is stored as a linear layer's is.
LLAMA = [(name, m, n, k, BF16, True) for name, (n, k) in PROJECTIONS.items() for m in TOKENS]
OTHERS = [
    ("[K, N]", 1, 12288, 4096, BF16, False),
    ("float32", 2048, 1920, 640, F32, False),
    ("float32", 1, 12288, 4096, F32, True),
    ("float32 [K, N]", 1, 12288, 4096, F32, False),
]
FP8 = [(SQUARE, SQUARE, SQUARE), (128, 6144, 4096), (1, 6144, 4096)]


def dense_case(m, n, k, dtype, transpose_b):
    inputs = rotation(
        lambda: (randn(m, k, dtype=dtype), randn(*((n, k) if transpose_b else (k, n)), dtype=dtype))
    )
    baseline = torch.nn.functional.linear if transpose_b else torch.matmul
    return inputs, baseline(*inputs[0]), microseconds(baseline, inputs)


def fp8_case(m, n, k):
    """The baseline multiplies the bfloat16 matrices that were quantised."""
    plain, expected, baseline_us = dense_case(m, n, k, BF16, True)
    inputs = [
        (*quant.per_token_cast(a, "e4m3", 128), *quant.per_block_cast(b, "e4m3", (128, 128)))
        for a, b in plain
    ]
    return inputs, expected, baseline_us


def timed(function, inputs, expected, tolerance, repeats=9):
    check(function(*inputs[0]), expected, tolerance)
    return microseconds(function, inputs, repeats)


def report(name, m, n, k, ours_us, baseline_us):
    rate = 2 * m * n * k / ours_us / 1e6
    times = (
        f"{ours_us:9.1f} us {rate:7.2f} TFLOP/s   torch {baseline_us:9.1f} us {baseline_us / ours_us:6.2f}x"
    )
    print(f"{name:15} {m:5} x {n:5} x {k:5} {times}", flush=True)
    return baseline_us / ours_us


def compare():
    def row(name, m, n, k, dtype, transpose_b):
        inputs, expected, baseline_us = dense_case(m, n, k, dtype, transpose_b)
        ours_us = timed(functools.partial(gemm, transpose_b=transpose_b), inputs, expected, TOLERANCES[dtype])
        return report(name, m, n, k, ours_us, baseline_us)

    print(f"geometric mean {statistics.geometric_mean([row(*case) for case in LLAMA]):.3f}x")
    for case in OTHERS:
        row(*case)
    for shape in FP8:
        inputs, expected, baseline_us = fp8_case(*shape)
        report("fp8", *shape, timed(lambda *x: fp8_gemm(x[:2], x[2:]), inputs, expected, 0.06), baseline_us)


@functools.cache
def dense_kernel(schedule, dtype, n, k, transpose_b):
    return zellige.compile(
        dense.trace_gemm(schedule, dtype, n, k, b_layout=(2, transpose_b, True)), out_idx=-1
    )


@functools.cache
def fp8_kernel(tiles, n, k):
    layouts = (scale_layout(block, F32, False) for block in ((1, 128), (128, 128)))
    return zellige.compile(scaled.trace_fp8_gemm(tiles, n, k, *layouts), out_idx=-1)


def dense_field(machine, m, n, k, dtype, transpose_b):
    """The chosen schedule, then the others with the best estimates."""
    problem = schedules.Problem(m, n, k, dtype.itemsize, dtype.itemsize, transpose_b)
    estimate = functools.partial(schedules.estimate_us, machine, problem)
    ranked = sorted(schedules.candidates(machine, problem), key=estimate)
    field = [schedules.choose(machine, *problem), *ranked[: 3 if m * n > 1 << 24 else 7]]
    if m <= 4:
        sweep = schedules.gpu_sweep(machine, problem)
        field += [sweep._replace(cols=int(sweep.cols * factor)) for factor in (0.5, 1, 2)]
    return list(dict.fromkeys(field))


def fp8_field(machine, m, n, k):
    problem = schedules.Problem(m, n, k, 1, 2, True)
    estimate = functools.partial(schedules.estimate_us, machine, problem)
    return sorted(scaled.scaled_candidates(machine, problem, 128), key=estimate)[:4]


def sweep():
    machine = machine_for(DEVICE)
    fields = {case: dense_field(machine, *case[1:]) for case in LLAMA + OTHERS}
    fp8_fields = {shape: fp8_field(machine, *shape) for shape in FP8}
    jobs = [
        (dense_kernel, s, dtype, n, k, flag) for (_, _, n, k, dtype, flag), f in fields.items() for s in f
    ]
    compile_all(
        jobs + [(fp8_kernel, tiles, n, k) for (_, n, k), field in fp8_fields.items() for tiles in field]
    )

    def run_race(title, field, case, kernel_for, tolerance):
        inputs, expected, baseline_us = case

        def run(schedule):
            kernel = kernel_for(schedule)
            return timed(lambda *factors: kernel(*factors, None), inputs, expected, tolerance, repeats=5)

        race(title, baseline_us, dict.fromkeys(field), field[0], run)

    for (name, m, n, k, dtype, flag), field in fields.items():
        kernel_for = functools.partial(dense_kernel, dtype=dtype, n=n, k=k, transpose_b=flag)
        run_race(
            f"{name} {m} x {n} x {k}", field, dense_case(m, n, k, dtype, flag), kernel_for, TOLERANCES[dtype]
        )
    for (m, n, k), field in fp8_fields.items():
        run_race(
            f"fp8 {m} x {n} x {k}", field, fp8_case(m, n, k), functools.partial(fp8_kernel, n=n, k=k), 0.06
        )


if __name__ == "__main__":
    main(__doc__, compare, sweep)
