"""Opt-in stand-ins, so that programs for TileLang, TileKernels and TVM run unchanged."""

from zellige.compat.aliases import NAMES, install, uninstall
from zellige.entry import targets

__all__ = ["NAMES", "install", "map_cuda_to_cpu", "uninstall"]


def map_cuda_to_cpu(*, unless_gpu: bool = False) -> None:
    """For the rest of the process, keep on the CPU what a program puts on the device `cuda`."""
    if not (unless_gpu and targets.gpu_count()):
        from zellige.compat import cuda_on_cpu

        cuda_on_cpu.enable()
