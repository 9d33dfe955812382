"""What the tiles of matrix products depend on: the kind of processor, its workers and its memory."""

import functools
import os
import re
from dataclasses import dataclass

import torch

from zellige.cuda.target import Target
from zellige.entry import targets
from zellige.runtime.arrays import HOST, Device

_HOPPER, _HOPPER_MULTIPROCESSORS = 90, 132
_ANY_GPU = Device("cuda")


@dataclass(frozen=True, eq=False)
class Machine:
    """`version` is a GPU's compute capability, such as 90, and 0 for a CPU. Instances are interned."""

    version: int
    workers: int
    allows_tf32: bool = False
    """Whether a product of float32 matrices may drop its factors' low bits, to use tensor cores."""

    @property
    def is_gpu(self) -> bool:
        return self.version > 0

    @property
    def has_warpgroups(self) -> bool:
        """Whether four warps multiply 64 rows at once, straight from shared memory."""
        return self.version == _HOPPER

    @property
    def shared_bytes(self) -> int:
        """What a block's tiles may take on a GPU. The rest is left for barriers and reductions."""
        return Target(f"sm_{self.version}").shared_bytes_per_block - 2048


@functools.cache
def machine_for(target: str, device_index: int = 0, allows_tf32: bool = False) -> Machine:
    """The machine behind a target such as "cpu", "cuda" or "simulator:sm_80"."""
    if not target.startswith(("cuda", "simulator")):
        return Machine(
            0, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        )
    version, workers = _HOPPER, _HOPPER_MULTIPROCESSORS
    if target.startswith("cuda") and torch.cuda.is_available():
        device = torch.cuda.get_device_properties(device_index)
        version, workers = 10 * device.major + device.minor, device.multi_processor_count
    named = re.search(r"sm_(\d+)", target)
    return Machine(int(named[1]) if named else version, workers, allows_tf32)


@functools.cache
def _machine_behind(target: targets.TargetName, device_index: int) -> Machine:
    return machine_for(str(target), device_index)


def machine_of(tensor: torch.Tensor) -> Machine:
    if tensor.is_cuda:
        return _machine_behind(targets.for_device(_ANY_GPU), tensor.get_device())
    return _machine_behind(targets.for_device(HOST), 0)
