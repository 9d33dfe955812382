"""The entry point of `torch.compile(model, backend="zellige")`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_bool

from zellige.errors import ArgumentError, ZelligeWarning
from zellige.graph.aten.complexes import split_complex
from zellige.graph.aten.importer import Sizes
from zellige.graph.aten.program import Program, Value, from_fx
from zellige.graph.aten.recording import Recordings
from zellige.graph.dims import LARGEST_SYMBOL
from zellige.runtime.collector import collector_paused
from zellige.torch_backend import reports, tracing, untraced, unused
from zellige.torch_backend.capture import capture
from zellige.torch_backend.derivatives import refusing_second_derivatives
from zellige.torch_backend.execution import NOT_WRITABLE, executor
from zellige.torch_backend.losses import shorten_losses
from zellige.torch_backend.operators import write_in_place
from zellige.torch_backend.options import Settings
from zellige.torch_backend.partition import partition
from zellige.torch_backend.saving import keeping_draws, split

_MODES: dict[str | None, dict[str, Any]] = {
    **{mode: {} for mode in (None, "default", "lite", "reduce-overhead", "max-autotune")},
    "max-autotune-no-cudagraphs": {"cuda_graphs": False},
}
"""Inductor's modes, as options. Tiles come from a model of the machine, so there is nothing to tune."""
_TAKE_POSITIONS = frozenset({"add", "sub", "rsub", "mul", "eq", "ne", "lt", "le", "gt", "ge"})


def _bound_integer_arguments(sizes: Sizes) -> None:
    """Have Dynamo compile again if an integer that is taken for a size outgrows one."""
    for symbol in sizes.symbols.keys() & sizes.integer_arguments:
        value, how, _ = sizes.sources[symbol]
        if how is None and not value.example.node.shape_env.frozen:
            guard_bool(value.example <= LARGEST_SYMBOL)


def _pass_integers_as_tensors(program: Program, sizes: Sizes) -> None:
    """A position that Python counts may be negative, so it is no size. As a tensor it changes no launch."""
    tensors: dict[Any, Value] = {}
    for node in program.nodes:
        if node.may_write or node.op._opname not in _TAKE_POSITIONS or len(node.args) != 2:
            continue
        x, n = node.args
        if isinstance(n, torch.SymInt) and type(x) is Value and x.example.dtype == torch.int64:
            is_size = n.node.expr.free_symbols <= sizes.symbols.keys()
            if (
                not (is_size or n.node.shape_env.frozen)
                and guard_bool(n < 2**63)
                and guard_bool(n >= -(2**63))
            ):
                with x.example.fake_mode:
                    tensor = Value(torch.empty((), dtype=torch.int64, device=x.example.device), data=n)
                node.op = node.op.overloadpacket.Tensor
                node.args = x, tensors.setdefault((n.node.expr, x.example.device), tensor)


@collector_paused()
def _build(
    program: Program,
    recordings: Recordings,
    settings: Settings,
    parameters: Container[Value],
    is_backward: bool = False,
) -> Any:
    settings.substitute_kernels(program)
    write_in_place(program)
    split_complex(program, recordings)
    if settings.fp8:
        from zellige.torch_backend.fp8 import quantise_linear_layers

        quantise_linear_layers(program, parameters)
    while True:
        sizes = Sizes(program)
        _bound_integer_arguments(sizes)
        _pass_integers_as_tensors(program, sizes)
        steps = partition(program, sizes, recordings)
        # A decomposition may fix a symbol's value, and what was imported before it then has stale types.
        if program.symbol_sources().keys() == sizes.sources.keys():
            return executor(program, steps, sizes, settings, is_backward)


