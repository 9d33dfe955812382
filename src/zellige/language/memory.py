"""Allocations, and views of them."""

from __future__ import annotations

from typing import Any

from zellige import dtypes
from zellige.dtypes import DType
from zellige.errors import DTypeError, ProgramError, ShapeError, UnsupportedError
from zellige.ir import Buffer, Expr, arith, build
from zellige.language import arrays, tracer, values
from zellige.language.arrays import Array, Cell

_SCOPES = {"shared": "shared", "shared.dyn": "shared", "local": "local", "local.fragment": "fragment"}


def _scope(name: str) -> str:
    if name in dtypes.ALL:
        raise ShapeError("a shape is one argument", hint=f"write the extents as a tuple: ((m, n), {name!r})")
    if name not in _SCOPES:
        raise UnsupportedError(
            f"the memory scope {name!r} is not supported", hint=f"use one of {list(_SCOPES)}"
        )
    return _SCOPES[name]


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Array:
    """An uninitialised tile in shared memory, one for each block."""
    return arrays.on_chip("shared", shape, dtype, _scope(scope))


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Array:
    """An uninitialised tile for each block, which the compiler spreads over its threads' registers."""
    return arrays.on_chip("fragment", shape, dtype, _scope(scope))


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Array:
    """An uninitialised array for each thread."""
    return arrays.on_chip("local", shape, dtype, _scope(scope))


def alloc_var(dtype: Any, *args: Any, init: Any = None, scope: str = "local.var") -> Cell:
    """A mutable scalar for each thread. It starts as `init`, or zero; assigning to its name stores."""
    given = [arg for arg in (*args, init) if arg is not None and not isinstance(arg, str)]
    if len(given) > 1:
        raise ProgramError("T.alloc_var takes one initial value")
    tracer.in_kernel("T.alloc_var")
    return arrays.new_cell("var", dtype, given[0] if given else 0)


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Array:
    """An uninitialised global tensor that lives for one call, shared by all its kernels."""
    now = tracer.current("T.alloc_global")
    buffer = build.buffer("scratch", dtypes.parse(dtype), arrays.shape_of(shape), "global", span=now.span())
    now.scratch.append(buffer)
    now.unnamed.add(buffer)
    return Array(buffer)


def alloc_buffer(shape: Any, dtype: Any = "float32", *, scope: str = "global") -> Array:
    """An uninitialised buffer in the scope that is named."""
    return alloc_global(shape, dtype) if scope == "global" else alloc_local(shape, dtype, scope)


def view(src: Array, shape: Any = None, dtype: Any = None) -> Array:
    """The memory of `src` under another shape or dtype. The total number of bits must not change."""
    if not isinstance(src, Array):
        raise DTypeError(f"a view needs a whole buffer, got {src!r}")
    base = src.buffer
    extents = base.shape if shape is None else arrays.shape_of(shape)
    plain = base.dtype if dtype is None else dtypes.parse(dtype)
    if src.placement:
        raise UnsupportedError(f"{base.name} has a layout, so it cannot be viewed")
    if base.strides != arith.dense_strides(base.shape):
        return _named_view(base, plain, extents, _strides_of_view(base, extents, plain))
    old, new = (
        arith.product((*sizes, of.bits)) for sizes, of in ((base.shape, base.dtype), (extents, plain))
    )
    is_equal = build.compare("eq", old, new)
    message = f"a view of {base.name} as {plain}{arrays.shape_text(extents)} must keep its size"
    if is_equal == build.FALSE or (is_equal != build.TRUE and base.scope != "global"):
        raise ShapeError(f"{message}: {old} bits, not {new}", notes=[arrays.describe(base)])
    if is_equal != build.TRUE:
        from zellige.language.checks import device_assert

        device_assert(values.from_expr(build.compare("le", new, old)), message)
    return _named_view(base, plain, extents, arith.dense_strides(extents))


def _named_view(base: Buffer, dtype: DType, shape: tuple[Expr, ...], strides: tuple[Expr, ...]) -> Array:
    now = tracer.current()
    buffer = Buffer(f"{base.name}_view", dtype, shape, strides, base.scope, base, now.span())
    now.unnamed.add(buffer)
    return Array(buffer)


def _strides_of_view(base: Buffer, shape: tuple[Expr, ...], dtype: DType) -> tuple[Expr, ...]:
    """A strided tensor keeps its leading axes. Only its contiguous tail can be cut up anew."""
    dense = arith.dense_strides(base.shape)
    kept = 1 + max(axis for axis, stride in enumerate(base.strides) if stride != dense[axis])
    old_tail, new_tail = (
        arith.product((*base.shape[kept:], base.dtype.bits)),
        arith.product((*shape[kept:], dtype.bits)),
    )
    strides_bits = [arith.mul(stride, base.dtype.bits) for stride in base.strides[:kept]]
    is_whole = all(arith.known_factor(stride) % dtype.bits == 0 for stride in strides_bits)
    if shape[:kept] != base.shape[:kept] or old_tail != new_tail or not is_whole:
        raise UnsupportedError(
            f"{base.name} has the strides {arrays.shape_text(base.strides)}, which do not allow a view "
            f"as {dtype}{arrays.shape_text(shape)}",
            hint=f"keep its first {kept} axes, or declare it as a contiguous T.Tensor",
        )
    return (
        *(arith.floordiv(stride, dtype.bits) for stride in strides_bits),
        *arith.dense_strides(shape[kept:]),
    )


def reshape(src: Array, shape: Any) -> Array:
    """The elements of `src`, in the same order, under another shape."""
    return view(src, shape)
