"""Which results of a kernel are compared with a reference's, and how."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

from zellige.entry.kernel import JITKernel, signature_of
from zellige.profiler.supply import as_tensor
from zellige.testing import comparable, torch_assert_close

_USUAL_ATOL, _LEAST_ATOL, _ATOL_IN_SIZES = 1e-2, 1e-6, 0.05
_MOST_NEAR_MISSES, _NEAR_IN_TOLERANCES = 0.01, 4


def as_list(results: Any) -> list[Any]:
    return [] if results is None else list(results) if isinstance(results, tuple | list) else [results]


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else getattr(torch, f"int{8 * tensor.itemsize}"))


def _typical_size(values: torch.Tensor, axis: int | None = None) -> torch.Tensor:
    """The mean magnitude, with 0 for what is not finite."""
    return values.float().nan_to_num(0, 0, 0).abs().mean(axis, keepdim=axis is not None)


def _assert_close(
    got: Any, want: Any, rtol: float, atol: float | None, ratio: float | None, name: str
) -> bool:
    are_floats = got.is_floating_point() or want.is_floating_point()
    if atol is None:
        # A fixed one would accept any small results, such as probabilities.
        atol = min(_USUAL_ATOL, max(_ATOL_IN_SIZES * float(_typical_size(comparable(want))), _LEAST_ATOL))
    names: dict[str, Any] = {"base_name": name, "ref_name": "the reference", "check_dtype": False}
    rtol = rtol if are_floats or ratio is not None else 0
    try:
        torch_assert_close(got, want, rtol, atol, ratio or 0, **names)
    except AssertionError:
        if ratio is not None or not (are_floats or got.itemsize == 1):
            raise
    else:
        return True
    torch_assert_close(got, want, rtol, atol, _MOST_NEAR_MISSES, **names)
    # Rounding errors follow the size of the terms, for which a sum near zero has only its neighbours to show.
    values = comparable(want)
    size = torch.maximum(_typical_size(values), _typical_size(values, -1))
    has_spacing = got.is_floating_point() and got.dtype != torch.float4_e2m1fn_x2
    step = torch.finfo(got.dtype).eps if has_spacing else 0
    slack = _NEAR_IN_TOLERANCES * (atol + rtol * size) + (not are_floats)
    bound = slack + (_NEAR_IN_TOLERANCES * rtol + step) * values.abs().nan_to_num(0, 0)
    is_near = (comparable(got) - values).abs() <= bound
    torch_assert_close(torch.where(is_near, values, comparable(got)), values, rtol, atol, 0, **names)
    return False


def assert_results_close(
    got: list[Any],
    want: list[Any],
    rtol: float = 1e-2,
    atol: float | None = None,
    max_mismatched_ratio: float | None = None,
) -> bool:
    """Compare a kernel's results with a reference's, which may give None for one that it does not know.

    With no `max_mismatched_ratio`, a few elements may miss the tolerance by as little as rounding explains,
    and none by more. Returns whether no element needed that.
    """
    if len(got) != len(want):
        raise AssertionError(f"the kernel gives {len(got)} results, and the reference {len(want)}")
    tolerances = rtol, atol, max_mismatched_ratio
    are_close = [
        _assert_close(as_tensor(ours), as_tensor(theirs), *tolerances, f"result {position}")
        for position, (ours, theirs) in enumerate(zip(got, want, strict=True))
        if theirs is not None
    ]
    return all(are_close)


def apply_check(check: Callable[[list[Any], list[Any]], Any], got: list[Any], want: list[Any]) -> None:
    """Call a user's check, which may raise or, as `torch.allclose` does, answer no."""
    answer = check(got, want)
    is_verdict = isinstance(answer, bool) or str(getattr(answer, "dtype", "")).endswith("bool")
    if is_verdict and not torch.as_tensor(answer).all():
        raise AssertionError("manual_check_prog returned False")


def written_arguments(kernel: JITKernel, args: Sequence[Any]) -> list[Any]:
    signature = signature_of(kernel)
    return [arg for param, arg in zip(signature.inputs, args, strict=True) if param in signature.written]


def changed_arguments(before: Sequence[Any], after: Sequence[Any]) -> list[bool]:
    return [
        isinstance(new, torch.Tensor) and not torch.equal(bits_of(as_tensor(old)), bits_of(new))
        for old, new in zip(before, after, strict=True)
    ]


def results_to_compare(
    kernel: JITKernel,
    results: Any,
    args: Sequence[Any],
    expected: Any,
    expected_args: Sequence[Any],
    changed: Sequence[bool],
) -> tuple[list[Any], list[Any]]:
    """What to compare after the kernel ran on `args`, and the reference on `expected_args`.

    A kernel that returns nothing is judged by the arguments that it writes: against what the
    reference returns, or else against the reference's own arguments. One that returns results is
    judged by those, and by the arguments that the reference `changed` too; others are its workspace.
    """
    ours, theirs = written_arguments(kernel, args), written_arguments(kernel, expected_args)
    if results is None:
        return ours, theirs if expected is None else as_list(expected)
    shared = written_arguments(kernel, changed)
    return [*as_list(results), *compress(ours, shared)], [*as_list(expected), *compress(theirs, shared)]
