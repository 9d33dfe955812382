"""Calls that leave the graph: to kernels and to registered Python functions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zellige.entry.kernel import compile
from zellige.errors import UnsupportedError
from zellige.graph import types
from zellige.graph.arrays import NDArray, map_arrays
from zellige.graph.errors import GraphError, GraphTypeError
from zellige.graph.nodes import Call, Expr, ExternFunc, Op, PrimFunc, Tuple, as_expr
from zellige.graph.ops import rules
from zellige.graph.ops.deferred import t
from zellige.graph.ops.registry import declared_type, offer, operator
from zellige.graph.types import StructInfo, TupleStructInfo
from zellige.ir import walk

EXTERNAL_FUNCTIONS: dict[str, Callable[..., Any]] = {}


def register_func(name: Any, f: Callable[..., Any] | None = None, override: bool = False) -> Any:
    """Make a Python function callable from graphs under `name`. Also a decorator."""

    def register(function: Callable[..., Any], key: str = name) -> Callable[..., Any]:
        if key in EXTERNAL_FUNCTIONS and not override:
            raise GraphTypeError(f"a function named {key!r} is registered already", hint="pass override=True")
        EXTERNAL_FUNCTIONS[key] = function
        return function

    if callable(name):
        return register(name, name.__name__)
    return register if f is None else register(f)


def _callee(func: Any) -> Expr:
    return ExternFunc(func) if isinstance(func, str) else as_expr(func)


def _declared(annotation: Any) -> list[StructInfo]:
    if isinstance(annotation, list | tuple):
        return list(map(types.as_type, annotation))
    return [] if annotation is None else [annotation]


def _filling_call(name: str, func: Any, args: Any, result: Any, sizes: Any = None, **attrs: Any) -> Call:
    if result is None:
        raise GraphTypeError(f"R.{name} needs the type of its result")
    inputs = as_expr(args)
    if not isinstance(inputs, Tuple):
        inputs = Tuple(inputs if isinstance(inputs.struct_info, TupleStructInfo) else [inputs])
    operands = _callee(func), inputs, *(() if sizes is None else [rules.as_shape(sizes)])
    return Call(Op.get(f"relax.{name}"), operands, attrs, [declared_type(_declared(result))])


def _allocating(func: StructInfo, args: StructInfo, *sizes: StructInfo, declared: Any) -> StructInfo:
    result = declared_type(declared)
    for each in getattr(result, "fields", [result]):
        if rules.tensor(each).dims is None:
            raise rules.Mismatch(f"the result {each} needs a shape, to be allocated")
    return result


def _filled(host: Any, call: Call, environment: Any, fill: Callable[[tuple[Any, ...]], Any]) -> Any:
    """New arrays of the types that `call` declares, after `fill` has had them."""
    declared = types.substitute(call.struct_info, environment)
    results = tuple(host.allocate(each.dims, each.dtype) for each in getattr(declared, "fields", [declared]))
    fill(results)
    return results if isinstance(declared, TupleStructInfo) else results[0]


def _tile_program(kernel: Any, call: Call) -> Any:
    """The tile program behind the callee of `R.call_tir`."""
    if not isinstance(kernel, PrimFunc):
        raise GraphError(f"R.call_tir takes a kernel, not {kernel}", call.span)
    if kernel.source is not None:
        message = f"{kernel.name} is written in TVM's loop language, which Zellige cannot compile"
        raise UnsupportedError(message, call.span, hint="write it as a tile program, with zellige.language")
    if kernel.program is None:
        hint = f"pass kernels={{{kernel.name!r}: ...}} to load or from_source"
        raise GraphError(f"the kernel {kernel.name!r} is only named in this graph", call.span, hint=hint)
    return kernel.program


def _in_place(call: Call) -> Sequence[int]:
    """For each result of a kernel, the argument that becomes it, or -1."""
    return call.attrs.get("inplace_indices") or [-1] * len(getattr(call.struct_info, "fields", [None]))


def _run_kernel(host: Any, call: Call, environment: Any, kernel: Any, inputs: Any, sizes: Any = ()) -> Any:
    copies = map_arrays(inputs, lambda array: np.array(array, order="C"))

    def fill(results: Sequence[Any]) -> None:
        pairs = list(zip(results, _in_place(call), strict=True))
        compile(_tile_program(kernel, call))(*copies, *(new for new, source in pairs if source < 0), *sizes)
        for result, source in pairs:
            result[...] = result if source < 0 else copies[source]

    return _filled(host, call, environment, fill)


def _lower_kernel(call: Call, kernel: Any, inputs: Sequence[Any], sizes: types.Dims = ()) -> Any:
    program, declared, sources = _tile_program(kernel, call), call.struct_info, _in_place(call)
    arguments = (*inputs, *[None] * sources.count(-1), *sizes)
    if len(program.params) != len(arguments) or program.outputs:
        given = f"{len(inputs)} arguments, {sources.count(-1)} results and {len(sizes)} sizes"
        message = f"{program.func.name} has {len(program.params)} parameters, but is given {given}"
        hint = "a kernel takes its results as parameters, after its inputs"
        raise GraphTypeError(f"R.call_tir: {message}", call.span, hint=hint)
    written = walk.written_roots(program.func.body)
    for position, param in enumerate(program.func.params[: len(inputs)]):
        if param in written and position not in sources:
            message = f"R.call_tir: {program.func.name} writes to its argument {param.name!r}"
            hint = "graph values never change; write to a result, or name it in R.call_tir_inplace"
            raise GraphTypeError(message, call.span, hint=hint)
    slots = (None if n < 0 else sum(isinstance(x, t.Tensor) for x in inputs[:n]) for n in sources)
    results = zip(getattr(declared, "fields", [declared]), slots, strict=True)
    found = t.call_kernel(program, arguments, ((each.dims, each.dtype, None, slot) for each, slot in results))
    return found if isinstance(declared, types.TupleStructInfo) else found[0]


@operator("call_tir", _allocating, run=_run_kernel, lower=_lower_kernel, fills_results=True)
def call_tir(
    gvar: Any, args: Any, out_sinfo: Any = None, tir_vars: Any = None, *, out_ty: Any = None
) -> Call:
    """Call a kernel, whose parameters are `args`, then the results, then `tir_vars`.

    `gvar` is a `T.prim_func`, or names one in the module. A list of result types gives a tuple.
    """
    return _filling_call("call_tir", gvar, args, out_sinfo or out_ty, tir_vars)


def _partly_in_place(
    func: StructInfo, args: Any, *sizes: StructInfo, declared: Any, inplace_indices: Any
) -> StructInfo:
    result = _allocating(func, args, declared=declared)
    fields = getattr(result, "fields", [result])
    rules.demand(len(inplace_indices) == len(fields), "expected one of inplace_indices for each result")
    for source, field in zip(inplace_indices, fields, strict=True):
        is_alike = source >= 0 and args.fields[source : source + 1] == (field,)
        if source != -1 and not (is_alike and inplace_indices.count(source) == 1):
            raise rules.Mismatch(f"the result {field} needs an argument of its own, of that type")
    return result


@operator("call_tir_inplace", _partly_in_place, run=_run_kernel, lower=_lower_kernel, fills_results=True)
def call_tir_inplace(
    gvar: Any,
    args: Any,
    inplace_indices: Any,
    out_sinfo: Any = None,
    tir_vars: Any = None,
    *,
    out_ty: Any = None,
) -> Call:
    """As `call_tir`, but a result is what the kernel makes of the argument at its index, unless that is -1.

    The argument's value stays as it was: the kernel gets a copy wherever that could be noticed.
    """
    attrs = {"inplace_indices": rules.integers(inplace_indices)}
    return _filling_call("call_tir_inplace", gvar, args, out_sinfo or out_ty, tir_vars, **attrs)


def _run_filling(host: Any, call: Call, environment: Any, function: Any, inputs: Any) -> Any:
    return _filled(host, call, environment, lambda new: function(*map_arrays(inputs + new, NDArray)))


@operator("call_dps_packed", _allocating, run=_run_filling, fills_results=True)
def call_dps_packed(func: Any, args: Any, out_sinfo: Any = None, *, out_ty: Any = None) -> Call:
    """Call a registered function with `args` and then the results, which it fills."""
    return _filling_call("call_dps_packed", func, args, out_sinfo or out_ty)


def call_packed(func: Any, *args: Any, sinfo_args: Any = None, ty_args: Any = None) -> Call:
    """Call a registered function, which may have side effects."""
    return Call(_callee(func), args, None, _declared(sinfo_args or ty_args))


offer("call_packed", call_packed)  # The function itself is the callee of such a call, so it has no operator.


def _run_pure(host: Any, call: Call, environment: Any, function: Any, *args: Any) -> Any:
    return host.invoke(function, args, call)


@operator("call_pure_packed", lambda *args, declared=(): declared_type(declared), run=_run_pure)
def call_pure_packed(func: Any, *args: Any, sinfo_args: Any = None, ty_args: Any = None) -> Call:
    declared = _declared(sinfo_args or ty_args)
    return Call(Op.get("relax.call_pure_packed"), (_callee(func), *args), None, declared)
