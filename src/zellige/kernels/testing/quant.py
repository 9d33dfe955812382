"""Makes quantised tensors comparable."""

import torch

from zellige.kernels.testing.numeric import raw_bytes
from zellige.kernels.utils import ceil_div

__all__ = ["clear_unused_sf", "clear_unused_sf_col_pack", "quant_level_rank"]

_SIGN_AND_LARGEST_CODE = {"bf16": (0x8000, 0x7F7F), "e4m3": (0x80, 0x7E), "e2m1": (0x8, 0x7)}


def quant_level_rank(xc: torch.Tensor, fmt: str) -> torch.Tensor:
    """Each value's place among the finite values of `fmt`, from 0 for the least, as a flat tensor."""
    sign, largest = _SIGN_AND_LARGEST_CODE[fmt]
    codes = xc.flatten().view(torch.int16 if fmt == "bf16" else torch.int8).int()
    if fmt == "e2m1":
        codes = torch.stack((codes, codes >> 4), dim=1).flatten()
    magnitudes = codes & (sign - 1)
    return largest + magnitudes.where(codes & sign == 0, -magnitudes)


def clear_unused_sf(sf: torch.Tensor, hidden: int, num_per_channels: int) -> torch.Tensor:
    """The bytes of scales packed along rows, with the spare ones zero."""
    exponents = raw_bytes(sf).view(sf.shape[:-1].numel(), 4 * sf.shape[-1])
    exponents[:, ceil_div(hidden, num_per_channels) :] = 0
    return exponents


def clear_unused_sf_col_pack(sf: torch.Tensor, num_tokens: int, num_per_tokens: int) -> torch.Tensor:
    """The bytes of scales packed along columns, with the spare ones zero."""
    exponents = raw_bytes(sf).view(*sf.shape, 4)
    full, used = divmod(ceil_div(num_tokens, num_per_tokens), 4)
    exponents[full:, :, used:] = 0
    return exponents.flatten(1)
