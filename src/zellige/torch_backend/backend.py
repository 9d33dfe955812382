"""The entry point of `torch.compile(model, backend="zellige")`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch

from zellige.errors import ArgumentError, ZelligeWarning
from zellige.graph.aten.importer import Sizes
from zellige.graph.aten.program import Program, Value, from_fx
from zellige.graph.aten.recording import Recordings
from zellige.torch_backend.capture import capture
from zellige.torch_backend.execution import executor
from zellige.torch_backend.options import Settings
from zellige.torch_backend.partition import partition

_MODES = (None, "default", "reduce-overhead")


def _build(program: Program, recordings: Recordings, settings: Settings, parameters: Container[Value]) -> Any:
    settings.substitute_kernels(program)
    if settings.fp8:
        from zellige.torch_backend.fp8 import quantise_linear_layers

        quantise_linear_layers(program, parameters)
    while True:
        sizes = Sizes(program)
        steps = partition(program, sizes, recordings)
        # A decomposition may fix a symbol's value, and what was imported before it then has stale types.
        if program.symbol_sources().keys() == sizes.sources.keys():
            return executor(program, steps, sizes, settings)


def _through_autograd(module: torch.fx.GraphModule, example_inputs: Sequence[Any], settings: Settings) -> Any:
    from torch._dynamo.backends.common import aot_autograd

    def for_inference(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        program, metadata = from_fx(graph), torch._guards.TracingContext.get().fw_metadata
        static = metadata.static_input_indices if metadata else []
        return _build(program, Recordings.of(program), settings, {program.inputs[n] for n in static})

    def for_training(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
        if settings.fp8:
            warnings.warn(
                "the option fp8 applies only where no gradients are needed; use torch.no_grad()",
                ZelligeWarning,
                1,
            )
        program = from_fx(graph)
        return _build(program, Recordings.of(program), settings, ())

    backend = aot_autograd(
        fw_compiler=for_training, inference_compiler=for_inference, keep_inference_input_mutations=True
    )
    return backend(module, example_inputs)


def compile_graph(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compile one of Dynamo's graphs."""
    if mode not in _MODES:
        raise ArgumentError(f"the backend 'zellige' has no mode {mode!r}", hint="leave the mode out")
    settings = Settings.parse(options)
    if (captured := capture(module)) is None:
        return _through_autograd(module, example_inputs, settings)
    program, recordings = captured
    pairs = zip(program.inputs, example_inputs, strict=True)
    run = _build(
        program, recordings, settings, {v for v, real in pairs if isinstance(real, torch.nn.Parameter)}
    )
    return lambda *args: run(list(args))
