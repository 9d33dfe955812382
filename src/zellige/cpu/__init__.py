"""The CPU backend: tile IR to vectorised, threaded machine code, through LLVM."""

from zellige.cpu.backend import CpuBackend
from zellige.cpu.target import Target

__all__ = ["CpuBackend", "Target"]
