"""What `torch.export` took for granted, and what its program asserts, as calls that check it.

A condition becomes a slack: a dimension that is negative just where the condition is false. Torch keeps
most guards as Python text, which is all that a saved program has of them. It is read, never run.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree
from torch.utils._sympy.printers import PythonPrinter

from zellige.graph import dims, nodes
from zellige.graph import ops as R
from zellige.graph.aten.conversions import Unsupported, cast, require
from zellige.graph.aten.importer import Importer, Sizes
from zellige.graph.aten.program import Node, Program, aten
from zellige.graph.dims import Dim

_NEED_AN_ELEMENT = frozenset(f"aten::{name}" for name in ("amax", "amin", "max", "min", "max.dim", "min.dim"))
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: lambda base, count: dims.product([base] * operator.index(count)),
}
_SLACKS = {
    ast.LtE: lambda a, b: b - a,
    ast.Lt: lambda a, b: b - a - 1,
    ast.GtE: lambda a, b: a - b,
    ast.Gt: lambda a, b: a - b - 1,
    ast.Eq: lambda a, b: dims.minimum(a - b, b - a),
    ast.NotEq: lambda a, b: dims.maximum(a - b, b - a) - 1,
}
_EXTREMES = {"min": dims.minimum, "max": dims.maximum}
_ROUNDINGS = {"math.floor": operator.floordiv, "math.trunc": operator.floordiv, "math.ceil": dims.ceildiv}
_LARGEST_DENOMINATOR = 1000
_ABOUT_MEMORY = re.compile(r"\.stride\(\)|\.storage_offset\(\)|\._base\b")


def _dim(node: ast.expr, names: Mapping[str, Dim]) -> Dim:
    match node:
        case ast.Constant(value=int(value)):
            return int(value)
        case ast.UnaryOp(op=ast.USub()):
            return -_dim(node.operand, names)
        case ast.BinOp() if type(node.op) in _ARITHMETIC:
            return _ARITHMETIC[type(node.op)](_dim(node.left, names), _dim(node.right, names))
        case ast.Call(func=callee) if (extreme := _EXTREMES.get(ast.unparse(callee)[-3:])) is not None:
            return functools.reduce(extreme, (_dim(arg, names) for arg in node.args))
        case ast.Call(func=callee, args=[inner]) if ast.unparse(callee) in _ROUNDINGS:
            top, bottom = _ratio(inner, names)
            require(ast.unparse(callee) != "math.trunc" or dims.bounds(top)[0] >= 0, "a guard truncates")
            return _ROUNDINGS[ast.unparse(callee)](top, bottom)
    require(ast.unparse(node) in names, f"a guard depends on {ast.unparse(node)}")
    return names[ast.unparse(node)]


def _ratio(node: ast.expr, names: Mapping[str, Dim]) -> tuple[Dim, Dim]:
    """A number as a numerator and a denominator that is not negative. Only its last operation may round."""
    match node:
        case ast.Constant(value=float(value)) if math.isfinite(value):
            simple = Fraction(value).limit_denominator(_LARGEST_DENOMINATOR)
            require(float(simple) == value, f"a guard depends on the rounding of {value}")
            return simple.as_integer_ratio()
        case ast.Call(func=callee, args=[inner]) if ast.unparse(callee).endswith("float"):
            return _ratio(inner, names)
        case ast.UnaryOp(op=ast.USub()):
            top, bottom = _ratio(node.operand, names)
            return -top, bottom
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() | ast.Div()):
            (a, b), (c, d) = _ratio(node.left, names), _ratio(node.right, names)
            is_exact = all(isinstance(bottom, int) and bottom.bit_count() == 1 for bottom in (b, d))
            require(is_exact, f"a guard depends on the rounding of {ast.unparse(node)}")
            if isinstance(node.op, ast.Div):
                require(dims.bounds(c)[0] >= 0, f"a guard depends on the sign of {ast.unparse(node.right)}")
                return a * d, b * c
            return a * c if isinstance(node.op, ast.Mult) else _ARITHMETIC[type(node.op)](a * d, c * b), b * d
    return _dim(node, names), 1


def _slack(node: ast.expr, names: Mapping[str, Dim]) -> Dim:
    match node:
        case ast.Constant(value=bool(holds)):
            return holds - 1
        case ast.UnaryOp(op=ast.Not()):
            return -1 - _slack(node.operand, names)
        case ast.BoolOp():
            combine = dims.minimum if isinstance(node.op, ast.And) else dims.maximum
            return functools.reduce(combine, (_slack(value, names) for value in node.values))
        case ast.Compare() if all(type(op) in _SLACKS for op in node.ops):
            sides = [_ratio(side, names) for side in (node.left, *node.comparators)]
            links = zip(node.ops, sides, sides[1:], strict=False)
            slacks = (_SLACKS[type(op)](a * d, c * b) for op, (a, b), (c, d) in links)
            return functools.reduce(dims.minimum, slacks)
    raise Unsupported(f"it has the guard {ast.unparse(node)}")


def _sizes_by_path(exported: Any, program: Program) -> Iterator[tuple[str, Any]]:
    """Each size and integer among the user's inputs, under the spellings that guards have for it."""
    specs = zip(program.inputs, exported.graph_signature.input_specs, strict=True)
    flat = [value.example for value, spec in specs if spec.kind == InputKind.USER_INPUT]
    args, kwargs = _pytree.tree_unflatten(flat, exported.call_spec.in_spec)
    signature = exported.module_call_graph[0].signature
    named = dict(zip(signature.forward_arg_names or (), args, strict=False))
    starred: dict[str, list[Any]] = {}
    for name, arg in named.items():
        starred.setdefault(name.rpartition("_")[0], []).append(arg)
    local, gathered = {**named, **kwargs}, {**starred, "kwargs": kwargs, "flat_args": flat}
    local |= {name: value for name, value in gathered.items() if name not in local}
    for path, leaf in _pytree.tree_leaves_with_path(local):
        source = f"L{_pytree.keystr(path)}"
        if isinstance(leaf, torch.Tensor):
            yield from ((f"{source}.size()[{axis}]", size) for axis, size in enumerate(leaf.shape))
        elif isinstance(leaf, int | torch.SymInt):
            yield source, leaf


