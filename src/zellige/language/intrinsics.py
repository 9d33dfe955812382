"""The functions of C and of CUDA that `T.call_extern` builds from the language's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from zellige.ir.ops import MATH, WARP
from zellige.language import maths, threads, values
from zellige.language.values import Value

_Function = Callable[..., Any]

_MATHS: dict[str, _Function] = {
    **{name: getattr(maths, name) for name in (*MATH, "sqrt", "floor", "ceil", "trunc", "copysign", "fmod")},
    **{"fabs": maths.abs, "fmin": maths.min, "fmax": maths.max, "fma": maths.ieee_fmaf, "rint": maths.round},
    **{"fdivide": maths.ieee_fdiv},
}


def _on(dtype: str, function: _Function) -> _Function:
    """`function`, with its arguments converted as C converts them for a parameter of `dtype`."""
    return lambda *args: function(*(maths.cast(arg, dtype) for arg in args))


def _converting(source: str, target: str, convert: _Function = maths.cast) -> _Function:
    return _on(source, lambda x: convert(x, target))


def _towards_zero(x: Value, dtype: str) -> Value:
    nearest = values.pin(maths.cast(x, dtype), "nearest")
    went_outwards = maths.abs(maths.cast(nearest, x.dtype)) > maths.abs(x)
    bits = maths.reinterpret(nearest, "uint16") - maths.cast(went_outwards, "uint16")
    return maths.reinterpret(bits, dtype)


def _shuffling(shuffle: _Function) -> _Function:
    return lambda mask, value, lane, width=WARP: shuffle(value, lane, width, mask)


def _mask_first(function: _Function) -> _Function:
    return lambda mask, value: function(value, mask)


_ROUNDINGS: dict[str, _Function] = {"": maths.cast, "_rn": maths.cast, "_rz": _towards_zero}

_INTRINSICS: dict[str, _Function] = {
    "__fadd_rn": _on("float32", maths.ieee_add),
    "__fsub_rn": _on("float32", maths.ieee_sub),
    "__fmul_rn": _on("float32", maths.ieee_mul),
    "__fmaf_rn": _on("float32", maths.ieee_fmaf),
    "__popc": _on("uint32", maths.popcount),
    "__popcll": _on("uint64", maths.popcount),
    "__clz": _on("int32", maths.clz),
    "__clzll": _on("int64", maths.clz),
    "__ffs": _on("int32", maths.find_first_set),
    "__ffsll": _on("int64", maths.find_first_set),
    "__float_as_int": _converting("float32", "int32", maths.reinterpret),
    "__float_as_uint": _converting("float32", "uint32", maths.reinterpret),
    "__int_as_float": _converting("int32", "float32", maths.reinterpret),
    "__uint_as_float": _converting("uint32", "float32", maths.reinterpret),
    "__half2float": _converting("float16", "float32"),
    "__bfloat162float": _converting("bfloat16", "float32"),
    **{
        f"__float2{name}{suffix}": _converting("float32", dtype, convert)
        for name, dtype in (("half", "float16"), ("bfloat16", "bfloat16"))
        for suffix, convert in _ROUNDINGS.items()
    },
    "__shfl_sync": _shuffling(threads.shfl_sync),
    "__shfl_xor_sync": _shuffling(threads.shfl_xor),
    "__shfl_up_sync": _shuffling(threads.shfl_up),
    "__shfl_down_sync": _shuffling(threads.shfl_down),
    "__ballot_sync": _mask_first(threads.ballot_sync),
    "__any_sync": _mask_first(threads.any_sync),
    "__all_sync": _mask_first(threads.all_sync),
    "__match_any_sync": _mask_first(threads.match_any_sync),
    "__syncwarp": threads.sync_warp,
    "__syncthreads": threads.sync_threads,
}


def portable(name: str) -> _Function | None:
    """The function of that name, if every backend can run it."""
    stem = name.removeprefix("__")
    if stem in _MATHS:
        return _on("float64", _MATHS[stem])
    if stem.removesuffix("f") in _MATHS:
        return _on("float32", _MATHS[stem.removesuffix("f")])
    return _INTRINSICS.get(name)
