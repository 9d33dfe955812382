"""A kernel's record in an export: its program, and two binaries for each launch in it.

One binary assumes aligned arguments that do not overlap, and the other assumes nothing, so every
call that the original takes runs with no compiler.
"""

from dataclasses import asdict
from typing import Any

from zellige.entry.kernel import JITKernel, launches, options_of
from zellige.entry.targets import TargetName
from zellige.export.container import Blobs, ExportError, blob
from zellige.export.processors import Processor
from zellige.export.programs import Decoder, Encoder
from zellige.ir import Kernel
from zellige.language.program import PrimFunc
from zellige.passes.legalise import legalise
from zellige.runtime.arrays import Device
from zellige.runtime.backend import Backend, Binary, Caveats, Options
from zellige.runtime.signature import Signature
from zellige.runtime.variants import Binaries

_ENCODED = "alignments", "disjoint", "notes"


class _StoredBinaries(Binaries):
    def __init__(self, kernel: Kernel, backend: Backend, options: Options, stored: list[Binary]) -> None:
        super().__init__(kernel, backend, options)
        self.compiled[Caveats()], self._general = stored[0], stored[-1]

    def get(self, caveats: Caveats) -> Binary:
        return self.compiled.get(caveats, self._general)


class StoredKernel(JITKernel):
    """A kernel that has its binaries, and never compiles."""

    def __init__(
        self, stored: dict[str, Any], processor: Processor, decoder: Decoder, payload: memoryview
    ) -> None:
        def binary(fields: dict[str, Any]) -> Binary:
            code, source = (bytes(blob(payload, fields[name])) for name in ("code", "source"))
            assumptions = (decoder.decode(fields[name]) for name in _ENCODED)
            return Binary(code, source.decode(), fields["meta"], *assumptions)

        program = PrimFunc(decoder.decode(stored["program"]), tuple(stored["outputs"]))
        options = Options(**decoder.decode(stored["options"]))
        self._adopt(program, None if program.outputs else stored["out_idx"], processor.target, options)
        self.processor, self.stored = processor, [[*map(binary, variants)] for variants in stored["binaries"]]

    def _legalised(self, target: TargetName, device: Device) -> Signature:
        """An export holds the function that its binaries were made of."""
        return self._signature

    def _compile(self, target: TargetName, device: Device) -> list[Binaries]:
        if target != self.processor.target:
            raise ExportError(f"{self.name} was exported for {self.processor.target}, not for {target}")
        self.processor.require(self.name, device.ordinal)
        backend = self.processor.backend(device)
        pairs = zip(launches(self.prim_func.func), self.stored, strict=True)
        return [_StoredBinaries(kernel, backend, self._options, stored) for kernel, stored in pairs]


def _variants(kernel: Kernel, backend: Backend, options: Options) -> list[Binary]:
    binaries = Binaries(kernel, backend, options)
    best = binaries.get(Caveats())
    return [best, binaries.get(Caveats.every(kernel))] if best.alignments or best.disjoint else [best]


def record(
    kernel: JITKernel, processor: Processor, device: Device, encoder: Encoder, blobs: Blobs
) -> dict[str, Any]:
    func, options = kernel.prim_func.func, options_of(kernel)
    if isinstance(kernel, StoredKernel) and kernel.processor == processor:
        binaries = kernel.stored
    else:
        backend = processor.backend(device)
        func = legalise(func, backend.features)
        binaries = [_variants(launch, backend, options) for launch in launches(func)]

    def describe(binary: Binary) -> dict[str, Any]:
        assumptions = {name: encoder.encode(getattr(binary, name)) for name in _ENCODED}
        places = {"code": blobs.add(binary.code), "source": blobs.add(binary.source.encode())}
        return {**places, "meta": dict(binary.meta), **assumptions}

    return {
        "program": encoder.encode(func),
        "outputs": list(kernel.prim_func.outputs),
        "out_idx": kernel.out_idx,
        "options": encoder.encode(asdict(options)),
        "binaries": [[describe(binary) for binary in variants] for variants in binaries],
    }
