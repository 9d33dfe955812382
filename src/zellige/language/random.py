"""Random numbers from Philox4x32-10 with cuRAND's counters."""

from __future__ import annotations

import math

from zellige.errors import ProgramError, UnsupportedError
from zellige.ir import arith
from zellige.language import maths, tracer, values
from zellige.language.arrays import Array, Cell
from zellige.language.types import float32, uint32, uint64
from zellige.language.values import Element, Integer, Value
from zellige.passes.streams import Stream, Streams

_PHILOX = "curandStatePhilox4_32_10_t"
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


def _cells(stream: Stream) -> list[Cell]:
    return [Cell(Element(Array(buffer), (0,))) for buffer in stream]


def rng_init(seed: Integer, seq: Integer | None = None, off: Integer = 0, generator: str = _PHILOX) -> None:
    """Start at draw `off` of the sequence `seq`. By default each thread and each block has its own.

    Inside `T.Parallel` it starts a stream for that iteration alone.
    """
    now, launch = tracer.current("T.rng_init"), tracer.open_launch("T.rng_init")
    if generator != _PHILOX:
        raise UnsupportedError(f"the generator {generator!r} is not supported", hint=f"use {_PHILOX!r}")
    streams = launch.random = launch.random or Streams(launch)
    around = next(scope for scope in now.scope.outwards() if scope.kind in ("parallel", "kernel"))
    launch.streams_started_in.append(around)
    if now.in_parallel:
        stream, own = streams.of_iteration, Array(streams.own_sequence)[0]
    else:
        sequence = values.from_index(streams.block) if seq is None else seq
        for position, value in enumerate((seed, sequence, off)):
            Array(streams.of_block)[position] = value
        thread = arith.add(arith.mul(streams.block, launch.thread.hi + 1), launch.thread)
        stream, own = streams.of_thread, values.from_index(thread)
    start = seed, own if seq is None else seq, off, 0, math.nan
    for cell, value in zip(_cells(stream), start, strict=True):
        cell.write(value)


def _stream(what: str) -> list[Cell]:
    now, launch = tracer.current(what), tracer.open_launch(what)
    if not any(scope.is_open for scope in launch.streams_started_in):
        raise ProgramError(
            f"{what} comes before T.rng_init",
            hint="call it first; inside T.Parallel it counts for that iteration alone",
        )
    return _cells(launch.random.of_iteration if now.in_parallel else launch.random.of_thread)


def _halves(word: Value) -> list[Value]:
    wide = values.pin(word, "wide")
    return [values.pin(uint32(wide), "low"), values.pin(uint32(wide >> 32), "high")]


def rng_rand() -> Value:
    """The next 32 random bits, as a uint32."""
    seed, sequence, next_position, leap, _ = _stream("T.rng_rand")
    position = values.pin(next_position.read(), "position")
    words, key = [*_halves(position >> 2), *_halves(sequence.read())], _halves(seed.read())
    for _ in range(_ROUNDS):
        low0, high0 = _halves(uint64(words[0]) * uint64(_MULTIPLIERS[0]))
        low1, high1 = _halves(uint64(words[2]) * uint64(_MULTIPLIERS[1]))
        words = [high1 ^ words[1] ^ key[0], low1, high0 ^ words[3] ^ key[1], low0]
        key = [values.pin(half + uint32(step), "key") for half, step in zip(key, _KEY_STEPS, strict=True)]
    result = words[3]
    for lane in (2, 1, 0):
        result = maths.if_then_else(position & 3 == lane, words[lane], result)
    next_position.write(position + (leap == 0))
    seed.write(seed + leap)
    return values.pin(result, "bits")


def _uniform() -> Value:
    return values.pin(maths.ieee_fmaf(float32(rng_rand()), 2.0**-32, 2.0**-33), "uniform")


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """The next random float32: "uniform" in (0, 1], or standard "normal"."""
    if bit != 32 or dist not in ("uniform", "normal"):
        raise UnsupportedError(f"T.rng_rand_float does not take bit={bit}, dist={dist!r}", hint="use bit=32")
    if dist == "uniform":
        return _uniform()
    _, _, next_position, _, next_spare = _stream("T.rng_rand_float")
    spare, position = values.pin(next_spare.read()), values.pin(next_position.read())
    radius = values.pin(maths.sqrt(-2 * maths.log(_uniform())), "radius")
    angle, is_fresh = values.pin(_uniform() * (2 * math.pi), "angle"), maths.isnan(spare)
    next_position.write(maths.if_then_else(is_fresh, next_position, position))
    next_spare.write(maths.if_then_else(is_fresh, radius * maths.cos(angle), math.nan))
    return maths.if_then_else(is_fresh, radius * maths.sin(angle), spare)
