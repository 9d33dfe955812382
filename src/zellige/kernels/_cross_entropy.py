"""`linear_cross_entropy`: a model's last product and its loss, a chunk of tokens at a time.

No logit is stored. Each tile of the product leaves `exp(logit - peak)`, with the peak and the sum of each
of its rows. A second pass turns those into the logits' gradient, which two more products consume. So the
forward pass already sums the gradients, in float32, and the backward pass only scales and rounds them.
Without a reduction each token has its own scale, and the backward pass must take the chunks again.
"""

import math
from typing import Any

import torch

import zellige
import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels import _checks as checks
from zellige.kernels._calls import HIDDEN, TOKENS, Form, Program, fixed, tile_function
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, reject, shape_of
from zellige.kernels._dispatch import apply, empty, layer, needs_gradient, only_allocates, operator
from zellige.kernels._macros import column_sums, flat, floats, shaped_like, strided, zeros
from zellige.kernels._tile_sizes import Tile
from zellige.runtime.autograd import run_unseen
from zellige.templates.grids import launch
from zellige.templates.integers import align, ceil_div
from zellige.templates.machines import Machine, machine_of
from zellige.templates.matmul import Factor, multiply_factors, unchanged
from zellige.templates.matmul_schedules import ROW_BYTES, Problem, Tiles, choose, cpu_tiles, cube_tiles

_HEADROOM = 2.0**14
"""Probabilities are stored this much larger, or most of a vocabulary's would vanish in float16."""
_LOG2_E, _STRIP, _COLUMNS = math.log2(math.e), 1024, Tile(32, 128, 1, 128)
_VOCABULARY = fixed("vocabulary")
_LABELS: Any = Form((TOKENS,), (torch.int32, torch.int64))


