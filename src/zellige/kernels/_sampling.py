"""`sample`: a token for each row of logits, under temperature, top-k and top-p.

Everything that decides is an integer, so no target's order of summation can show. A token has a *rank*,
which orders it by logit and then by position, and a *weight*, its probability in fixed point.

All processors first find the greatest logit of each *group* of neighbouring tokens, and its weight if the
row has no top-k. Then one block finishes each row, and reads only the groups that can matter: the best k
tokens lie in the best k groups. Top-p needs no sort. A drawn token stands if those that outrank it weigh
less than p, and otherwise the draw is repeated among them, which takes `1 - ln(p)` draws on average.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels._calls import WIDTH, Form, tile_function
from zellige.kernels._checks import MATRIX_FLOATS, dtype_among, reject
from zellige.kernels._macros import fill, like, strided
from zellige.language.arrays import Array
from zellige.templates.integers import ceil_div, next_power_of_two

_TOKEN_BITS, _WEIGHT_BITS, _DIGIT_BITS = 22, 40, 9
"""A rank has 32 bits above the token's, which makes six digits. All the weights of a row fit an int64."""
_LAST_TOKEN, _DIGITS = (1 << _TOKEN_BITS) - 1, 1 << _DIGIT_BITS
_MOST_GROUPS, _TILE_ELEMENTS = 1024, 4096
_SERIES: list[Any] = [math.log(2) ** n / math.factorial(n) for n in reversed(range(7))]
_ROWS, _INTEGERS = T.dynamic("rows"), (torch.int32, torch.int64)
_OPTIONS = {
    "temperature": (MATRIX_FLOATS, 0, math.inf),
    "top_k": (_INTEGERS, -(2**63), 2**63 - 1),
    "top_p": (MATRIX_FLOATS, 0, 1),
    "seed": (_INTEGERS, -(2**63), 2**63 - 1),
    "offset": (_INTEGERS, 0, 2**63 - 1),
}
"""The dtypes of each as a tensor, and its range."""


@T.macro
def _rank(logit: Any, token: Any) -> Any:
    bits = T.reinterpret(T.ieee_add(logit, 0.0), T.int32)  # The sum has no -0.0.
    ordered = T.reinterpret(bits ^ (bits >> 31 | -(2**31)), T.uint32)
    return T.int64(ordered) << _TOKEN_BITS | T.int64(_LAST_TOKEN - token)


def _steepness(temperature: Any) -> Any:
    return T.ieee_fdiv(2 * math.log2(math.e), T.abs(T.float32(temperature)))


@T.macro
def _weight(logit: Any, peak: Any, steepness: Any) -> Any:
    """`2**(40 + (logit - peak) / 2 * steepness)`, from operations that every target rounds alike."""
    gap = T.ieee_fmaf(logit, 0.5, T.ieee_mul(peak, -0.5))  # The whole difference could overflow.
    power = T.Select(logit == peak, 0.0, T.max(T.ieee_mul(gap, steepness), -64.0))
    # This sum rounds to a whole number, whose low bits are the result's exponent.
    rounder = 1.5 * 2**23 + 127 + _WEIGHT_BITS
    whole = T.ieee_add(power, rounder)
    rest = T.ieee_sub(power, T.ieee_sub(whole, rounder))
    series = functools.reduce(lambda higher, term: T.ieee_fmaf(higher, rest, term), _SERIES)
    return T.int64(series * T.reinterpret(T.reinterpret(whole, T.int32) << 23, T.float32))


def _part_of(total: Any, fraction: Any) -> Any:
    """`total * fraction // 2**62`, for int64 values of at most 2**62."""
    (a, b), (c, d) = ((number >> 31, number & 2**31 - 1) for number in (total, fraction))
    return a * c + (a * d + b * c + (b * d >> 31) >> 31)


