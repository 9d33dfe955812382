"""Turns ATen nodes into graph expressions, one at a time, and those into a function."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import is_nested_int

from zellige import dtypes
from zellige.errors import ZelligeError
from zellige.graph import dims, walk
from zellige.graph import ops as R
from zellige.graph.aten import attention, pointwise, products, reductions, scatters  # noqa: F401
from zellige.graph.aten.conversions import CONVERTERS, Output, Unsupported, conformed, dtype_name, require
from zellige.graph.aten.decompositions import decompositions_of
from zellige.graph.aten.program import SYMBOLIC, Node, Program, Value, map_leaves, size_key
from zellige.graph.aten.recording import Recordings
from zellige.graph.aten.rehearsal import objection_to
from zellige.graph.builder import Blocks
from zellige.graph.dims import Dim, Symbol
from zellige.graph.nodes import DataflowVar, Expr, SeqExpr, Tuple, Var
from zellige.graph.ops.composing import cast
from zellige.graph.ops.rules import Mismatch
from zellige.graph.types import TensorStructInfo

_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64}
)
_DEEPEST_DECOMPOSITION = 6
_OF_FLOATS = dict(Add=R.add, Mul=R.multiply, FloatPow=R.power, FloatTrueDiv=R.divide, IntTrueDiv=R.divide)
EXPANDERS: dict[Any, Callable[[Importer, Node], Sequence[Any]]] = {}
"""Converters of operators from outside ATen. They fetch the operands that they need."""


@functools.cache
def _symbol(name: str, least: int) -> Symbol:
    """Equal symbols in two graphs let them share kernels."""
    return Symbol(name, least=least)


class Sizes:
    """Torch's symbolic sizes as dimensions."""

    def __init__(self, program: Program) -> None:
        self.sources = program.symbol_sources()
        """As they are now. Torch may replace a symbol later, once it has learnt more about it."""
        self.symbols: dict[Any, Symbol] = {}
        tensors = [value.example for value in program.inputs if isinstance(value.example, torch.Tensor)]
        self.integer_arguments = self.sources.keys() - {size_key(n) for x in tensors for n in x.shape}
        """The symbols that are no input's extent, and so may be any number."""
        self.unbounded: set[Dim] = set()
        """Products of extents that might not fit 64 bits."""
        self.usual: dict[Symbol, int] = {}
        """The symbols' values in the call that is being compiled."""
        self._known: dict[Any, Dim] = {}
        for symbol, (value, how, axis) in self.sources.items():
            size = getattr(value.example, how)(axis) if how else value.example
            if is_nested_int(size):
                continue
            least = size.node.shape_env.var_to_range[symbol].lower
            # An integer argument may be negative or huge, which no dimension is.
            if least >= 0 and (size.node.hint or 0) <= dims.LARGEST_SYMBOL:
                self.symbols[symbol] = _symbol(str(symbol), min(int(least), 1))
                self.usual[self.symbols[symbol]] = size.node.hint or 0

    def number(self, expr: Any) -> Expr:
        """A SymPy expression such as `1 / sqrt(n)` as a tensor of rank 0."""
        if expr.is_Number or expr.is_integer:
            return cast(float(expr) if expr.is_Number else self._convert(expr), "float64")
        if (kind := type(expr).__name__) in ("ToFloat", "OpaqueUnaryFn_sqrt"):
            return self.number(*expr.args) if kind == "ToFloat" else R.sqrt(self.number(*expr.args))
        require(kind in _OF_FLOATS, "a number is known only at run time")
        return functools.reduce(_OF_FLOATS[kind], map(self.number, expr.args))

    def dim(self, size: Any) -> Dim:
        if type(expr := size_key(size)) is not int and expr not in self._known:
            self._known[expr] = dims.as_dim(self._convert(expr))
        return expr if type(expr) is int else self._known[expr]

    def _convert(self, expr: Any) -> Dim:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            require(expr in self.symbols, "a size or a number is known only from data")
            return self.symbols[expr]
        kind, args = type(expr).__name__, [self._convert(arg) for arg in expr.args]
        found, is_of_extents = self._apply(kind, args), self.integer_arguments.isdisjoint(expr.free_symbols)
        if kind.endswith(("Div", "Mod")):
            require(is_of_extents or dims.bounds(args[1])[0] > 0, "an integer's divisor may be zero")
        if max(map(abs, dims.bounds(found))) > dtypes.int64.highest:
            require(is_of_extents, "an integer may not fit 64 bits")
            self.unbounded.add(found)
        return found

    @staticmethod
    def _apply(kind: str, args: list[Dim]) -> Dim:
        if kind in ("Pow", "PowByNatural") and isinstance(args[1], int) and args[1] > 0:
            return dims.product([args[0]] * args[1])
        if kind in ("Max", "Min"):
            return functools.reduce(dims.maximum if kind == "Max" else dims.minimum, args)
        if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
            return args[0] // args[1] if kind.endswith("Div") else args[0] % args[1]
        require(kind in ("Add", "Mul"), f"a size is computed with {kind}")
        return sum(args) if kind == "Add" else dims.product(args)

    def type_of(self, example: Any) -> TensorStructInfo:
        require(isinstance(example, torch.Tensor), "it takes or gives something other than tensors")
        require(example.layout == torch.strided and not example.is_nested, "a tensor is not dense")
        is_known = example.dtype in _DTYPES and not example.is_neg()
        require(is_known, f"a tensor is {dtype_name(example.dtype)}")
        return TensorStructInfo([self.dim(size) for size in example.shape], dtype_name(example.dtype))