def _backward(graph: torch.fx.GraphModule, settings: Settings) -> Any:
    """One is built for each set of results that the loss does not use."""
    names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
    gradients = [n for n, name in enumerate(names) if name.startswith("tangents") and "token" not in name]

    @functools.cache
    def built(absent: tuple[int, ...]) -> Any:
        unused.leave_out(program := from_fx(graph), gradients, absent)
        return _build(program, Recordings.of(program), settings, (), is_backward=True)

    if len(gradients) < 2 or from_fx(graph).symbol_sources():
        built(())  # Only now does torch take guards on sizes.

    def run(args: list[Any]) -> Any:
        return built(tuple(position for position in gradients if args[position] is None))(args)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _through_autograd(
    module: torch.fx.GraphModule, example_inputs: Sequence[Any], settings: Settings, keeps_writes: bool
) -> Any:
    from torch._dynamo.backends.common import aot_autograd

    is_training = is_traced = False

    def for_inference(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        nonlocal is_traced
        is_traced = True
        program, metadata = from_fx(graph), torch._guards.TracingContext.get().fw_metadata
        static = metadata.static_input_indices if metadata else []
        return _build(program, Recordings.of(program), settings, {program.inputs[n] for n in static})

    def for_training(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        nonlocal is_training, is_traced
        is_training = is_traced = True
        if settings.fp8:
            warnings.warn(
                "the option fp8 applies only where no gradients are needed; use torch.no_grad()",
                ZelligeWarning,
                1,
            )
        program = from_fx(graph)
        return _build(program, Recordings.of(program), settings, ())

    tracing.keep_strides(module)
    shorten_losses(module)
    unused.tie_derivatives(module)
    backend = aot_autograd(
        fw_compiler=for_training,
        bw_compiler=lambda graph, inputs: _backward(graph, settings),
        inference_compiler=for_inference,
        partition_fn=split,
        keep_inference_input_mutations=keeps_writes,
    )
    try:
        with keeping_draws(True):
            compiled = backend(module, example_inputs)
    except (AssertionError, RuntimeError) as error:
        if is_traced or type(error) not in (AssertionError, RuntimeError):  # Dynamo handles the subclasses.
            raise
        return _in_torch(module, f"AOTAutograd cannot trace it ({next(iter(str(error).splitlines()), '')})")
    return refusing_second_derivatives(compiled) if is_training else compiled


def _in_torch(module: torch.fx.GraphModule, reason: str) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        if not reports.OPEN:
            return untraced.run(module, *args)
        devices = (arg.device for arg in args if getattr(arg, "is_cuda", False))
        fallback = reports.Fallback("a whole graph", reason)
        return reports.timed(untraced.run, next(devices, torch.device("cpu")), fallback)(module, *args)

    return run


def _compile(module: torch.fx.GraphModule, example_inputs: Sequence[Any], settings: Settings) -> Any:
    names = tracing.names_called(module)
    if tracing.sees_missing_gradients(names):  # Dynamo then compiles what this function calls, by itself.
        raise torch._dynamo.exc.SkipFrame("it calls an autograd.Function that uses set_materialize_grads")
    tracing.mend_higher_operators(module)
    if reason := tracing.why_not_traced(module, names):
        return _in_torch(module, reason)
    returned = tracing.returned_inputs(module)
    tracing.mend(module)
    if (captured := capture(module)) is None:
        if reason := tracing.why_not_autograd(module, names, returned):
            return _in_torch(module, reason)
        are_apart, overlapping = tracing.writes_apart(module), _in_torch(module, NOT_WRITABLE)
        if not are_apart(example_inputs):
            return overlapping
        # If it keeps a write in the graph, AOTAutograd may return that input in another result's place.
        compiled = _through_autograd(module, example_inputs, settings, keeps_writes=not returned)
        return lambda *args: compiled(*args) if are_apart(args) else overlapping(*args)
    program, recordings = captured
    pairs = zip(program.inputs, example_inputs, strict=True)
    run = _build(
        program, recordings, settings, {v for v, real in pairs if isinstance(real, torch.nn.Parameter)}
    )
    return lambda *args: run(list(args))


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs."""
    if mode not in _MODES:
        raise ArgumentError(
            f"the backend 'zellige' has no mode {mode!r}", hint=f"it has {', '.join(filter(None, _MODES))}"
        )
    settings = Settings.parse({**_MODES[mode], **(options or {})})
    compiled = _compile(module, example_inputs, settings)
    with_tangents = _in_torch(module, "it runs under forward-mode differentiation")
    # Dynamo sees no tangents, and runs the same graph with and without them.
    return lambda *args: compiled(*args) if forward_ad._current_level < 0 else with_tangents(*args)
