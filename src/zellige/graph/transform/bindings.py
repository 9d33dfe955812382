"""Passes over the bindings of one function at a time."""

from collections import ChainMap, Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from zellige.errors import ZelligeError
from zellige.graph import analysis, dims, nodes, types, visitors, walk
from zellige.graph.dpl.search import regions_of
from zellige.graph.errors import GraphError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Binding, Call, Constant, DataflowBlock, DataflowVar, Function, SeqExpr, Var
from zellige.graph.ops.registry import op_of
from zellige.graph.pipelines import FunctionPass, Pass
from zellige.graph.rewrite.cleanup import shortcut, value_key, with_exact_outputs
from zellige.graph.rewrite.driver import normalised


def Normalize() -> Pass:
    """Binds every nested call to a variable."""
    return FunctionPass("Normalize", normalised)


class _Canonicaliser(visitors.Mutator):
    def __init__(self) -> None:
        super().__init__()
        self.defined, self.symbol_remap = ChainMap[dims.Symbol, dims.Dim](), ChainMap()
        self.hints: dict[Var, str] = {}

    def visit_seq_expr_(self, op: SeqExpr) -> SeqExpr:
        # Two branches may each define one symbol, with different values.
        outer = self.defined, self.symbol_remap
        self.defined, self.symbol_remap = ChainMap({}, self.defined), ChainMap({}, self.symbol_remap)
        new, (self.defined, self.symbol_remap) = super().visit_seq_expr_(op), outer
        return new

    def visit_function_(self, op: Function) -> nodes.Expr:
        self.defined.update({s: s for param in op.params for s in types.bare_symbols(param.ty)})
        return super().visit_function_(op)

    def visit_tuple_(self, op: Any) -> nodes.Expr:
        return shortcut(self.visit_expr_post_order(op), self.builder_._values)

    visit_tuple_getitem_ = visit_tuple_

    def visit_var_binding_(self, binding: Binding) -> None:
        super().visit_var_binding_(binding)
        last = self.builder_._scope.bindings[-1]
        if isinstance(last.value, Var) and types.fits(last.value.ty, last.var.ty):
            self.var_remap[binding.var] = self.builder_._scope.bindings.pop().value
            if type(last.var) is Var and type(last.value) is DataflowVar:
                self.hints.setdefault(last.value, last.var.name_hint)

    def visit_match_cast_(self, binding: nodes.MatchCast) -> None:
        known: Any = ChainMap(solved := dict[dims.Symbol, dims.Dim](), self.symbol_remap, self.defined)
        if types.proves(self.visit_expr(binding.value).ty, binding.ty, known):
            self.symbol_remap.update(solved)
            self.visit_var_binding_(nodes.VarBinding(binding.var, binding.value))
        else:
            super().visit_match_cast_(binding)
            self.defined.update({symbol: symbol for symbol in types.bare_symbols(binding.ty)})


def canonical(function: Function) -> Function:
    mutator = _Canonicaliser()
    return with_exact_outputs(mutator.visit_expr(normalised(function)), mutator.hints)


def CanonicalizeBindings() -> Pass:
    """Removes second names, casts that the types prove, and tuples that are only taken apart again."""
    return FunctionPass("CanonicalizeBindings", canonical)


class _Merger(visitors.Mutator):
    def __init__(self, call_only: bool) -> None:
        super().__init__()
        self.kinds = Call if call_only else (Call, nodes.Tuple, nodes.TupleGetItem, Var)
        self.lasting, self.local = ChainMap[Any, Var](), ChainMap[Any, Var]()
        """The first variable that has each value. Those in `local` are visible only in their block."""

    def visit_seq_expr_(self, op: SeqExpr) -> SeqExpr:
        outer, self.lasting = self.lasting, self.lasting.new_child()
        new, self.lasting = super().visit_seq_expr_(op), outer
        return new

    def visit_dataflow_block_(self, block: Any) -> Any:
        outer, self.local = self.local, self.local.new_child()
        new, self.local = super().visit_dataflow_block_(block), outer
        return new

    def visit_function_(self, op: Function) -> nodes.Expr:
        outer, (self.lasting, self.local) = (self.lasting, self.local), (ChainMap(), ChainMap())
        new, (self.lasting, self.local) = super().visit_function_(op), outer
        return new

    def visit_var_(self, op: Var) -> nodes.Expr:
        var: Any = super().visit_var_(op)
        return self.local.get(var) or self.lasting.get(var) or var

    visit_dataflow_var_ = visit_var_

    def visit_binding(self, binding: Binding) -> None:
        super().visit_binding(binding)
        bindings = self.builder_._scope.bindings
        var, value, cast = bindings[-1].var, bindings[-1].value, getattr(binding, "struct_info", None)
        if isinstance(value, Call) and not value.is_pure:  # It may write to any array.
            for each in self.lasting.maps:
                each.clear()
        elif isinstance(value, self.kinds) and (cast or not isinstance(value, Var)):
            key = value_key(value), cast
            first = self.local.get(key) or self.lasting.get(key)
            if first and types.fits(first.ty, var.ty):
                bindings[-1] = nodes.VarBinding(var, first)
                (self.local if type(first) is DataflowVar else self.lasting)[var] = first
            if type(first) is not Var:
                (self.local if type(var) is DataflowVar else self.lasting).setdefault(key, var)


