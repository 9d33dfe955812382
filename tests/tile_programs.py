"""Matmul and attention as a newcomer writes them, for the tests of gemms and pipelines."""

import torch

import zellige.language as T


def small_integers(*shape, dtype="float32", device="cpu"):
    """Values for which every order of summation is exact."""
    values = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape) + shape[0]))
    return (values.abs() if dtype == "uint8" else values).to(T.dtype(dtype).as_torch()).to(device)


def matmul(
    shape, tile, *, dtype="bfloat16", sums="float32", threads=128, stages=3, flips=(False, False), **where
):
    """`where` may put "a" or "b" in a "fragment", and "out" through "shared"."""
    (m, n, k), (bm, bn, bk), (flip_a, flip_b) = shape, tile, flips

    def stored(pair, is_flipped):
        return pair[::-1] if is_flipped else pair

    @T.prim_func
    def matmul(
        a: T.Tensor(stored((m, k), flip_a), dtype),
        b: T.Tensor(stored((k, n), flip_b), dtype),
        out: T.Tensor((m, n), sums),
    ):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), threads=threads) as (col, row):
            a_tile = T.alloc_shared(stored((bm, bk), flip_a), dtype)
            b_tile = T.alloc_shared(stored((bk, bn), flip_b), dtype)
            left = T.alloc_fragment(a_tile.shape, dtype) if where.get("a") else a_tile
            right = T.alloc_fragment(b_tile.shape, dtype) if where.get("b") else b_tile
            acc = T.alloc_fragment((bm, bn), sums)
            T.use_swizzle(2)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, bk), num_stages=stages):
                T.copy(a[stored((row * bm, step * bk), flip_a)], a_tile)
                T.copy(b[stored((step * bk, col * bn), flip_b)], b_tile)
                if where.get("a"):
                    T.copy(a_tile, left)
                if where.get("b"):
                    T.copy(b_tile, right)
                T.gemm(left, right, acc, transpose_A=flip_a, transpose_B=flip_b)
            if where.get("out"):
                out_tile = T.alloc_shared((bm, bn), sums)
                T.copy(acc, out_tile)
                T.copy(out_tile, out[row * bm, col * bn])
            else:
                T.copy(acc, out[row * bm, col * bn])

    return matmul


def attention(heads, length, dim, block=64, threads=128, stages=2):
    """Causal, with an online softmax."""
    shape, scale = (heads, length, dim), dim**-0.5 * 1.4426950408889634

    @T.prim_func
    def attention(
        q: T.Tensor(shape, "float16"),
        k: T.Tensor(shape, "float16"),
        v: T.Tensor(shape, "float16"),
        out: T.Tensor(shape, "float16"),
    ):
        with T.Kernel(T.ceildiv(length, block), heads, threads=threads) as (tile, head):
            queries = T.alloc_shared((block, dim), "float16")
            keys = T.alloc_shared((block, dim), "float16")
            values = T.alloc_shared((block, dim), "float16")
            result = T.alloc_shared((block, dim), "float16")
            logits = T.alloc_fragment((block, block), "float32")
            odds = T.alloc_fragment((block, block), "float16")
            mix = T.alloc_fragment((block, dim), "float32")
            top = T.alloc_fragment((block,), "float32")
            shrink = T.alloc_fragment((block,), "float32")
            mass = T.alloc_fragment((block,), "float32")
            T.copy(q[head, tile * block, 0], queries)
            T.clear(mix)
            T.clear(mass)
            T.fill(top, -T.infinity("float32"))
            for step in T.Pipelined(tile + 1, num_stages=stages):
                T.copy(k[head, step * block, 0], keys)
                for i, j in T.Parallel(block, block):
                    logits[i, j] = 0 if step * block + j <= tile * block + i else -T.infinity("float32")
                T.gemm(queries, keys, logits, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
                T.copy(top, shrink)
                T.reduce_max(logits, top, dim=1, clear=False)
                for i in T.Parallel(block):
                    shrink[i] = T.exp2((shrink[i] - top[i]) * scale)
                    mass[i] *= shrink[i]
                for i, j in T.Parallel(block, block):
                    logits[i, j] = T.exp2((logits[i, j] - top[i]) * scale)
                T.reduce_sum(logits, mass, dim=1, clear=False)
                T.copy(logits, odds)
                for i, j in T.Parallel(block, dim):
                    mix[i, j] *= shrink[i]
                T.copy(v[head, step * block, 0], values)
                T.gemm(odds, values, mix, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(block, dim):
                result[i, j] = mix[i, j] / mass[i]
            T.copy(result, out[head, tile * block, 0])

    return attention
