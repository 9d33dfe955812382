"""The interpreter, which defines what a tile program means.

It runs tile IR as it was traced, on NumPy, and shares no pass with the other backends. It stops at
whatever has no meaning: an uninitialised value that reaches a tensor or steers the program, an
access outside an on-chip buffer, and different values written to one element at once.
"""

from typing import Any

from zellige.interpreter.execution import Program
from zellige.ir import Kernel
from zellige.ir.printer import show
from zellige.runtime.backend import Binary, Caveats, Launch, Options, refuse_cuda_calls

__all__ = ["InterpreterBackend"]


class InterpreterBackend:
    """Runs kernels on host memory, slowly and with every check."""

    device_type = "cpu"
    features: frozenset[str] = frozenset()
    fingerprint = None

    def compile(self, kernel: Kernel, options: Options, caveats: Caveats) -> Binary:
        refuse_cuda_calls(kernel)
        return Binary(b"", show(kernel), {"in_lockstep": True})

    def load(self, kernel: Kernel, binary: Binary, device_index: int) -> Launch:
        program = Program(kernel)

        def launch(stream: int, grid_x: int, grid_y: int, grid_z: int, *arguments: Any) -> None:
            program.launch((grid_x, grid_y, grid_z), arguments)

        return launch