def _ranges(exported: Any, sources: Mapping[str, Any]) -> Iterator[str]:
    symbolic = {s: size.node.expr for s, size in sources.items() if isinstance(size, torch.SymInt)}
    for expr, allowed in exported.range_constraints.items():
        spelt = [source for source in symbolic if symbolic[source] == expr]
        if not spelt:
            continue
        # Torch records a minimum of 2 for a dimension without a name, and means it to take 0 and 1 too.
        is_named = not sources[spelt[0]].node.shape_env.source_name_to_debug_name.keys().isdisjoint(spelt)
        if allowed.lower > (0 if is_named else 2):
            yield f"{spelt[0]} >= {allowed.lower}"
        if allowed.upper < dims.LARGEST_SYMBOL:
            yield f"{spelt[0]} <= {allowed.upper}"


def guards_of(exported: Any) -> list[str]:
    """Those that torch wrote down, and that a `squeeze` meets no axis of 1 where it traced a longer one."""
    texts = list(exported._guards_code)
    for node in exported.graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (aten.squeeze, aten.squeeze_, aten.squeeze_copy):
            shape = node.args[0].meta["val"].shape
            axes = node.args[1] if node.args[1:] else node.kwargs.get("dim", range(len(shape)))
            sizes = [shape[axis] for axis in ([axes] if isinstance(axes, int) else axes) if shape]
            exprs = [size.node.expr for size in sizes if isinstance(size, torch.SymInt)]
            texts += [f"{PythonPrinter().doprint(expr)} != 1" for expr in exprs if expr.free_symbols]
    return texts


def take_guards(exported: Any, original: Sequence[str], program: Program, sizes: Sizes) -> list[nodes.Call]:
    """The assertions that stand for the guards. The nodes that they replace leave `program`.

    `original` are the guards from before the decomposition, which loses those of a loaded program.
    """
    sources = dict(_sizes_by_path(exported, program))
    names = {source: size if isinstance(size, int) else sizes.dim(size) for source, size in sources.items()}
    names.update((str(symbol), dim) for symbol, dim in sizes.symbols.items())
    texts = [*_ranges(exported, sources), *original, *exported._guards_code]
    for node in list(program.nodes):
        if node.op is aten._assert_scalar.default and isinstance(holds := node.args[0], bool | torch.SymBool):
            # The expression as it was written: its shape environment now takes it for true.
            texts.append(str(holds) if isinstance(holds, bool) else PythonPrinter().doprint(holds.node._expr))
            program.nodes.remove(node)
    assertions = []
    for text in dict.fromkeys(texts):
        if _ABOUT_MEMORY.search(text):  # A graph's arguments are made dense.
            continue
        tree = ast.parse(text, mode="eval").body
        message = re.sub(r"L\['(\w+)'\]", r"\1", ast.unparse(tree)).replace(".size()", ".shape")
        assertions.append(R.assert_le(0, _slack(tree, names), f"{message}, as torch.export recorded"))
    return assertions


def checks_of(node: Node, importer: Importer) -> Iterator[nodes.Call]:
    """What torch checks when it runs `node`, and its converter does not."""
    if node.op is aten._assert_async.msg:
        fails = R.logical_not(cast(importer.expression(node.args[0]), "bool"))
        yield R.check_indices(cast(fails, "int64"), 1, message=node.args[1])
    elif node.name in _NEED_AN_ELEMENT:
        given, result = (importer.sizes.dim(x.example.numel()) for x in (node.args[0], node.results[0]))
        if not isinstance(given, int):
            yield R.assert_le(result, given, f"that {node.name} reduces no empty axis")
