"""Buffers that MLIR can type: on chip, no views and no axes of extent 1; in tensors, whole bytes."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from zellige import ir
from zellige.dtypes import uint8, unsigned
from zellige.errors import UnsupportedError
from zellige.ir import arith, build, walk
from zellige.ir.blocks import assign, with_early_reads
from zellige.passes.narrow_floats import op


def merge_views(body: ir.Block) -> ir.Block:
    """Make the buffers that share on-chip memory one flat array, of the narrowest of their elements."""
    sharing: dict[ir.Buffer, list[ir.Buffer]] = {}
    for buffer in walk.buffers(body):
        if buffer.scope != "global":
            sharing.setdefault(buffer.root, []).append(buffer)
    alone, arrays = {}, {}
    for root, (first, *others) in sharing.items():
        if not others:
            alone[first] = build.buffer(first.name, first.dtype, _long_axes(first, first.shape), root.scope)
            continue
        unit_bits = min(view.dtype.bits for view in (first, *others))
        dtype = first.dtype if all(view.dtype == first.dtype for view in others) else unsigned(unit_bits)
        array = build.buffer(root.name, dtype, (8 * root.size_bytes // unit_bits,), root.scope)
        arrays.update(dict.fromkeys((first, *others), (array, unit_bits)))

    def units(element: ir.Load) -> list[tuple[ir.Load, int]]:
        """Each with its place in the element's bits."""
        array, unit_bits = arrays[element.buffer]
        count = element.dtype.bits // unit_bits
        first = arith.mul(walk.offset(element), count)
        return [(build.load(array, arith.add(first, n)), n * unit_bits) for n in range(count)]

    def loaded(element: ir.Load) -> ir.Expr | None:
        if element.buffer not in arrays:
            return None
        if (parts := units(element))[0][0].dtype == element.dtype and len(parts) == 1:
            return parts[0][0]
        bits = (op("shl", build.cast(unit, unsigned(element.dtype.bits)), place) for unit, place in parts)
        return build.reinterpret(functools.reduce(functools.partial(op, "bit_or"), bits), element.dtype)

    def written(stmt: ir.Stmt) -> ir.Block | None:
        target = stmt.region(0).origin if walk.is_call(stmt, "accumulate") else stmt
        if not isinstance(target, ir.Load | ir.Store) or target.buffer not in arrays:
            return None
        (array, unit_bits), dtype = arrays[target.buffer], target.buffer.dtype
        if array.dtype == dtype and dtype.bits == unit_bits:
            whole = build.region(array, (walk.offset(target),))
            if isinstance(stmt, ir.Call):
                return (replace(stmt, args=(whole, stmt.args[1])),)
            return (assign(whole.origin, walk.exprs_of(stmt)[-1], stmt.span),)
        if isinstance(stmt, ir.Call):
            cause = f"on Ascend, {target.buffer.name} cannot be both reduced into and viewed as another dtype"
            raise UnsupportedError(cause, stmt.span, hint="copy it to another buffer")
        lets, early = with_early_reads(stmt)
        *indices, value = walk.exprs_of(early)
        bits, stores = build.reinterpret(value, unsigned(dtype.bits)), []
        for unit, place in units(ir.Load(target.buffer, tuple(indices))):
            part = op("bit_and", build.cast(op("shr", bits, place), unit.dtype), (1 << unit_bits) - 1)
            stores.append(assign(unit, part, stmt.span))
        return *lets, *stores

    def squeezed(at: ir.Load) -> ir.Load | None:
        return ir.Load(alone[at.buffer], _long_axes(at.buffer, at.indices)) if at.buffer in alone else None

    body = walk.rewrite_statements(walk.redirect(body, squeezed), written)
    return walk.map_all_exprs(body, walk.load_rewriter(loaded))


def _long_axes(buffer: ir.Buffer, parts: tuple[ir.Expr, ...]) -> tuple[ir.Expr, ...]:
    return tuple(part for part, extent in zip(parts, buffer.shape, strict=True) if extent != arith.ONE)


