"""SwiGLU, forward and backward, over rows that may be routed to experts and weighted."""

import math
from typing import Any, NamedTuple

import torch

import zellige.language as T
from zellige.kernels import config
from zellige.kernels._checks import dtype_among, not_empty, one_of, reject, shape_of
from zellige.kernels._dispatch import empty, operator, program
from zellige.kernels._macros import strided
from zellige.kernels._tile_sizes import Tile, Tiler
from zellige.kernels.quant._formats import E4M3, Format, ScaleLayout, fused_format, open_quantized
from zellige.kernels.quant._rounding import grouped, quantize
from zellige.kernels.quant.types import QuantTensor
from zellige.kernels.utils import align, str_to_dtype
from zellige.language import scalars
from zellige.language.values import Value, operand

_COUNT_BITS = 20
"""The three counts of a tile are summed side by side in one int64."""


class _Route(NamedTuple):
    """`experts` is None if every row is live."""

    experts: int | None
    alignment: int
    is_weighted: bool
    is_clamped: bool

    def fit(self, tile: Tile) -> Tile:
        """A tile that no expert starts in the middle of, so that its live rows come first."""
        return tile if self.experts is None else tile._replace(rows=math.gcd(tile.rows, self.alignment))


def _route(psum: Any, weights: Any, factor: Any, clamp: Any) -> tuple[_Route, tuple[Any, ...]]:
    """The constants of a program, and its first four arguments."""
    if factor is not None and weights is None:
        reject("topk_weights", "a tensor, since 'routed_scaling_factor' is given", None)
    if isinstance(clamp, int | float) and not clamp >= 0:
        reject("clamp_value", "a number that is not negative", clamp)
    experts, alignment = None, 1
    if psum is not None:
        (experts,), alignment = shape_of(psum, "psum_num_tokens_per_expert", 1), config.get_token_alignment()
    route = _Route(experts, alignment, weights is not None, clamp is not None)
    return route, (psum, weights, 1.0 if factor is None else factor, 0.0 if clamp is None else clamp)


@T.macro
def _live_rows(route: _Route, psum: Any, row0: Any) -> Any:
    """How many rows from `row0` on belong to its expert; None without experts."""
    if route.experts is None:
        return None
    # A binary search for the number of experts that end at or before row0.
    done = T.alloc_var(T.int32, 0)
    for level in T.unroll(route.experts.bit_length()):
        probe = done + (1 << (route.experts.bit_length() - 1 - level))
        done = T.Select(probe <= route.experts and psum[probe - 1] <= row0, probe, done)
    return T.Select(row0 >= align(psum[done - 1], route.alignment), psum[done] - row0, 0)


@T.macro
def _check_ends(route: _Route, psum: Any, tokens: Any, block: Any) -> None:
    """The first block asserts what `_live_rows` relies on. An empty expert may end in the padding."""
    if route.experts and block == 0:
        for e in T.Parallel(route.experts):
            before = T.Select(e > 0, psum[T.max(e - 1, 0)], 0)
            is_valid = before <= psum[e] and (psum[e] <= tokens or psum[e] <= align(before, route.alignment))
            T.device_assert(is_valid, msg="psum_num_tokens_per_expert falls, or passes the rows of x")


def _if_live(live_rows: Any, i: Any, value: Any) -> Any:
    return value if live_rows is None else T.Select(i < live_rows, value, 0)


def _clamped(route: _Route, gate: Any, up: Any, limit: Any) -> tuple[Any, Any]:
    """`T.min` and `T.clamp` would turn NaN into the limit."""

    def bound(name: str, a: Any, b: Any) -> Any:
        return Value(scalars.binary(name, operand(a), operand(b)))

    if not route.is_clamped:
        return gate, up
    return bound("min_nan", gate, limit), bound("min_nan", bound("max_nan", up, -limit), limit)


@T.macro
def _add_counts(marks: Any, outputs: Any, counts: Any) -> None:
    rows, groups, group = marks.shape
    packed = T.alloc_fragment((1,), T.int64)
    T.reduce_sum(T.reshape(marks, (rows * groups * group,)), packed, dim=0)
    for k in T.Parallel(4):
        count = T.Select(k < 3, (packed[0] >> T.int64(k * _COUNT_BITS)) & ((1 << _COUNT_BITS) - 1), outputs)
        if count != 0:
            T.atomic_add(counts[k], count)


