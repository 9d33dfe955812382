"""Programs of one operation, for tests that read the code made of them."""

import zellige.language as T


def elementwise(dtype, function, size=1000):
    @T.prim_func
    def apply(x: T.Tensor((size,), dtype), out: T.Tensor((size,), dtype)):
        with T.Kernel(T.ceildiv(size, 512)) as block:
            for i in T.Parallel(512):
                out[block * 512 + i] = function(x[block * 512 + i])

    return apply


def product(dtype, total, depth=64):
    @T.prim_func
    def multiply(
        a: T.Tensor((32, depth), dtype), b: T.Tensor((8, depth), dtype), c: T.Tensor((32, 8), total)
    ):
        with T.Kernel(1, threads=64):
            a_tile, b_tile = T.alloc_shared((32, depth), dtype), T.alloc_shared((8, depth), dtype)
            sums = T.alloc_fragment((32, 8), total)
            T.copy(a, a_tile)
            T.copy(b, b_tile)
            T.gemm(a_tile, b_tile, sums, transpose_B=True, clear_accum=True)
            T.copy(sums, c)

    return multiply
