"""SwiGLU, forward and backward, over rows that may be routed to experts and weighted."""

import math
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels import config
from zellige.kernels._calls import TOKENS, Form, fixed, tile_function, tiler
from zellige.kernels._checks import PLAIN_FLOATS, not_empty, one_of, reject
from zellige.kernels._macros import floats, like, strided
from zellige.kernels._tile_sizes import Tile
from zellige.kernels.quant._formats import E4M3, fused_format, open_input, open_scales
from zellige.kernels.quant._rounding import grouped, quantize
from zellige.kernels.quant.types import QuantTensor
from zellige.kernels.utils import align, str_to_dtype
from zellige.language import scalars
from zellige.language.values import Value, operand

_COUNT_BITS = 20
"""The three counts of a tile are summed side by side in one int64."""
_ENDS: Any = Form((fixed("experts", least=0),), T.int32)
_COUNTS: Any = Form((4,), T.int64)


def _check_limit(limit: Any) -> None:
    if isinstance(limit, int | float) and not limit >= 0:
        reject("clamp_value", "a number that is not negative", limit)


class _Route:
    """The optional arguments that all the functions have. Without `ends`, every row is live."""

    def __init__(self, ends: Any, weights: Any, factor: Any, limit: Any) -> None:
        if factor is not None and weights is None:
            reject("topk_weights", "a tensor, since 'routed_scaling_factor' is given", None)
        if limit is not None:
            calls.decided(_check_limit, limit)
        if factor is None and weights is not None:
            factor = calls.declare(calls.derived("routed_scaling_factor", float, 1), T.float32)
        self.ends, self.weights, self.factor, self.limit = ends, weights, factor, limit
        self.alignment = 1 if ends is None else calls.decided(config.get_token_alignment)

    def fit(self, tile: Tile) -> Tile:
        """A tile that no expert starts in the middle of, so that its live rows come first."""
        return tile if self.ends is None else tile._replace(rows=math.gcd(tile.rows, self.alignment))

    @T.macro
    def live_rows(self, row0: Any) -> Any:
        """How many rows from `row0` on belong to its expert; None without experts."""
        if (psum := self.ends) is None:
            return None
        # A binary search for the number of experts that end at or before row0.
        (experts,), done = psum.shape, T.alloc_var(T.int32, 0)
        for level in T.unroll(experts.bit_length()):
            probe = done + (1 << (experts.bit_length() - 1 - level))
            done = T.Select(probe <= experts and psum[probe - 1] <= row0, probe, done)
        return T.Select(row0 >= align(psum[done - 1], self.alignment), psum[done] - row0, 0)

    @T.macro
    def check_ends(self, block: Any) -> None:
        """The first block asserts what `live_rows` relies on. An empty expert may end in the padding."""
        psum, alignment = self.ends, self.alignment
        if psum is not None and psum.shape[0] and block == 0:
            for e in T.Parallel(*psum.shape):
                before = T.Select(e > 0, psum[T.max(e - 1, 0)], 0)
                is_valid = before <= psum[e] and (psum[e] <= TOKENS or psum[e] <= align(before, alignment))
                T.device_assert(is_valid, msg="psum_num_tokens_per_expert falls, or passes the rows of x")

    def clamped(self, gate: Any, up: Any) -> tuple[Any, Any]:
        """`T.min` and `T.clamp` would turn NaN into the limit."""

        def bound(name: str, a: Any, b: Any) -> Any:
            return Value(scalars.binary(name, operand(a), operand(b)))

        if (limit := self.limit) is None:
            return gate, up
        return bound("min_nan", gate, limit), bound("min_nan", bound("max_nan", up, -limit), limit)


def _if_live(live_rows: Any, i: Any, value: Any) -> Any:
    return value if live_rows is None else T.Select(i < live_rows, value, 0)


@T.macro
def _add_counts(marks: Any, outputs: Any, counts: Any) -> None:
    rows, groups, group = marks.shape
    packed = T.alloc_fragment((1,), T.int64)
    T.reduce_sum(T.reshape(marks, (rows * groups * group,)), packed, dim=0)
    for k in T.Parallel(4):
        count = T.Select(k < 3, (packed[0] >> T.int64(k * _COUNT_BITS)) & ((1 << _COUNT_BITS) - 1), outputs)
        if count != 0:
            T.atomic_add(counts[k], count)


def _half_of(x: Any) -> int:
    if (width := x.shape[1]) % 2:
        reject("x", "an even width: the gate, then the other factor", width)
    return width // 2


