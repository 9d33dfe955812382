"""Tile operations written out as `Parallel` loops."""

from collections.abc import Sequence
from typing import Any

from zellige import dtypes
from zellige.errors import Span
from zellige.ir import arith, blocks, build
from zellige.ir.expr import Buffer, Expr, Load, Region, Var
from zellige.ir.stmt import Block, Call, For, Parallel, Stmt, Store
from zellige.ir.synchronisation import METADATA_BITS, sparse_group


def nest(at: Sequence[Var], extents: Sequence[Expr], body: Block, like: Stmt, last: Any = "serial") -> Block:
    """`body` in serial loops, of which the innermost has the kind `last`."""
    for depth, (var, extent) in enumerate(reversed(list(zip(at, extents, strict=True)))):
        body = (For(var, extent, body, "serial" if depth else last, span=like.span),)
    return body


def serially(loop: Parallel) -> Block:
    """`loop` as each thread would run all of it."""
    return nest(loop.vars, loop.extents, loop.body, loop)


def on_each_element(store: Store, counters: tuple[Var, ...], like: Buffer) -> Block:
    """`store` over the shape of `like`: on every thread if that is local, else once for the block."""
    if like.scope == "local":
        return nest(counters, like.shape, (store,), store)
    return (Parallel(counters, like.shape, (store,), span=store.span),)


def copy_loop(dst: Region, src: Region, span: Span | None, vector_width: int | None = None) -> Parallel:
    shape = dst.tile_shape or (1,)
    counters = tuple(arith.counter(f"i{axis}", extent) for axis, extent in enumerate(shape))
    value = build.cast(Load(src.buffer, build.element_indices(src, counters)), dst.dtype)
    store = Store(dst.buffer, build.element_indices(dst, counters), value, span=span)
    return Parallel(counters, tuple(map(arith.lift, shape)), (store,), vector_width, span=span)


def expand_copy(copy: Call) -> Parallel:
    return copy_loop(copy.region(0), copy.region(1), copy.span, copy.attrs.get("vector_width"))


def element_at(box: Region, *at: arith.Index, transposed: object = False) -> Load:
    """The element at these coordinates on the region's last axes."""
    offsets = *[0] * (len(box.starts) - len(at)), *(at[::-1] if transposed else at)
    return Load(box.buffer, tuple(map(arith.mul_add, offsets, box.steps, box.starts)))


def gemm_on_each_thread(gemm: Call) -> Block:
    """The product of a thread's own arrays, as TileLang's programs for the CPU have it."""
    c, a, b = map(gemm.region, range(3))
    i, j, k = blocks.counters((*c.extents[-2:], a.extents[-2 if gemm.attrs["transpose_a"] else -1]))
    total = element_at(c, i, j)
    left = element_at(a, i, k, transposed=gemm.attrs["transpose_a"])
    factors = left, element_at(b, k, j, transposed=gemm.attrs["transpose_b"])
    product = build.op("mul", *(build.cast(factor, c.dtype) for factor in factors))
    clear = blocks.serial((i, j), (blocks.assign(total, build.const(0, c.dtype), gemm.span),))
    add = blocks.assign(total, build.op("add", total, product), gemm.span)
    return (*blocks.when(gemm.scalar(3), clear), *blocks.serial((i, k, j), (add,)))


def expand_sparse_gemm(gemm: Call) -> tuple[Parallel, Call]:
    """Spreads A out in shared memory, which saves traffic but no arithmetic."""
    kept, positions, attrs = gemm.region(1), gemm.region(4), gemm.attrs
    group, per_word = sparse_group(kept.dtype), positions.dtype.bits // METADATA_BITS
    rows, half_k = kept.extents[-2:][:: -1 if attrs["transpose_a"] else 1]
    dense = build.buffer("dense", kept.dtype, (rows, 2 * half_k), "shared", span=gemm.span)

    def spread(at: tuple[Var, ...]) -> Stmt:
        number, quarter = arith.floordiv(at[1], group), arith.mul(arith.floormod(at[1], group), 4 // group)
        place = at[0], arith.floordiv(number, per_word)
        word: Expr = element_at(positions, *place, transposed=attrs["transpose_e"])
        word = build.cast(word, dtypes.int32) if word.dtype.bits < 32 else word
        value = build.const(0, dtypes.float32 if kept.dtype == dtypes.tfloat32 else kept.dtype)
        for slot in range(group // 2):
            shift = arith.add(arith.mul(arith.floormod(number, per_word), METADATA_BITS), 2 * slot)
            field = build.op("shr", word, build.cast(shift, word.dtype))
            if word.dtype.is_signed:
                field = arith.floormod(build.cast(field, dtypes.index), 4)
            else:
                field = build.op("bit_and", field, build.const(3, word.dtype))
            column = arith.add(arith.mul(number, group // 2), slot)
            stored = element_at(kept, at[0], column, transposed=attrs["transpose_a"])
            is_here = build.compare("eq", field, build.cast(quarter, field.dtype))
            value = build.select(is_here, build.cast(stored, value.dtype), value)
        return Store(dense, at, build.cast(value, dense.dtype), span=gemm.span)

    operands = gemm.args[0], build.whole(dense), *gemm.args[2:4]
    plain = {"transpose_a": False, "transpose_b": attrs["transpose_b"], "policy": attrs["policy"]}
    product = Call("gemm", operands, plain, span=gemm.span)
    return blocks.parallel(dense.static_shape, spread, gemm.span), product