def EliminateCommonSubexpr(call_only: bool = False) -> Pass:
    """Computes each pure value once. A repeat becomes a second name, which nothing reads."""
    return FunctionPass("EliminateCommonSubexpr", lambda f: _Merger(call_only).visit_expr(normalised(f)))


class _Folder(visitors.Mutator):
    def visit_var_(self, op: Var) -> nodes.Expr:
        var: Any = super().visit_var_(op)
        return value if _is_fixed(value := self.lookup_binding(var)) else var  # type: ignore[return-value]

    visit_dataflow_var_ = visit_var_

    def visit_tuple_getitem_(self, op: Any) -> nodes.Expr:
        item = self.visit_expr_post_order(op)
        return item.tuple_value[item.index] if _is_fixed(item.tuple_value) else item

    def visit_call_(self, op: Call) -> Any:
        call = super().visit_call_(op)
        results = getattr(call.ty, "fields", [call.ty])
        if not getattr(op_of(call), "reference", None) or not _is_fixed(nodes.Tuple(call.args)):
            return call
        given = sum(each.array.size for each in walk.descendants(call) if isinstance(each, Constant))
        shapes = [each.dims for each in results]
        if None in shapes or any(walk.symbols_used(call)) or sum(map(dims.product, shapes)) > max(given, 1):
            return call
        from zellige.graph.reference import Reference  # Writing graphs loads no interpreter.

        try:
            value = Reference(IRModule()).value(call, {})
        except ZelligeError:  # Such as an index out of range, which is an error only if it is reached.
            return call
        return Constant(value) if isinstance(value, np.ndarray) else nodes.Tuple(map(Constant, value))


def _is_fixed(value: Any) -> bool:
    if isinstance(value, nodes.Tuple):
        return all(map(_is_fixed, value.fields))
    is_sizes = isinstance(value, nodes.ShapeExpr | nodes.PrimValue)
    return isinstance(value, Constant) or (is_sizes and not any(walk.symbols_used(value)))


@FunctionPass.maker
def FoldConstant(function: Function) -> Function:
    """Computes the operators on constants whose results are no larger than their operands."""
    return analysis.remove_all_unused(_Folder().visit_expr(canonical(function)))


@FunctionPass.maker
def ConvertToDataflow(function: Function, min_size: int = 2) -> Function:
    """Puts each run of at least `min_size` pure bindings, or beside a dataflow block, into one."""

    def regrouped(sequence: SeqExpr) -> SeqExpr:
        inside = {b for block in sequence.blocks if type(block) is DataflowBlock for b in block.bindings}
        blocks = []
        for run, is_pure in regions_of(nodes.BindingBlock(sequence.bindings)):
            is_dataflow = is_pure and (len(run) >= min_size or not inside.isdisjoint(run))
            blocks.append((DataflowBlock if is_dataflow else nodes.BindingBlock)(run))
        return SeqExpr(blocks, sequence.body)

    return with_exact_outputs(walk.map_all(normalised(function), SeqExpr, regrouped))


@FunctionPass.maker
def ToNonDataflow(function: Function) -> Function:
    """Dissolves the dataflow blocks."""
    plain = walk.map_all(normalised(function), DataflowBlock, lambda b: nodes.BindingBlock(b.bindings))
    return with_exact_outputs(plain)


def _in_order(edges: Sequence[Any], starts: Sequence[Var], is_depth_first: bool) -> Iterator[Var]:
    """Each variable after those from which an edge leads to it."""
    waiting, followers = Counter(later for _, later in edges), defaultdict(list)
    for earlier, later in edges:
        followers[earlier].append(later)
    ready = deque(var for var in starts if not waiting[var])
    while ready:
        yield (var := ready.popleft())
        waiting.subtract(followers[var])
        freed = [follower for follower in followers[var] if not waiting[follower]]
        ready.extendleft(reversed(freed)) if is_depth_first else ready.extend(freed)


def TopologicalSort(order: str = "depth-first", direction: str = "from-inputs") -> Pass:
    """Orders each dataflow block "depth-first" or "breadth-first", "from-inputs" or "from-outputs"."""
    if order not in ("depth-first", "breadth-first") or direction not in ("from-inputs", "from-outputs"):
        raise GraphError(f"cannot sort {order!r} {direction!r}", hint=TopologicalSort.__doc__)
    step = 1 if direction == "from-inputs" else -1

    def sorted_block(block: nodes.BindingBlock, rank: dict[Var, int]) -> nodes.BindingBlock:
        by_var, needs = {b.var: b for b in block.bindings}, analysis.dependencies(block.bindings)
        # A function that calls itself does not wait for itself.
        edges = [(each, var)[::step] for var in needs for each in needs[var] if each is not var]
        inputs = {each for needed in needs.values() for each in needed} - by_var.keys()
        # Ties go by the order of the parameters, or by that in which later code reads the outputs.
        tied = sorted(inputs if step == 1 else by_var, key=lambda var: rank.get(var, len(rank)))
        starts = [*tied, *by_var] if step == 1 else tied[::-1]
        found = list(_in_order(edges[::step], starts, order == "depth-first"))
        return DataflowBlock(by_var[var] for var in found[::step] if var in by_var)

    def sort(function: Function) -> Function:
        rank = {var: n for n, var in enumerate(dict.fromkeys([*function.params, *walk.reads(function)]))}
        return walk.map_all(function, DataflowBlock, lambda block: sorted_block(block, rank))

    return FunctionPass("TopologicalSort", lambda function: sort(normalised(function)))
