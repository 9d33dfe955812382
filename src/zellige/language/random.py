"""Random numbers for each thread, from Philox4x32-10 with cuRAND's counters, and stochastic rounding."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from zellige import dtypes
from zellige.dtypes import DType
from zellige.errors import DTypeError, ProgramError, UnsupportedError
from zellige.language import arrays, launch, maths, tracer, values
from zellige.language.arrays import Cell
from zellige.language.types import float32, int32, uint32, uint64
from zellige.language.values import Integer, Number, Value

_PHILOX = "curandStatePhilox4_32_10_t"
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


class _Stream(NamedTuple):
    seed: Cell
    sequence: Cell
    position: Cell
    spare: Cell
    """The second normal value of the last pair, or NaN."""


def rng_init(seed: Integer, seq: Integer | None = None, off: Integer = 0, generator: str = _PHILOX) -> None:
    """Start this thread at draw `off` of the sequence `seq`, which is its own by default."""
    state = tracer.open_launch("T.rng_init")
    if generator != _PHILOX:
        raise UnsupportedError(f"the generator {generator!r} is not supported", hint=f"use {_PHILOX!r}")
    if seq is None:
        seq = launch.get_block_binding() * launch.get_thread_extent() + launch.get_thread_binding()
    if state.random is None:
        cells = (arrays.new_cell(f"rng_{name}", uint64, None) for name in _Stream._fields[:3])
        state.random = _Stream(*cells, arrays.new_cell("rng_spare", float32, None))  # type: ignore[call-arg]
    for cell, value in zip(state.random, (seed, seq, off, math.nan), strict=True):
        cell.write(value)


def _stream(what: str) -> _Stream:
    stream = tracer.open_launch(what).random
    if stream is None:
        raise ProgramError(f"{what} comes before T.rng_init")
    return stream


def _halves(word: Value) -> list[Value]:
    wide = values.pin(word, "wide")
    return [values.pin(uint32(wide), "low"), values.pin(uint32(wide >> 32), "high")]


def rng_rand() -> Value:
    """The next 32 random bits, as a uint32."""
    stream = _stream("T.rng_rand")
    position = values.pin(stream.position.read(), "position")
    words, key = [*_halves(position >> 2), *_halves(stream.sequence.read())], _halves(stream.seed.read())
    for _ in range(_ROUNDS):
        (low0, high0), (low1, high1) = (
            _halves(uint64(words[2 * n]) * uint64(_MULTIPLIERS[n])) for n in (0, 1)
        )
        words = [high1 ^ words[1] ^ key[0], low1, high0 ^ words[3] ^ key[1], low0]
        key = [values.pin(half + uint32(step), "key") for half, step in zip(key, _KEY_STEPS, strict=True)]
    result = words[3]
    for lane in (2, 1, 0):
        result = maths.if_then_else(position & 3 == lane, words[lane], result)
    stream.position.write(position + 1)
    return values.pin(result, "bits")


def _uniform() -> Value:
    return values.pin(maths.ieee_fmaf(float32(rng_rand()), 2.0**-32, 2.0**-33), "uniform")


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """The next random float32: "uniform" in (0, 1], or standard "normal"."""
    if bit != 32 or dist not in ("uniform", "normal"):
        raise UnsupportedError(f"T.rng_rand_float does not take bit={bit}, dist={dist!r}", hint="use bit=32")
    if dist == "uniform":
        return _uniform()
    stream = _stream("T.rng_rand_float")
    spare, position = values.pin(stream.spare.read()), values.pin(stream.position.read())
    radius = values.pin(maths.sqrt(-2 * maths.log(_uniform())), "radius")
    angle, is_fresh = values.pin(_uniform() * (2 * math.pi), "angle"), maths.isnan(spare)
    stream.position.write(maths.if_then_else(is_fresh, stream.position, position))
    stream.spare.write(maths.if_then_else(is_fresh, radius * maths.cos(angle), math.nan))
    return maths.if_then_else(is_fresh, radius * maths.sin(angle), spare)


def round_stochastically(value: Number, dtype: DType, rbits: Any) -> Value:
    """Round away from zero with the probability of the dropped fraction, by the low 16 bits of `rbits`."""
    if rbits is None or not dtype.is_narrow_float or not dtype.is_signed:
        raise DTypeError(f'T.cast with round="rs" needs rbits and a signed float below 32 bits, got {dtype}')
    x = values.pin(float32(value), "exact")
    least_exponent = 2 - (1 << dtype.exponent_bits - 1)
    exponent = maths.max(int32(maths.reinterpret(x, uint32) >> 23 & 0xFF), 127 + least_exponent)
    binade = values.pin(maths.reinterpret(maths.min(exponent, 254) << 23, dtypes.float32), "binade")
    steps = values.pin(abs(x) / binade * 2.0**dtype.mantissa_bits, "steps")
    whole = values.pin(maths.floor(steps), "whole")
    goes_up = (steps - whole) * 65536 >= float32(65536 - int32(uint32(rbits) & 0xFFFF))
    rounded = (whole + float32(goes_up)) * 2.0**-dtype.mantissa_bits * binade
    saturated = maths.if_then_else(maths.isnan(x), x, maths.min(rounded, dtype.highest))
    return maths.cast(maths.copysign(saturated, x), dtype)