def _tiles(machine: Machine, problem: Problem) -> Tiles:
    """The widest tiles whose result has room in shared memory, where it leaves beside the next product."""
    if machine.ascend:  # Several values are computed from each logit, so a plain product's rows are too many.
        return cube_tiles(machine, problem._replace(m=min(problem.m, 64)))
    if not machine.is_gpu:
        return cpu_tiles(machine, problem)
    is_wide = machine.has_warpgroups and problem.in_bytes == 2
    cols = {2: 256, 4: 192}[problem.out_bytes] if is_wide else 128
    return Tiles(128, cols, ROW_BYTES // problem.in_bytes, stages=2 + machine.has_warpgroups, threads=256)


@T.macro
def _product(a: Factor, b: Factor, row0: Any, col0: Any, tiles: Tiles) -> Any:
    a_tile, b_tile = a.tile(tiles.rows, tiles.depth), b.tile(tiles.cols, tiles.depth)
    sums = zeros(tiles.rows, tiles.cols)
    for step in T.Pipelined(T.ceildiv(a.depth, tiles.depth), num_stages=tiles.stages):
        T.copy(a.at((), row0, step * tiles.depth), a_tile)
        T.copy(b.at((), col0, step * tiles.depth), b_tile)
        T.gemm(a_tile, b_tile, sums, not a.is_inner_last, b.is_inner_last)
    return sums


@T.macro
def _capped(logit: Any, cap: float) -> Any:
    """`cap * tanh(logit / cap)`. A GPU's own tanh has only 11 bits."""
    if cap <= 64:  # This is off by a rounding of `cap`.
        return cap - 2 * cap / (T.exp2(logit * (2 * _LOG2_E / cap)) + 1)
    growth = T.expm1(T.Select(logit > 10 * cap, 20.0, logit * (2 / cap)))
    return cap * (growth / (growth + 2))


@Program
def _chunk_loss(
    x: strided((TOKENS, HIDDEN), MATRIX_FLOATS),
    labels: _LABELS,
    scales: floats(TOKENS) = None,
    losses: floats(TOKENS) = None,
    of_x: floats(TOKENS, HIDDEN) = None,
    *,
    weight: torch.Tensor,
    bias: Form((_VOCABULARY,), MATRIX_FLOATS) = None,
    totals: floats(2),
    of_weight: floats(_VOCABULARY, HIDDEN) = None,
    of_bias: floats(_VOCABULARY) = None,
    options: tuple[Any, ...],
) -> None:
    """The positional tensors have the chunk's tokens."""
    T.annotate_pass_configs({zellige.PassConfigKey.TL_ENABLE_FAST_MATH: True})
    weight = calls.declare(weight, strided((_VOCABULARY, HIDDEN), dtype := x.dtype))
    m, (vocabulary, hidden), (ignore_index, cap, chunk) = TOKENS, weight.shape, options
    machine, pitch, size = calls.machine(), align(vocabulary, 64), dtype.bytes
    tiles = _tiles(machine, Problem(chunk, pitch, hidden, size, size, True))
    adding = _tiles(machine, Problem(vocabulary, hidden, chunk, size, 4, False))
    parts, shape = ceil_div(pitch, tiles.cols), (tiles.rows, tiles.cols)
    wants = [sums is not None for sums in (of_x, of_weight, of_bias)]

    def slope(logit: Any) -> Any:
        return T.max(1 - logit * logit * cap**-2, 0.0) if cap else 1

    peaks, sums = (T.alloc_global((m, parts), T.float32) for _ in range(2))
    picked, of_logits = T.alloc_global((m,), T.float32), T.alloc_global((m * any(wants), pitch), dtype)

    # Neighbouring blocks share a tile of the weight, which so leaves memory once.
    with T.Kernel(T.ceildiv(m, tiles.rows), parts, threads=tiles.threads) as (band, part):
        row0, col0 = band * tiles.rows, part * tiles.cols
        chosen, stored = T.alloc_fragment(shape, T.float32), T.alloc_shared(shape, dtype)
        peak, total, own = (T.alloc_fragment(tiles.rows, T.float32) for _ in range(3))
        wanted = T.alloc_fragment(tiles.rows, T.int32)
        T.copy(labels[row0], wanted)
        offsets = T.alloc_shared(tiles.cols, T.float32)
        if bias is not None:
            T.copy(bias[col0], offsets)
        logits = _product(Factor(x, True), Factor(weight, True), row0, col0, tiles)
        for i, j in T.Parallel(*shape):
            raw = logits[i, j] if bias is None else logits[i, j] + offsets[j]
            logit = _capped(raw, cap) if cap else raw
            logits[i, j] = T.Select(col0 + j < vocabulary, logit, -math.inf)
            chosen[i, j] = T.Select(wanted[i] - col0 == j, logits[i, j], 0.0)
        T.reduce_sum(chosen, own, dim=1)
        T.fill(peak, T.min_value(T.float32))
        T.reduce_max(logits, peak, dim=1, clear=False)
        for i, j in T.Parallel(*shape):
            likelihood = T.exp2((logits[i, j] - peak[i]) * _LOG2_E)
            if any(wants):
                stored[i, j] = likelihood * slope(logits[i, j])
            logits[i, j] = likelihood
        if any(wants):
            T.copy(stored, of_logits[row0, col0])
        T.reduce_sum(logits, total, dim=1)
        for i in T.Parallel(tiles.rows):
            peaks[row0 + i, part], sums[row0 + i, part] = peak[i], total[i]
            if wanted[i] // tiles.cols == part:
                picked[row0 + i] = own[i]

    with T.Kernel(m, threads=256) as row:
        label = labels[row]
        counts = label != ignore_index
        is_valid = not counts or 0 <= label < vocabulary
        T.device_assert(is_valid, msg="linear_cross_entropy: a label is out of range")
        shares, terms = T.alloc_shared(parts, T.float32), T.alloc_fragment(parts, T.float32)
        peak, total = (T.alloc_fragment(1, T.float32) for _ in range(2))
        T.reduce_max(peaks[row, :], peak)
        for part in T.Parallel(parts):
            shares[part] = T.exp(peaks[row, part] - peak[0])
            terms[part] = shares[part] * sums[row, part]
        T.reduce_sum(terms, total)
        logit = picked[row] if counts else 0.0
        loss = T.log(total[0]) + (peak[0] - logit)
        losses[row] = T.Select(counts, loss, 0.0)
        if any(wants):
            scale = T.Select(counts, 1.0 if scales is None else scales[row] / totals[1], 0.0) * _HEADROOM
            factor, of_label = scale / total[0], scale * T.expm1(-loss) * slope(logit)
            for col0 in T.serial(0, pitch, 4 * _STRIP):
                for j in T.Parallel(min(4 * _STRIP, pitch)):
                    share = shares[T.min((col0 + j) // tiles.cols, parts - 1)] * factor
                    value = T.float32(of_logits[row, col0 + j]) * share
                    of_logits[row, col0 + j] = T.Select(T.int32(label) == col0 + j, of_label, value)

    if wants[0]:
        schedule = choose(machine, chunk, hidden, pitch, size, 4, False, 1)
        launch(*multiply_factors(Factor(of_logits, True), Factor(weight, False), of_x, schedule, unchanged))
    if wants[1]:
        grid = ceil_div(hidden, adding.cols), ceil_div(vocabulary, adding.rows)
        with T.Kernel(*grid, threads=adding.threads) as (part, band):
            row0, col0 = band * adding.rows, part * adding.cols
            more = _product(Factor(of_logits, False), Factor(x, False), row0, col0, adding)
            if machine.is_gpu:  # No other block adds here, but this way none waits for the old sums.
                T.atomic_add(of_weight[row0, col0], more)
            else:
                for i, j in T.Parallel(*more.shape):
                    of_weight[row0 + i, col0 + j] += more[i, j]
    if wants[2]:
        with T.Kernel(ceil_div(vocabulary, _COLUMNS.cols), threads=_COLUMNS.threads) as part:
            col0 = part * _COLUMNS.cols
            column = column_sums(_COLUMNS, m, lambda i, j: T.float32(of_logits[i, col0 + j]))
            for j in T.Parallel(_COLUMNS.cols):
                of_bias[col0 + j] += column[j]


@Program
def _total_loss(
    values: floats(TOKENS), labels: _LABELS, totals: floats(2), ignore_index: int, reduction: str
) -> None:
    """`totals` gets the reduced `values`, and the factor that the summed gradients lack.

    Without a reduction the values are the tokens' scales, and that factor is the largest.
    """
    wide = T.float32 if calls.machine().ascend else T.float64  # Ascend has no float64.
    with T.Kernel(1, threads=_STRIP):
        lanes, both = T.alloc_fragment((2, _STRIP), wide), T.alloc_fragment(2, wide)
        T.clear(lanes)
        for first in T.serial(0, TOKENS, _STRIP):
            for kind, j in T.Parallel(2, _STRIP):
                if first + j < TOKENS and labels[first + j] != ignore_index:
                    value, old = T.cast(values[first + j], wide), lanes[kind, j]
                    summed = old + T.Select(kind == 0, value, 1.0)
                    lanes[kind, j] = T.max(old, T.abs(value)) if reduction == "none" else summed
        (T.reduce_max if reduction == "none" else T.reduce_sum)(lanes, both, dim=1)
        total, other = T.float32(both[0]), T.float32(both[1])
        if reduction == "mean":
            totals[0], totals[1] = total / other, 1 / T.max(other, 1)
        else:
            totals[0], totals[1] = total, 1 if reduction == "sum" else T.max(other, 2.0**-126)


@tile_function(serves="linear_cross_entropy_gradient")
def _scale_sums(given: torch.Tensor, totals: floats(2), dtype: torch.dtype, grad: floats() = None) -> Any:
    sums, out = flat(given, T.float32), flat(result := shaped_like(given, dtype), dtype)
    with T.Kernel(T.ceildiv(out.shape[0], 4 * _STRIP), threads=256) as block:
        factor = totals[1] if grad is None else totals[1] * grad[()]
        for j in T.Parallel(4 * _STRIP):
            out[block * 4 * _STRIP + j] = sums[block * 4 * _STRIP + j] / _HEADROOM * factor
    return result


@operator(serves="linear_cross_entropy")
def linear_cross_entropy_sums(
    x: Any, weight: Any, labels: Any, bias: Any, scales: Any, options: Any, wants: tuple[bool, ...]
) -> tuple[Any, ...]:
    """The tokens' losses, their totals, and the unscaled gradients of `x`, `weight` and `bias` in `wants`."""
    tokens, (ignore_index, reduction, cap, chunk) = x.shape[0], options
    losses, totals = empty(x, (tokens,), torch.float32), empty(x, (2,), torch.float32)
    of_x, of_weight, of_bias = (
        empty(x, tensor.shape, torch.float32) if wanted else None
        for tensor, wanted in zip((x, weight, bias), wants, strict=True)
    )
    if not only_allocates():
        # With fewer tokens, a GPU would take longer to add to the weight's gradient than to multiply.
        chunk = chunk or (2048 if machine_of(x).is_gpu else 512)
        whole = {"weight": weight, "bias": bias, "totals": totals, "of_weight": of_weight, "of_bias": of_bias}
        for sums in (of_weight, of_bias):
            if sums is not None:
                sums.zero_()
        if scales is not None:
            _total_loss(scales, labels, totals, ignore_index, reduction)
        for first in range(0, tokens, chunk):
            own = [t if t is None else t[first : first + chunk] for t in (x, labels, scales, losses, of_x)]
            _chunk_loss(*own, **whole, options=(ignore_index, cap, chunk))
        if scales is None:
            _total_loss(losses, labels, totals, ignore_index, reduction)
    return losses, totals, of_x, of_weight, of_bias


@layer
class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, labels: Any, options: Any, wants: Any) -> Any:
        ctx.options, ctx.wants, ctx.is_reduced = options, wants, options[1] != "none"
        now = wants if ctx.is_reduced else (False,) * 3
        losses, totals, *sums = linear_cross_entropy_sums(x, weight, labels, bias, None, options, now)
        ctx.save_for_backward(x, weight, bias, labels, totals, *sums)
        return totals[0].clone() if ctx.is_reduced else losses

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, bias, labels, *saved = ctx.saved_tensors

        def gradients() -> list[torch.Tensor | None]:
            again = x, weight, labels, bias, grad.contiguous(), ctx.options, ctx.wants
            totals, *sums = saved if ctx.is_reduced else linear_cross_entropy_sums(*again)[1:]
            scale = grad if ctx.is_reduced else None
            return [
                None if part is None else _scale_sums(part, totals, owner.dtype, scale)
                for part, owner in zip(sums, (x, weight, bias), strict=True)
            ]

        name = "the gradient of linear_cross_entropy"
        return *run_unseen(name, gradients, (x, weight, bias, grad)), None, None, None


def linear_cross_entropy(
    x: torch.Tensor,
    weight: torch.Tensor,
    labels: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    softcap: float | None = None,
    chunk_size: int | None = None,
) -> torch.Tensor:
    """The float32 cross-entropy of the logits `x @ weight.T + bias`, `chunk_size` tokens at a time.

    `x` is `(..., H)`, `weight` is `(V, H)` and `labels` is `(...)`. With `softcap`, a logit `z` counts as
    `softcap * tanh(z / softcap)`. `ignore_index` and `reduction` are torch's.
    """
    (vocabulary, hidden), shape = shape_of(weight, "weight", 2), shape_of(x, "x")
    checks.not_empty("weight", vocabulary, hidden)
    dtype_among(x.dtype, "x", MATRIX_FLOATS)
    if shape[-1:] != (hidden,):
        reject("x", f"{hidden} columns, as weight has", x)
    if shape_of(labels, "labels") != shape[:-1]:
        reject("labels", f"shape {tuple(shape[:-1])}", labels)
    dtype_among(labels.dtype, "labels", (torch.int32, torch.int64))
    if bias is not None:
        shape_of(bias, "bias", 1)
        dtype_among(bias.dtype, "bias", MATRIX_FLOATS)
    if not isinstance(ignore_index, int):
        reject("ignore_index", "an integer", ignore_index)
    checks.one_of(reduction, "reduction", ("mean", "sum", "none"))
    if softcap is not None:
        checks.positive_number(softcap, "softcap")
    if chunk_size is not None:
        checks.positive(chunk_size, "chunk_size")
    wants = tuple(map(needs_gradient, (x, weight, bias)))
    x, weight = (t if t.stride(1) == 1 else t.contiguous() for t in (x.reshape(-1, hidden), weight))
    options = ignore_index, reduction, softcap, chunk_size
    loss = apply("_LinearCrossEntropy", x, weight, bias, labels.reshape(-1).contiguous(), options, wants)
    return loss.view(labels.shape) if reduction == "none" else loss
