"""The entry point of `torch.compile(model, backend="zellige")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from zellige.errors import ArgumentError
from zellige.graph.aten.importer import Sizes
from zellige.graph.aten.program import Program, from_fx
from zellige.graph.aten.recording import Recordings
from zellige.torch_backend.capture import capture
from zellige.torch_backend.execution import executor
from zellige.torch_backend.options import Settings
from zellige.torch_backend.partition import partition

_MODES = (None, "default", "reduce-overhead")


def _build(program: Program, recordings: Recordings, settings: Settings, is_inference: bool) -> Any:
    settings.substitute_kernels(program)
    if settings.fp8 and is_inference:
        from zellige.torch_backend.fp8 import quantise_linear_layers

        quantise_linear_layers(program)
    sizes = Sizes(program)
    return executor(program, partition(program, sizes, recordings), sizes, settings)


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
    if captured := capture(module):
        run = _build(*captured, settings, is_inference=True)
        return lambda *args: run(list(args))

    from torch._dynamo.backends.common import aot_autograd

    def compiler(is_inference: bool) -> Callable[..., Any]:
        def compile_aten(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Any:
            program = from_fx(graph)
            return _build(program, Recordings.of(program), settings, is_inference)

        return compile_aten

    backend = aot_autograd(
        fw_compiler=compiler(False), inference_compiler=compiler(True), keep_inference_input_mutations=True
    )
    return backend(module, example_inputs)