@T.macro
def _passing(amounts: Any, size: int, target: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
    """Where the running sum of `amounts` passes `target(total)`, how far into that amount, and the total."""
    ends, found = T.alloc_shared(size, amounts.dtype), T.alloc_shared(2, amounts.dtype)
    T.cumsum(amounts, ends)
    T.clear(found)
    total = ends[size - 1]
    goal = target(total)
    for i in T.Parallel(size):
        if ends[i] - amounts[i] <= goal < ends[i]:
            found[0], found[1] = i, goal - (ends[i] - amounts[i])
    return T.int32(found[0]) % size, found[1], total


@T.macro
def _floor_of_best(k: Any, each_rank: Callable[[Any], None]) -> Any:
    """A number that just `k` ranks reach, digit by digit. `each_rank(visit)` visits at least that many."""
    counts, floor = T.alloc_shared(_DIGITS, T.int32), T.alloc_var(T.int64, init=0)
    shift, spare = T.alloc_var(T.int32, init=32 + _TOKEN_BITS), T.alloc_var(T.int32, init=k - 1)

    @T.macro
    def count(rank: Any) -> None:
        if rank >> shift == floor >> shift:
            T.atomic_add(counts[~T.int32(rank >> (shift - _DIGIT_BITS)) & _DIGITS - 1], 1)

    while True:
        T.clear(counts)
        each_rank(count)
        place, within, _ = _passing(counts, _DIGITS, lambda total: spare)
        shift -= _DIGIT_BITS
        floor |= T.int64(_DIGITS - 1 - place) << shift
        spare = within
        if within + 1 == counts[place]:
            break
    return floor


def _dtype_and_rank(name: str, value: Any, rows: int) -> tuple[Any, int]:
    """Checks an option. A number has no dtype."""
    dtypes, lowest, highest = _OPTIONS[name]
    if isinstance(value, torch.Tensor):
        dtype_among(value.dtype, name, dtypes)
        if value.shape not in ((), (rows,)):
            reject(name, f"shape () or ({rows},)", value)
        return value.dtype, value.dim()
    is_number = isinstance(value, int if dtypes is _INTEGERS else int | float) and lowest <= value <= highest
    if not is_number and not isinstance(value, torch.SymInt):
        kind = "an integer" if dtypes is _INTEGERS else "a number"
        reject(name, f"a tensor, or {kind} from {lowest} to {highest}", value)
    return None, 0


def _declared(option: Any) -> Any:
    """A scalar, or a tensor with a value for each row."""
    dtype, _ = calls.decided(_dtype_and_rank, name := option.name, option, _ROWS)
    if dtype is None:
        return calls.declare(option, T.int64 if _OPTIONS[name][0] is _INTEGERS else T.float32)
    form = Form((_ROWS,), dtype, (T.dynamic(f"{name}_stride"),))
    return calls.declare(calls.derived(name, torch.Tensor.expand, option, _ROWS), form)


@tile_function()
def sample(
    logits: strided((_ROWS, WIDTH), MATRIX_FLOATS),
    temperature: float | torch.Tensor = 1.0,
    top_k: int | torch.Tensor | None = None,
    top_p: float | torch.Tensor | None = None,
    *,
    seed: int | torch.Tensor,
    offset: int | torch.Tensor = 0,
) -> torch.Tensor:
    """An int64 token for each row of `logits`, drawn from `softmax(logits / temperature)`.

    `top_k` keeps the best tokens, and `top_p` then the fewest of those that hold this share of their
    probability. A `seed` and an `offset` give the same tokens on every device: count the steps in `offset`.
    Each option is a number, a tensor with no axes, or a tensor with a value for each row.
    """
    rows, vocabulary = logits.shape
    if vocabulary > _LAST_TOKEN + 1:
        reject("logits", f"from 1 to {_LAST_TOKEN + 1} columns", vocabulary)
    top_k, top_p = top_k or calls.derived("top_k", int, 0), top_p or calls.derived("top_p", float, 1)
    settings = [*map(_declared, (temperature, top_k, top_p, seed, offset))]
    _, has_own_seeds = calls.decided(_dtype_and_rank, "seed", seed, rows)
    width = max(next_power_of_two(ceil_div(vocabulary, _MOST_GROUPS)), 32)
    groups = next_power_of_two(ceil_div(vocabulary, width))
    height = min(_TILE_ELEMENTS // width, groups)
    threads, tokens = max(height * width // 8, 32), like(Form((rows,), T.int64))
    peaks, weights = T.alloc_global((rows, groups), T.float32), T.alloc_global((rows, groups), T.int64)

    def options(row: Any) -> list[Any]:
        return [option[row] if isinstance(option, Array) else option for option in settings]

    @T.macro
    def logit(row: Any, token: Any) -> Any:
        stored = T.max(T.float32(logits[row, token]), -math.inf)  # This drops NaN.
        return T.Select(token < vocabulary, stored, -math.inf)

    @T.macro
    def reduced(reduce: Any, kind: Any, value: Callable[[Any, Any], Any]) -> Any:
        terms, results = T.alloc_fragment((height, width), kind), T.alloc_fragment(height, kind)
        fill(terms, value)
        reduce(terms, results, dim=1)
        return results

    @T.macro
    def peak_of(row: Any) -> Any:
        peak = T.alloc_fragment(1, T.float32)
        T.reduce_max(peaks[row, :], peak)
        return peak[0]

    with T.Kernel(rows, groups // height, threads=max(threads // 2, 32)) as (row, part):
        first = part * height
        greatest = reduced(T.reduce_max, T.float32, lambda i, j: logit(row, (first + i) * width + j))
        T.copy(greatest, peaks[row, first])

    with T.Kernel(rows, groups // height, threads=threads) as (row, part):
        heat, k, *_ = options(row)
        if not 0 < k < vocabulary:
            peak, steepness = peak_of(row), _steepness(heat)

            def weight(i: Any, j: Any) -> Any:
                return _weight(logit(row, (part * height + i) * width + j), peak, steepness)

            T.copy(reduced(T.reduce_sum, T.int64, weight), weights[row, part * height])

    with T.Kernel(rows, threads=threads) as row:
        heat, k, p, key, step = options(row)
        T.device_assert(heat >= 0 and 0 <= p <= 1, msg="sample: a temperature or a top_p is out of range")
        peak, steepness = peak_of(row), _steepness(heat)
        share, has_k = T.Select(heat == 0, 0.0, T.float32(p)), 0 < k < vocabulary
        # The tokens whose ranks reach `floor` are in the draw, and lie in the `live` groups.
        # Each `% groups` only proves an index in range, which is cheaper than its test.
        live, live_count = T.alloc_shared(groups, T.int32), T.alloc_shared(1, T.int32)
        sums, inner = T.alloc_shared(groups, T.int64), T.alloc_shared(width, T.int64)
        group_floor, floor, limit = (T.alloc_var(T.int64, init=0) for _ in range(3))
        token, draws = T.alloc_var(T.int32, init=-1), T.alloc_var(T.int32, init=0)

        @T.macro
        def kept_weight(token: Any) -> Any:
            value = logit(row, token)
            return T.Select(_rank(value, token) >= floor, _weight(value, peak, steepness), 0)

        @T.macro
        def live_tokens(first: Any) -> Callable[[Any, Any], Any]:
            numbers = T.alloc_fragment(height, T.int32)
            for i in T.Parallel(height):
                numbers[i] = live[T.min(first + i, live_count[0] - 1) % groups]
            return lambda i, j: numbers[i] % groups * width + j

        @T.macro
        def list_live_groups() -> None:
            live_count[0] = 0
            for group in T.Parallel(groups):
                if _rank(peaks[row, group], group * width) >= T.max(group_floor, floor):
                    live[T.atomic_add(live_count[0], 1, return_prev=True) % groups] = group

        @T.macro
        def each_group(visit: Any) -> None:
            for group in T.Parallel(groups):
                visit(_rank(peaks[row, group], group * width))

        @T.macro
        def each_token(visit: Any) -> None:
            for first in T.serial(0, live_count[0], height):
                at = live_tokens(first)
                for i, j in T.Parallel(height, width):
                    member = at(i, j)
                    rank = _rank(logit(row, member), member)
                    visit(T.Select(first + i < live_count[0], rank, -1))

        @T.macro
        def random_below(total: Any) -> Any:
            sequence = T.int64(0 if has_own_seeds else row) << 32 | T.int64(2 * draws)
            high, low = (T.int64(T.random_bits(key, step, sequence + half)) for half in range(2))
            return _part_of(total, high << 30 | low >> 2)

        if has_k:
            group_floor = _floor_of_best(T.int32(T.min(k, groups)), each_group)
            list_live_groups()
            floor = _floor_of_best(T.int32(k), each_token)
        else:
            T.copy(weights[row, :], sums)
        while peak > -math.inf:
            if has_k or draws > 0:
                list_live_groups()
                T.clear(sums)
                for first in T.serial(0, live_count[0], height):
                    at = live_tokens(first)
                    kept = reduced(T.reduce_sum, T.int64, lambda i, j: kept_weight(at(i, j)))
                    for i in T.Parallel(height):
                        if first + i < live_count[0]:
                            sums[live[(first + i) % groups] % groups] = kept[i]
            group, within, total = _passing(sums, groups, random_below)
            if total < limit:  # Too little outranks the last token for top-p to cut it.
                break
            for j in T.Parallel(width):
                inner[j] = kept_weight(group * width + j)
            token = group * width + _passing(inner, width, lambda total: within)[0]
            if share >= 1:
                break
            if draws == 0:
                limit = T.max(total - _part_of(total, 2**62 - T.int64(share * 2.0**62)), 1)
            floor = _rank(logit(row, token), token) + 1
            draws += 1
        tokens[row] = token
    return tokens
