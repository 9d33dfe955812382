"""Which results of a kernel are compared with a reference's, and how."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from zellige.entry.kernel import JITKernel, signature_of
from zellige.profiler.supply import as_tensor
from zellige.testing import torch_assert_close


def as_list(results: Any) -> list[Any]:
    return [] if results is None else list(results) if isinstance(results, tuple | list) else [results]


def assert_results_close(got: list[Any], want: list[Any], **tolerances: float) -> None:
    """Compare a kernel's results with a reference's, which may give None for one that it does not know."""
    if len(got) != len(want):
        raise AssertionError(f"the kernel gives {len(got)} results, and the reference {len(want)}")
    for position, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if theirs is not None:
            names: dict[str, Any] = {"base_name": f"result {position}", "ref_name": "the reference"}
            torch_assert_close(
                as_tensor(ours), as_tensor(theirs), check_dtype=False, **{**names, **tolerances}
            )


def written_arguments(kernel: JITKernel, args: Sequence[Any]) -> list[Any]:
    signature = signature_of(kernel)
    return [arg for param, arg in zip(signature.inputs, args, strict=True) if param in signature.written]


def results_to_compare(
    kernel: JITKernel, results: Any, args: Sequence[Any], expected: Any, expected_args: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """What to compare after the kernel ran on `args` and the reference on `expected_args`.

    A kernel that returns nothing is judged by the arguments that it writes: against what the
    reference returns, or else against the reference's own arguments.
    """
    if results is not None:
        return as_list(results), as_list(expected)
    want = written_arguments(kernel, expected_args) if expected is None else as_list(expected)
    return written_arguments(kernel, args), want
