"""Sinkhorn's normalisation of each token's small square matrix.

Fragments are (row, column, token), so that a CPU's vectors run along the tokens.
"""

from typing import Any

import zellige.language as T
from zellige.kernels._calls import STREAMS, TOKENS, tile_function, tiler
from zellige.kernels._checks import positive
from zellige.kernels._macros import Expression, floats

_MATRICES: Any = floats(TOKENS, STREAMS, STREAMS)
_HISTORY_FLOATS = 8192
"""What a block of the backward pass keeps in shared memory, if it holds more than one token."""


@T.macro
def _sums(matrix: Any, axis: int, reduce: Expression = T.reduce_sum) -> Any:
    sums = T.alloc_fragment(matrix.shape[1:], T.float32)
    reduce(matrix, sums, dim=axis)
    return sums


@T.macro
def _update(matrix: Any, axis: int, value: Expression) -> None:
    """Set each element to `value(own index, index among the sums along axis)`."""
    for a, b, t in T.Parallel(*matrix.shape):
        matrix[a, b, t] = value((a, b, t), (a if axis else b, t))


@T.macro
def _normalize(matrix: Any, axis: int, eps: Any, history: Any = None, step: Any = 0) -> None:
    factors = _sums(matrix, axis)
    for a, t in T.Parallel(*factors.shape):
        if history is not None:
            history[step, a, t] = factors[a, t] + eps
        factors[a, t] = T.quick_div(1, factors[a, t] + eps)
    _update(matrix, axis, lambda own, line: matrix[own] * factors[line])


@T.macro
def softmax(streams: int, rows: int, logit: Expression) -> Any:
    """The softmax over `b` of `logit(t, a, b)`, as a new fragment."""
    matrix = T.alloc_fragment((streams, streams, rows), T.float32)
    for a, b, t in T.Parallel(*matrix.shape):
        matrix[a, b, t] = logit(t, a, b)
    largest = _sums(matrix, 1, T.reduce_max)
    _update(matrix, 1, lambda own, line: T.exp(matrix[own] - largest[line]))
    _normalize(matrix, 1, 0.0)
    return matrix


@T.macro
def balance(start: Any, repeat: int, eps: Any, history: Any = None) -> Any:
    """Normalise the columns of `start + eps`, then rows and columns in turn. Divisors go to `history`."""
    matrix = T.alloc_fragment(start.shape, T.float32)
    _update(matrix, 0, lambda own, line: start[own] + eps)
    _normalize(matrix, 0, eps, history, 0)
    for turn in T.serial(repeat - 1):
        _normalize(matrix, 1, eps, history, 2 * turn + 1)
        _normalize(matrix, 0, eps, history, 2 * turn + 2)
    return matrix


@tile_function("comb_res_mix_out")
def mhc_sinkhorn_fwd(
    comb_res_mix: _MATRICES, comb_res_mix_out: _MATRICES, repeat: int, eps: T.float32
) -> None:
    """Make each token's matrix of logits nearly doubly stochastic, in `repeat` rounds."""
    positive(repeat, "repeat")
    streams = comb_res_mix.shape[1]
    tile = tiler().tokens(streams * streams, 8)
    with T.Kernel(tile.down(TOKENS), threads=tile.threads) as block:
        row0 = block * tile.rows
        start = softmax(streams, tile.rows, lambda t, a, b: comb_res_mix[row0 + t, a, b])
        matrix = balance(start, repeat, eps)
        for a, b, t in T.Parallel(*matrix.shape):
            comb_res_mix_out[row0 + t, a, b] = matrix[a, b, t]


@T.macro
def _project(grad: Any, matrix: Any, axis: int) -> Any:
    """The sums of `grad * matrix` along `axis`."""
    products = T.alloc_fragment(matrix.shape, T.float32)
    _update(products, axis, lambda own, line: grad[own] * matrix[own])
    return _sums(products, axis)


@T.macro
def _undo(grad: Any, matrix: Any, axis: int, history: Any, step: Any) -> None:
    """Take `matrix` and its gradient back through one division."""
    dots = _project(grad, matrix, axis)
    divisors, factors = (T.alloc_fragment(dots.shape, T.float32) for _ in "ab")
    for a, t in T.Parallel(*dots.shape):
        divisors[a, t] = history[step, a, t]
        factors[a, t] = T.quick_div(1, divisors[a, t])
    _update(grad, axis, lambda own, line: (grad[own] - dots[line]) * factors[line])
    _update(matrix, axis, lambda own, line: matrix[own] * divisors[line])


@tile_function("grad_input")
def mhc_sinkhorn_bwd(
    grad_output: _MATRICES, x: _MATRICES, grad_input: _MATRICES, repeat: int, eps: T.float32
) -> None:
    """Write the gradient of `x`, the input of `mhc_sinkhorn_fwd`, through all the rounds."""
    positive(repeat, "repeat")
    streams, steps = x.shape[1], 2 * repeat - 1
    tile = tiler().tokens(streams * streams, 2)
    while tile.rows > 1 and steps * streams * tile.rows > _HISTORY_FLOATS:
        tile = tile._replace(rows=tile.rows // 2)
    with T.Kernel(tile.down(TOKENS), threads=tile.threads) as block:
        row0 = block * tile.rows
        history = T.alloc_shared((steps, streams, tile.rows), T.float32)
        start = softmax(streams, tile.rows, lambda t, a, b: x[row0 + t, a, b])
        grad = T.alloc_fragment(start.shape, T.float32)
        _update(grad, 0, lambda own, line: grad_output[row0 + own[2], own[0], own[1]])
        matrix = balance(start, repeat, eps, history)
        for turn in T.serial(repeat - 1):
            _undo(grad, matrix, 0, history, steps - 1 - 2 * turn)
            _undo(grad, matrix, 1, history, steps - 2 - 2 * turn)
        _undo(grad, matrix, 0, history, 0)
        dots = _project(grad, start, 1)
        for a, b, t in T.Parallel(*grad.shape):
            grad_input[row0 + t, a, b] = (grad[a, b, t] - dots[a, t]) * start[a, b, t]
