"""The CPU backend: tile IR to vectorised, threaded machine code, through LLVM."""

from zellige.cpu.backend import CpuBackend
from zellige.cpu.target import Cpu

__all__ = ["Cpu", "CpuBackend"]
