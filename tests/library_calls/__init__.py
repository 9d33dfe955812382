"""A valid call of each library function, with a plain PyTorch function that must do the same.

Tests draw the sizes and options at random. benchmarks/library.py takes each choice's first value,
unless it names another.
"""

from library_calls import rows, streams
from library_calls.draw import CALLS, Draw, assert_close, resolve

__all__ = ["CALLS", "Draw", "assert_close", "resolve", "rows", "streams"]
