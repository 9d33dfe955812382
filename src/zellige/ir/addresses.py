"""The memory of a device as one buffer, through whose views a program follows addresses.

No argument stands for it. The launcher passes `FIRST_ADDRESS`, and only the elements that a program
names may be touched: most of the buffer is not mapped.
"""

from zellige import dtypes
from zellige.ir import build

FIRST_ADDRESS = 4096
"""Above zero, so that a null pointer is out of range like any negative index."""

ADDRESS_SPACE = build.buffer("address_space", dtypes.uint8, (1 << 56,), "global")
