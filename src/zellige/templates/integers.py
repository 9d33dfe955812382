"""Rounding of Python integers, for choosing tiles."""


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


def align(x: int, y: int) -> int:
    """The least multiple of `y` that is at least `x`."""
    return (x + y - 1) // y * y


def next_power_of_two(x: int) -> int:
    """The least power of two that is at least `x`."""
    return 1 << max(x - 1, 0).bit_length()
