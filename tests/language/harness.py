"""Runs a program with guard bands round every tensor and a sentinel in every output."""

import contextlib
import linecache
from typing import NamedTuple

import pytest
import torch

SENTINEL = 77
_BAND_BYTES, _BAND_BYTE = 256, 0xA5


class Out(NamedTuple):
    """An argument whose contents after the call are returned."""

    tensor: torch.Tensor


def blank(shape, dtype=torch.float32):
    return torch.full(shape, float(SENTINEL)).to(dtype)


def run(backend, program, *given, **options):
    """Call `program`. Parameters beyond `given` are outputs, which come back on the CPU."""
    kernel = backend.compile(program, **options)
    args = [*given, *(Out(blank(p.shape, p.torch_dtype())) for p in kernel.params[len(given) :])]
    passed, arenas, outputs = [], [], []
    for arg in args:
        tensor = arg.tensor if isinstance(arg, Out) else arg
        if isinstance(tensor, torch.Tensor):
            arena = torch.full((tensor.nbytes + 2 * _BAND_BYTES,), _BAND_BYTE, dtype=torch.uint8)
            arena[_BAND_BYTES:-_BAND_BYTES] = tensor.contiguous().reshape(-1).view(torch.uint8)
            arenas.append(arena.to(backend.device))
            tensor = arenas[-1][_BAND_BYTES:-_BAND_BYTES].view(tensor.dtype).view(tensor.shape)
        passed.append(tensor)
        outputs += [tensor] * isinstance(arg, Out)
    kernel(*passed)
    for arena in arenas:
        bands = torch.cat((arena[:_BAND_BYTES], arena[-_BAND_BYTES:]))
        assert (bands == _BAND_BYTE).all(), "the kernel wrote outside a tensor"
    results = [tensor.cpu() for tensor in outputs]
    return results[0] if len(results) == 1 else results


def distinct(*shape, dtype=torch.float32):
    """Small whole numbers of either sign, so that sums are exact in any order. Neighbours differ."""
    count = torch.Size(shape).numel()
    values = torch.randperm(count, generator=torch.Generator().manual_seed(count)) % 251 - 125
    return values.reshape(shape).to(dtype)


def assert_same(got, expected):
    expected = torch.as_tensor(expected)
    if got.dtype.is_floating_point:
        got, expected = got.double(), expected.double()
    else:
        got, expected = got.long(), expected.long()
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def refused(kind, pattern):
    """Expect a diagnostic that points at the line which ends in `# here`."""
    with pytest.raises(kind, match=pattern) as caught:
        yield caught
    span = caught.value.span
    assert linecache.getline(span.file, span.line).rstrip().endswith("# here"), str(caught.value)
