"""Plain tile programs, as a newcomer writes them: no layout hints, no barriers.

Their speed measures the compiler, not the author. Each takes the language as `T`, so that TileLang
compiles the same source.
"""


def add(T, n, block=1024, dtype="float32"):
    @T.prim_func
    def kernel(a: T.Tensor((n,), dtype), b: T.Tensor((n,), dtype), out: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, block), threads=128) as tile:
            for i in T.Parallel(block):
                out[tile * block + i] = a[tile * block + i] + b[tile * block + i]

    return kernel


def softmax(T, rows, cols, block_rows=1, dtype="bfloat16"):
    @T.prim_func
    def kernel(x: T.Tensor((rows, cols), dtype), out: T.Tensor((rows, cols), dtype)):
        with T.Kernel(T.ceildiv(rows, block_rows), threads=128) as tile:
            values = T.alloc_fragment((block_rows, cols), "float32")
            peak = T.alloc_fragment((block_rows,), "float32")
            total = T.alloc_fragment((block_rows,), "float32")
            T.copy(x[tile * block_rows, 0], values)
            T.reduce_max(values, peak, dim=1)
            for i, j in T.Parallel(block_rows, cols):
                values[i, j] = T.exp(values[i, j] - peak[i])
            T.reduce_sum(values, total, dim=1)
            for i, j in T.Parallel(block_rows, cols):
                values[i, j] = values[i, j] / total[i]
            T.copy(values, out[tile * block_rows, 0])

    return kernel


def causal_attention(T, batch, heads, length, dim, bq=128, bk=128, stages=2, threads=256, dtype="bfloat16"):
    shape = (batch, heads, length, dim)
    scale = dim**-0.5 * 1.4426950408889634  # folds log2(e) in, for exp2
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def kernel(
        q: T.Tensor(shape, dtype),
        k: T.Tensor(shape, dtype),
        v: T.Tensor(shape, dtype),
        out: T.Tensor(shape, dtype),
    ):
        with T.Kernel(T.ceildiv(length, bq), heads, batch, threads=threads) as (tile, h, b):
            q_tile = T.alloc_shared((bq, dim), dtype)
            k_tile = T.alloc_shared((bk, dim), dtype)
            v_tile = T.alloc_shared((bk, dim), dtype)
            out_tile = T.alloc_shared((bq, dim), dtype)
            scores = T.alloc_fragment((bq, bk), "float32")
            weights = T.alloc_fragment((bq, bk), dtype)
            acc = T.alloc_fragment((bq, dim), "float32")
            peak = T.alloc_fragment((bq,), "float32")
            decay = T.alloc_fragment((bq,), "float32")
            total = T.alloc_fragment((bq,), "float32")
            partial = T.alloc_fragment((bq,), "float32")

            T.copy(q[b, h, tile * bq : (tile + 1) * bq, :], q_tile)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv((tile + 1) * bq, bk), num_stages=stages):
                T.copy(k[b, h, step * bk : (step + 1) * bk, :], k_tile)
                for i, j in T.Parallel(bq, bk):
                    scores[i, j] = T.if_then_else(step * bk + j <= tile * bq + i, 0, -T.infinity("float32"))
                T.gemm(q_tile, k_tile, scores, transpose_B=True, policy=by_rows)
                T.copy(peak, decay)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(bq):
                    decay[i] = T.exp2((decay[i] - peak[i]) * scale)
                for i, j in T.Parallel(bq, bk):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, partial, dim=1)
                for i in T.Parallel(bq):
                    total[i] = total[i] * decay[i] + partial[i]
                T.copy(scores, weights)
                for i, j in T.Parallel(bq, dim):
                    acc[i, j] *= decay[i]
                T.copy(v[b, h, step * bk : (step + 1) * bk, :], v_tile)
                T.gemm(weights, v_tile, acc, policy=by_rows)
            for i, j in T.Parallel(bq, dim):
                acc[i, j] /= total[i]
            T.copy(acc, out_tile)
            T.copy(out_tile, out[b, h, tile * bq : (tile + 1) * bq, :])

    return kernel