def _byte_of(buffer: ir.Buffer, indices: Sequence[ir.Expr]) -> ir.Load:
    """The byte that holds an element of a float4 tensor."""
    *rows, column = indices
    # The launcher counts an argument's strides in bytes.
    odd = [s for s in buffer.strides[:-1] if arith.known_factor(s) % 2 and (buffer.base or not s.vars)]
    if odd or buffer.strides[-1] != arith.ONE:
        cause = f"on Ascend, the rows of the float4 tensor {buffer.name} must be whole bytes"
        raise UnsupportedError(cause, buffer.span, hint="give it contiguous rows of an even length")
    shape = (*buffer.shape[:-1], arith.ceildiv(buffer.shape[-1], 2))
    strides = (*(arith.floordiv(stride, 2) for stride in buffer.strides[:-1]), arith.ONE)
    view = ir.Buffer(buffer.name, uint8, shape, strides, "global", buffer)
    return build.load(view, *rows, arith.floordiv(column, 2))


def _is_packed(buffer: ir.Buffer) -> bool:
    return buffer.scope == "global" and buffer.dtype.bits == 4


def pack_float4(body: ir.Block) -> ir.Block:
    """A loop leaves its float4 results on chip, and a second one writes them in pairs."""

    def staged(loop: ir.Parallel) -> ir.Block:
        stmts, packing = list(loop.body), []
        for position, stmt in enumerate(loop.body):
            if not (isinstance(stmt, ir.Store) and _is_packed(stmt.buffer) and loop.is_static and loop.vars):
                continue
            *outer, last = loop.vars
            pair, shape = arith.counter("pair", (last.hi + 1) // 2), [extent.lo for extent in loop.extents]
            even = [walk.substitute(index, {last: arith.mul(pair, 2)}) for index in stmt.indices]
            *across, along = (arith.stride_along(index, last) for index in stmt.indices)
            is_odd = any(arith.known_factor(n) % 2 for n in (even[-1], shape[-1], stmt.buffer.shape[-1]))
            is_plain = not any(i.buffers or i.vars & walk.all_bound_vars(loop.body) for i in stmt.indices)
            is_alone = walk.root_uses(loop.body)[stmt.buffer.root] == 1
            if along == 1 and set(across) <= {0} and is_plain and is_alone and not is_odd:
                codes = build.buffer("codes", uint8, shape, "fragment")
                stmts[position] = assign(ir.Load(codes, loop.vars), build.reinterpret(stmt.value, uint8))
                low, high = (build.load(codes, *outer, arith.mul_add(pair, 2, half)) for half in (0, 1))
                store = assign(_byte_of(stmt.buffer, even), op("bit_or", low, op("shl", high, 4)), stmt.span)
                extents = *loop.extents[:-1], arith.lift(shape[-1] // 2)
                packing.append(ir.Parallel((*outer, pair), extents, (store,)))
        return replace(loop, body=tuple(stmts)), *packing

    def unpacked(element: ir.Load) -> ir.Expr | None:
        if not _is_packed(element.buffer):
            return None
        byte = _byte_of(element.buffer, element.indices)
        is_low = build.compare("eq", arith.floormod(element.indices[-1], 2), 0)
        code, length = build.select(is_low, byte, op("shr", byte, 4)), element.buffer.shape[-1]
        if arith.known_factor(length) % 2:
            code = build.select(build.compare("lt", element.indices[-1], length), code, build.const(0, uint8))
        return build.reinterpret(code, element.dtype)

    body = walk.rewrite_statements(body, walk.only(ir.Parallel, staged))
    for at in (at for at in walk.writes(body) if _is_packed(at.buffer)):
        cause = f"on Ascend, the float4 tensor {at.buffer.name} can only be written in whole bytes"
        raise UnsupportedError(cause, at.stmt.span, hint="use T.copy on an even number of columns")
    return walk.map_all_exprs(body, walk.load_rewriter(unpacked))
