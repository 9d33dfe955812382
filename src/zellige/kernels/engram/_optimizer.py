"""The steps of the Sinkhorn optimiser, which balances the rows and columns of an update."""

from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels import _macros as macros
from zellige.kernels._calls import WIDTH, Form, tile_function, tiler
from zellige.kernels._checks import PLAIN_FLOATS, reject, shape_of
from zellige.kernels._macros import by_token, floats, strided
from zellige.kernels._tile_sizes import Tile

_WORKERS_PER_SM = 3
_ROWS = T.dynamic("rows")
_MATRIX: Any = strided((_ROWS, WIDTH), T.float32)


def _shaped_like(grad: Any, momentum_buffer: torch.Tensor) -> Any:
    is_same = shape_of(grad, "grad") == momentum_buffer.shape
    is_viewed = not is_same and grad.numel() == momentum_buffer.numel() and grad.is_contiguous()
    return grad.view(momentum_buffer.shape) if is_viewed else grad


def _complement(beta1: Any) -> float:
    """It is subtracted in double precision."""
    return 1.0 - beta1 if isinstance(beta1, int | float) else reject("beta1", "a number", beta1)


@tile_function("momentum_buffer")
def engram_sinkhorn_momentum_update(
    grad: torch.Tensor, momentum_buffer: torch.Tensor, beta1: T.float32, nesterov: bool = True
) -> torch.Tensor:
    """Update the momentum in place, and return the float32 direction to step in."""
    shape, tile = macros.leading_axes(calls.rank_of(momentum_buffer)), tiler().flat(8)
    incoming = Form(shape, calls.dtype_of(grad, PLAIN_FLOATS))
    grad = calls.declare(calls.derived("grad", _shaped_like, grad, momentum_buffer), incoming)
    kept, out = calls.declare(momentum_buffer, Form(shape, PLAIN_FLOATS)), macros.like(floats(*shape))
    complement = calls.declare(calls.derived("complement", _complement, beta1), T.float32)
    momenta, grads, results = (by_token(tensor, shape) for tensor in (kept, grad, out))
    with T.Kernel(T.ceildiv(grads.shape[0], tile.cols), threads=tile.threads) as block:
        for j in T.Parallel(tile.cols):
            at = T.int64(block) * tile.cols + j
            new_grad = T.float32(grads[at])
            momentum = T.ieee_fmaf(T.float32(momenta[at]), beta1, complement * new_grad)
            momenta[at] = momentum
            results[at] = T.ieee_fmaf(new_grad, complement, beta1 * momentum) if nesterov else momentum
    return out


@T.macro
def _normalize_rows(
    tile: Tile, row0: Any, operands: Any, eps: Any, gain: Any, use: Any, after: Any = None
) -> Any:
    """Call `use(i, j, col0, y * q)` on each element and `after(col0)` on each chunk.

    `q` is `gain / (norm + eps)`. Returns fragments of each row's norm, and of its scale times `q`.
    """
    matrix, row_scale, col_scale = operands
    y, norms = T.alloc_fragment(tile.shape, T.float32), macros.zeros(tile.rows)
    scales, factors = (T.alloc_fragment((tile.rows,), T.float32) for _ in "sf")
    T.copy(row_scale[row0], scales)

    def load(col0: Any) -> None:
        macros.fill(y, lambda i, j: scales[i] * matrix[row0 + i, col0 + j] * col_scale[col0 + j])

    for chunk in T.serial(tile.chunks):
        load(chunk * tile.cols)
        macros.add_row_sums(norms, tile.cols, lambda i, j: y[i, j] * y[i, j])
    for i in T.Parallel(tile.rows):
        norms[i] = T.sqrt(norms[i])
        factors[i] = T.Select(row0 + i < matrix.shape[0], gain / (norms[i] + eps), 0.0)
    for chunk in T.serial(tile.chunks):
        if tile.chunks > 1:
            load(chunk * tile.cols)
        for i, j in T.Parallel(*tile.shape):
            use(i, j, chunk * tile.cols, y[i, j] * factors[i])
        if after:
            after(chunk * tile.cols)
    for i in T.Parallel(tile.rows):
        scales[i] *= factors[i]
    return norms, scales


@tile_function("row_scale")
def engram_sinkhorn_step(
    matrix: _MATRIX, row_scale: floats(_ROWS), col_scale: floats(WIDTH), eps: T.float32
) -> tuple[torch.Tensor, torch.Tensor]:
    """Divide `row_scale` by each scaled row's norm. Returns the norms, and partial squared column norms."""
    workers, width = _WORKERS_PER_SM * calls.num_sms(), matrix.shape[1]
    row_norm, partial = macros.like(row_scale), macros.like(floats(workers, width))
    tile = tiler().whole_rows(width, 16, threads=256)
    with T.Kernel(workers, threads=tile.threads) as worker:
        column = macros.PartialSums(tile, partial, worker)

        @T.macro
        def add_square(i: Any, j: Any, col0: Any, value: Any) -> None:
            column.terms[i, j] += value * value

        for step in T.serial(tile.steps(_ROWS, worker, workers)):
            row0, operands = tile.first_row(step, worker, workers), (matrix, row_scale, col_scale)
            norms, scales = _normalize_rows(tile, row0, operands, eps, 1.0, add_square, column.end_chunk)
            T.copy(norms, row_norm[row0])
            T.copy(scales, row_scale[row0])
        column.finish()
    return row_norm, partial


@tile_function("col_sumsq")
def engram_sinkhorn_step_reduce(
    col_sumsq_partial: floats(T.dynamic("workers"), WIDTH), col_sumsq: floats(WIDTH)
) -> None:
    """Overwrite `col_sumsq` with the sum of the partials, taken in a fixed order."""
    workers, width = col_sumsq_partial.shape
    tile = tiler().columns(width, _WORKERS_PER_SM * calls.num_sms())
    with T.Kernel(tile.chunks, threads=tile.threads) as block:
        col0 = block * tile.cols
        sums = macros.column_sums(tile, workers, lambda row, j: col_sumsq_partial[row, col0 + j])
        T.copy(sums, col_sumsq[col0])


@tile_function("out")
def engram_sinkhorn_finalize(
    matrix: _MATRIX,
    row_scale: floats(_ROWS),
    col_scale: floats(WIDTH),
    eps: T.float32,
    alpha: T.float32,
    out: floats(_ROWS, WIDTH) = None,
) -> torch.Tensor:
    """The scaled matrix, with each row brought to the norm `alpha`."""
    tile, out = tiler().whole_rows(matrix.shape[1], 16), macros.like(matrix) if out is None else out
    with T.Kernel(tile.down(_ROWS), threads=tile.threads) as block:
        row0 = block * tile.rows

        @T.macro
        def store(i: Any, j: Any, col0: Any, value: Any) -> None:
            out[row0 + i, col0 + j] = value

        _normalize_rows(tile, row0, (matrix, row_scale, col_scale), eps, alpha, store)
    return out
