"""What TileLang programs ask about the GPU. Without one, the answers describe the one that we simulate."""

from zellige.cuda import driver
from zellige.cuda.target import gpu, version
from zellige.entry import targets
from zellige.errors import ArgumentError

_UNIT_BYTES = {"bytes": 1, "kb": 1 << 10, "mb": 1 << 20}
_SHARED_BYTES_WITHOUT_OPT_IN = 48 << 10


def describe(ordinal: int = 0) -> driver.DeviceInfo:
    if targets.gpu_count():
        return driver.device_info(ordinal)
    model = gpu(targets.DEFAULT_ARCH)
    return driver.DeviceInfo(
        name="CPU",
        arch=model.arch,
        multiprocessors=model.multiprocessors,
        shared_bytes_per_block=model.shared_bytes_per_block,
        shared_bytes_per_multiprocessor=model.shared_bytes_per_multiprocessor,
    )


def compute_capability(arch: str | None = None) -> tuple[int, int]:
    return divmod(version(arch or describe().arch), 10)


def _in_unit(size_bytes: int, unit: str) -> int:
    if unit not in _UNIT_BYTES:
        raise ArgumentError(f"format: expected one of {', '.join(_UNIT_BYTES)}, got {unit!r}")
    return size_bytes // _UNIT_BYTES[unit]


def get_current_device() -> int | str:
    """A device as torch takes it."""
    device = targets.default_device()
    return device.ordinal if device.type == "cuda" else device.type


def check_hip_availability() -> bool:
    return False


def get_num_sms(device_id: int = 0) -> int:
    return describe(device_id).multiprocessors


def get_device_name(device_id: int = 0) -> str:
    return describe(device_id).name


def get_shared_memory_per_block(device_id: int = 0, format: str = "bytes") -> int:
    return _in_unit(_SHARED_BYTES_WITHOUT_OPT_IN, format)


def get_max_dynamic_shared_size_bytes(device_id: int = 0, format: str = "bytes") -> int:
    return _in_unit(describe(device_id).shared_bytes_per_multiprocessor, format)


def determine_target(target: object = "auto", return_object: bool = False) -> str:
    return str(targets.parse(target) or targets.for_device(targets.default_device()))


def get_target_compute_version(target: object = None) -> str:
    named = targets.parse(target)
    return "{}.{}".format(*compute_capability(named.arch if named else None))


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    major, minor = compute_version.split(".")[:2]
    return int(major), int(minor)
