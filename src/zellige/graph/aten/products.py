"""Converters of matrix products, convolutions and pooling."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from zellige.graph import dims, types
from zellige.graph import ops as R
from zellige.graph.aten.conversions import Output, Results, cast, converts, require
from zellige.graph.aten.program import Node, aten, dense_order, size_key
from zellige.graph.nodes import Expr
from zellige.graph.ops.composing import dtype_of, like, permute, reshape, shape_of, swap, wide, window
from zellige.graph.ops.image import pooled, slides

_LARGEST_WINDOW = 25


def require_matrix_dtype(target: Output) -> None:
    require(target.dtype in types.MATRIX_DTYPES, f"it multiplies {target.dtype} matrices")


@converts("mm", "bmm", "mv", "dot")
def _matmul(target: Output, a: Expr, b: Expr) -> Expr:
    require_matrix_dtype(target)
    return R.matmul(a, b)


@converts("addmm", "baddbmm", "addmv")
def _add_matmul(target: Output, added: Expr, a: Expr, b: Expr, beta: Any = 1, alpha: Any = 1) -> Expr:
    product = _matmul(target, a, b)
    if alpha == 1 and beta == 1:
        return product + added
    scaled = R.matmul(a, b, "float32") * cast(alpha, "float32")
    return scaled if beta == 0 else scaled + cast(added, "float32") * cast(beta, "float32")


@converts("_grouped_mm")
def _grouped(
    target: Output, x: Expr, weights: Expr, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Expr:
    require(bias is None and dtype_of(x) == target.dtype, "it has a bias, or another dtype than its operands")
    if offs is None:
        return _matmul(target, x, weights)
    if len(shape_of(x)) == len(shape_of(weights)) == 2:
        return R.grouped_sums(swap(x, 0, 1), weights, offs)
    require((len(shape_of(x)), len(shape_of(weights))) == (2, 3), "its groups are not of rows")
    return R.grouped_matmul(x, weights, offs)


@converts("linear")
def linear(target: Output, input: Expr, weight: Expr, bias: Expr | None = None) -> Expr:
    product = _matmul(target, input, swap(weight, 0, -1))
    return product if bias is None else product + bias


def _for_each_axis(given: Sequence[Any], count: int) -> list[Any]:
    return list(given) * (count if len(given) == 1 else 1)


def _has_channels_first(node: Node) -> bool:
    result = node.result.example
    return dense_order(result) == list(range(result.dim()))


def _product_of_patches(target: Output, x: Expr, weight: Expr, bias: Expr | None) -> Expr:
    """A convolution whose patches tile the image. The channels come last, as a transformer wants them."""
    (batch, channels, *image), (outputs, _, *patch) = shape_of(x), shape_of(weight)
    counts, axes = target.shape[2:], range(len(image))
    for axis in axes:
        x = window(x, 2 + axis, 0, counts[axis] * patch[axis])
    x = reshape(x, [batch, channels, *itertools.chain(*zip(counts, patch, strict=True))])
    rows = permute(x, [0, *(2 + 2 * axis for axis in axes), 1, *(3 + 2 * axis for axis in axes)])
    depth = dims.product([channels, *patch])
    result = linear(target, reshape(rows, [batch, *counts, depth]), reshape(weight, [outputs, depth]), bias)
    return permute(result, [0, -1, *(1 + axis for axis in axes)])


@converts("convolution")
def _convolution(target: Output, x: Expr, weight: Expr, bias: Expr | None, *options: Any) -> Expr:
    patch = list(shape_of(weight)[2:])
    strides, padding, dilation = (_for_each_axis(each, len(patch)) for each in options[:3])
    is_transposed, _, groups = options[3:]
    require_matrix_dtype(target)
    require(not is_transposed, "it is transposed")
    tiles_the_image = groups == 1 and set(dilation) == {1} and set(padding) == {0} and strides == patch
    # Single pixels with the channels first are a matrix already.
    is_matrix = patch in ([1], [1, 1]) and _has_channels_first(target.node)
    if tiles_the_image and not is_matrix:
        return _product_of_patches(target, x, weight, bias)
    require(len(patch) <= 2, "it has three axes")
    if len(patch) == 1:
        x, weight = (R.expand_dims(each, 2) for each in (x, weight))
        strides, padding, dilation = [1, *strides], [0, *padding], [1, *dilation]
    result = R.nn.conv2d(x, weight, strides, padding, dilation, groups)
    return result if bias is None else result + reshape(bias, (*shape_of(bias), 1, 1))


def is_faster_in_torch(node: Node) -> bool:
    """Whether `node` is a convolution that needs copies here, where torch's libraries read in place.

    Overlapping patches are copied. On a CPU that costs about what fusion saves, unless groups make the
    products small. Images with the channels last would be transposed between layers.
    """
    if node.op is not aten.convolution.default:
        return False
    weight, strides, groups = node.args[1].example, node.args[3], node.args[8]
    patch = [size_key(size) for size in weight.shape[2:]]
    is_pixel = set(patch) == {1}
    if groups == 1 and not is_pixel and patch == _for_each_axis(strides, len(patch)):
        return False
    return groups != 1 or not _has_channels_first(node) or (weight.is_cuda and not is_pixel)


def _pooling(x: Expr, size: Any, stride: Any = (), padding: Any = (0,), *rest: Any) -> list[Any]:
    """A batch of images, a window's size, stride and padding for each axis, and the other options."""
    geometry = [_for_each_axis(each or size, 2) for each in (size, stride, padding)]
    require(math.prod(geometry[0]) <= _LARGEST_WINDOW, "its window is large")
    return [reshape(x, (1, *shape_of(x))[-4:]), *geometry, *rest]


@converts("max_pool2d_with_indices")
def _max_pool(target: Output, x: Expr, *options: Any) -> Results:
    return [R.nn.max_pool2d(*_pooling(x, *options)), None]


@converts("avg_pool2d")
def _average_pool(target: Output, x: Expr, *options: Any) -> Expr:
    x, size, stride, padding, *rest = _pooling(x, *options)
    ceil, counts_padding, divisor = rest + [False, True, None][len(rest) :]
    if divisor is None:
        return R.nn.avg_pool2d(x, size, stride, padding, 1, ceil, counts_padding)
    total = pooled(wide(x), slides("NCHW", size, stride, padding * 2, (1, 1), ceil))
    return total / like(divisor, total)
