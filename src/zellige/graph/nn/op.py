"""The operators of `nn`: those of `R` on `Tensor`s, some with torch's names for their arguments.

Each also takes `name=`, the name of the variable that holds its result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from zellige.errors import ArgumentError, UnsupportedError
from zellige.graph import nodes, ops
from zellige.graph.errors import user_span
from zellige.graph.nn.effects import debug_func, print_
from zellige.graph.nn.tensors import Tensor, current, unwrap, wrap_nested

__all__ = ["debug_func", "print_"]

R: Any = ops


def _recorded(make: Callable[..., Any]) -> Callable[..., Any]:
    """Offer `make`, a function of graph expressions, as a function of tensors."""

    @functools.wraps(make)
    def record(*args: Any, name: str = make.__name__, **named: Any) -> Any:
        return wrap_nested(make(*unwrap(args), **{key: unwrap(value) for key, value in named.items()}), name)

    __all__.append(make.__name__)
    return record


_AS_IN_R = {
    R: "add argsort broadcast_to cumsum divide equal exp floor greater greater_equal less less_equal log "
    "matmul max maximum min minimum multiply negative not_equal permute_dims repeat reshape sigmoid sort "
    "split sqrt square subtract sum take tanh topk",
    R.nn: "relu silu softplus",
}
globals().update({n: _recorded(getattr(home, n)) for home, names in _AS_IN_R.items() for n in names.split()})


def _offer(**makers: Callable[..., Any]) -> None:
    for name, make in makers.items():
        make.__name__ = make.__qualname__ = name
        globals()[name] = _recorded(make)


def _converted(x: Any, dtype: str) -> Any:
    return x if x.struct_info.dtype == dtype else R.astype(x, dtype)


_offer(
    arange=lambda start, end=None, step=1, dtype="float32": R.arange(start, end, step, dtype),
    astype=lambda x, dtype: _converted(x, dtype),
    chunk=lambda x, chunks, dim=0: R.split(x, chunks, dim),
    concat=lambda x, dim: R.concat(x, dim),
    empty=lambda shape, dtype="float32": R.zeros(shape, dtype),
    ones=lambda shape, dtype="float32": R.ones(shape, dtype),
    pad=lambda x, pad, mode="constant", value=0.0: R.nn.pad(x, pad, mode, value),
    permute=lambda x, axes: R.permute_dims(x, axes),
    relu6=lambda x: R.clip(x, 0, 6),
    rms_norm=lambda x, weight, axes, epsilon=1e-5: R.nn.rms_norm(x, weight, axes, epsilon),
    softmax=lambda x, axis=-1: R.nn.softmax(x, axis),
    squeeze=lambda x, axis=-1: R.squeeze(x, axis),
    triu=lambda x, diagonal=0: R.triu(x, diagonal),
    unsqueeze=lambda x, dim: R.expand_dims(x, dim),
    where=lambda condition, x1, x2: R.where(_converted(condition, "bool"), x1, x2),
    zeros=lambda shape, dtype="float32": R.zeros(shape, dtype),
)


@_recorded
def gelu(x: Any, approximate: str | None = None) -> Any:
    if approximate not in (None, "none", "tanh"):
        raise ArgumentError(f"approximate: expected None or 'tanh', got {approximate!r}")
    return R.nn.gelu_tanh(x) if approximate == "tanh" else R.nn.gelu(x)


@_recorded
def full(shape: Sequence[Any], fill_value: Any, dtype: str = "float32") -> Any:
    return R.full(shape, fill_value, dtype)


def _biased(result: Any, bias: Any, layout: str) -> Any:
    return result if bias is None else result + R.reshape(bias, [-1 if axis == "C" else 1 for axis in layout])


def _convolution(name: str, usual_layout: str) -> Callable[..., Any]:
    def convolve(
        x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
        groups: int = 1, data_layout: str = usual_layout,
    ) -> Any:  # fmt: skip
        result = getattr(R.nn, name)(x, weight, stride, padding, dilation, groups, data_layout)
        return _biased(result, bias, data_layout)

    return convolve


_offer(**{f"conv{n}d": _convolution(f"conv{n}d", "NC" + "DHW"[-n:]) for n in (1, 2, 3)})


@_recorded
def conv1d_transpose(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, output_padding: Any = 0,
    dilation: Any = 1, groups: int = 1,
) -> Any:  # fmt: skip
    result = R.nn.conv1d_transpose(x, weight, stride, padding, output_padding, dilation, groups)
    return _biased(result, bias, "NCW")


def _affine(x: Any, shape: Sequence[Any], weight: Any, bias: Any) -> tuple[Any, Any]:
    dtype = x.struct_info.dtype
    return R.ones(shape, dtype) if weight is None else weight, R.zeros(shape, dtype) if bias is None else bias


@_recorded
def layer_norm(x: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    shape = normalized_shape if isinstance(normalized_shape, list) else [normalized_shape]
    return R.nn.layer_norm(x, *_affine(x, shape, weight, bias), [*range(-len(shape), 0)], eps)


@_recorded
def group_norm(
    x: Any,
    num_groups: int,
    weight: Any,
    bias: Any,
    eps: float = 1e-5,
    channel_axis: int = 1,
    axes: Any = None,
) -> Any:
    shape = x.struct_info.dims
    axes = [*range(2, len(shape))] if axes is None else axes
    gamma, beta = _affine(x, [shape[channel_axis]], weight, bias)
    return R.nn.group_norm(x, gamma, beta, num_groups, channel_axis, axes, eps)


@_recorded
def scaled_dot_product_attention(
    query: Any, key: Any, value: Any, attn_mask: Any = None, is_causal: bool = False, scale: Any = None
) -> Any:
    """On tensors of (batch, tokens, heads, channels). A mask of booleans says which keys are seen."""
    if attn_mask is not None and attn_mask.struct_info.dtype == "bool":
        seen, hidden = (nodes.const(bias, query.struct_info.dtype) for bias in (0, float("-inf")))
        attn_mask = R.where(attn_mask, seen, hidden)
    return R.nn.attention(query, key, value, attn_mask, scale, "TopLeft" if is_causal else None)


@_recorded
def interpolate(
    x: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: Any = None,
    data_layout: str = "NCHW",
) -> Any:  # fmt: skip
    if size is None:
        factors = scale_factor if isinstance(scale_factor, list) else [scale_factor] * 2
        extents = (x.struct_info.dims[data_layout.index(axis)] for axis in "HW")
        ratios = zip(extents, (float(factor).as_integer_ratio() for factor in factors), strict=True)
        size = [int(n * (up / down)) if isinstance(n, int) else n * up // down for n, (up, down) in ratios]
    if mode == "nearest":  # As in TVM, which rounds a position where torch takes its floor.
        return R.image.resize2d(x, size, None, data_layout, "nearest_neighbor", "asymmetric")
    corners = "align_corners" if align_corners else "half_pixel"
    return R.image.resize2d(x, size, None, data_layout, mode.removeprefix("bi"), corners)


def tensor_ir_op(func: Any, name_hint: str, args: Any, out: Any) -> Any:
    """Call a tile program, whose results are like the placeholders `out`. Sizes among `args` go last."""
    given = args if isinstance(args, tuple | list) else [args]
    sizes = [arg for arg in given if not isinstance(arg, Tensor)]
    tensors = unwrap([arg for arg in given if isinstance(arg, Tensor)])
    kernel = current().builder.add_func(func, name_hint)
    return wrap_nested(R.call_tir(kernel, tensors, _types_of(out), sizes or None), name_hint)


def extern(name: str, args: Sequence[Any], out: Any) -> Any:
    """Call a registered function, which fills results like the placeholders `out`."""
    return wrap_nested(R.call_dps_packed(name, unwrap(args), _types_of(out)), name)


def tensor_expr_op(*args: Any, **named: Any) -> Any:
    hint = "write it with the operators of nn, or as a tile program for nn.tensor_ir_op"
    raise UnsupportedError("Zellige has no tensor expressions", user_span(), hint=hint)


def _types_of(out: Any) -> Any:
    return out._expr.struct_info if isinstance(out, Tensor) else [*map(_types_of, out)]


__all__ += ["extern", "tensor_expr_op", "tensor_ir_op"]
