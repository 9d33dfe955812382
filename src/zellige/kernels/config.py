"""Process-wide settings of the library, and facts about the device."""

import functools
import os
from dataclasses import dataclass, field

import torch

from zellige.ascend.target import chip
from zellige.kernels._checks import LibraryArgumentError, one_of, positive, reject
from zellige.runtime.arrays import npu_count

_DEFAULT_FLOORS = {
    ("e4m3", False): 1e-4,
    ("e4m3", True): 448 * 2.0**-9,
    ("e2m1", False): 6 * 2.0**-126,
    ("e2m1", True): 6 * 2.0**-9,
}


@dataclass
class _Settings:
    num_sms: int | None = None
    token_alignment: int = 128
    pdl: bool = False
    deterministic: bool = False
    floors: dict[tuple[str, bool], float] = field(default_factory=_DEFAULT_FLOORS.copy)


settings = _Settings()


def reset_runtime_config() -> None:
    """Restore every default."""
    global settings
    settings = _Settings()


def is_ascend() -> bool:
    """Whether there is an Ascend card."""
    return bool(npu_count())


@functools.cache
def get_device() -> str:
    """'npu' if there is an Ascend card, 'cuda' if there is a GPU, else 'cpu'."""
    return "npu" if is_ascend() else "cuda" if torch.cuda.is_available() else "cpu"


@functools.cache
def get_device_num_sms() -> int:
    """The multiprocessors of the current GPU, an Ascend card's cube cores, or the machine's processors."""
    if get_device() == "cuda":
        return torch.cuda.get_device_properties().multi_processor_count
    return chip(None).multiprocessors if is_ascend() else os.cpu_count() or 1


def get_max_smem_per_sm() -> int:
    """The bytes of shared memory in a multiprocessor of the current GPU; 0 without a GPU."""
    has_gpu = get_device() == "cuda"
    return torch.cuda.get_device_properties().shared_memory_per_multiprocessor if has_gpu else 0


def get_max_ub_per_vector_core(use_simt: bool = True) -> int:
    if not is_ascend():
        raise LibraryArgumentError("only Ascend devices have a unified buffer, and there is none here")
    return chip(None).shared_bytes_per_block


def get_num_sms() -> int:
    """How many workers share a sum over tokens. Other work uses the whole device."""
    return settings.num_sms or get_device_num_sms()


get_num_ai_cores = get_num_cube_cores = get_num_sms


def get_num_vec_cores() -> int:
    return 2 * get_num_sms()


def set_num_sms(num_sms: int) -> None:
    positive(num_sms, "num_sms", get_device_num_sms())
    settings.num_sms = num_sms


def get_token_alignment() -> int:
    """Each expert's rows start at a multiple of this."""
    return settings.token_alignment


def set_token_alignment(token_alignment: int) -> None:
    positive(token_alignment, "token_alignment")
    settings.token_alignment = token_alignment


def get_pdl() -> bool:
    return settings.pdl


def set_pdl(use_pdl: bool) -> None:
    """Remembered only: launches are always ordinary ones."""
    settings.pdl = use_pdl


def get_deterministic_algorithms() -> bool:
    return settings.deterministic


def use_deterministic_algorithms(enabled: bool) -> None:
    """Makes attention's gradient repeat bit for bit on a GPU. Every other function always does."""
    settings.deterministic = bool(enabled)


def get_amax_clamp_for_quant(fmt: str, use_e4m3_sf: bool) -> float:
    """The least magnitude that the scale of a block is computed from."""
    one_of(fmt, "fmt", ("e4m3", "e2m1"))
    return settings.floors[fmt, bool(use_e4m3_sf)]


def set_amax_clamp_for_quant(fmt: str, use_e4m3_sf: bool, clamp_min_value: float) -> None:
    one_of(fmt, "fmt", ("e4m3", "e2m1"))
    if not isinstance(clamp_min_value, int | float) or not clamp_min_value >= 0:
        reject("clamp_min_value", "a number that is not negative", clamp_min_value)
    settings.floors[fmt, bool(use_e4m3_sf)] = float(clamp_min_value)


__all__ = [name for name in dir() if name.startswith(("get_", "is_", "reset_", "set_", "use_"))]
