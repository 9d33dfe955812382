"""The host side of a library function: it allocates the results and launches a program.

An eager call does only that. Under `torch.compile` or a dispatch mode, `_operators` runs the same
function twice: once to see what it allocates, and later, inside a `torch.library` operator, to
launch. A `Rehearsal` is how it steers the two runs.
"""

import functools
import re
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from zellige.errors import ArgumentError, UnsupportedError
from zellige.kernels._checks import LibraryArgumentError
from zellige.kernels._tile_sizes import CPU, GPU, Tiler, ascend_tiler
from zellige.runtime.arrays import Allocator, Device, dense_strides, torch_allocator
from zellige.runtime.autograd import refuse_tracers
from zellige.templates.machines import machine_of

Function = TypeVar("Function", bound=Callable[..., Any])


class Rehearsal(NamedTuple):
    """Without `launches`, new tensors are appended to `allocations`; with it, they are taken from there."""

    launches: bool
    allocations: list[torch.Tensor]


rehearsal: ContextVar[Rehearsal | None] = ContextVar("zellige.kernels.rehearsal", default=None)


@functools.cache
def _allocator(device: torch.device) -> Allocator:
    """The launcher's allocator, which takes a third of the time of `torch.empty`."""
    if device.type in ("cpu", "cuda"):
        return torch_allocator(Device(device.type, device.index or 0))
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


_dense_strides = functools.lru_cache(maxsize=4096)(dense_strides)


def empty(
    like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, strides: tuple[int, ...] | None = None
) -> torch.Tensor:
    """A new tensor on the device of `like`."""
    run = rehearsal.get()
    if not run:
        return _allocator(like.device)(tuple(shape), strides or _dense_strides(shape), dtype)
    if run.launches:
        return run.allocations.pop(0)
    if strides is None:
        run.allocations.append(like.new_empty(shape, dtype=dtype))
    else:
        run.allocations.append(like.new_empty_strided(shape, strides, dtype=dtype))
    return run.allocations[-1]


def only_allocates() -> bool:
    """Whether this run launches nothing, so that sizes may be symbolic."""
    run = rehearsal.get()
    return bool(run and not run.launches)


def tiler_of(tensor: torch.Tensor) -> Tiler:
    if tensor.is_cuda:
        return GPU
    machine = machine_of(tensor)
    return ascend_tiler(machine.ascend) if machine.ascend else GPU if machine.gpu else CPU


class Operator(NamedTuple):
    """`function` changes the arguments named in `writes`, unless its argument `only_if` is false."""

    function: Callable[..., Any]
    writes: tuple[str, ...]
    only_if: str | None


OPERATORS: dict[str, Operator] = {}


def operator(*writes: str, only_if: str | None = None, serves: str = "") -> Callable[[Function], Function]:
    """Declare a public function, or one that `serves` it, and the arguments that it writes to."""

    def decorate(function: Any) -> Any:
        name = serves or function.__name__

        def call(*args: Any, **named: Any) -> Any:
            if is_dynamo_compiling() or _len_torch_dispatch_stack():
                # Importing it registers the operators, and loads more of torch than eager calls need.
                from zellige.kernels import _operators

                return _operators.call(name, args, named)
            try:
                return function(*args, **named)
            except ArgumentError as error:
                raise as_library_error(name, error) from None
            except Exception:
                _refuse_odd_sizes(name, (args, named))
                raise

        OPERATORS[name] = Operator(function, writes, only_if)
        # torch.compile limits recompilations per code object, so each function gets its own.
        code = call.__code__.replace(co_name=name, co_qualname=name)
        return functools.wraps(function)(types.FunctionType(code, globals(), closure=call.__closure__))

    return decorate


LAYERS: dict[str, Any] = {}


def layer(function: Any) -> Any:
    """Declare a `torch.autograd.Function` of the library, which is then called through `apply`."""
    LAYERS[function.__name__] = function
    return function


def needs_gradient(*values: Any) -> bool:
    return torch.is_grad_enabled() and any([getattr(value, "requires_grad", False) for value in values])


def apply(name: str, *args: Any, attribute: str | None = None) -> Any:
    """Apply a layer. Dynamo must not trace its backward pass: it would take its derivative for zero.

    Only that trace sees an `attribute` of an argument, though, so it is used if one has it.
    """
    if not is_dynamo_compiling():
        return LAYERS[name].apply(*args)
    from zellige.kernels import _operators

    if attribute and any(hasattr(arg, attribute) for arg in args):
        return _operators.apply("_FirstDerivativeOnly", LAYERS[name].apply(*args))
    return _operators.apply(name, *args)


@layer
class _FirstDerivativeOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            message = "this compiled layer has no second derivative"
            raise UnsupportedError(message, hint="drop create_graph=True")
        return gradient


def _refuse_odd_sizes(function_name: str, arguments: object) -> None:
    """The sizes of traced and nested tensors are no integers, so they fail before a launcher can refuse."""
    refuse_tracers(function_name, hint="use torch.compile or torch.export")
    if any(getattr(leaf, "is_nested", False) for leaf in tree_leaves(arguments)):
        raise LibraryArgumentError(f"{function_name}: expected dense tensors, got a nested one")


def as_library_error(function_name: str, error: ArgumentError) -> LibraryArgumentError:
    # The launcher's hints on declarations are for the author of a program, and the caller is not that.
    hint = None if re.search(r"\bT\.|build the kernel|custom_op", error.hint or "") else error.hint
    message = error.message.removeprefix(f"{function_name} ")
    return LibraryArgumentError(f"{function_name}: {message}", notes=error.notes, hint=hint)
