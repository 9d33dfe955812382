"""Kernels and built graphs as files of machine code, which load with nothing traced or compiled."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import zellige
from zellige.entry.kernel import JITKernel, latest_target, usual_device
from zellige.export import container, kernels
from zellige.export.container import ExportError
from zellige.export.processors import Processor
from zellige.export.programs import Decoder, Encoder

__all__ = ["ExportError", "load", "save"]


def save(
    built: Any, path: str | os.PathLike[str], *, target: object = None, functions: Sequence[str] = ()
) -> None:
    """Write a kernel or a built graph to one file.

    The code is for `target`, or else for where it last ran. Besides the usual targets there are
    "cpu:x86-64-v2", "-v3" and "-v4", which run on every processor of that level. Of a graph's
    `functions`, by default only `main`, the first is the one that a call of the loaded graph runs.
    """
    encoder, blobs = Encoder(), container.Blobs()
    if isinstance(built, JITKernel):
        device = usual_device(built)
        if target is None and isinstance(built, kernels.StoredKernel):
            processor = built.processor
        else:
            processor = Processor.named(target, latest_target(built), device)
        content = {"kernel": kernels.record(built, processor, device, encoder, blobs)}
    else:
        from zellige.export import graphs
        from zellige.graph.module import entry_of

        if not isinstance(built, graphs.Executable):
            raise ExportError(
                f"expected a kernel or a built graph, got {type(built).__name__}",
                hint="pass what zellige.compile, zellige.graph.build or a jit function's .compile returns",
            )
        names = functions or [entry_of(built.module)]
        usual, device = graphs.usual_place(built, names[0])
        processor = Processor.named(target, usual, device)
        first, *others = (graphs.record(built, name, processor, device, encoder, blobs) for name in names)
        content = {"graph": {**first, "others": others}}
    manifest = {"zellige": zellige.__version__, "processor": asdict(processor), "ir": encoder.table()}
    container.write(path, manifest | content, blobs)


def load(path: str | os.PathLike[str]) -> Any:
    """The kernel or graph that `save` wrote. The file holds machine code, so load only what you would run."""
    manifest, payload = container.read(path)
    processor = Processor(**manifest["processor"] | {"features": tuple(manifest["processor"]["features"])})
    processor.require(os.fspath(path))
    decoder = Decoder(manifest["ir"])
    if "kernel" in manifest:
        return kernels.StoredKernel(manifest["kernel"], processor, decoder, payload)
    from zellige.export.graphs import StoredGraph

    return StoredGraph(manifest["graph"], processor, decoder, payload)
