"""The Ascend chips, described as data."""

from dataclasses import dataclass, replace

from zellige.errors import DeviceError
from zellige.ir.target import Target
from zellige.runtime.arrays import npu_count, torch_with_npu


@dataclass(frozen=True, kw_only=True)
class Chip(Target):
    """`multiprocessors` counts cube cores, each with two vector cores. A block's tiles lie in the
    unified buffer of one vector core, which has `shared_bytes_per_block`.

    `soc` is the name that Huawei's `compiler` knows it by. With the feature "ffts", cores signal each
    other through memory, whose address a kernel takes first.
    """

    soc: str
    compiler: str


CHIPS = {
    arch: Chip(arch, frozenset({feature}), 64, cores, kib << 10, kib << 10, soc=soc, compiler=compiler)
    for arch, feature, cores, kib, soc, compiler in [
        ("950", "fp8", 32, 248, "Ascend950PR_9589", "bishengir-compile-a5"),
        ("910b", "ffts", 24, 192, "Ascend910B1", "bishengir-compile"),
    ]
}


def chip(arch: str | None, ordinal: int = 0) -> Chip:
    """With no `arch`, that of a card, or the 950 if there is none."""
    if arch or not npu_count():
        return CHIPS[arch or "950"]
    name = torch_with_npu().npu.get_device_name(ordinal)
    for known in CHIPS.values():
        if name.lower().startswith(f"ascend{known.arch}"):
            return replace(known, soc=name)
    raise DeviceError(f"Zellige does not know the card {name}", hint=f"it knows {' and '.join(CHIPS)}")
