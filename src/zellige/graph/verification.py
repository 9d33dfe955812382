"""`verify=True`: run a graph before and after a rewrite on random inputs, and compare."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from zellige import dtypes
from zellige.graph import dims, reference, types
from zellige.graph.arrays import ShapeTuple, is_array
from zellige.graph.errors import RewriteError
from zellige.graph.module import as_module
from zellige.graph.nodes import Function, MatchCast

_SIZES = ((3, 5, 7, 11, 2, 13), (16, 8, 24, 32), (128,), (4,), (1,))
"""Values for the symbols: distinct ones first, then others for graphs that need multiples or equal sizes."""
_INTEGERS = ((1, 8), (0, 2), (0, 1))
"""Ranges for integer tensors. The later ones are for graphs that take them as indices."""
_TRIALS = 2


def _random_value(type_: Any, rng: np.random.Generator, trial: int, integers: tuple[int, int]) -> Any:
    if isinstance(type_, types.TupleStructInfo):
        return tuple(_random_value(field, rng, trial, integers) for field in type_.fields)
    if isinstance(type_, types.PrimStructInfo):
        return type_.value if type_.value is not None else bool(trial % 2) if type_.dtype == "bool" else 2
    if getattr(type_, "dims", None) is None:
        hint = "give the parameter a shape"
        raise RewriteError(f"verify=True cannot make up a value of type {type_}", hint=hint)
    if isinstance(type_, types.ShapeStructInfo):
        return ShapeTuple(type_.dims or ())
    dtype = dtypes.parse(type_.dtype or "float32")
    if dtype.is_float:
        # Every other trial is positive, or a logarithm or a root would hide everything behind NaN.
        values = rng.uniform(0.25, 1.25, type_.dims) if trial % 2 else rng.standard_normal(type_.dims)
    elif dtype == dtypes.bool_:
        values = rng.integers(0, 2, type_.dims) if type_.dims else trial % 2
    else:
        values = rng.integers(*integers, type_.dims)
    return np.asarray(values).astype(dtype.as_numpy())


def _random_inputs(
    function: Function, trial: int, integers: tuple[int, int]
) -> tuple[list[Any], dict[dims.Symbol, int]]:
    casts = {b.value: b.struct_info for b in reversed(function.body.bindings) if isinstance(b, MatchCast)}
    wanted = [casts.get(param, param.struct_info) for param in function.params]
    symbols = dict.fromkeys(symbol for type_ in wanted for symbol in types.symbols_in(type_))
    sizes = {symbol: _SIZES[trial][i % len(_SIZES[trial])] for i, symbol in enumerate(symbols)}
    rng = np.random.default_rng(trial)
    return [_random_value(types.substitute(type_, sizes), rng, trial, integers) for type_ in wanted], sizes


def _differences(before: Any, after: Any, path: str) -> Iterator[str]:
    if type(before) is type(after) is tuple and len(before) == len(after):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from _differences(*pair, f"{path}[{index}]")
    elif not (is_array(before) and is_array(after)):
        if is_array(before) or is_array(after) or before != after:
            yield f"{path} was {before!r} and is {after!r}"
    elif (before.shape, before.dtype) != (after.shape, after.dtype):
        yield f"{path} was {before.dtype}{list(before.shape)} and is {after.dtype}{list(after.shape)}"
    elif before.size:
        dtype, is_wrong = dtypes.parse(before.dtype), np.asarray(before != after)
        if dtype.is_float:
            old, new = before.astype(np.float64), after.astype(np.float64)
            typical = finite.mean() if (finite := np.abs(old[np.isfinite(old)])).size else 0
            # Sums may be taken in another order, so the error scales with the typical value too.
            tolerance = min(2.0 ** (-0.55 * dtype.mantissa_bits), 0.2)
            is_wrong = ~np.isclose(new, old, tolerance, tolerance * typical, equal_nan=True)
        if is_wrong.any():
            first = tuple(map(int, np.argwhere(is_wrong)[0]))
            example = f"at {list(first)} it was {before[first]} and is {after[first]}"
            yield f"{path} differs in {is_wrong.sum()} of {is_wrong.size} elements; {example}"


def assert_same_results(before: Any, after: Any) -> None:
    """Raise `RewriteError` unless each function that changed gives the same results, up to rounding."""
    old_module, new_module = as_module(before), as_module(after)
    for name, function in old_module.graph_functions().items():
        if function is new_module[name]:
            continue
        compared, refusal = 0, None
        for integers, trial in itertools.product(_INTEGERS, range(len(_SIZES))):
            inputs, sizes = _random_inputs(function, trial, integers)
            try:
                expected = reference.Reference(old_module).call(function, inputs)
            except ValueError as error:
                refusal = error
                continue
            try:
                result = reference.Reference(new_module).call(new_module[name], inputs)
                found = list(_differences(expected, result, "result"))
            except ValueError as error:
                found = [f"it now fails: {error}"]
            if found:
                inputs_text = "random inputs" + f" with {sizes}" * bool(sizes)
                raise RewriteError(f"the rewrite changes what {name} computes, on {inputs_text}", notes=found)
            if (compared := compared + 1) == _TRIALS:
                break
        if not compared:
            raise RewriteError(f"verify=True found no inputs that {name} accepts: {refusal}")
