"""Which tuned kernel serves a call. A winner serves only sizes like those at which it was checked."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from zellige.entry.jit import Specialisations
from zellige.entry.kernel import JITKernel, accepts, signature_of
from zellige.errors import ArgumentError, TuningError
from zellige.runtime.dynamo import opaque

_LARGEST_SIZE = 2**31 - 1
"""A larger integer is a seed or an address."""


def _sizes_of(args: Sequence[Any]) -> list[int]:
    """The extents of the tensors, and the integers, which are often lengths too."""
    sizes = (size for arg in args for size in ((arg,) if type(arg) is int else getattr(arg, "shape", ())))
    return [size if 0 <= size <= _LARGEST_SIZE else 1 for size in sizes]


def _vouches_for(checked: int, size: int) -> bool:
    """Whether what is right at one size should be at another: no less divisible, and not much larger."""
    if not checked:
        return not size
    return size % (checked & -checked) == 0 and size <= 1 << (checked - 1).bit_length()


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


class Winners(Specialisations):
    """The winners for one set of compile-time arguments.

    Each power of two of the sizes that are named in `by_magnitude` has winners of its own.
    """

    def __init__(self, checks: bool, by_magnitude: Sequence[str]) -> None:
        super().__init__()
        self._checks, self._by_magnitude = checks, by_magnitude
        self._checked: list[tuple[JITKernel, list[int], list[int]]] = []
        self._locks: dict[int, threading.RLock] = {}

    def add(self, kernel: JITKernel, inputs: Sequence[Any]) -> None:
        self._checked.append((kernel, _sizes_of(inputs), self.magnitudes(kernel, inputs)))

    def magnitudes(self, kernel: JITKernel, args: Sequence[Any]) -> list[int]:
        values = signature_of(kernel).check(tuple(args)).values if self._by_magnitude else {}
        sizes = {var.name: int(value) for var, value in values.items() if var.dtype.is_integer}
        if unknown := [name for name in self._by_magnitude if name not in sizes]:
            message = f"by_magnitude: {kernel.name} has no dynamic size or integer scalar {unknown[0]!r}"
            raise ArgumentError(message, hint=f"it has {', '.join(sizes) or 'none'}")
        return [max(sizes[name] - 1, 0).bit_length() for name in self._by_magnitude]

    def _peers(self, args: Sequence[Any]) -> Iterator[tuple[JITKernel, list[int]]]:
        """The winners for the magnitudes of `args`, latest first, each with the sizes of its check."""
        for kernel, checked, magnitudes in reversed(self._checked):
            if accepts(kernel, tuple(args)) and self.magnitudes(kernel, args) == magnitudes:
                yield kernel, checked

    def tells_apart(self, kernel: JITKernel) -> bool:
        """Whether some call of `kernel` could need another check."""
        signature = signature_of(kernel)
        has_sizes = any(extent.vars for tensor in signature.tensors for extent in tensor.shape)
        has_integers = any(not scalar.dtype.is_float for scalar in signature.scalars)
        return bool(self._checks or self._by_magnitude) and (has_sizes or has_integers)

    def latest(self, build: Callable[[], JITKernel]) -> JITKernel:
        with self._lock():
            return self._checked[-1][0] if self._checked else build()

    def favourite(self, args: Sequence[Any]) -> JITKernel | None:
        return next((kernel for kernel, _ in self._peers(args)), None)

    def checked_for(self, args: Sequence[Any]) -> JITKernel | None:
        sizes, trusts, winners = _sizes_of(args), not self._checks, list(self._peers(args))
        if _is_capturing():  # A check or a search waits for the device, which would end the capture.
            winners += [(k, old) for k, old, _ in reversed(self._checked) if accepts(k, tuple(args))]
        found = next((k for k, old in winners if trusts or all(map(_vouches_for, old, sizes))), None)
        if found is None and _is_capturing():
            message = "no tuned kernel has been checked at these sizes, and a CUDA graph is being captured"
            raise TuningError(message, hint="make the same call once before the capture")
        return found

    def find(self, args: Sequence[Any], build: Callable[[], JITKernel]) -> JITKernel:
        """`build` tunes for `args`, and adds the winner."""
        with self._lock():
            return self.checked_for(args) or build()

    def _shapes_of(self, args: tuple[Any, ...]) -> Hashable:
        return tuple(
            [(a & -a, (a - 1).bit_length()) if type(a) is int else getattr(a, "shape", None) for a in args]
        )

    def _remember(self, shapes: Hashable, kernel: JITKernel) -> None:
        if not _is_capturing():
            super()._remember(shapes, kernel)

    def _lock(self) -> threading.RLock:
        # A forked child has its own lock, since the thread that held the parent's is gone.
        return self._locks.setdefault(os.getpid(), threading.RLock())


class TunedOnCalls(JITKernel):
    """The kernel of a lazy function whose inputs cannot be made up. Its attributes are the latest winner's.

    Reading one before the first call tunes it on generated inputs after all.
    """

    def __init__(
        self, sample: JITKernel, winners: Winners, tune: Callable[[Sequence[Any] | None], JITKernel]
    ) -> None:
        self._signature, self._winners, self._tune = signature_of(sample), winners, tune
        self._attributes, self._is_first = frozenset(vars(sample)), True
        self.__call__ = opaque(self._run)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self._attributes:
            raise AttributeError(name)
        return getattr(self._winners.latest(lambda: self._tune(None)), name)

    def _run(self, /, *args: Any, **named: Any) -> Any:
        if named or len(args) != len(self._signature.inputs):
            args = self._signature.arrange(args, named)
        result = self._winners.run(args, self._tune, args)
        if self._is_first:
            self._is_first, winner = False, self._winners.latest(lambda: self._tune(args))
            self.__call__ = self.__call__ if self._winners.tells_apart(winner) else winner
        return result
