"""`build`: a module whose straight runs of operators are tile kernels.

Such a run is a `Segment`. It is planned once for all values of its symbols. Only where a shape or a
dtype stays open, or an equality that the plan took for granted fails, is it planned for the actual
arguments instead.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from zellige import dtypes
from zellige.entry import targets
from zellige.errors import ArgumentError
from zellige.graph import analysis, arrays, dims, nodes, stock, types, walk
from zellige.graph.control import Environment, Interpreter
from zellige.graph.dims import Symbol
from zellige.graph.errors import GraphError
from zellige.graph.lowering import arguments, folding, specialise
from zellige.graph.lowering.launches import Condition, Launches, Routine, equal, remember
from zellige.graph.lowering.plan import Placement, Plan
from zellige.graph.module import IRModule, as_module, entry_of
from zellige.graph.nodes import Binding, Constant, Expr, Function, GlobalVar, SeqExpr, Tuple, Var
from zellige.graph.rewrite.driver import normalised

_ONLY_TENSORS = frozenset({torch.Tensor})

Rules = Callable[[Function], Function]
_Scope = Function | SeqExpr
_Writes = Mapping[int, Var]


def _signature(value: Any) -> Any:
    """All that the types of values depend on."""
    if type(value) is tuple or type(value) is list:
        return tuple([(x.shape, x.dtype) if type(x) is torch.Tensor else _signature(x) for x in value])
    return (value.shape, value.dtype) if arrays.is_array(value) else (type(value), value)


def _arrays_in(values: Sequence[Any]) -> Iterator[Any]:
    for value in values:
        if type(value) is torch.Tensor or arrays.is_array(value):
            yield value
        elif type(value) is tuple or type(value) is list:
            yield from _arrays_in(value)


def writes_of(function: Function) -> dict[int, int]:
    """The attribute `inplace_indices`, which has for each result the parameter that it replaces, or -1."""
    if (given := function.attrs.get("inplace_indices")) is None:
        return {}
    params = [param.struct_info for param in function.params]
    results = getattr(function.ret_struct_info, "fields", [function.ret_struct_info])
    if not all(isinstance(x, types.TensorStructInfo) and x.dims is not None for x in (*params, *results)):
        raise GraphError(
            "with inplace_indices, each parameter and result must be a tensor of a declared shape"
        )
    if not isinstance(given, Sequence) or len(given) != len(results):
        raise GraphError(f"inplace_indices needs an entry for each of {len(results)} results, got {given}")
    writes = {position: source for position, source in enumerate(given) if source != -1}
    for position, source in writes.items():
        if source not in range(len(params)) or params[source] != results[position] or given.count(source) > 1:
            wanted = f"its own parameter of type {results[position]}"
            raise GraphError(f"inplace_indices must give result {position} {wanted}")
    return writes


class Version(NamedTuple):
    source: specialise.Specialised
    plan: Plan
    doubtful_extents: Sequence[dims.Dim]
    """Those that may be negative, or have no value, for some sizes."""
    routine: Routine


class _Unplanned(Exception):
    """The plan for all sizes took something for granted that is false of these."""


class Segment:
    """Bindings that run as kernels. `outputs` are their variables that something else reads.

    `writes` maps the positions of result tensors to the variables that it may overwrite with them.
    """

    def __init__(
        self,
        owner: Executable,
        bindings: list[Binding],
        outputs: list[Var],
        known: set[Symbol],
        writes: _Writes,
    ) -> None:
        self.owner, self.bindings, self.outputs = owner, bindings, outputs
        bound = {binding.var for binding in bindings}
        self.inputs = list(dict.fromkeys(v for b in bindings for v in walk.reads(b.value) if v not in bound))
        self.inputs += (var for var in writes.values() if var not in self.inputs)
        self.writes = {position: self.inputs.index(var) for position, var in writes.items()}
        used = [symbol for var in self.inputs for symbol in types.symbols_in(var.struct_info)]
        used += (symbol for binding in bindings for symbol in walk.symbols_below(binding))
        self.symbols = [symbol for symbol in dict.fromkeys(used) if symbol in known]
        self._for_sizes: dict[Any, Version] = {}
        self.generals: dict[bool, Version | None] = {}
        """The plans for all sizes that were asked for: the CPU's under True, and the others' under False."""
        self.general = self.general_for(owner.expects_cpu)

    def general_for(self, is_cpu: bool) -> Version | None:
        if is_cpu not in self.generals:
            try:
                symbols = {s: s for s in self.symbols}
                self.generals[is_cpu] = self._version(dict.fromkeys(self.inputs), symbols, is_cpu)
            except specialise.NeedsSizes:
                self.generals[is_cpu] = None
        return self.generals[is_cpu]

    def _version(self, inputs: dict[Var, Any], symbols: dict[Symbol, Any], is_cpu: bool) -> Version:
        source = specialise.specialise(self.owner.module, self.bindings, inputs, symbols, self.outputs)
        function = folding.fold_constants(source.function)
        if (rewritten := self.owner.rules(function)) is not function:
            if not isinstance(rewritten, Function):
                found = type(rewritten).__name__
                raise GraphError(f"`rules` must map a function to a function, not to {found}")
            again = specialise.specialise_again(self.owner.module, rewritten)
            function = folding.fold_constants(again.function)
            source = source._replace(assumed=[*source.assumed, *again.assumed])
        extents = {d for binding in source.function.body.bindings for d in binding.var.struct_info.each_dim()}
        doubtful = [d for d in extents if not isinstance(d, int | Symbol)]
        plan = Plan(function, self.writes, packs_weights=is_cpu, is_gpu=not is_cpu)
        conditions = [Condition(s.expr, _Unplanned, s.expr.lo, s.expr.hi) for s in plan.symbols]
        conditions += (equal(dims.unwrap(a), dims.unwrap(b), _Unplanned) for a, b in source.assumed)
        conditions += (Condition(dims.unwrap(extent), _Unplanned) for extent in doubtful)
        return Version(source, plan, doubtful, plan.routine(conditions, self.owner.cuda_graphs))

    def prepare(
        self, sizes: dict[Symbol, int], values: Any, placement: Placement
    ) -> tuple[Version, Launches]:
        numbers, general = tuple(sizes.values()), self.general_for(is_cpu := placement.is_cpu)
        key = is_cpu, numbers, None if general else _signature(values)
        if general and key not in self._for_sizes:
            try:
                return general, general.routine[placement, numbers]
            except _Unplanned:
                pass
        if (version := self._for_sizes.get(key)) is None:
            version = self._version(dict(zip(self.inputs, values, strict=True)), sizes, is_cpu)
            remember(self._for_sizes, key, version)
        return version, version.routine[placement, ()]

    def run(self, runner: _Runner, environment: Environment) -> None:
        values = [environment[var] for var in self.inputs]
        sizes = {symbol: environment[symbol] for symbol in self.symbols}
        version, launches = self.prepare(sizes, values, runner.placement)
        tensors = iter(launches([*_arrays_in(values)]))
        for var, result in zip(self.outputs, version.source.results, strict=True):
            environment[var] = runner.assemble(result, tensors, environment)
        for symbol, dim in version.source.symbols.items():
            environment[symbol] = dims.substitute(dim, sizes)


class _Runner(Interpreter):
    """Runs control flow for one device, on torch tensors."""

    def __init__(self, owner: Executable, placement: Placement) -> None:
        super().__init__(owner.module)
        self.owner, self.placement = owner, placement
        self._entries: dict[Any, Environment] = {}

    def adopt(self, array: Any) -> torch.Tensor:
        return arrays.as_torch(array).to(self.placement.device).contiguous()

    def allocate(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=dtypes.parse(dtype).as_torch(), device=self.placement.device)

    def constant(self, constant: Constant) -> torch.Tensor:
        return self.placement.constant(constant)

    def assemble(self, result: Expr, tensors: Iterator[torch.Tensor], environment: Environment) -> Any:
        """The value of a segment's output, which takes its tensors in order."""
        if isinstance(result, Tuple):
            return tuple([self.assemble(field, tensors, environment) for field in result.fields])
        return next(tensors) if isinstance(result, (Var, Constant)) else self.value(result, environment)

    def enter(self, function: Function, args: Sequence[Any], environment: Environment) -> None:
        if environment or not _ONLY_TENSORS.issuperset(map(type, args)):
            return super().enter(function, args, environment)
        key = function, _signature(args)
        if (sizes := self._entries.get(key)) is None:
            super().enter(function, args, environment)
            sizes = {symbol: size for symbol, size in environment.items() if isinstance(symbol, Symbol)}
            remember(self._entries, key, sizes)
        environment.update(sizes)
        environment.update(zip(function.params, args, strict=True))

    def sequence(self, sequence: SeqExpr, environment: Environment) -> Any:
        steps, result = self.owner.bodies[sequence]
        for step in steps:
            if isinstance(step, Segment):
                step.run(self, environment)
            else:
                self.binding(step, environment)
        return environment[result] if type(result) is Var else self.value(result, environment)


