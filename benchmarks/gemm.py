"""`kernels.gemm` beside `torch.matmul`, which is cuBLAS on a GPU. The clock is `replayed`."""

from functools import partial

import torch
from harness import DEVICE, GPU, OURS, Case, Entry, Rules, randn, replayed

import zellige
from zellige.bench.comparison import check
from zellige.kernels import gemm
from zellige.kernels._calls import traced
from zellige.kernels._matmul import dense
from zellige.templates import matmul_schedules as schedules
from zellige.templates.machines import machine_for

RULES = Rules(pooled=True)
TOLERANCES = {torch.bfloat16: 0.006, torch.float32: 2e-5}
PROJECTIONS = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
"""Those of Llama 3 8B."""
TOKENS = (1, 16, 128, 1000, 8192) if GPU else (1, 16, 128)
# Tokens, outputs, inputs, dtype, and whether the weight is stored as a linear layer's is.
CASES = {f"{n}x{k} @ M={m}": (m, n, k, torch.bfloat16, True) for n, k in PROJECTIONS for m in TOKENS} | {
    "bfloat16 1x12288x4096, weight [K, N]": (1, 12288, 4096, torch.bfloat16, False),
    "float32 2048x1920x640, weight [K, N]": (2048, 1920, 640, torch.float32, False),
    "float32 1x12288x4096, weight [K, N]": (1, 12288, 4096, torch.float32, False),
    "float32 1x12288x4096": (1, 12288, 4096, torch.float32, True),
}


def other_schedules(m, n, k, dtype, transpose_b):
    """By side, the kernels of the schedules with the best estimates."""
    machine = machine_for(DEVICE)
    problem = schedules.Problem(m, n, k, dtype.itemsize, dtype.itemsize, transpose_b)
    ranked = sorted(
        schedules.candidates(machine, problem), key=partial(schedules.estimate_us, machine, problem)
    )
    field = ranked[: 3 if m * n > 1 << 24 else 7]
    if m <= 4:
        sweep = schedules.gpu_sweep(machine, problem)
        field += [sweep._replace(cols=int(sweep.cols * factor)) for factor in (0.5, 1, 2)]
    shapes = (m, k), (n, k) if transpose_b else (k, n), (m, n)
    a, b, out = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    for each in field:
        program = traced(dense.gemm_into, a, b, None, out, None, transpose_b, schedule=each)
        yield f"{OURS} {each}", zellige.compile(program, out_idx=-1)


def entries(title, vary):
    m, n, k, dtype, transpose_b = CASES[title]

    def make():
        return randn(m, k, dtype=dtype), randn(*((n, k) if transpose_b else (k, n)), dtype=dtype)

    baseline, inputs = torch.nn.functional.linear if transpose_b else torch.matmul, make()
    sides = {OURS: partial(gemm, transpose_b=transpose_b), "cuBLAS" if GPU else "PyTorch": baseline}
    for side, function in (sides | dict(other_schedules(*CASES[title]) if vary else ())).items():
        check(function(*inputs), baseline(*inputs), TOLERANCES[dtype])
        yield Entry(title, side, replayed(function, make))


def cases(options):
    return [Case(title, [partial(entries, title, options.vary and GPU)]) for title in CASES]
