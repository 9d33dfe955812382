"""Generates the Python function that runs a divided program: graphs, and torch's calls between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._sympy.printers import PythonPrinter

import zellige
from zellige import dtypes, ir
from zellige.errors import ArgumentError, ShapeError
from zellige.graph import RewriteError, dims
from zellige.graph.aten.importer import Sizes
from zellige.graph.aten.program import SYMBOLIC, Node, Program, Value, size_key, values_in
from zellige.graph.lowering.arguments import Writable
from zellige.graph.lowering.launches import Condition, Size, equal
from zellige.graph.lowering.plan import Placement, Plan
from zellige.graph.lowering.specialise import specialise_again
from zellige.graph.lowering.stages import Stages
from zellige.graph.module import IRModule
from zellige.graph.nodes import Function, Var
from zellige.graph.types import ShapeStructInfo
from zellige.runtime.host_code import HostCode, as_tuple
from zellige.templates.machines import machine_for
from zellige.torch_backend import reports
from zellige.torch_backend.operators import runs_tile_kernels
from zellige.torch_backend.options import Settings
from zellige.torch_backend.partition import Dense, Graph, Kept, main_device

NOT_WRITABLE = "a written argument overlaps another, or is an inference tensor"


@functools.cache
def _placement(target: str, device: torch.device, allows_tf32: bool) -> Placement:
    """Shared by all graphs, so a kernel is traced and loaded once in a process."""
    placement = Placement(target, device)
    placement.machine = machine_for(target, device.index or 0, allows_tf32)
    return placement


def _allows_tf32(kinds: Sequence[str]) -> bool:
    """Whether torch would now use tf32 for each kind of operator, "matmul" or "conv"."""
    return all(torch._C._get_fp32_precision_getter("cuda", kind) == "tf32" for kind in kinds)


def _refuse_result(node: Node, result: Any, *expected: Any) -> NoReturn:
    found = (tuple(result.shape), result.dtype, result.device) if isinstance(result, torch.Tensor) else result
    raise ShapeError(
        f"{node.name} returned the shape, dtype and device {found}, but its fake form gives {expected}",
        node.span,
        hint="correct the function that was passed to register_fake",
    )


@functools.lru_cache(maxsize=1024)
def _kept_scalar(text: str, number: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """`text` keeps 0.0 and -0.0 apart in the cache."""
    return torch.tensor(number, dtype=dtype, device=device)


def _scalar_on(device: torch.device, scalar: torch.Tensor) -> torch.Tensor:
    """A GPU's copy of a CPU tensor of rank 0, which is how Dynamo passes floats that may change."""
    number = scalar.item()
    if torch.cuda.is_current_stream_capturing():  # The capture may outlive the cache's entry.
        return torch.full((), number, dtype=scalar.dtype, device=device)
    return _kept_scalar(repr(number), number, scalar.dtype, device)


def _too_large(symbol: ir.Expr, size: Size) -> Exception:
    return ArgumentError(f"a dynamic size may be at most {symbol.hi}, got {size(symbol)}")


def _overflow(expr: ir.Expr, size: Size) -> Exception:
    return ArgumentError(f"the sizes give {expr} = {size(expr)}, which does not fit 64 bits")


def _false_rule(a: ir.Expr, b: ir.Expr, size: Size) -> Exception:
    return RewriteError(f"a rule took {a} to equal {b}, and they are {size(a)} and {size(b)}")


class _BuiltGraph:
    def __init__(
        self, graph: Graph, sizes: Sizes, device: torch.device, settings: Settings, is_backward: bool
    ) -> None:
        symbols, most = list(sizes.symbols.values()), dtypes.int64.highest
        conditions = [Condition(s.expr, _too_large, -math.inf, s.expr.hi) for s in symbols]
        conditions += (Condition(dims.unwrap(dim), _overflow, -most, most) for dim in sizes.unbounded)
        function = Function([*graph.params, Var("sizes", ShapeStructInfo(symbols))], graph.body)
        self.function = settings.rewrite(function)
        if self.function is not function:
            function, _, _, assumed = specialise_again(IRModule(), self.function)
            conditions += (equal(dims.unwrap(a), dims.unwrap(b), _false_rule) for a, b in assumed)
        writes = dict(enumerate(graph.writes, len(graph.outputs)))
        self.placement = functools.partial(_placement, zellige.default_target(device.type), device)
        is_gpu = self.placement(False).machine.is_gpu
        plan = Plan(function, writes, False, is_gpu)
        # On a CPU, fresh memory would fault page by page.
        if is_backward and is_gpu and not writes:
            self.routine: Any = Stages(plan, sizes.usual, conditions, settings.cuda_graphs)
        else:
            self.routine = plan.routine(conditions, settings.cuda_graphs)
        self.products = graph.float32_products if is_gpu else ()


