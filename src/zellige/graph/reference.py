"""A graph in NumPy, by each operator's `reference`. Constant folding, `verify=True` and the tests rely on it.

A narrow float is computed in float32 and rounded after every operator.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zellige import dtypes
from zellige.errors import UnsupportedError
from zellige.graph import control, nodes, types, walk
from zellige.graph.arrays import NDArray, is_array, map_arrays
from zellige.graph.module import as_module, entry_of
from zellige.graph.ops.registry import op_name
from zellige.interpreter import scalars

Array = np.ndarray


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if dtypes.parse(array.dtype).is_narrow_float else array


def _rounded(result: Any, type_: Any, operands: Sequence[Any]) -> Any:
    if isinstance(type_, types.TupleStructInfo):
        return tuple(_rounded(*pair, operands) for pair in zip(result, type_.fields, strict=True))
    # A dtype that the type leaves open is that of the operands, conditions aside.
    given = (x.dtype for x in operands if is_array(x) and x.dtype != bool)
    return np.asarray(scalars.cast(np.asarray(result), dtypes.parse(type_.dtype or next(given, "bool"))))


class Reference(control.Interpreter):
    def adopt(self, array: Any) -> Array:
        return NDArray(array).numpy(copy=False)

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Array:
        return np.zeros(shape, dtypes.parse(dtype).as_numpy())

    def operator(self, call: nodes.Call, environment: control.Environment) -> Any:
        op, args = call.op, [self.value(arg, environment) for arg in call.args]
        if op.run is not None:
            return op.run(self, call, environment, *args)
        if op.reference is None:
            raise UnsupportedError(f"R.{op_name(call)} has a type, but cannot be run", call.span)
        attrs = walk.substitute_attr(call.attrs, environment)
        if op.is_exact:
            return map_arrays(op.reference(*args, **attrs), np.asarray)
        with np.errstate(all="ignore"):
            return _rounded(op.reference(*map_arrays(args, _widened), **attrs), call.struct_info, args)


def evaluate(graph: Any, *args: Any, name: str | None = None) -> Any:
    """Run a function, or a module's function `name`, in NumPy, one operator at a time.

    This is slow, and is the meaning that `build` must keep.
    """
    module = as_module(graph)
    reference = Reference(module)
    return reference.call(module[name or entry_of(module)], map_arrays(args, reference.adopt))
