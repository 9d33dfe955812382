"""What follows `FuseOpsByPattern`: joining composite functions, and giving them to tile kernels."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from zellige.errors import ZelligeError
from zellige.graph import analysis, builder, dims, nodes, types, visitors
from zellige.graph import ops as R
from zellige.graph.dpl.matcher import Matcher
from zellige.graph.errors import GraphError, GraphTypeError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Call, Expr, Function, GlobalVar, PrimFunc, Var
from zellige.graph.pipelines import ModulePass, Pass
from zellige.graph.rewrite.composites import FusionPattern, Outliner, entries_of, fusion_pattern, get_pattern
from zellige.graph.rewrite.region import Region
from zellige.graph.transform.functions import bind_symbolic_vars, without_unreachable
from zellige.ir.walk import written_roots


def _groups(needs: Mapping[Var, Sequence[Var]], labels: Mapping[Var, str]) -> list[list[Var]]:
    """Connected variables of one label, such that no path leaves a group and comes back to it.

    A variable's level grows along each edge but those within a label, and only neighbours of one level join.
    So every edge between groups leads to a higher level. A group then rises as far as its readers allow.
    """
    from networkx.utils import UnionFind

    def step(a: Var, b: Var) -> bool:
        return a not in labels or labels[a] != labels.get(b)

    level, readers, joined = dict[Var, int](), defaultdict(list), UnionFind()
    for var, needed in needs.items():
        inner = [each for each in needed if each in level]
        level[var] = max((level[each] + step(each, var) for each in inner), default=0)
        joined.union(var, *(each for each in inner if level[each] == level[var]))
        for each in inner:
            readers[each].append(var)
    for group in sorted(joined.to_sets(), key=lambda group: -level[next(iter(group))]):
        edges = [(var, reader) for var in group for reader in readers[var] if reader not in group]
        highest = min((level[reader] - step(var, reader) for var, reader in edges), default=None)
        if met := [reader for _, reader in edges if level[reader] == highest]:
            level.update(dict.fromkeys(group, level[met[0]]))
            joined.union(*group, *met)
    found = defaultdict(list)
    for var in labels:
        found[joined[var]].append(var)
    return list(found.values())


class _Merger(Outliner):
    def collect(self, region: Region) -> None:
        values, labels = region.values, dict[Var, str]()
        for var, value in values.items():
            callee = self.module[value.op] if isinstance(getattr(value, "op", None), GlobalVar) else None
            source = getattr(value, "tuple_value", value)
            if name := getattr(callee, "attrs", {}).get("Composite"):
                labels[var] = name.partition(".")[0]
            elif isinstance(source, Var) and source in labels:
                labels[var] = labels[source]
        for group in _groups(analysis.dependencies(region.bindings), labels):
            names = [values[var].op.name for var in group if isinstance(values[var], Call)]
            hint = "_".join(["fused", *(name.removeprefix("fused_") for name in names)])
            if names:
                self.outline(region, group, hint, {"Codegen": labels[group[0]]})

    def adapted(self, value: Any, scope: builder.Blocks, copies: dict[Any, Any]) -> Any:
        if isinstance(value, Call) and value.op not in copies:
            composite = self.module[value.op].without_attr("Primitive").without_attr("global_symbol")
            # Nested, it would take its symbols for those of the function around it.
            symbols = analysis.defined_symbolic_vars(composite)
            fresh = {s: dims.Symbol(s.name, least=s.expr.lo, most=s.expr.hi) for s in symbols}
            copies[value.op] = scope.bind(bind_symbolic_vars(composite, fresh), "local_func")
        return super().adapted(value, scope, copies)


@ModulePass.maker
def MergeCompositeFunctions(mod: IRModule) -> IRModule:
    """Joins neighbouring calls of composite functions whose names agree up to the first dot.

    Each group becomes a public function that has this prefix as its `Codegen`, and holds the composites.
    """
    merger = _Merger(mod)
    composites = [n for n in mod if "Composite" in getattr(mod[n], "attrs", ()) and not mod.is_public(n)]
    for name in entries_of(mod):
        mod[name] = merger.apply(mod[name])
    return without_unreachable(mod, composites)


def _operands(function: Function, kernel: PrimFunc, rule: FusionPattern | None) -> list[Any]:
    """What the annotations matched that the kernel's parameters name; else the function's parameters."""
    annotations = (rule and rule.annotation_patterns) or {}
    written = written_roots((func := kernel.program.func).body)
    names = [param.name for param in func.params if param.name in annotations and param not in written]
    if not names or rule is None:
        return list(function.params)
    matcher = Matcher(analysis.get_var2val(function), reassociates=False)
    found = matcher.first(rule.pattern, function.body.body) or {}
    operands = [found.get(annotations[name]) for name in names]
    if not all(isinstance(each, Var | nodes.Constant) for each in operands):
        needs = f"it must have one result, and {', '.join(names)} must be its inputs"
        hint = "refuse such matches in the pattern's `check`, or give a function that returns None"
        raise GraphError(f"{kernel.name} cannot stand for this match of {rule.name!r}: {needs}", hint=hint)
    return [*operands, *(param for param in function.params if isinstance(param.ty, types.ShapeStructInfo))]


def _assert_same_results(before: Function | IRModule, after: Function | IRModule) -> None:
    from zellige.graph import verification  # It loads the interpreter, which rewriting does not need.

    verification.assert_same_results(before, after)


class _KernelCaller(visitors.Mutator):
    def __init__(self, kernels: Mapping[str, Any], rules: Mapping[str, FusionPattern], verifies: bool):
        super().__init__()
        self.kernels, self.rules, self.verifies = kernels, rules, verifies

    def visit_function_(self, op: Function) -> Expr:
        name = op.attrs.get("Composite") or op.attrs.get("Codegen", "")
        given = self.kernels.get(name)
        if callable(given) and PrimFunc.of(given) is None:
            given = given(op)
        if given is None:
            return super().visit_function_(op)
        if (kernel := PrimFunc.of(given)) is None:
            raise GraphTypeError(f"expected a T.prim_func for {name!r}, got {given!r}")
        operands = _operands(op, kernel, self.rules.get(name) or get_pattern(name))
        sizes = [dim for x in operands if isinstance(x.ty, types.ShapeStructInfo) for dim in x.ty.each_dim()]
        tensors = [each for each in operands if not isinstance(each.ty, types.ShapeStructInfo)]
        # A kernel that does not ask for the sizes reads them from its tensors.
        counted = len(tensors) + len(getattr(op.ret_ty, "fields", [None]))
        extra = sizes if len(kernel.program.func.params) > counted and sizes else None
        replaced = op.with_body(builder.Blocks().finish(R.call_tir(kernel, tensors, op.ret_ty, extra)))
        # No pattern orders these operands and results, but the way in which the graph happens to be spelt.
        if self.verifies and ("Codegen" in op.attrs or isinstance(op.ret_ty, types.TupleStructInfo)):
            try:
                _assert_same_results(op, replaced)
            except ZelligeError as error:
                error.notes += (f"{kernel.name} was tried in place of", *op.script().splitlines())
                error.hint = "take the tensors in that order; verify=False skips this comparison"
                raise
        return replaced


def CallKernels(
    kernels: Mapping[str, Any], patterns: Iterable[Any] = (), *, verify: bool | None = None
) -> Pass:
    """Replaces the body of each function whose `Composite` or `Codegen` is a key by a call of that kernel.

    In place of a tile program, a value may be a function that makes one from the graph function, or returns
    None to decline. With `verify`, both versions run on random inputs and must agree. By default that is done
    for the functions that have a `Codegen` or several results.
    """
    rules = {rule.name: rule for rule in map(fusion_pattern, patterns)}

    def call_kernels(mod: IRModule) -> IRModule:
        result = mod.map_functions(lambda f: _KernelCaller(kernels, rules, verify is None).visit_expr(f))
        if verify:
            _assert_same_results(mod, result)
        return result

    return ModulePass("CallKernels", call_kernels)
