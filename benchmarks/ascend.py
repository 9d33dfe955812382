"""Checks every function of zellige.kernels for Ascend, at a model's width. Nothing is timed.

    python benchmarks/ascend.py [--chip 910b] [--only 'norm|swiglu'] [--tokens 8192]

Huawei's compiler must accept each kernel, and the simulator must give the results of the PyTorch reference.
No kernel depends on the number of tokens, so a few of them check the code that 8,192 run.
"""

import argparse
import re
import sys
from pathlib import Path

import torch

import zellige
from zellige import kernels

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from library_calls import CALLS, Draw, assert_close, resolve


def assert_near(got, want):
    """The fused norm rounds to bfloat16 before it takes a scale. Where a group's peak lies at a tie, the
    order of a sum decides which way, so one scale in 200 may be a step of bfloat16 away."""
    if want.dtype == torch.float32 and want.dim() == 2 and got.shape == want.shape:
        error = (got - want).abs() / want
        is_a_step = (error > 1e-4) & (error <= 2**-7)
        assert is_a_step.sum() <= max(1, want.numel() // 200), "too many scales are a step away"
        got = got.where(~is_a_step, want)
    assert_close(got, want)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chip", default="950")
    parser.add_argument("--only", default="")
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--hidden", type=int, default=7168)
    options = parser.parse_args()
    names, failures = [name for name in CALLS if re.search(options.only, name)], 0
    with zellige.target(f"simulator:ascend{options.chip}"):
        for name in names:
            try:
                call = CALLS[name](Draw("cpu", tokens=options.tokens, hidden=options.hidden))
                close = assert_near if name == "quant.norm_forward_and_per_token_cast" else assert_close
                call.check(resolve(kernels, name), close=close)
            except (zellige.errors.ZelligeError, AssertionError) as error:
                failures += 1
                print(f"{name}: {type(error).__name__}: {str(error).splitlines()[0]}", flush=True)
    print(f"{len(names) - failures} of {len(names)} functions are accepted and right")
    return bool(failures)


raise SystemExit(main())
