"""The simulator: it runs the thread IR that the CUDA emitter prints, on host memory.

It stops at races within and between blocks, accesses that are out of range or misaligned, undefined values
that reach a tensor or steer the program, missing waits and fences, and deadlock. Roles and clusters that are
emulated cannot race here, so the interpreter first searches the kernel as it was written.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zellige.cuda.isa import CudaProgram
from zellige.cuda.sim.dispatch import Dispatcher
from zellige.cuda.sim.plan import Script
from zellige.cuda.sim.traffic import Traffic
from zellige.cuda.target import gpu, native_features
from zellige.errors import UnsupportedError
from zellige.interpreter.roles import RaceSearch
from zellige.ir import Kernel
from zellige.ir.addresses import ADDRESS_SPACE
from zellige.ir.printer import show
from zellige.ir.synchronisation import features_of
from zellige.passes.legalise import COMPUTATIONS, without
from zellige.runtime.backend import Binary, Caveats, Launch, Options, kernel_arguments, refuse_cuda_calls

__all__ = ["SimulatorBackend", "Traffic", "simulate"]

_MULTIPROCESSORS = 2
"""So few that even a small grid makes a persistent kernel loop."""


def simulate(
    program: CudaProgram,
    grid: Sequence[int],
    arguments: Sequence[Any],
    *,
    traffic: Traffic | None = None,
    seed: int | None = None,
) -> None:
    """Run `program` on the user's `grid`.

    `arguments` go with `program.arguments`: numbers, and NumPy arrays or addresses for buffers.
    `traffic` is filled with counts of memory transactions. A `seed` runs warpgroups in a random order.
    """
    addresses = [x.ctypes.data if isinstance(x, np.ndarray) else x for x in arguments]
    Dispatcher(Script(program), grid, addresses, traffic).run(seed)


class SimulatorBackend:
    """Lowers kernels as for a GPU of one architecture, and runs them on host memory with every check."""

    device_type = "cpu"
    fingerprint = None
    seed: int | None = None
    """If set, warpgroups run in a random order."""

    def __init__(self, arch: str = "sm_90a") -> None:
        self.target = gpu(arch, multiprocessors=_MULTIPROCESSORS)
        self.features = native_features(self.target)

    def compile(self, kernel: Kernel, options: Options, caveats: Caveats) -> Binary:
        from zellige.cuda.lower import lower

        refuse_cuda_calls(kernel)
        if ADDRESS_SPACE in kernel_arguments(kernel):
            message = "the simulator cannot watch the memory behind T.make_tensor"
            raise UnsupportedError(message, kernel.span, hint="use the target 'interpreter'")
        program = lower(kernel, self.target, options, caveats)
        source = show(program.body)
        return Binary(b"", source, {}, program.alignments, program.disjoint, program.notes, program)

    def load(self, kernel: Kernel, binary: Binary, device_index: int) -> Launch:
        assert isinstance(binary.lowered, CudaProgram)
        plan = Script(binary.lowered)
        written = kernel if features_of(kernel) & {"roles", "clusters"} else kernel.as_written
        search = written and RaceSearch(without(written, *COMPUTATIONS))

        def launch(stream: int, grid_x: int, grid_y: int, grid_z: int, *arguments: Any) -> None:
            if search:
                search.run(dict(zip(kernel_arguments(kernel), arguments, strict=True)))
            Dispatcher(plan, (grid_x, grid_y, grid_z), arguments, None).run(self.seed)

        return launch
