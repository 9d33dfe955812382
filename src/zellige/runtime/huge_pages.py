"""Large results on the host ask for huge pages, as NumPy's arrays do.

A fresh allocation faults once for every page that a kernel first writes. With pages of 4 KB that takes
longer than a memory-bound kernel does.
"""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

_HUGE_PAGE_BYTES = 2 << 20
LEAST_BYTES = 2 * _HUGE_PAGE_BYTES


def with_huge_pages(allocate: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an allocator of torch tensors. The advice changes no contents, so its failure is harmless."""
    if (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is None:
        return allocate
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int

    def advised(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
        tensor = allocate(shape, strides, dtype)
        if tensor.nbytes >= LEAST_BYTES:
            storage = tensor.untyped_storage()
            start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
            first, last = start + -start % _HUGE_PAGE_BYTES, end - end % _HUGE_PAGE_BYTES
            madvise(first, max(last - first, 0), advice)
        return tensor

    return advised
