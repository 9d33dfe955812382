"""The seconds from the first import to the first result, in a new process whose cache is full.

    python benchmarks/startup.py     # beside TileLang and TileKernels, if they and a GPU are there

Both sides need torch, so it is imported, and the device started, before the clock. A first process fills
the caches of kernels and of bytecode; a figure is the median of the processes after it.
"""

import argparse
import importlib
import importlib.util
import os
import statistics
import subprocess
import sys
import time

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MARK = "startup.py:"
"""Starts the lines that a child means for its parent, among whatever else the packages print."""


def tile_program(package, a):
    compiler, T = importlib.import_module(package), importlib.import_module(f"{package}.language")

    @compiler.jit(out_idx=[-1])
    def matmul(size, block, depth):
        @T.prim_func
        def main(
            A: T.Tensor((size, size), "bfloat16"),
            B: T.Tensor((size, size), "bfloat16"),
            C: T.Tensor((size, size), "bfloat16"),
        ):
            with T.Kernel(T.ceildiv(size, block), T.ceildiv(size, block), threads=128) as (x, y):
                a_tile = T.alloc_shared((block, depth), "bfloat16")
                b_tile = T.alloc_shared((depth, block), "bfloat16")
                total = T.alloc_fragment((block, block), "float32")
                T.clear(total)
                for k in T.Pipelined(T.ceildiv(size, depth), num_stages=3):
                    T.copy(A[y * block, k * depth], a_tile)
                    T.copy(B[k * depth, x * block], b_tile)
                    T.gemm(a_tile, b_tile, total)
                T.copy(total, C[y * block, x * block])

        return main

    return matmul(len(a), 128, 32)(a, a)


def library_call(package, a):
    return importlib.import_module(package).quant.per_token_cast(a, "e4m3", 128)[1]


JOBS = {tile_program: ("zellige", "tilelang"), library_call: ("zellige.kernels", "tile_kernels")}


def child(job, package):
    a = torch.randn(512, 512).bfloat16().to(DEVICE)
    print(f"\n{MARK} ready", flush=True)
    input()
    start = time.perf_counter()
    globals()[job](package, a).cpu()
    print(f"\n{MARK} {time.perf_counter() - start}", flush=True)


class Process:
    """A child that imports torch at once, beside the others, and then waits for its turn."""

    def __init__(self, job, package):
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = [sys.executable, __file__, "--child", job.__name__, package]
        self.package, self.process = package, subprocess.Popen(command, env=environment, text=True, **pipes)

    def message(self):
        others = []
        for line in self.process.stdout:
            if line.startswith(MARK):
                return line.split()[1]
            others.append(line)
        sys.exit(f"{self.package} failed:\n{''.join(others[-20:])}")

    def go(self):
        print(file=self.process.stdin, flush=True)

    def seconds(self):
        self.go()
        return float(self.message())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return child(*options.child)
    sides = 2 if DEVICE == "cuda" and importlib.util.find_spec("tile_kernels") else 1
    runs = {
        (job, package): [Process(job, package) for _ in range(1 + options.repeats)]
        for job, packages in JOBS.items()
        for package in packages[:sides]
    }
    for first, *_ in runs.values():
        first.message()
        first.go()
    for processes in runs.values():
        for process in processes:
            process.message()
    for job, packages in JOBS.items():
        times = {p: statistics.median(run.seconds() for run in runs[job, p][1:]) for p in packages[:sides]}
        ratio = f"; ratio {times[packages[0]] / times[packages[1]]:.3f}" if sides > 1 else ""
        print(f"{job.__name__} on {DEVICE}:", ", ".join(f"{p} {s:.3f} s" for p, s in times.items()) + ratio)


if __name__ == "__main__":
    main()
