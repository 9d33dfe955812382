"""`BlockBuilder`, which makes functions in normal form.

In normal form every operand is a leaf or an inline tuple of leaves. Nested calls are bound left to
right, innermost first, and a node that is reached twice is bound once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn

from zellige.errors import UnsupportedError
from zellige.graph import analysis, nodes, types, walk
from zellige.graph.decisions import in_builder, writing
from zellige.graph.errors import BuilderError, GraphError, GraphTypeError, user_span
from zellige.graph.module import IRModule
from zellige.graph.nodes import Binding, BindingBlock, Call, Expr, Function, Var

_NEEDS_BINDING = frozenset({Call, nodes.TupleGetItem, nodes.If, Function, nodes.SeqExpr})
_NOT_LEAF = _NEEDS_BINDING | {nodes.Tuple}


def _is_leaf(expr: Any) -> bool:
    """Whether `expr` is a leaf or a tuple of plain leaves."""
    kind = type(expr)
    return _NOT_LEAF.isdisjoint(map(type, expr.fields)) if kind is nodes.Tuple else kind not in _NOT_LEAF


class Names:
    """The hints `lv, lv1, ...` for dataflow variables and `gv, gv1, ...` for the others."""

    def __init__(self) -> None:
        self._counters = itertools.count(), itertools.count()

    def __call__(self, is_dataflow: bool) -> str:
        return f"{'lv' if is_dataflow else 'gv'}{next(self._counters[is_dataflow]) or ''}"


def check_cast(found: types.StructInfo, wanted: types.StructInfo) -> None:
    if types.fits(found, wanted) is False:
        raise GraphTypeError(f"R.match_cast: a value of type {found} is never {wanted}")


class Blocks:
    """The blocks of one `SeqExpr`, as they grow."""

    def __init__(self, names: Callable[[bool], str] | None = None, is_dataflow: bool = False) -> None:
        self.names, self.is_dataflow = names or Names(), is_dataflow
        self.bindings: list[Binding] = []
        self.leaves: dict[Expr, Expr] = {}
        """The leaf that stands for each node bound so far."""
        self.values: dict[Var, Expr] = {}
        self._blocks: list[BindingBlock] = []

    def begin_block(self, is_dataflow: bool) -> None:
        if self.bindings:
            self._blocks.append((nodes.DataflowBlock if self.is_dataflow else BindingBlock)(self.bindings))
        if self.is_dataflow:
            self.leaves = {node: leaf for node, leaf in self.leaves.items() if _outlives_block(leaf)}
        self.bindings, self.is_dataflow = [], is_dataflow

    def finish(self, body: Any) -> nodes.SeqExpr:
        self.begin_block(False)
        result = self.leaf(nodes.as_expr(body))
        self.begin_block(False)
        return nodes.SeqExpr(walk.joined(self._blocks), result)

    def add(self, binding: Binding, is_new_here: bool = True) -> Var:
        if self.is_dataflow and is_new_here and (obstacle := walk.why_not_dataflow(binding.value)):
            raise GraphError(f"a dataflow block cannot hold {obstacle}")
        if binding.var._type is None:
            binding.var._type = getattr(binding, "struct_info", None) or nodes.type_of(binding.value)
        if type(binding) is nodes.VarBinding:
            self.values[binding.var] = binding.value
        self.bindings.append(binding)
        return binding.var

    def new_var(self, type_: types.StructInfo, hint: str = "", is_output: bool = False) -> Var:
        is_local = self.is_dataflow and not is_output
        return (nodes.DataflowVar if is_local else Var)(hint or self.names(is_local), type_)

    def bind(self, expr: Expr, hint: str = "", is_output: bool = False) -> Var:
        value = self.flatten(expr)
        var = self.add(nodes.VarBinding(self.new_var(nodes.type_of(value), hint, is_output), value))
        if type(expr) in _NEEDS_BINDING:
            self.leaves[expr] = self.leaves[value] = var
        return var

    def cast(self, expr: Expr, wanted: types.StructInfo, hint: str = "", is_output: bool = False) -> Var:
        value = self.leaf(expr)
        check_cast(nodes.type_of(value), wanted)
        return self.add(nodes.MatchCast(self.new_var(wanted, hint, is_output), value, wanted))

    def leaf(self, expr: Expr) -> Expr:
        """Bind all that is not a leaf, and return what stands for `expr`."""
        if _is_leaf(expr):
            return expr
        leaves, stack = self.leaves, [expr]
        while stack:
            node = stack[-1]
            if node in leaves:
                stack.pop()
            elif waiting := [o for o in walk.operands(node) if o not in leaves and not _is_leaf(o)]:
                stack += reversed(waiting)
            elif type(node) is nodes.SeqExpr:
                leaves[node] = self.leaf(self._splice(node))
            elif type(node) is nodes.Tuple:
                leaves[node] = self.flatten(node)
            else:
                self.bind(node)
        return leaves.get(expr, expr)

    def flatten(self, expr: Any) -> Any:
        """Bind the operands that are not leaves, and return `expr` on what stands for them."""
        if type(expr) is nodes.SeqExpr:
            return self.leaves.get(expr) or self.flatten(self._splice(expr))
        if type(expr) is nodes.If:
            return nodes.If(self.leaf(expr.cond), *map(self._nested, (expr.true_branch, expr.false_branch)))
        if type(expr) is Function:
            return expr.with_body(self._nested(expr.body))
        operands = walk.operands(expr)
        for operand in operands:
            if type(operand) in _NOT_LEAF and not _is_leaf(operand):
                return walk.with_children(expr, [self.leaf(each) for each in operands])
        return expr

    def _nested(self, sequence: nodes.SeqExpr) -> nodes.SeqExpr:
        return Blocks(self.names).finish(sequence)

    def _splice(self, sequence: nodes.SeqExpr) -> Expr:
        was_dataflow = self.is_dataflow
        for block in sequence.blocks:
            if not was_dataflow and isinstance(block, nodes.DataflowBlock) != self.is_dataflow:
                self.begin_block(not self.is_dataflow)
            for binding in block.bindings:
                value = (self.leaf if isinstance(binding, nodes.MatchCast) else self.flatten)(binding.value)
                self.add(walk.rebind(binding, binding.var, value), type(block) is not nodes.DataflowBlock)
        if self.is_dataflow != was_dataflow:
            self.begin_block(was_dataflow)
        return sequence.body


def _outlives_block(leaf: Expr) -> bool:
    return not any(isinstance(var, nodes.DataflowVar) for var in walk.reads(leaf))


class BlockBuilder:
    """Builds the functions of a module, one binding at a time."""

    def __init__(self, mod: IRModule | None = None) -> None:
        self._module = mod.clone() if mod is not None else IRModule()
        self._open: tuple[str, Any, bool, dict[str, Any]] = "", None, True, {}
        """The name, the parameters, the purity and the attributes of the innermost open function."""
        self._scopes: list[Blocks] = []
        self._names, self._values = Names(), dict[Var, Expr]()

    @staticmethod
    def current() -> BlockBuilder | None:
        """The builder of the innermost open function."""
        return in_builder.get()

    @property
    def _scope(self) -> Blocks:
        if not self._scopes:
            hint = "emit inside `with bb.function(...)`, before emit_func_output"
            raise BuilderError("no function is open", hint=hint)
        return self._scopes[-1]

    # A `Mutator`'s override for a block calls these three, whose names are TVM's.
    def _begin_binding_block(self, is_dataflow: bool = False) -> None:
        self._scopes.append(Blocks(self._names, is_dataflow))
        self._scope.values = self._values

    def _begin_dataflow_block(self) -> None:
        self._begin_binding_block(True)

    def _end_block(self) -> BindingBlock:
        scope = self._scopes.pop()
        kind = nodes.DataflowBlock if scope.is_dataflow else BindingBlock
        sequence = scope.finish(())
        if kind is BindingBlock:  # The dataflow blocks of an emitted sequence dissolve in it.
            local = {v: Var(v.name, v.struct_info) for b in sequence.blocks for v in walk.local_vars(b)}
            sequence = walk.substitute(sequence, local) if local else sequence
        return kind(sequence.bindings)

    @contextmanager
    def function(
        self,
        name: str,
        params: Var | Iterable[Var] | None = None,
        attrs: Mapping[str, Any] | None = None,
        pure: bool = True,
        private: bool = False,
    ) -> Iterator[None]:
        outer, symbol = (self._open, self._scopes), {} if private else {"global_symbol": name}
        self._open, self._scopes = (name, params, pure, {**symbol, **(attrs or {})}), []
        self._begin_binding_block()
        try:
            with writing(in_builder, self, nodes.Data):
                yield
        finally:
            unfinished, (self._open, self._scopes) = self._scopes, outer
        if unfinished:
            raise BuilderError(f"the function {name!r} has no result", hint="end it with emit_func_output")

    @contextmanager
    def dataflow(self) -> Iterator[None]:
        scope = self._scope
        scope.begin_block(True)
        try:
            yield
        finally:
            scope.begin_block(False)

    def current_block_is_dataflow(self) -> bool:
        return self._scope.is_dataflow

    def lookup_binding(self, var: Var) -> Expr | None:
        """The value that this builder has bound to `var`, unless by a cast."""
        return self._values.get(var)

    def emit_normalized(self, binding: Binding) -> None:
        """Append a binding whose operands are leaves."""
        self._scope.add(binding)

    def emit(self, expr: Any, name_hint: str = "") -> Var:
        """Bind `expr` to a new variable."""
        return self._scope.bind(nodes.as_expr(expr), name_hint)

    def emit_output(self, output: Any, name_hint: str = "") -> Var:
        """Bind `output` to a variable that is visible after the dataflow block."""
        if not self._scope.is_dataflow:
            raise BuilderError("emit_output belongs inside `with bb.dataflow()`")
        return self._scope.bind(nodes.as_expr(output), name_hint, is_output=True)

    def match_cast(self, value: Any, struct_info: Any, name_hint: str = "") -> Var:
        return self._scope.cast(nodes.as_expr(value), types.as_type(struct_info), name_hint)

    def emit_te(self, *args: Any, **named: Any) -> NoReturn:
        hint = "use the operators of R, or R.call_tir with a tile program"
        raise UnsupportedError("tensor expressions and topi are out of scope", user_span(), hint=hint)

    call_te = emit_te

    def emit_func_output(self, output: Any, params: Var | Iterable[Var] | None = None) -> nodes.GlobalVar:
        """Finish the open function, which returns `output`, and add it to the module."""
        scope, (name, declared, is_pure, attrs) = self._scope, self._open
        if (params is None) == (declared is None):
            hint = "give it either to bb.function or to emit_func_output"
            raise BuilderError(f"{name!r} needs one list of parameters", hint=hint)
        given = declared if params is None else params
        given = [given] if isinstance(given, Var) else given
        analysis.check_well_formed(function := Function(given, scope.finish(output), None, is_pure, attrs))
        self._module[name], self._scopes = function, []
        return self._module.get_global_var(name)

    def normalize(self, expr: Any) -> Any:
        """`expr` with its type inferred. Inside a function, nested calls are bound there."""
        expr = nodes.as_expr(expr)
        if self._scopes:
            result = self._scope.flatten(expr)
        else:
            scope = Blocks()
            result = scope.finish(expr) if isinstance(expr, nodes.SeqExpr) else scope.flatten(expr)
            if scope.bindings:
                result = scope.finish(result)
        nodes.type_of(result)
        return result

    def add_func(self, func: Any, func_name: str) -> nodes.GlobalVar:
        """Add a function or a kernel to the module, under a free name that is close to `func_name`."""
        self._module[name := self._module.unused_name(func_name)] = func
        return self._module.get_global_var(name)

    def update_func(self, gv: nodes.GlobalVar, updated_func: Any) -> None:
        self._module[gv] = updated_func

    def get(self) -> IRModule:
        return self._module.clone()

    finalize = get
