"""`T.gemm`: the product of two tiles."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from zellige.errors import DTypeError, ProgramError, ShapeError
from zellige.ir import Call, Region
from zellige.ir.synchronisation import METADATA_BITS, sparse_group
from zellige.language import arrays, boxes, copies, tracer, values
from zellige.language.arrays import Array, Tile
from zellige.language.values import Value
from zellige.passes.expand import gemm_on_each_thread


class GemmWarpPolicy(enum.IntEnum):
    """How the warps of a block divide the result of `T.gemm`. It changes speed only."""

    Square = 0
    FullRow = 1
    FullCol = 2

    @classmethod
    def from_warp_partition(cls, m_warp: int, n_warp: int) -> GemmWarpPolicy:
        """The policy nearest to a grid of `m_warp` by `n_warp` warps."""
        if (m_warp == 1) == (n_warp == 1):
            return cls.Square
        return cls.FullRow if n_warp == 1 else cls.FullCol


_BLOCK_SCOPES = ("shared", "fragment")
_POLICIES = ("square", "rows", "columns")


def _matrix(tile: Tile, role: str, scopes: Sequence[str] = _BLOCK_SCOPES) -> Region:
    if tracer.in_kernel("T.gemm").in_parallel:
        raise ProgramError("T.gemm is the work of a whole block, so it cannot be inside T.Parallel")
    what = f"the operand {role} of T.gemm"
    box = boxes.box_of(tile, what, takes_int4=role in "AB")
    if isinstance(box.array, arrays.Int4Array):
        packed, box = box, copies.temporary(box, "int8", "shared")
        copies.move(packed, box)
    region, notes = box.region(what), [arrays.describe(box.buffer)]
    if box.buffer.scope not in scopes:
        hint = "T.copy it there first"
        raise ProgramError(f"{what} must be in shared memory or a fragment", notes=notes, hint=hint)
    if box.is_point or len(region.extents) < 2 or len(region.tile_shape) > 2:
        raise ShapeError(f"{what} must be a matrix, got {box}", notes=notes, hint="slice it with two colons")
    if any(extent != 1 for extent in region.extents[:-2]):
        if role == "C" or len(region.tile_shape) != 2:
            raise ShapeError(f"{what} must span the last two axes of its buffer, got {box}", notes=notes)
        packed = copies.temporary(box, box.buffer.dtype, "shared")
        copies.move(box, packed)
        return packed.region(what)
    return region


def gemm(
    A: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: bool | Value = False,
    k_pack: int = 1,
    wg_wait: int = 0,
    annotations: Mapping[str, Any] | None = None,
) -> None:
    """`C += A @ B`, summed in C's dtype. With `clear_accum`, `C = A @ B`.

    `transpose_A` says that A is stored as (K, M), and `transpose_B` that B is stored as (N, K).
    """
    is_local = all(isinstance(tile, Array) and tile.buffer.scope == "local" for tile in (A, B, C))
    a = _matrix(A, "A", ("local",) if is_local else _BLOCK_SCOPES)
    call = _product(a, B, C, transpose_A, transpose_B, policy, clear_accum, sparsity=1)
    if is_local:
        tracer.current().emit(*gemm_on_each_thread(call))
    else:
        boxes.emit_for_block("T.gemm", replace(call, op="async_gemm") if wg_wait == -1 else call)


def wgmma_gemm(A: Tile, B: Tile, C: Array, *args: Any, **named: Any) -> None:
    """`T.gemm`, for a program that waits for it by itself."""
    given = inspect.signature(gemm).bind(A, B, C, *args, **named).arguments
    given["wg_wait"] = -1
    gemm(**given)


def _product(
    a: Region, B: Tile, C: Tile, transpose_A: bool, transpose_B: bool, policy: Any, clear: Any, sparsity: int
) -> Call:
    """`a` holds one in `sparsity` of the elements of each row."""
    scopes = ("local",) if a.buffer.scope == "local" else _BLOCK_SCOPES
    now, b, c = tracer.current(), _matrix(B, "B", scopes), _matrix(C, "C", scopes)
    notes = [arrays.describe(region.buffer) for region in (a, b, c)]
    m, k = a.extents[-2:][:: -1 if transpose_A else 1]
    k *= sparsity
    other_k, n = b.extents[-2:][:: -1 if transpose_B else 1]
    if k != other_k:
        hint = None
        if n == k:
            hint = f"{b.buffer.name} fits the other way round; pass transpose_B={not transpose_B}"
        elif m == other_k:
            hint = f"{a.buffer.name} fits the other way round; pass transpose_A={not transpose_A}"
        raise ShapeError(f"T.gemm operands disagree on K: {k} and {other_k}", notes=notes, hint=hint)
    if c.extents[-2:] != (m, n):
        raise ShapeError(f"T.gemm gives a product of shape {(m, n)}, but C has {c.extents[-2:]}", notes=notes)
    if len({region.dtype.is_float for region in (a, b, c)}) > 1 or "bool" in (a.dtype, b.dtype, c.dtype):
        message = f"T.gemm takes three float or three integer tiles, got {a.dtype}, {b.dtype} and {c.dtype}"
        raise DTypeError(message, notes=notes)
    if c.buffer.root in (a.buffer.root, b.buffer.root):
        raise ProgramError(f"T.gemm cannot accumulate into {c.buffer.name}, which is also an operand")
    if policy not in tuple(GemmWarpPolicy):
        raise ProgramError(f"policy must be a member of T.GemmWarpPolicy, got {policy!r}")
    attrs = {"transpose_a": bool(transpose_A), "transpose_b": bool(transpose_B), "policy": _POLICIES[policy]}
    now.count_statements(tracer.STATEMENTS_IN_A_GEMM - 1)
    return Call("gemm", (c, a, b, values.to_condition(clear)), attrs, span=now.span())


def gemm_sp(
    A_sparse: Tile,
    E: Tile,
    B: Tile,
    C: Tile,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: bool | Value = False,
    wg_wait: int = 0,
    annotations: Mapping[str, Any] | None = None,
) -> None:
    """`T.gemm`, for an A that keeps half of each row. The integers `E` say which half, lowest bits first."""
    kept, positions = _matrix(A_sparse, "A"), _matrix(E, "E")
    group, per_word = sparse_group(kept.dtype), positions.dtype.bits // METADATA_BITS
    rows, half_k = kept.extents[-2:][:: -1 if transpose_A else 1]
    described_rows, words = positions.extents[-2:][:: -1 if transpose_E else 1]
    if not positions.dtype.is_integer or described_rows != rows or words * per_word * group != 2 * half_k:
        raise ShapeError(
            f"T.gemm_sp needs {METADATA_BITS} bits of E for each {group} of A's {rows}x{2 * half_k} elements",
            notes=[arrays.describe(region.buffer) for region in (kept, positions)],
        )
    call = _product(kept, B, C, transpose_A, transpose_B, policy, clear_accum, sparsity=2)
    attrs = {**call.attrs, "transpose_e": bool(transpose_E)}
    boxes.emit_for_block("T.gemm", replace(call, op="sparse_gemm", args=(*call.args, positions), attrs=attrs))
