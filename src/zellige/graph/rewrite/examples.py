"""The rule of `@R.rewriter`: where the example function `pattern` is computed, inline `replacement`."""

from typing import Any

from zellige.graph import analysis, builder, equality, nodes, types, walk
from zellige.graph.dims import Dim, Symbolic
from zellige.graph.dpl import patterns as p
from zellige.graph.dpl.matcher import Checked, Matcher
from zellige.graph.dpl.scattered import Scattered, parts_of
from zellige.graph.errors import GraphError, GraphTypeError, RewriteError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Call, Expr, Function, GlobalVar, SeqExpr, Tuple, TupleGetItem, Var
from zellige.graph.ops.registry import op_name
from zellige.graph.rewrite.inline import inline
from zellige.graph.rewrite.region import Region

Equations = list[tuple[Dim, Dim]]


def _same_attr(wanted: Any, found: Any, equations: Equations) -> bool:
    if isinstance(wanted, tuple) and isinstance(found, tuple) and len(wanted) == len(found):
        return all(_same_attr(a, b, equations) for a, b in zip(wanted, found, strict=True))
    if isinstance(wanted, Symbolic) and isinstance(found, int | Symbolic):
        equations.append((wanted, found))
        return True
    return equality.attr_key(wanted) == equality.attr_key(found)


def _has_literal_slice(example: Call) -> bool:
    fields = (field for each in example.args[1:] for field in getattr(each, "fields", [None]))
    return op_name(example) == "strided_slice" and all(type(field) is nodes.PrimValue for field in fields)


def _slice_lists(example: Call, rank: int) -> tuple[Any, ...]:
    lists = [[field.value for field in each.struct_info.fields] for each in example.args[1:]]
    axes, begins, ends, steps = lists if len(lists) == 4 else (*lists, [1] * len(lists[0]))
    counted = [axis + max(rank, 0) * (isinstance(axis, int) and axis < 0) for axis in axes]
    return tuple(sorted(zip(counted, begins, ends, steps, strict=True), key=lambda entry: str(entry[0])))


def _call_objection(example: Call, found: Call, equations: Equations) -> str | None:
    # Negative axes and defaults are spelt out, for the operands that were found.
    spell_out: Any = getattr(found.op, "spell_out", None) or (lambda attrs, call: {})
    wanted_attrs, found_attrs = ({**each.attrs, **spell_out(each.attrs, found)} for each in (example, found))
    for key in wanted_attrs:
        if not _same_attr(wanted_attrs[key], found_attrs.get(key), equations):
            return f"its {key} is {found.attrs.get(key)!r}, not {example.attrs[key]!r}"
    if _has_literal_slice(example):
        rank = found.args[0].struct_info.ndim
        if not _same_attr(_slice_lists(example, rank), _slice_lists(found, rank), equations):
            return "it takes another slice"
    declared, wanted = (types.TupleStructInfo(each.sinfo_args) for each in (found, example))
    if not types.equations(declared, wanted, equations):
        return f"it declares the type {found.struct_info}"
    return None


def patterns_of(example: Function) -> tuple[list[p.DFPattern], p.DFPattern]:
    """A pattern for each parameter of `example`, and one for its result."""
    known: dict[Expr, p.DFPattern] = {param: p.has_type(param.struct_info) for param in example.params}

    def convert(expr: Any) -> p.DFPattern:
        match expr:
            case Var():
                return known[expr]
            case Call():
                is_slice = _has_literal_slice(expr)
                args = [convert(arg) for arg in (expr.args[:1] if is_slice else expr.args)]
                shape = p.CallPattern(convert(expr.op), args, varg_default_wildcard=is_slice)
                return Checked(shape, lambda found, equations: _call_objection(expr, found, equations))
            case nodes.Tuple():
                return p.TuplePattern(map(convert, expr.fields))
            case nodes.TupleGetItem():
                return p.TupleGetItemPattern(convert(expr.tuple_value), expr.index)
            case nodes.ShapeExpr() | nodes.PrimValue() if tuple(expr.struct_info.each_dim()):
                return p.wildcard().has_struct_info(expr.struct_info)
            case nodes.If() | Function():
                raise GraphTypeError("a rewriter's `pattern` cannot hold an `if` or a nested function")
        return p.ExprPattern(expr)

    for binding in example.body.bindings:
        pattern = convert(binding.value)
        known[binding.var] = pattern.has_type(binding.ty) if type(binding) is nodes.MatchCast else pattern
    return [known[param] for param in example.params], convert(example.body.body)


