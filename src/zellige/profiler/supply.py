"""Inputs for trial runs: random ones, and copies of a caller's."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from zellige import dtypes
from zellige.dtypes import DType
from zellige.entry import targets
from zellige.entry.kernel import KernelParam
from zellige.errors import ArgumentError, UnsupportedError
from zellige.ir import Buffer, Const, Expr, Var, arith
from zellige.runtime import host_code
from zellige.runtime.signature import is_dense, is_packed


class TensorSupplyType(enum.Enum):
    """The values of generated inputs. They follow TileLang, since programs' tolerances depend on them."""

    Integer = 1
    """From -2 to 2; from 0 if unsigned; from -128 to 127 in float8."""
    Uniform = 2
    """From -1 to 1."""
    Normal = 3
    """With the mean -1 and the deviation 1."""
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7
    """Uniform for floats of 16 bits or more, else Integer."""


def _values(shape: Sequence[int], dtype: DType, kind: TensorSupplyType, device: str) -> torch.Tensor:
    if device.startswith("npu"):
        raise UnsupportedError("the profiler makes no npu tensors", hint="use 'simulator:ascend950'")
    if kind is TensorSupplyType.Auto:
        kind = TensorSupplyType.Uniform if dtype.is_float and dtype.bits >= 16 else TensorSupplyType.Integer
    if dtype.bits == 4:
        pair = {TensorSupplyType.Zero: (0, 1), TensorSupplyType.One: (0x22, 0x23)}.get(kind, (0, 256))
        return torch.randint(*pair, tuple(shape), dtype=torch.uint8, device=device).view(dtype.as_torch())
    if dtype == dtypes.int8 and kind in (TensorSupplyType.Uniform, TensorSupplyType.Normal):
        kind = TensorSupplyType.One
    values = torch.empty(tuple(shape), dtype=torch.float32, device=device)
    match kind:
        case TensorSupplyType.Integer if dtype.is_float and dtype.bits == 8:
            values.random_(-128 if dtype.is_signed else 1, 128)
        case TensorSupplyType.Integer:
            values.random_(max(dtype.lowest, -2), min(dtype.highest, 2) + 1)
        case TensorSupplyType.Uniform:
            values.uniform_(-1, 1)
        case TensorSupplyType.Normal | TensorSupplyType.Randn:
            values.normal_(-1 if kind is TensorSupplyType.Normal else 0)
        case _:
            values.fill_(kind is TensorSupplyType.One)
    return values.to(dtype.as_torch())


def _size(expr: Expr, owner: str, sizes: Mapping[str, Any]) -> Any:
    for var in sorted(expr.vars, key=lambda var: var.key):
        if var.name not in sizes:
            raise ArgumentError(
                f"cannot make up the argument {owner!r}, since {var.name!r} is not known before a call",
                hint="give the inputs: input_tensors= to the profiler; set_autotune_inputs or supply_prog "
                f"to the autotuner; or dynamic_symbolic_constraints={{{var.name!r}: ...}} to do_bench",
            )
    return host_code.evaluator(expr)({var: sizes[var.name] for var in expr.vars})


def _tensor(buffer: Buffer, kind: TensorSupplyType, device: str, sizes: Mapping[str, Any]) -> torch.Tensor:
    shape = [_size(extent, buffer.name, sizes) for extent in buffer.shape]
    pair = 2 if is_packed(buffer) else 1
    if shape:
        shape[-1] = -(-shape[-1] // pair)
    values = _values(shape, buffer.dtype, kind, device)
    if is_dense(buffer):
        return values
    strides = [
        dense
        if isinstance(stride, Var) and stride.name not in sizes
        else -(-_size(stride, buffer.name, sizes) // pair)
        for stride, dense in zip(buffer.strides, values.stride(), strict=True)
    ]
    span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return _values([max(span, 0)], buffer.dtype, kind, device).as_strided(shape, strides)


def make_inputs(
    params: Iterable[Buffer | Var], kind: TensorSupplyType, device: str, sizes: Mapping[str, Any]
) -> list[Any]:
    """An argument for each of `params`. Dynamic sizes and scalars come from `sizes`, by name."""
    return [
        _tensor(param, kind, device, sizes) if isinstance(param, Buffer) else _size(param, param.name, sizes)
        for param in params
    ]


def get_tensor_supply(
    supply_type: TensorSupplyType = TensorSupplyType.Integer,
) -> Callable[[KernelParam], torch.Tensor]:
    """A function that makes a tensor, on the best device, for one of `kernel.params`."""

    def supply(param: KernelParam) -> torch.Tensor:
        shape = tuple(map(arith.lift, param.shape))
        buffer = Buffer(param.name, param.dtype, shape, arith.dense_strides(shape), "global")
        return _tensor(buffer, supply_type, str(targets.default_device()), {})

    return supply


def can_be_made_up(params: Iterable[Buffer | Var]) -> bool:
    """Whether random inputs stand for real ones: no scalar, dynamic size, or tensor of indices or flags."""
    return all(
        isinstance(param, Buffer)
        and all(isinstance(extent, Const) for extent in param.shape)
        and (param.dtype.is_float or param.dtype in (dtypes.int8, dtypes.uint8))
        for param in params
    )


def as_tensor(value: Any) -> Any:
    """An array of any library as a torch tensor, which may share its memory. Anything else is unchanged."""
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, np.ndarray):
        shareable = value if value.flags.writeable and min(value.strides, default=0) >= 0 else value.copy()
        bits = torch.from_numpy(shareable.view(f"int{8 * value.itemsize}"))
        return bits.view(getattr(torch, value.dtype.name))
    return torch.from_dlpack(value) if hasattr(value, "__dlpack__") else value


def private_copies(
    args: Iterable[Any], only: Iterable[Any] | None = None, device: str | None = None
) -> list[Any]:
    """Torch tensors with the values and strides of `args`, which overlap each other as those do.

    With `only`, the arguments that share no storage with one of these are not copied.
    The copies are on `device`, by default that of the originals.
    """
    tensors = [as_tensor(value) for value in args]
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    for tensor in tensors if only is None else map(as_tensor, only):
        if isinstance(tensor, torch.Tensor) and tensor.untyped_storage() not in storages:
            original = tensor.untyped_storage()
            fresh = torch.UntypedStorage(original.nbytes(), device=device or original.device)
            storages[original] = fresh.copy_(original)

    def copy(tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor) or tensor.untyped_storage() not in storages:
            return tensor
        storage = storages[tensor.untyped_storage()]
        offset = int(tensor.storage_offset())
        return tensor.new_empty(0, device=storage.device).set_(storage, offset, tensor.shape, tensor.stride())

    return [copy(tensor) for tensor in tensors]
