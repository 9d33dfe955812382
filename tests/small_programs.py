"""Tile programs for the tests of calls, caches and tuning, where the kernel itself is not the subject."""

import zellige.language as T


def add(n=None, dtype="float32", block=256):
    n = T.dynamic("n") if n is None else n

    @T.prim_func
    def add(a: T.Tensor((n,), dtype), b: T.Tensor((n,), dtype), out: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, block), threads=32) as tile:
            for i in T.Parallel(block):
                out[tile * block + i] = a[tile * block + i] + b[tile * block + i]

    return add


def scale(n, factor, block=64):
    @T.prim_func
    def scale(x: T.Tensor((n,), "float32"), out: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, block), threads=32) as tile:
            for i in T.Parallel(block):
                out[tile * block + i] = x[tile * block + i] * factor

    return scale


def copy_matrix(columns, dtype="float16", is_strided=False):
    rows = T.dynamic("rows")
    dense = T.Tensor((rows, columns), dtype)
    source = T.StridedTensor((rows, columns), (T.dynamic("pitch"), 1), dtype) if is_strided else dense

    @T.prim_func
    def copy_matrix(x: source, out: dense):
        with T.Kernel(T.ceildiv(rows, 8), threads=32) as tile:
            staged = T.alloc_shared((8, columns), dtype)
            T.copy(x[tile * 8, 0], staged)
            T.copy(staged, out[tile * 8, 0])

    return copy_matrix
