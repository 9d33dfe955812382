"""What the tiles of matrix products depend on: the kind of processor, its workers and its memory."""

import functools
import os
import re
from dataclasses import dataclass

import torch

from zellige.cuda.target import gpu, native_arch
from zellige.entry import targets
from zellige.ir.target import Target
from zellige.runtime.arrays import HOST, Device

_RESERVED_SHARED_BYTES = 2048
"""Left for barriers and reductions."""
_ANY_GPU = Device("cuda")


@dataclass(frozen=True, eq=False)
class Machine:
    """`gpu` is None for a CPU and for Ascend, whose blocks have no threads either. Instances are interned."""

    gpu: Target | None
    workers: int
    allows_tf32: bool = False
    """Whether a product of float32 matrices may drop its factors' low bits, to use tensor cores."""
    ascend: Target | None = None

    @property
    def is_gpu(self) -> bool:
        return self.gpu is not None

    @property
    def has_warpgroups(self) -> bool:
        """Whether four warps multiply 64 rows at once, straight from shared memory."""
        return self.gpu is not None and "wgmma" in self.gpu.features

    @property
    def shared_bytes(self) -> int:
        """What a block's tiles may take on a GPU."""
        assert self.gpu
        return self.gpu.shared_bytes_per_block - _RESERVED_SHARED_BYTES


@functools.cache
def machine_for(target: str, device_index: int = 0, allows_tf32: bool = False) -> Machine:
    """The machine behind a target such as "cpu", "cuda" or "simulator:sm_80"."""
    if chip := "ascend" in target and targets.chip_of(targets.TargetName(*target.split(":")), device_index):
        return Machine(None, chip.multiprocessors, ascend=chip)
    if not target.startswith(("cuda", "simulator")):
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return Machine(None, cores or 1)
    arch, workers = targets.DEFAULT_ARCH, None
    if target.startswith("cuda") and torch.cuda.is_available():
        device = torch.cuda.get_device_properties(device_index)
        arch, workers = native_arch(device.major, device.minor), device.multi_processor_count
    named = re.search(r"sm_\w+", target)
    described = gpu(named[0] if named else arch, workers)
    return Machine(described, described.multiprocessors, allows_tf32)


@functools.cache
def _machine_behind(target: targets.TargetName, device_index: int) -> Machine:
    return machine_for(str(target), device_index)


def machine_of(tensor: torch.Tensor) -> Machine:
    if tensor.is_cuda:
        return _machine_behind(targets.for_device(_ANY_GPU), tensor.get_device())
    if tensor.device.type == "npu":
        return _machine_behind(targets.for_device(Device("npu")), tensor.get_device())
    return _machine_behind(targets.for_device(HOST), 0)