@program
def _forward_program(
    tiler: Tiler, hidden: int, source: torch.dtype, result: Any, route: _Route, counts: bool
) -> Any:
    """`result` is a dtype or a `Format`."""
    dtype_among(source, "x")
    not_empty("x", hidden)
    form = result if isinstance(result, Format) else None
    tokens = T.dynamic("tokens")
    group = form.scales.block[1] if form else 1
    is_plain = route.experts is None and not counts
    tile = route.fit(tiler.stream(hidden, 8 if is_plain else 16, group))
    if form and is_plain:  # Every thread works out its group's scale, so it should have two vectors of it.
        tile = tile._replace(threads=tile.threads // 2)
    shape = grouped(tile, group if form else tile.cols)

    @T.prim_func
    def swiglu_forward(
        x: strided("x", (tokens, 2 * hidden), source),
        psum_num_tokens_per_expert: T.Tensor((route.experts or 0,), T.int32),
        topk_weights: T.Tensor((tokens,), T.float32),
        routed_scaling_factor: T.float32,
        clamp_value: T.float32,
        clamped_count: T.Tensor((4,), T.int64),
        out: T.Tensor((tokens, hidden), form.element if form else result),
        out_sf: form.scales.declare("out_sf", tokens, hidden) if form else T.Tensor((1,)),
    ) -> None:
        with T.Kernel(tile.count(tokens), threads=tile.threads) as block:
            row0, col0 = tile.origin(block)
            live = _live_rows(route, psum_num_tokens_per_expert, row0)
            if live is None or live > 0:
                values, marks = T.alloc_fragment(shape, T.float32), T.alloc_fragment(shape, T.int64)
                for i, g, j in T.Parallel(*shape):
                    row, col = row0 + i, col0 + g * shape[2] + j
                    raw_gate = T.Select(col < hidden, T.float32(x[row, col]), 0.0)
                    raw_up = T.float32(x[row, hidden + col])
                    if counts:
                        flags = raw_gate > clamp_value, raw_up > clamp_value, -raw_up > clamp_value
                        mark = sum(T.int64(flag) << k * _COUNT_BITS for k, flag in enumerate(flags))
                        marks[i, g, j] = _if_live(live, i, T.Select(row < tokens and col < hidden, mark, 0))
                    gate, up = _clamped(route, raw_gate, raw_up, clamp_value)
                    y = T.quick_div(gate, 1 + T.exp(-gate)) * up
                    if route.is_weighted:
                        y = y * (topk_weights[row] * routed_scaling_factor)
                    if form:
                        values[i, g, j] = _if_live(live, i, T.Select(col < hidden, y, 0.0))
                    else:
                        out[row, col] = _if_live(live, i, y)
                if form:
                    quantize(values, form, out, out_sf, (), row0, col0, live)
                if counts:
                    rows = T.min(tokens - row0, tile.rows if live is None else T.min(live, tile.rows))
                    _add_counts(marks, T.int64(rows * T.min(hidden - col0, tile.cols)), clamped_count)
            _check_ends(route, psum_num_tokens_per_expert, tokens, block)

    return swiglu_forward


def _half(width: int) -> int:
    if width % 2:
        reject("x", "an even width: the gate, then the other factor", width)
    return width // 2


def _forward(x: torch.Tensor, result: Any, clamped_count: torch.Tensor | None, *routing: Any) -> Any:
    tokens, width = shape_of(x, "x", 2)
    hidden = _half(width)
    route, arguments = _route(*routing)
    if clamped_count is not None and not route.is_clamped:
        reject("clamp_value", "a number, since 'clamped_count' is given", None)
    if isinstance(result, Format):
        out, sf = result.results(x, tokens, hidden)
    else:
        out, sf = empty(x, (tokens, hidden), result), None
    kernel = _forward_program(x, hidden, x.dtype, result, route, clamped_count is not None)
    kernel(x, *arguments, clamped_count, out, sf)
    return out if sf is None else (out, sf)


@operator("clamped_count")
def swiglu_forward(
    x: torch.Tensor,
    fmt: str,
    psum_num_tokens_per_expert: torch.Tensor | None = None,
    topk_weights: torch.Tensor | None = None,
    routed_scaling_factor: float | None = None,
    clamp_value: float | None = None,
    clamped_count: torch.Tensor | None = None,
) -> torch.Tensor:
    """`silu(gate) * up * weight` as 'bf16' or 'fp32', where `x` is the gate and `up` side by side."""
    one_of(fmt, "fmt", ("bf16", "fp32"))
    routing = psum_num_tokens_per_expert, topk_weights, routed_scaling_factor, clamp_value
    return _forward(x, str_to_dtype(fmt), clamped_count, *routing)


@operator("clamped_count")
def swiglu_forward_and_per_token_cast(
    x: torch.Tensor,
    fmt: str,
    num_per_channels: int,
    psum_num_tokens_per_expert: torch.Tensor | None = None,
    topk_weights: torch.Tensor | None = None,
    routed_scaling_factor: float | None = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    clamp_value: float | None = None,
    clamped_count: torch.Tensor | None = None,
) -> QuantTensor:
    """`swiglu_forward`, quantised straight from float32."""
    form = fused_format(fmt, num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    routing = psum_num_tokens_per_expert, topk_weights, routed_scaling_factor, clamp_value
    return _forward(x, form, clamped_count, *routing)


@program
def _backward_program(
    tiler: Tiler,
    hidden: int,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    given: ScaleLayout | None,
    form: Format | None,
    route: _Route,
    recomputes: bool,
) -> Any:
    source, incoming, result = dtypes
    dtype_among(incoming, "act_x_grad")
    not_empty("x", hidden)
    tokens = T.dynamic("tokens")
    group = form.scales.block[1] if form else 1
    # A tile writes its columns of both halves, unless it is quantised and would lie across the two.
    # Then tiles run over the whole width, and each column works out both gradients and keeps its own.
    tile = route.fit(tiler.stream(hidden, 8, group))
    straddles = form is not None and hidden % tile.cols != 0
    if straddles:
        tile = route.fit(tiler.stream(2 * hidden, 8, group))
    starts = (0,) if straddles else (0, hidden)
    shape = grouped(tile, group if form else tile.cols)
    # The weight's gradient is a sum along the row, so one block then visits all of it.
    steps = tile.chunks if route.is_weighted else 1

    def read(x: Any, x_sf: Any, row: Any, col: Any) -> Any:
        return T.float32(x[row, col]) * given.read(x_sf, row, col) if given else T.float32(x[row, col])

    @T.prim_func
    def swiglu_backward(
        x: strided("x", (tokens, 2 * hidden), source),
        x_sf: given.declare("x_sf", tokens, 2 * hidden) if given else T.Tensor((1,)),
        act_x_grad: strided("act_x_grad", (tokens, hidden), incoming),
        psum_num_tokens_per_expert: T.Tensor((route.experts or 0,), T.int32),
        topk_weights: T.Tensor((tokens,), T.float32),
        routed_scaling_factor: T.float32,
        clamp_value: T.float32,
        x_grad: T.Tensor((tokens, 2 * hidden), result),
        out: T.Tensor((tokens, 2 * hidden), T.float8_e4m3fn),
        out_sf: form.scales.declare("out_sf", tokens, 2 * hidden) if form else T.Tensor((1,)),
        weight_grad: T.Tensor((tokens,), T.float32),
        act_out: T.Tensor((tokens, hidden), result),
    ) -> None:
        with T.Kernel(tile.down(tokens) * (tile.chunks // steps), threads=tile.threads) as block:
            row0, first_col = tile.origin(block * steps)
            live = _live_rows(route, psum_num_tokens_per_expert, row0)
            if route.is_weighted:
                products = T.alloc_fragment(shape, T.float32)
                T.clear(products)
            for step in T.serial(steps):
                col0 = first_col + step * tile.cols
                halves = [T.alloc_fragment(shape, T.float32) for _ in starts]
                for i, g, j in T.Parallel(*shape):
                    row, place = row0 + i, col0 + g * shape[2] + j
                    col = place % hidden if straddles else place
                    raw_gate, raw_up = read(x, x_sf, row, col), read(x, x_sf, row, hidden + col)
                    gate, up = _clamped(route, raw_gate, raw_up, clamp_value)
                    d = T.float32(act_x_grad[row, col])
                    weight = topk_weights[row] * routed_scaling_factor if route.is_weighted else 1
                    denominator = 1 + T.exp(-gate)
                    s = T.quick_div(1, denominator)
                    p = d * weight * s
                    grads = [p * up * T.ieee_fmaf(gate, 1 - s, 1.0), p * gate]
                    if route.is_clamped:
                        clipped = raw_gate > clamp_value, T.abs(raw_up) > clamp_value
                        grads = [T.Select(c, 0.0, grad) for c, grad in zip(clipped, grads, strict=True)]
                    if straddles:
                        grads = [
                            T.Select(place < hidden, grads[0], T.Select(place < 2 * hidden, grads[1], 0.0))
                        ]
                    for half, grad in zip(halves, grads, strict=True):
                        half[i, g, j] = _if_live(live, i, grad)
                    act = T.quick_div(gate, denominator) * up
                    if route.is_weighted:
                        products[i, g, j] += T.Select(place < hidden, d * act, 0.0)
                    if recomputes:
                        act_out[row, place] = _if_live(live, i, act * weight)
                for half, start in zip(halves, starts, strict=True):
                    for i, g, j in T.Parallel(*shape):
                        col = col0 + g * shape[2] + j
                        if straddles or col < hidden:
                            x_grad[row0 + i, start + col] = half[i, g, j]
                    if form:
                        quantize(half, form, out, out_sf, (), row0, start + col0, live)
            if route.is_weighted:
                sums = T.alloc_fragment((tile.rows,), T.float32)
                T.reduce_sum(T.reshape(products, tile.shape), sums, dim=1)
                for i in T.Parallel(tile.rows):
                    weight_grad[row0 + i] = _if_live(live, i, sums[i] * routed_scaling_factor)
            _check_ends(route, psum_num_tokens_per_expert, tokens, block)

    return swiglu_backward


def _backward(
    x: torch.Tensor,
    x_sf: torch.Tensor | None,
    given: ScaleLayout | None,
    act_x_grad: torch.Tensor,
    result: torch.dtype,
    form: Format | None,
    recomputes: bool,
    *routing: Any,
) -> tuple[Any, ...]:
    tokens, width = x.shape
    hidden = _half(width)
    if len(shape_of(act_x_grad, "act_x_grad", 2, 3)) == 3:
        act_x_grad = act_x_grad.flatten(0, 1)
    route, arguments = _route(*routing)
    x_grad = empty(x, (tokens, width), result)
    quantized = form and form.results(x, tokens, width)
    weight_grad = empty(x, (tokens,), torch.float32) if route.is_weighted else None
    act_out = empty(x, (tokens, hidden), result) if recomputes else None
    dtypes = x.dtype, act_x_grad.dtype, result
    kernel = _backward_program(x, hidden, dtypes, given, form, route, bool(recomputes))
    kernel(x, x_sf, act_x_grad, *arguments, x_grad, *(quantized or (None, None)), weight_grad, act_out)
    return tuple([part for part in (x_grad, quantized, weight_grad, act_out) if part is not None])


@operator()
def swiglu_backward(
    x: torch.Tensor,
    act_x_grad: torch.Tensor,
    fmt: str,
    psum_num_tokens_per_expert: torch.Tensor | None = None,
    topk_weights: torch.Tensor | None = None,
    routed_scaling_factor: float | None = None,
    clamp_value: float | None = None,
    do_recompute: bool = False,
) -> tuple[torch.Tensor, ...]:
    """`(x_grad[, weight_grad][, act_out])`: the second with `topk_weights`, the third with `do_recompute`."""
    one_of(fmt, "fmt", ("bf16", "fp32"))
    if len(shape_of(x, "x", 2, 3)) == 3:
        x = x.flatten(0, 1)
    dtype_among(x.dtype, "x")
    shape_of(act_x_grad, "act_x_grad")
    dtype_among(act_x_grad.dtype, "act_x_grad", (x.dtype,))
    routing = psum_num_tokens_per_expert, topk_weights, routed_scaling_factor, clamp_value
    return _backward(x, None, None, act_x_grad, str_to_dtype(fmt), None, do_recompute, *routing)


@operator()
def swiglu_backward_and_per_token_cast(
    x: QuantTensor,
    act_x_grad: torch.Tensor,
    fmt: str,
    num_per_channels: int,
    psum_num_tokens_per_expert: torch.Tensor | None = None,
    topk_weights: torch.Tensor | None = None,
    routed_scaling_factor: float | None = None,
    use_tma_aligned_col_major_sf: bool = False,
    round_sf: bool = False,
    use_packed_ue8m0: bool = False,
    clamp_value: float | None = None,
    do_recompute: bool = False,
) -> tuple[Any, ...]:
    """`(x_grad, (data, sf)[, weight_grad][, act_out])` for an e4m3 `x`; the pair is `x_grad` quantised."""
    form = fused_format(fmt, num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0)
    if isinstance(x, tuple | list) and len(x) == 2 and len(shape_of(x[0], "x", 2, 3)) == 3:
        x = x[0].flatten(0, 1), x[1]
    data, sf, given, _, _ = open_quantized(x, form.scales.block)
    dtype_among(data.dtype, "x", (E4M3,))
    routing = psum_num_tokens_per_expert, topk_weights, routed_scaling_factor, clamp_value
    return _backward(data, sf, given, act_x_grad, torch.bfloat16, form, do_recompute, *routing)
