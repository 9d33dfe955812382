"""The usual layers."""

from __future__ import annotations

from typing import Any

from zellige.graph.nn import op as operators
from zellige.graph.nn.core import Module
from zellige.graph.nn.effects import IOEffect, KVCache
from zellige.graph.nn.tensors import Parameter, Tensor

__all__ = [
    "GELU", "Conv1D", "Conv2D", "Conv3D", "ConvTranspose1D", "Embedding", "GroupNorm", "IOEffect", "Identity",
    "KVCache", "LayerNorm", "Linear", "RMSNorm", "ReLU", "SiLU",
]  # fmt: skip

op: Any = operators


class Identity(Module):
    def forward(self, x: Tensor) -> Tensor:
        return x


class ReLU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return op.relu(x)


class SiLU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return op.silu(x)


class GELU(Module):
    def forward(self, x: Tensor) -> Tensor:
        return op.gelu(x)


def _parameter(is_wanted: bool, extent: Any, dtype: str | None) -> Any:
    return Parameter((extent,), dtype) if is_wanted else None


class Linear(Module):
    def __init__(
        self, in_features: Any, out_features: Any, bias: bool = True, dtype: Any = None, out_dtype: Any = None
    ) -> None:
        self.in_features, self.out_features, self.out_dtype = in_features, out_features, out_dtype
        self.weight = Parameter((out_features, in_features), dtype)
        self.bias = _parameter(bias, out_features, out_dtype or dtype)

    def forward(self, x: Tensor) -> Tensor:
        product = op.matmul(x, op.permute_dims(self.weight), self.out_dtype)
        return product + self.bias if self.bias else product

    def to(self, dtype: str | None = None) -> None:
        (self.weight.to if self.out_dtype else super().to)(dtype)


class Embedding(Module):
    def __init__(self, num: Any, dim: Any, dtype: str | None = None) -> None:
        self.num, self.dim, self.weight = num, dim, Parameter((num, dim), dtype)

    def forward(self, x: Tensor) -> Tensor:
        return op.take(self.weight, x, axis=0)


class _Convolution(Module):
    axes: int

    def __init__(
        self, in_channels: Any, out_channels: Any, kernel_size: Any, stride: Any = 1, padding: Any = 0,
        dilation: Any = 1, groups: int = 1, bias: bool = True, dtype: Any = None, data_layout: Any = None,
    ) -> None:  # fmt: skip
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = [kernel_size] * self.axes if isinstance(kernel_size, int) else [*kernel_size]
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.data_layout = data_layout or "NC" + "DHW"[-self.axes :]
        self.weight = Parameter((out_channels, in_channels // groups, *self.kernel_size), dtype)
        self.bias = _parameter(bias, out_channels, dtype)

    def forward(self, x: Tensor) -> Tensor:
        steps = self.stride, self.padding, self.dilation, self.groups, self.data_layout
        return getattr(op, f"conv{self.axes}d")(x, self.weight, self.bias, *steps)


class Conv1D(_Convolution):
    axes = 1


class Conv2D(_Convolution):
    axes = 2


class Conv3D(_Convolution):
    axes = 3


class ConvTranspose1D(Conv1D):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, padding: int = 0,
        output_padding: int = 0, dilation: int = 1, groups: int = 1, bias: bool = True, dtype: Any = None,
    ) -> None:  # fmt: skip
        steps = stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, kernel_size, *steps, bias, dtype)
        self.output_padding = output_padding
        self.weight = Parameter((in_channels, out_channels // groups, kernel_size), dtype)

    def forward(self, x: Tensor) -> Tensor:
        steps = self.stride, self.padding, self.output_padding, self.dilation, self.groups
        return op.conv1d_transpose(x, self.weight, self.bias, *steps)


class LayerNorm(Module):
    def __init__(
        self, normalized_shape: int, eps: float = 1e-5, elementwise_affine: bool = True, dtype: Any = None
    ) -> None:
        self.normalized_shape, self.eps = normalized_shape, eps
        self.weight, self.bias = (_parameter(elementwise_affine, normalized_shape, dtype) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return op.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Module):
    def __init__(
        self, hidden_size: int, axes: Any, epsilon: float = 1e-5, bias: bool = True, dtype: Any = None
    ) -> None:
        self.axes, self.epsilon = axes, epsilon
        self.weight, self.bias = Parameter((hidden_size,), dtype), _parameter(bias, hidden_size, dtype)

    def forward(self, x: Tensor) -> Tensor:
        normalised = op.rms_norm(x, self.weight, self.axes, self.epsilon)
        return normalised + self.bias if self.bias else normalised


class GroupNorm(Module):
    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, dtype: Any = None
    ) -> None:
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps
        self.weight, self.bias = (_parameter(affine, num_channels, dtype) for _ in range(2))

    def forward(self, x: Tensor, channel_axis: int = 1, axes: Any = None) -> Tensor:
        return op.group_norm(x, self.num_groups, self.weight, self.bias, self.eps, channel_axis, axes)