_BOTH = "pattern", "replacement"


class ExampleRule:
    def __init__(self, module: IRModule) -> None:
        for name in _BOTH:
            if name not in module:
                raise KeyError(f"a rewriter needs a function named {name!r}")
            if not isinstance(module[name], Function):
                raise GraphTypeError(f"a rewriter's {name!r} must be an @R.function, not a kernel")
        example, self.replacement = module["pattern"], module["replacement"]
        if not equality.structural_equal(Function(example.params, ()), Function(self.replacement.params, ())):
            notes = [f"{name} takes {list(module[name].struct_info.params)}" for name in _BOTH]
            raise GraphError("a rewriter's pattern and replacement must have the same signature", notes=notes)
        helpers = [name for name in module if name not in _BOTH]
        self.helpers = {n: module[n] for n in helpers if n in analysis.reachable(module, ["replacement"])}
        for name in filter(module.is_public, helpers):
            raise GraphError(f"the rewriter's function {name!r} is publicly exposed", hint="add private=True")
        self.params, self.whole = patterns_of(example)
        is_tuple = isinstance(self.whole, p.TuplePattern) and self.whole.fields
        self.pattern = Scattered(self.whole) if is_tuple else self.whole
        used = {part for part, _ in parts_of(self.whole)}
        for param, pattern in zip(example.params, self.params, strict=True):
            if pattern not in used:
                raise GraphError(f"a rewriter's pattern must use all its parameters, but ignores {param}")

    def collect(self, region: Region, module: IRModule | None, renames: dict[Any, Any]) -> None:
        matcher = Matcher(region.values, reassociates=False)
        if isinstance(self.pattern, Scattered):
            for var, _ in region.candidates(self.pattern.fields[0]):
                for variables in self.pattern.matches(region, matcher, var, region.replaced):
                    if self._fire(region, matcher, variables, module, renames):
                        break
        for var, value in region.candidates(self.whole):
            is_tuple = isinstance(self.pattern, Scattered) and isinstance(value, Tuple)
            is_taken = is_tuple and any(field in region.replaced for field in walk.operands(value))
            if not is_taken and matcher.first(self.whole, var) is not None:
                self._fire(region, matcher, var, module, renames)

    def _fire(
        self, region: Region, matcher: Matcher, target: Any, module: IRModule | None, renames: dict[Any, Any]
    ) -> bool:
        names = renames or self._stand_ins(module)
        args = [matcher.sources[param] for param in self.params]
        result = inline(self.replacement, args, names)
        if isinstance(target, list):
            whole = result.body if isinstance(result, SeqExpr) else result
            if len(getattr(whole.struct_info, "fields", ())) != len(target):
                message = f"the replacement must return a tuple of {len(target)}, as the pattern does"
                raise RewriteError(message)
            changes: dict[Var, Expr] = {var: TupleGetItem(result, index) for index, var in enumerate(target)}
        else:
            changes = {target: result}
        matched = [matcher.sources[pattern] for pattern in matcher.found]
        if not region.offer(changes, matched):
            return False
        if module is not None and not renames:
            module.update({new: walk.substitute(self.helpers[old.name], names) for old, new in names.items()})
        renames.update(names)
        return True

    def _stand_ins(self, module: IRModule | None) -> dict[GlobalVar, Any]:
        """What stands for each helper: a free name of the module, or without one the kernel itself."""
        if module is None:
            for name in (name for name, helper in self.helpers.items() if isinstance(helper, Function)):
                raise RewriteError(f"the replacement calls {name!r}, so the rewriter needs an IRModule")
            return {GlobalVar(name): kernel for name, kernel in self.helpers.items()}
        reserved = builder.BlockBuilder(module)
        return {GlobalVar(name): reserved.add_func(helper, name) for name, helper in self.helpers.items()}