class Importer:
    """`fetch` gives the expression for a value that no node here has produced."""

    def __init__(
        self, sizes: Sizes, recordings: Recordings, used: Container[Value], fetch: Callable[[Value], Expr]
    ) -> None:
        self.sizes, self._recordings, self.used, self._fetch = sizes, recordings, used, fetch
        self.expressions: dict[Value, Expr] = {}
        self.shared: dict[Any, Any] = {}

    def add(self, node: Node) -> None:
        """Give its results their expressions, or raise `Unsupported`."""
        self._add(node, self.used, 0)
        if objection := objection_to(node):
            for value in node.results:
                self.expressions.pop(value, None)
            raise Unsupported(f"torch rejects such arguments ({objection})")

    def expression(self, value: Value) -> Expr:
        if value not in self.expressions:
            self.expressions[value] = self._fetch(value)
        return self.expressions[value]

    def result_of(self, op: Any, node: Node) -> Expr:
        """What another operator would give for the arguments of `node`."""
        with contextlib.suppress(Exception):
            return self._inline(op, node, (True,), 0)[0]
        raise Unsupported("it has no lowering")

    def traced(self, function: Callable[..., Any], args: Any, node: Node) -> Expr:
        """What a torch function gives for values. It is a part of `node`."""
        return self._inline(function, Node(function, args, {}, origin=node.origin), (True,), 0)[0]

    def _argument(self, leaf: Any, is_pointwise: bool) -> Any:
        if isinstance(leaf, torch.SymFloat) and leaf.node.expr.is_Number:
            return float(leaf.node.expr)
        if isinstance(leaf, torch.SymFloat) and is_pointwise:
            return self.sizes.number(leaf.node.expr)
        if isinstance(leaf, SYMBOLIC):
            require(isinstance(leaf, torch.SymInt), "a number is known only at run time")
            return self.sizes.dim(leaf)
        return self.expression(leaf) if type(leaf) is Value else leaf

    def _add(self, node: Node, used: Container[Value], depth: int) -> None:
        results = node.result if isinstance(node.result, list) else [node.result]
        wanted = tuple(value in used for value in results)
        if node.op in CONVERTERS:
            found = self._convert(node, results[0], wanted)
        elif node.op in EXPANDERS:
            found = EXPANDERS[node.op](self, node)
        else:
            found = self._decompose(node, wanted, depth)
        done = {}
        for value, expr, is_wanted in zip(results, found, wanted, strict=True):
            if is_wanted:
                require(expr is not None, "one of its results has no counterpart")
                done[value] = conformed(expr, self.sizes.type_of(value.example))
        self.expressions.update(done)

    def _convert(self, node: Node, first: Value | None, wanted: tuple[bool, ...]) -> Sequence[Any]:
        type_ = self.sizes.type_of(first and first.example)
        # Torch's conversions to float8 have their own rule for overflow.
        require(not type_.dtype.startswith("float8"), f"its result is {type_.dtype}")
        is_pointwise = torch.Tag.pointwise in getattr(node.op, "tags", ())
        args, kwargs = map_leaves((node.args, node.kwargs), lambda leaf: self._argument(leaf, is_pointwise))
        target = Output(node, type_.dims or (), type_.dtype, wanted, self.shared)
        try:
            found = CONVERTERS[node.op](target, *args, **kwargs)
        except (ZelligeError, Mismatch, TypeError, IndexError, ZeroDivisionError, OverflowError) as error:
            # Ranks of 0, unprovable shapes and rare keywords end here, and torch computes them.
            raise Unsupported(f"it has unusual arguments ({getattr(error, 'message', error)})") from None
        return found if isinstance(found, list) else [found]

    def _decompose(self, node: Node, wanted: tuple[bool, ...], depth: int) -> Sequence[Any]:
        op = node.op
        require(isinstance(op, torch._ops.OpOverload) and op.namespace == "aten", "it is no ATen operator")
        require(not node.may_write, "it writes in place")
        require(torch.Tag.nondeterministic_seeded not in op.tags, "it draws from torch's generator")
        for value in node.operands:
            self.sizes.type_of(value.example)
        for function in decompositions_of(node) if depth < _DEEPEST_DECOMPOSITION else ():
            # Torch's decompositions raise what they like on arguments that they do not cover.
            with contextlib.suppress(Exception):
                return self._inline(function, node, wanted, depth)
        raise Unsupported("it has no lowering")

    def _inline(
        self, function: Callable[..., Any], node: Node, wanted: Sequence[bool], depth: int
    ) -> list[Any]:
        nodes, result = self._recordings.call(function, node.args, node.kwargs, node.origin)
        results = list(result) if isinstance(result, tuple | list) else [result]
        outputs = [value if is_wanted else None for value, is_wanted in zip(results, wanted, strict=True)]
        inner = Program([], nodes, outputs)
        used = inner.remove_dead_nodes()
        for each in inner.nodes:
            self._add(each, used, depth + 1)
        return [value and self.expression(value) for value in inner.outputs]


def body_of(results: Iterable[Expr]) -> SeqExpr:
    """One dataflow block that returns the tuple of `results`."""
    scope = Blocks(is_dataflow=True)
    return scope.finish(scope.bind(Tuple(results), is_output=True))


def parameters_of(body: SeqExpr) -> list[Var]:
    read = (var for binding in body.bindings for var in walk.reads(binding.value))
    return list(dict.fromkeys(var for var in read if type(var) is not DataflowVar))