@T.macro
def _forward(given: Any, route: _Route, counts: Any, dtype: Any, form: Any = None) -> Any:
    x, _ = open_input(given, None)
    hidden, group = _half_of(x), form.block[1] if form else 1
    if counts is not None and route.limit is None:
        reject("clamp_value", "a number, since 'clamped_count' is given", None)
    out, is_plain = like(Form((TOKENS, hidden), dtype)), route.ends is None and counts is None
    tile = route.fit(tiler().stream(hidden, 8 if is_plain else 16, group))
    if form and is_plain:  # Every thread works out its group's scale, so it should have two vectors of it.
        tile = tile._replace(threads=tile.threads // 2)
    shape, out_sf = grouped(tile, group if form else tile.cols), form and form.scales(out.shape)
    with T.Kernel(tile.count(TOKENS), threads=tile.threads) as block:
        row0, col0 = tile.origin(block)
        live = route.live_rows(row0)
        if live is None or live > 0:
            values, marks = T.alloc_fragment(shape, T.float32), T.alloc_fragment(shape, T.int64)
            for i, g, j in T.Parallel(*shape):
                row, col = row0 + i, col0 + g * shape[2] + j
                raw_gate = T.Select(col < hidden, T.float32(x[row, col]), 0.0)
                raw_up = T.float32(x[row, hidden + col])
                if counts is not None:
                    flags = raw_gate > route.limit, raw_up > route.limit, -raw_up > route.limit
                    mark = sum(T.int64(flag) << k * _COUNT_BITS for k, flag in enumerate(flags))
                    marks[i, g, j] = _if_live(live, i, T.Select(row < TOKENS and col < hidden, mark, 0))
                gate, up = route.clamped(raw_gate, raw_up)
                y = T.quick_div(gate, 1 + T.exp(-gate)) * up
                if route.weights is not None:
                    y = y * (route.weights[row] * route.factor)
                if form:
                    values[i, g, j] = _if_live(live, i, T.Select(col < hidden, y, 0.0))
                else:
                    out[row, col] = _if_live(live, i, y)
            if form:
                quantize(values, form, out, out_sf, row0, col0, live_rows=live)
            if counts is not None:
                rows = T.min(TOKENS - row0, tile.rows if live is None else T.min(live, tile.rows))
                _add_counts(marks, T.int64(rows * T.min(hidden - col0, tile.cols)), counts)
        route.check_ends(block)
    return (out, out_sf.sf) if out_sf else out


@tile_function("clamped_count")
def swiglu_forward(
    x: torch.Tensor,
    fmt: str,
    psum_num_tokens_per_expert: _ENDS = None,
    topk_weights: floats(TOKENS) = None,
    routed_scaling_factor: T.float32 = None,
    clamp_value: T.float32 = None,
    clamped_count: _COUNTS = None,
) -> torch.Tensor:
    """`silu(gate) * up * weight` as 'bf16' or 'fp32', where `x` is the gate and `up` side by side."""
    one_of(fmt, "fmt", ("bf16", "fp32"))
    route = _Route(psum_num_tokens_per_expert, topk_weights, routed_scaling_factor, clamp_value)
    return _forward(x, route, clamped_count, str_to_dtype(fmt))


@tile_function("clamped_count")
def swiglu_forward_and_per_token_cast(
    x: torch.Tensor,
    fmt: str,
    num_per_channels: int,
    psum_num_tokens_per_expert: _ENDS = None,
    topk_weights: floats(TOKENS) = None,
    routed_scaling_factor: T.float32 = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    clamp_value: T.float32 = None,
    clamped_count: _COUNTS = None,
) -> QuantTensor:
    """`swiglu_forward`, quantised straight from float32."""
    form = fused_format(fmt, num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    route = _Route(psum_num_tokens_per_expert, topk_weights, routed_scaling_factor, clamp_value)
    return _forward(x, route, clamped_count, form.element, form)


def _as_rows(x: Any, dtypes: Any, width: int = 0) -> Any:
    """A matrix, or a batch of them as one."""
    rows = calls.derived(x.name, torch.flatten, x, 0, 1) if calls.rank_of(x, 2, 3) == 3 else x
    not_empty("x", width := width or calls.extent_of(x, -1))
    return calls.declare(rows, strided((TOKENS, width), calls.dtype_of(x, dtypes)))


@T.macro
def _backward(
    x: Any,
    x_sf: Any,
    act_x_grad: Any,
    route: _Route,
    recomputes: bool,
    dtype: Any,
    form: Any = None,
) -> Any:
    hidden, group, is_weighted = _half_of(x), form.block[1] if form else 1, route.weights is not None
    act_x_grad = _as_rows(act_x_grad, PLAIN_FLOATS if form else (x.dtype.as_torch(),), hidden)
    x_grad, out, out_sf = like(Form(x.shape, dtype)), form and like(x), form and form.scales(x.shape)
    weight_grad: Any = like(route.weights) if is_weighted else None
    act_out: Any = like(Form(act_x_grad.shape, dtype)) if recomputes else None
    # A tile writes its columns of both halves, unless it is quantised and would lie across the two.
    # Then tiles run over the whole width, and each column works out both gradients and keeps its own.
    tile = route.fit(tiler().stream(hidden, 8, group))
    straddles = form is not None and hidden % tile.cols != 0
    if straddles:
        tile = route.fit(tiler().stream(2 * hidden, 8, group))
    starts = (0,) if straddles else (0, hidden)
    shape = grouped(tile, group if form else tile.cols)
    # The weight's gradient is a sum along the row, so one block then visits all of it.
    steps = tile.chunks if is_weighted else 1

    def read(row: Any, col: Any) -> Any:
        return T.float32(x[row, col]) * x_sf.read(row, col) if x_sf else T.float32(x[row, col])

    with T.Kernel(tile.down(TOKENS) * (tile.chunks // steps), threads=tile.threads) as block:
        row0, first_col = tile.origin(block * steps)
        live = route.live_rows(row0)
        if is_weighted:
            products = T.alloc_fragment(shape, T.float32)
            T.clear(products)
        for step in T.serial(steps):
            col0 = first_col + step * tile.cols
            halves = [T.alloc_fragment(shape, T.float32) for _ in starts]
            for i, g, j in T.Parallel(*shape):
                row, place = row0 + i, col0 + g * shape[2] + j
                col = place % hidden if straddles else place
                raw_gate, raw_up = read(row, col), read(row, hidden + col)
                gate, up = route.clamped(raw_gate, raw_up)
                d = T.float32(act_x_grad[row, col])
                weight = route.weights[row] * route.factor if is_weighted else 1
                denominator = 1 + T.exp(-gate)
                s = T.quick_div(1, denominator)
                p = d * weight * s
                grads = [p * up * T.ieee_fmaf(gate, 1 - s, 1.0), p * gate]
                if route.limit is not None:
                    clipped = raw_gate > route.limit, T.abs(raw_up) > route.limit
                    grads = [T.Select(c, 0.0, grad) for c, grad in zip(clipped, grads, strict=True)]
                if straddles:
                    grads = [T.Select(place < hidden, grads[0], T.Select(place < 2 * hidden, grads[1], 0.0))]
                for half, grad in zip(halves, grads, strict=True):
                    half[i, g, j] = _if_live(live, i, grad)
                act = T.quick_div(gate, denominator) * up
                if is_weighted:
                    products[i, g, j] += T.Select(place < hidden, d * act, 0.0)
                if recomputes:
                    act_out[row, place] = _if_live(live, i, act * weight)
            for half, start in zip(halves, starts, strict=True):
                for i, g, j in T.Parallel(*shape):
                    col = col0 + g * shape[2] + j
                    if straddles or col < hidden:
                        x_grad[row0 + i, start + col] = half[i, g, j]
                if form:
                    quantize(half, form, out, out_sf, row0, start + col0, live_rows=live)
        if is_weighted:
            sums = T.alloc_fragment((tile.rows,), T.float32)
            T.reduce_sum(T.reshape(products, tile.shape), sums, dim=1)
            for i in T.Parallel(tile.rows):
                weight_grad[row0 + i] = _if_live(live, i, sums[i] * route.factor)
        route.check_ends(block)
    parts = x_grad, out_sf and (out, out_sf.sf), weight_grad, act_out
    return tuple(part for part in parts if part is not None)


@tile_function()
def swiglu_backward(
    x: torch.Tensor,
    act_x_grad: torch.Tensor,
    fmt: str,
    psum_num_tokens_per_expert: _ENDS = None,
    topk_weights: floats(TOKENS) = None,
    routed_scaling_factor: T.float32 = None,
    clamp_value: T.float32 = None,
    do_recompute: bool = False,
) -> tuple[torch.Tensor, ...]:
    """`(x_grad[, weight_grad][, act_out])`: the second with `topk_weights`, the third with `do_recompute`."""
    one_of(fmt, "fmt", ("bf16", "fp32"))
    route = _Route(psum_num_tokens_per_expert, topk_weights, routed_scaling_factor, clamp_value)
    return _backward(_as_rows(x, PLAIN_FLOATS), None, act_x_grad, route, do_recompute, str_to_dtype(fmt))


@tile_function()
def swiglu_backward_and_per_token_cast(
    x: QuantTensor,
    act_x_grad: torch.Tensor,
    fmt: str,
    num_per_channels: int,
    psum_num_tokens_per_expert: _ENDS = None,
    topk_weights: floats(TOKENS) = None,
    routed_scaling_factor: T.float32 = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    clamp_value: T.float32 = None,
    do_recompute: bool = False,
) -> tuple[Any, ...]:
    """`(x_grad, (data, sf)[, weight_grad][, act_out])` for an e4m3 `x`; the pair is `x_grad` quantised."""
    form = fused_format(fmt, num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    route = _Route(psum_num_tokens_per_expert, topk_weights, routed_scaling_factor, clamp_value)
    data, sf = calls.items_of(x, "x", "x_sf")
    x_sf = open_scales(sf, form.block, (x := _as_rows(data, (E4M3,))).shape)
    return _backward(x, x_sf, act_x_grad, route, do_recompute, T.bfloat16, form)
