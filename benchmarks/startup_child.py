"""The process that startup.py times. It imports neither compiler until it is told to."""

import importlib
import sys

import torch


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


if __name__ == "__main__":
    job, package, device = sys.argv[1:]
    matrix = torch.randn(512, 512).bfloat16().to(device)
    input("\nready\n")
    globals()[job](package, matrix).cpu()
    print("\nready", flush=True)