class _Writer:
    def __init__(self, program: Program, sizes: Sizes, is_timed: bool) -> None:
        self.program, self.is_timed, self.device = program, is_timed, main_device(program)
        self.sizes, self.code = sizes, HostCode()
        self._scalars: dict[Any, str] = {}
        self.code.line(f"[{', '.join(map(self.code.name, program.inputs))}] = args")
        for symbol, (value, how, axis) in sizes.sources.items():
            self._scalars[symbol] = name = self.code.name(symbol)
            self.code.line(f"{name} = {self.code.name(value)}{f'.{how}({axis})' if how else ''}")
        self.code.line(f"sizes = {as_tuple([self._scalars[symbol] for symbol in sizes.symbols])}")

    def spell(self, tree: Any) -> str:
        code = self.code
        if type(tree) is Value and isinstance(tree.data, torch.SymInt):
            full = functools.partial(torch.full, (), dtype=torch.int64, device=tree.example.device)
            return f"{code.refer(full)}({self.spell(tree.data)})"
        if type(tree) is Value:
            return code.name(tree) if tree.data is None else code.refer(tree.data)
        if isinstance(tree, SYMBOLIC):
            return self._scalar(size_key(tree))
        if isinstance(tree, tuple | list):
            items = [*map(self.spell, tree)]
            return as_tuple(items) if isinstance(tree, tuple) else f"[{', '.join(items)}]"
        if isinstance(tree, dict):
            return f"{{{', '.join(f'{code.refer(key)}: {self.spell(item)}' for key, item in tree.items())}}}"
        return repr(tree) if tree is None or type(tree) in (int, bool) else code.refer(tree)

    def _scalar(self, expr: Any) -> str:
        if type(expr) is int or expr in self._scalars:
            return self._scalars.get(expr, repr(expr))
        symbols = sorted(expr.free_symbols, key=str)
        text = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(expr)}"
        function = eval(text, {"math": math, "torch": torch})  # The text is SymPy's, over torch's own names.
        return f"{self.code.refer(function)}({', '.join(self._scalars[symbol] for symbol in symbols)})"

    def kept(self, step: Kept) -> None:
        node, code, function = step.node, self.code, step.node.op
        if self.is_timed and step.reason is not None:
            fallback = reports.Fallback(node.name, step.reason, str(node.span or ""))
            function = reports.timed(function, self.device, None if runs_tile_kernels(node) else fallback)
        keywords = f", **{self.spell(node.kwargs)}" if node.kwargs else ""
        call = f"{code.refer(function)}(*{self.spell(node.args)}{keywords})"
        if isinstance(node.result, list):
            code.line(f"[{', '.join(code.name(value) if value else '_' for value in node.result)}] = {call}")
        else:
            code.line(f"{code.name(node.result)} = {call}")

    def check(self, node: Node, value: Value) -> None:
        """Kernels are given only addresses, so a result must be what its fake said."""
        example, code, name = value.example, self.code, self.code.name(value)
        if not isinstance(example, torch.Tensor) or example.is_nested:
            return
        sizes = [
            self.spell(size) if set(free_symbols(size)) <= self._scalars.keys() else f"{name}.shape[{axis}]"
            for axis, size in enumerate(example.shape)
        ]
        expected = f"({as_tuple(sizes)}, {code.refer(example.dtype)}, {code.refer(example.device)})"
        with code.block(f"if {name} is None or ({name}.shape, {name}.dtype, {name}.device) != {expected}:"):
            code.line(f"{code.refer(_refuse_result)}({code.refer(node)}, {name}, *{expected})")

    def _dense(self, operand: Dense) -> str:
        text, order = self.spell(operand.value), operand.order
        if operand.value.example.device != self.device:
            return f"{self.code.refer(_scalar_on)}({self.code.refer(self.device)}, {text})"
        return f"{text}{'' if order == sorted(order) else f'.permute({order})'}.contiguous()"

    def graph(self, step: Graph, built: _BuiltGraph, dying: list[str]) -> None:
        code, arguments = self.code, map(self._dense, step.inputs)
        place = code.refer(built.placement(False))
        if built.products:
            with_tf32 = code.refer(built.placement(True))
            place = f"{with_tf32} if {code.refer(_allows_tf32)}({built.products}) else {place}"
        call = f"{code.refer(built.routine)}[{place}, sizes]"
        if self.is_timed:
            timed = functools.partial(reports.timed, device=self.device, kind=None, graph=built.function)
            call = f"{code.refer(timed)}({call})"
        names = [*(code.name(value) for value, _ in step.outputs), *"_" * len(step.writes)]
        given = f"[{', '.join(arguments)}]"
        if isinstance(built.routine, Stages):  # Only that list may hold what it can free.
            code.line(f"given = {given}; del [{', '.join(dying)}]")
            given, dying[:] = "given", ()
        code.line(f"[{', '.join(names)}] = {call}({given})")
        for value, order in step.outputs:
            if order != sorted(order):
                axes = [order.index(axis) for axis in range(len(order))]
                code.line(f"{code.name(value)} = {code.name(value)}.permute({axes}).detach()")

    def unless_writable(self, steps: Sequence[Graph | Kept]) -> None:
        """Where an input that a graph writes overlaps another, only torch's own order of effects is right."""
        program, sizes, code = self.program, self.sizes, self.code
        if not (written := {s.inputs[n].value for s in steps if isinstance(s, Graph) for n in s.writes}):
            return
        tensors = [value for value in program.inputs if isinstance(value.example, torch.Tensor)]
        writable = Writable({position for position, value in enumerate(tensors) if value in written})
        kept = [Kept(node, None if node.is_view else NOT_WRITABLE) for node in program.nodes]
        in_torch = functools.cache(lambda: _Writer(program, sizes, self.is_timed).write(kept, {}))
        test = f"{code.refer(writable)}({self.spell(tensors)}, {as_tuple(list(self._scalars.values()))})"
        code.line(f"if not {test}: return {code.refer(in_torch)}()(args)")

    def write(self, steps: Sequence[Graph | Kept], built: dict[int, _BuiltGraph]) -> Callable[..., Any]:
        self.unless_writable(steps)
        self.code.line("args.clear()")
        last_step: dict[Value, int] = {}
        for number, step in enumerate(steps):
            if isinstance(step, Kept):
                last_step.update(dict.fromkeys((*step.node.operands, *step.node.results), number))
            else:
                last_step.update((operand.value, number) for operand in step.inputs)
        last_step.update(dict.fromkeys(values_in(self.program.outputs), len(steps)))
        dying: dict[int, list[str]] = {}
        for value, number in last_step.items():
            if value.data is None:
                dying.setdefault(number, []).append(self.code.name(value))
        used = self.program.remove_dead_nodes()
        addressed = {x.value for step in steps if isinstance(step, Graph) for x in step.inputs}
        for number, step in enumerate(steps):
            if isinstance(step, Kept):
                self.kept(step)
                is_custom = step.node.is_foreign and isinstance(step.node.op, torch._ops.OpOverload)
                for value in step.node.results:
                    if value in addressed or (is_custom and value in used):
                        self.check(step.node, value)
            else:
                self.graph(step, built[number], dying.get(number, []))
            if dying.get(number) and number < len(steps) - 1:
                self.code.line(f"del {', '.join(dying[number])}")
        self.code.line(f"return {self.spell(tuple(self.program.outputs))}")
        return self.code.finish("args")


def executor(
    program: Program, steps: Sequence[Graph | Kept], sizes: Sizes, settings: Settings, is_backward: bool
) -> Callable[[list[Any]], Any]:
    """A function of the list of inputs. It empties the list, so that each is freed after its last use."""
    device = main_device(program)
    graphs = {n: step for n, step in enumerate(steps) if isinstance(step, Graph)}
    built = {n: _BuiltGraph(graph, sizes, device, settings, is_backward) for n, graph in graphs.items()}
    plain = _Writer(program, sizes, False).write(steps, built)
    timed = functools.cache(lambda: _Writer(program, sizes, True).write(steps, built))

    def run(args: list[Any]) -> Any:
        return timed()(args) if reports.OPEN else plain(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
