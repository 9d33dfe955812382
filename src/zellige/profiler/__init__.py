"""Makes inputs for a kernel, checks its results and times it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from zellige.entry.kernel import JITKernel, signature_of, usual_device
from zellige.profiler import results
from zellige.profiler.supply import TensorSupplyType, get_tensor_supply, make_inputs, private_copies
from zellige.profiler.timing import do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply"]


class Profiler:
    """What `kernel.get_profiler()` returns."""

    def __init__(self, kernel: JITKernel, supply_type: TensorSupplyType = TensorSupplyType.Auto) -> None:
        self.func, self.supply_type = kernel, supply_type
        self.params, self.result_idx = kernel.params, kernel.out_idx

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return self.func(*args, **named)

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float | None = None,
        rtol: float = 1e-2,
        max_mismatched_ratio: float | None = None,
    ) -> None:
        """Compare the kernel with `reference_program`. By default only rounding may tell them apart."""
        got, want = self._run_both(reference_program, input_tensors)
        results.assert_results_close(got, want, rtol, atol, max_mismatched_ratio)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Callable[[list[Any], list[Any]], object] | None = None,
    ) -> None:
        got, want = self._run_both(reference_program, input_tensors)
        if manual_check_prog is None:
            results.assert_results_close(got, want)
        else:
            results.apply_check(manual_check_prog, got, want)

    def assert_consistent(self, repeat: int = 10) -> None:
        """Check that runs on equal inputs agree, as they may not if the kernel has a race."""
        inputs = self._get_inputs()
        for _ in range(repeat):
            got, want = self._run_both(self.func, private_copies(inputs))
            results.assert_results_close(got, want, atol=1e-8, rtol=1e-5, max_mismatched_ratio=0)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self._get_inputs())

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        device: Any = None,
    ) -> Any:
        """The milliseconds that the kernel, or `func`, takes on the inputs; see `do_bench`."""
        if input_tensors is None:
            input_tensors = self._get_inputs(dynamic_symbolic_constraints=dynamic_symbolic_constraints)
        if device is None:
            device = next((arg.device for arg in input_tensors if isinstance(arg, torch.Tensor)), None)
        call = functools.partial(func or self.func, *input_tensors)
        return do_bench(call, warmup, rep, n_warmup, n_repeat, quantiles, True, backend, return_mode, device)

    def _get_inputs(
        self, with_output: bool = False, dynamic_symbolic_constraints: Mapping[str, int] | None = None
    ) -> list[Any]:
        signature = signature_of(self.func)
        params = signature.func.params if with_output else signature.inputs
        device = str(usual_device(self.func))
        return make_inputs(params, self.supply_type, device, dynamic_symbolic_constraints or {})

    def _run_both(
        self, reference: Callable[..., Any], inputs: Sequence[Any] | None
    ) -> tuple[list[Any], list[Any]]:
        args = self._get_inputs() if inputs is None else inputs
        copies = private_copies(args) if results.written_arguments(self.func, args) else args
        expected = reference(*copies)
        changed = [False] * len(args) if copies is args else results.changed_arguments(args, copies)
        return results.results_to_compare(self.func, self.func(*args), args, expected, copies, changed)
