"""What follows each round of rewriting: folding, merging of equal values, and deletion of the unused."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from zellige.graph import equality, nodes, types, walk
from zellige.graph.nodes import Binding, Call, Expr, Function, SeqExpr, Var

Keeps = Callable[[Binding], bool]
Hints = Mapping[Var, str] | None
Renamed = dict[Var, Var]


def value_key(value: Any) -> Hashable:
    kind = type(value)
    if kind is nodes.DataflowVar or kind is Var:
        return value
    if kind is Call:
        attrs = equality.attr_key(value.attrs) if value.attrs else ()
        callee = value.op if type(value.op) is nodes.Op else equality.leaf_key(value.op)
        return callee, attrs, value.sinfo_args, *map(value_key, value.args)
    if kind is nodes.Tuple:
        return nodes.Tuple, *map(value_key, value.fields)
    if kind is nodes.TupleGetItem:
        return nodes.TupleGetItem, value_key(value.tuple_value), value.index
    return equality.leaf_key(value)


class _Folder:
    def __init__(self) -> None:
        self.aliases: dict[Var, Var] = {}
        self.values: dict[Any, Any] = {}
        """The tuples and items bound so far."""
        self.has_items = False
        self.output_hints: dict[Var, str] = {}

    def block(self, block: nodes.BindingBlock) -> nodes.BindingBlock:
        kept = []
        seen: dict[Hashable, Var] = {}
        for binding in block.bindings:
            var, value = binding.var, self.value(binding.value)
            if type(binding) is nodes.MatchCast and types.fits(nodes.type_of(value), binding.struct_info):
                binding = nodes.VarBinding(var, value)
            if walk.why_not_dataflow(value):
                seen.clear()
            elif type(binding) is not nodes.MatchCast:
                same = value if isinstance(value, Var) else seen.setdefault(value_key(value), var)
                if same is not var and types.fits(same.struct_info, var.struct_info):
                    self.aliases[var] = same
                    if type(same) is nodes.DataflowVar and type(var) is Var:
                        self.output_hints.setdefault(same, var.name_hint)
                    continue
                if type(value) is nodes.Tuple or type(value) is nodes.TupleGetItem:
                    self.values[var] = value
                    self.has_items |= type(value) is nodes.TupleGetItem
            kept.append(walk.rebind(binding, var, value))
        return type(block)(kept)

    def value(self, value: Any) -> Any:
        if isinstance(value, Var):
            return self.aliases.get(value, value)
        if type(value) is nodes.Op or (type(value) is Call and not self.aliases and not self.has_items):
            return value
        if isinstance(value, nodes.BindingBlock):
            return self.block(value)
        return shortcut(walk.with_children(value, [*map(self.value, walk.children(value))]), self.values)


def shortcut(value: Any, values: Mapping[Any, Any]) -> Expr:
    """An item of a known tuple is that field, and a tuple of all the items of another, in order, is that."""
    if type(value) is nodes.TupleGetItem:
        whole = values.get(value.tuple_value, value.tuple_value)
        return whole.fields[value.index] if type(whole) is nodes.Tuple else value
    items: list[Any] = [values.get(field) for field in value.fields] if type(value) is nodes.Tuple else []
    if not items or any(type(x) is not nodes.TupleGetItem or x.index != i for i, x in enumerate(items)):
        return value
    whole, *others = {item.tuple_value for item in items}
    return whole if not others and len(getattr(whole.struct_info, "fields", ())) == len(items) else value


def has_effect(binding: Binding, is_harmless: Callable[[Call], bool] = lambda call: False) -> bool:
    """Whether a binding acts, checks or defines a symbol. A call of a function may, unless `is_harmless`."""
    value = binding.value
    if type(binding) is nodes.MatchCast:
        return bool(types.bare_symbols(binding.ty)) or not types.fits(nodes.type_of(value), binding.ty)
    if type(value) is nodes.If:
        inner = (*value.true_branch.bindings, *value.false_branch.bindings)
        return any(has_effect(each, is_harmless) for each in inner)
    if type(value) is not Call:
        return False
    return not value.is_pure or (value.op.is_check if type(value.op) is nodes.Op else not is_harmless(value))


def drop_unused(sequence: SeqExpr, keeps: Keeps = has_effect) -> SeqExpr:
    """Delete the bindings that nothing needs or `keeps`."""
    live = set(walk.reads(sequence.body))
    blocks: list[nodes.BindingBlock] = []
    for block in reversed(sequence.blocks):
        kept: list[Binding] = []
        for binding in reversed(block.bindings):
            if binding.var in live or keeps(binding):
                value = walk.map_scopes(binding.value, lambda inner: drop_unused(inner, keeps))
                live.update(walk.reads(value))
                kept.append(walk.rebind(binding, binding.var, value))
        if kept:
            blocks.append(type(block)(reversed(kept)))
    return SeqExpr(blocks[::-1], sequence.body)


def tidy(sequence: SeqExpr, hints: Hints = None, keeps: Keeps = has_effect) -> tuple[SeqExpr, Renamed]:
    """Delete the unused, and make outputs of just the variables that outlive their dataflow block.

    Also returns the new variable for each one whose kind changed.
    """
    renamed: Renamed = {}

    def join(sequence: SeqExpr) -> SeqExpr:
        blocks, outputs = walk.joined(sequence.blocks), set[Var]()
        for block, following in reversed(list(itertools.pairwise([*blocks, sequence.body]))):
            outputs.update(walk.reads(following))
            for var in (binding.var for binding in block.bindings):
                kind = nodes.DataflowVar if type(block) is nodes.DataflowBlock and var not in outputs else Var
                if type(var) is not kind:
                    renamed[var] = kind((hints or {}).get(var, var.name_hint), var.struct_info)
        return SeqExpr(blocks, sequence.body)

    sequence = walk.map_all(drop_unused(sequence, keeps), SeqExpr, join)
    return (walk.substitute(sequence, renamed) if renamed else sequence), renamed


def with_exact_outputs(function: Function, hints: Hints = None) -> Function:
    """As `tidy`, but every binding stays."""
    return function.with_body(tidy(function.body, hints, lambda binding: True)[0])


def clean(sequence: SeqExpr) -> tuple[SeqExpr, Renamed]:
    """Fold aliases, redundant casts and known tuples, merge equal pure values of a block, then `tidy`."""
    folder = _Folder()
    return tidy(folder.value(sequence), folder.output_hints)
