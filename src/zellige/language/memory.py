"""Allocations, and views of them."""

from typing import Any

from zellige import dtypes
from zellige.dtypes import DType
from zellige.errors import DTypeError, ProgramError, ShapeError, UnsupportedError
from zellige.ir import Buffer, Expr, arith, build
from zellige.language import arrays, tracer, types, values
from zellige.language.arrays import Array
from zellige.language.vectors import VectorArray, VectorCell

_SCOPES = {"shared": "shared", "shared.dyn": "shared", "local": "local", "local.fragment": "fragment"}


def _with_lanes(shape: Any, lanes: int) -> tuple[Any, ...]:
    return (*map(values.from_index, arrays.shape_of(shape)), lanes)


def _allocate(name: str, shape: Any, dtype: Any, scope: str) -> Any:
    if (vector := types.vector_type(dtype)) is not None:
        return VectorArray(_allocate(name, _with_lanes(shape, vector.lanes), vector.element, scope))
    if scope in dtypes.ALL:
        raise ShapeError("a shape is one argument", hint=f"write the extents as a tuple: ((m, n), {scope!r})")
    if scope not in _SCOPES:
        hint = f"use one of {list(_SCOPES)}"
        raise UnsupportedError(f"the memory scope {scope!r} is not supported", hint=hint)
    array = arrays.on_chip(name, shape, dtype, _SCOPES[scope])
    tracer.current().allocated.add(array.buffer)
    return array


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Array:
    """An uninitialised tile in shared memory, one for each block."""
    return _allocate("shared", shape, dtype, scope)


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Array:
    """An uninitialised tile for each block, which the compiler spreads over its threads' registers."""
    return _allocate("fragment", shape, dtype, scope)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Array:
    """An uninitialised array for each thread."""
    return _allocate("local", shape, dtype, scope)


def alloc_var(dtype: Any, *args: Any, init: Any = None, scope: str = "local.var") -> Any:
    """A mutable scalar for each thread. It starts as `init`, or zero; assigning to its name stores."""
    given = [arg for arg in (*args, init) if arg is not None and not isinstance(arg, str)]
    if len(given) > 1:
        raise ProgramError("T.alloc_var takes one initial value")
    tracer.in_kernel("T.alloc_var")
    if (vector := types.vector_type(dtype)) is not None:
        return VectorCell(vector, given[0] if given else 0)
    return arrays.new_cell("var", dtype, given[0] if given else 0)


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Array:
    """An uninitialised global tensor that lives for one call, shared by all its kernels."""
    now = tracer.current("T.alloc_global")
    array = arrays.new_array("scratch", dtype, arrays.shape_of(shape), "global")
    now.scratch.append(array.buffer)
    return array


def alloc_buffer(shape: Any, dtype: Any = "float32", *, scope: str = "global") -> Array:
    """An uninitialised buffer in the scope that is named."""
    return alloc_global(shape, dtype) if scope == "global" else alloc_local(shape, dtype, scope)


def view(src: Array, shape: Any = None, dtype: Any = None, strides: Any = None) -> Any:
    """The memory of `src` under another shape, dtype or strides. The number of bits must not change."""
    if not isinstance(src, Array | VectorArray):
        raise DTypeError(f"a view needs a whole buffer, got {src!r}")
    shape, dtype = src.shape if shape is None else shape, src.dtype if dtype is None else dtype
    src = arrays.scalars_of(src)
    if (vector := types.vector_type(dtype)) is not None and strides is None:
        return VectorArray(view(src, _with_lanes(shape, vector.lanes), vector.element))
    base, extents, plain = src.buffer, arrays.shape_of(shape), arrays.kind_for(dtype)[1]
    if src.placement:
        raise UnsupportedError(f"{base.name} has a layout, so it cannot be viewed")
    is_dense = base.strides == arith.dense_strides(base.shape)
    steps = arith.dense_strides(extents) if is_dense else _strides_of_view(base, extents, plain)
    if strides is not None and arrays.shape_of(strides) != steps:
        message = f"this view of {base.name} can have only the strides {arrays.shape_text(steps)}"
        raise UnsupportedError(message, hint="permute the subscripts instead")
    if not is_dense:
        return arrays.alias(base, dtype, extents, steps)
    old, new = _bits(base.shape, base.dtype), _bits(extents, plain)
    is_equal = build.compare("eq", old, new)
    message = f"a view of {base.name} as {plain}{arrays.shape_text(extents)} must keep its size"
    if is_equal == build.FALSE or (is_equal != build.TRUE and base.scope != "global"):
        raise ShapeError(f"{message}: {old} bits, not {new}", notes=[arrays.describe(base)])
    tracer.current().emit_check(build.compare("le", new, old), message)
    return arrays.alias(base, dtype, extents)


def _bits(shape: tuple[Expr, ...], dtype: DType) -> Expr:
    return arith.product((*shape, dtype.bits))


def _strides_of_view(base: Buffer, shape: tuple[Expr, ...], dtype: DType) -> tuple[Expr, ...]:
    """A strided tensor keeps its leading axes. Only its contiguous tail can be cut up anew."""
    dense = arith.dense_strides(base.shape)
    kept = 1 + max(axis for axis, stride in enumerate(base.strides) if stride != dense[axis])
    old_tail, new_tail = _bits(base.shape[kept:], base.dtype), _bits(shape[kept:], dtype)
    strides_bits = [arith.mul(stride, base.dtype.bits) for stride in base.strides[:kept]]
    is_whole = all(arith.known_factor(stride) % dtype.bits == 0 for stride in strides_bits)
    if shape[:kept] != base.shape[:kept] or old_tail != new_tail or not is_whole:
        raise UnsupportedError(
            f"{base.name} has the strides {arrays.shape_text(base.strides)}, which do not allow a view "
            f"as {dtype}{arrays.shape_text(shape)}",
            hint=f"keep its first {kept} axes, or declare it as a contiguous T.Tensor",
        )
    leading = (arith.floordiv(stride, dtype.bits) for stride in strides_bits)
    return *leading, *arith.dense_strides(shape[kept:])


def reshape(src: Array, shape: Any) -> Array:
    """The elements of `src`, in the same order, under another shape."""
    return view(src, shape)
