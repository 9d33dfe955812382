"""The patch matrix of a convolution: a row for each output pixel, a column for each tap and channel."""

from collections.abc import Sequence
from typing import NamedTuple

from zellige.ir import Expr, arith, build


class Patches(NamedTuple):
    kernel: int
    stride: int
    dilation: int
    pad: int

    @property
    def corners(self) -> tuple[int, int]:
        """The first and the last start of a window along an axis, from the image's first and last pixel."""
        return -self.pad, self.pad - self.dilation * (self.kernel - 1)

    def indices(self, shape: tuple[Expr, ...], pixel: Expr, tap: Expr) -> tuple[Expr, ...]:
        return patch_indices(self, shape, pixel, tap)


def patch_indices(
    settings: Sequence[arith.Index], shape: tuple[Expr, ...], pixel: Expr, tap: Expr
) -> tuple[Expr, ...]:
    """Where an element lies in an NHWC image. Past the last tap, that is out of range."""
    kernel, stride, dilation, pad = settings
    before = arith.sub(0, pad)
    reach = arith.add(pad, pad, stride, -1, arith.mul(dilation, arith.sub(1, kernel)))
    rows, columns = (arith.floordiv(arith.add(size, reach), stride) for size in shape[1:3])
    image, *places = arith.unravel(pixel, (1, rows, columns))
    beyond, *offsets, channel = arith.unravel(tap, (1, kernel, kernel, shape[3]))
    y, x = (arith.add(arith.mul(places[n], stride), arith.mul(offsets[n], dilation), before) for n in (0, 1))
    return build.select(build.compare("lt", beyond, 1), image, arith.lift(-1)), y, x, channel