class Executable:
    """A built module. Call it to run `main`, or call `executable[name]`.

    Arguments are torch tensors or NumPy arrays, and the results are of the same kind. Kernels are
    compiled when they are first needed, unless the target and all shapes are known at once.
    """

    def __init__(self, module: IRModule, target: object, rules: Rules, cuda_graphs: bool) -> None:
        analysis.check_well_formed(module := module.map_functions(normalised))
        self.module, self.rules, self.cuda_graphs = module, rules, cuda_graphs
        self.bodies: dict[SeqExpr, tuple[Sequence[Segment | Binding], Expr]] = {}
        """The steps and the result of each."""
        self._target = targets.parse(target)
        self.expects_cpu = str(self._target or targets.for_device(targets.default_device())).startswith("cpu")
        self._runners: dict[Any, _Runner] = {}
        self._segments: dict[str, list[Segment]] = {}
        self._called = {n for _, f in module.items() for n in walk.descendants(f) if isinstance(n, GlobalVar)}
        for name, function in module.items():
            is_called = module.get_global_var(name) in self._called
            if isinstance(function, Function) and ("global_symbol" in function.attrs or not is_called):
                self._plan_function(name)
        if self._target is not None and (self._target.device_type == "cpu" or targets.gpu_count()):
            placement = self._runner(None).placement
            for segment in itertools.chain(*self._segments.values()):
                if segment.general is not None and not segment.symbols:
                    segment.prepare({}, (), placement)

    @property
    def target(self) -> targets.TargetName | None:
        return self._target

    def _plan_function(self, name: str) -> list[Segment]:
        if name not in self._segments:
            function = self.module[name]
            # Within the module values never change, so only a function that nothing there calls may write.
            is_called = self.module.get_global_var(name) in self._called
            writes = {} if is_called else {n: function.params[p] for n, p in writes_of(function).items()}
            self._plan_scope(function, set(), self._segments.setdefault(name, []), writes)
        return self._segments[name]

    def _plan_scope(self, scope: _Scope, outer: set[Symbol], found: list[Segment], writes: _Writes) -> None:
        params, sequence = (scope.params, scope.body) if isinstance(scope, Function) else ((), scope)
        known = outer | {symbol for param in params for symbol in types.bare_symbols(param.struct_info)}
        bindings, result = sequence.bindings, sequence.body
        last = nodes.VarBinding(Var("result", result.struct_info), result)
        bound = {binding.var for binding in bindings}
        needs_copies = any(isinstance(x, Var | Constant) and x not in bound for x in walk.descendants(result))
        can_be_lowered = functools.partial(specialise.can_be_lowered, module=self.module)
        if specialise.is_data(result.struct_info) and (
            needs_copies or all(map(can_be_lowered, bindings[-1:]))
        ):
            bindings, result = [*bindings, last], last.var
        runs = [(key, list(run)) for key, run in itertools.groupby(bindings, can_be_lowered)]
        last_reader = {var: n for n, (_, run) in enumerate(runs) for b in run for var in walk.reads(b.value)}
        last_reader.update(dict.fromkeys(walk.reads(result), len(runs)))
        steps: list[Segment | Binding] = []
        for number, (is_lowered, run) in enumerate(runs):
            if is_lowered:
                outputs = [b.var for b in run if last_reader.get(b.var, 0) > number]
                found.append(Segment(self, run, outputs, known, writes if len(runs) == 1 else {}))
            steps += found[-1:] if is_lowered else run
            for binding in run:
                if isinstance(binding, nodes.MatchCast):
                    known = known | set(types.bare_symbols(binding.struct_info))
                if not is_lowered:
                    self._plan_callees(binding.value, known, found)
        self.bodies[sequence] = steps, result

    def _plan_callees(self, value: Any, known: set[Symbol], segments: list[Segment]) -> None:
        if isinstance(value, Function | nodes.If):
            for scope in (value.true_branch, value.false_branch) if isinstance(value, nodes.If) else [value]:
                self._plan_scope(scope, known, segments, {})
        else:
            for node in walk.descendants(value):
                if isinstance(node, GlobalVar) and isinstance(self.module[node], Function):
                    self._plan_function(node.name)

    def _runner(self, device: torch.device | None) -> _Runner:
        key = device, targets.ambient.get()
        if (runner := self._runners.get(key)) is None:
            if device is None:
                found = targets.default_device(self._target)
                device = torch.device("cuda", found.ordinal) if found.type == "cuda" else torch.device("cpu")
            wanted = [self._target.device_type] if self._target else ["cpu", "cuda"]
            if device.type not in wanted or device.type not in ("cpu", "cuda"):
                raise ArgumentError(f"expected tensors on {' or '.join(wanted)}, got tensors on {device}")
            place = str(self._target or targets.default_target(device.type)), device
            same = (r for r in self._runners.values() if (r.placement.target, r.placement.device) == place)
            runner = self._runners[key] = next(same, None) or _Runner(self, Placement(*place))
        return runner

    def _door(self, name: str) -> Callable[[Sequence[Any]], Any]:
        if not isinstance(self.module[name], Function):
            raise GraphError(f"{name!r} is a kernel, not a graph function")
        self._plan_function(name)
        return arguments.door(functools.partial(self._run, self.module[name]), writes_of(self.module[name]))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        door = self._door(name)
        return lambda *args: door(args)

    def __call__(self, *args: Any) -> Any:
        return self._entry(args)

    @functools.cached_property
    def _entry(self) -> Callable[[Sequence[Any]], Any]:
        return self._door(entry_of(self.module))

    def _run(self, function: Function, values: list[Any], device: torch.device | None) -> Any:
        return self._runner(device).call(function, values)

    def _plans(self, name: str | None) -> list[Plan | None]:
        segments = self._plan_function(name or entry_of(self.module))
        return [segment.general.plan if segment.general else None for segment in segments]

    def kernel_names(self, name: str | None = None) -> list[str]:
        """The kernels of a function, in the order they run, named after the operators that they fuse."""
        return [step.name for plan in self._plans(name) if plan for step in plan.steps]

    def explain(self, name: str | None = None) -> str:
        """Each kernel of a function, with the variables that it computes."""
        lines = []
        for plan in self._plans(name):
            if plan is None:
                lines.append("(planned for each call's shapes: some shape or dtype is not declared)")
            for step in plan.steps if plan else ():
                kind = step.formula.kind if step.formula else "user's"
                lines.append(f"{step.name} ({kind} kernel): {', '.join(var.name for var in step.variables)}")
        return "\n".join(lines)

    def fused_groups(self, name: str | None = None) -> list[tuple[Function, list[tuple[str, Sequence[Var]]]]]:
        """Each run of operators after the rules, with its kernels' names and variables."""
        plans = filter(None, self._plans(name))
        return [(plan.function, [(step.name, step.variables) for step in plan.steps]) for plan in plans]

    def _repr_svg_(self) -> str | None:
        from zellige.graph.drawing import notebook_svg

        return notebook_svg(self)


def build(
    graph: IRModule | Function,
    target: object = None,
    *,
    rules: Rules | None = stock.RULES,
    cuda_graphs: bool = True,
) -> Executable:
    """Turn a module or a function into tile kernels. One build serves every value of its symbols.

    With no `target`, the device of each call's tensors decides. `rules` rewrites each straight run of
    operators first; None applies none. With `cuda_graphs`, repeated calls on a GPU are replayed.
    """
    return Executable(as_module(graph), target, rules or (lambda function: function), cuda_graphs)
