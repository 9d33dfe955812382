"""Random numbers from Philox4x32-10 with cuRAND's counters."""

import math

from zellige import dtypes
from zellige.errors import ProgramError, UnsupportedError
from zellige.ir import arith, build
from zellige.language import maths, tracer, values
from zellige.language.arrays import Array, Cell
from zellige.language.types import float32, float64, uint32, uint64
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
        hint = "call it first; inside T.Parallel it counts for that iteration alone"
        raise ProgramError(f"{what} comes before T.rng_init", hint=hint)
    return _cells(launch.random.of_iteration if now.in_parallel else launch.random.of_thread)


def _halves(word: Value) -> list[Value]:
    wide = values.pin(word, "wide")
    return [values.pin(uint32(wide), "low"), values.pin(uint32(wide >> 32), "high")]


def _philox(seed: Value, sequence: Value, run: Value) -> list[Value]:
    """The draws from `4 * run` on, four of which come from one run of the generator."""
    words, key = [*_halves(run), *_halves(sequence)], _halves(seed)
    for _ in range(_ROUNDS):
        low0, high0 = _halves(uint64(words[0]) * uint64(_MULTIPLIERS[0]))
        low1, high1 = _halves(uint64(words[2]) * uint64(_MULTIPLIERS[1]))
        words = [high1 ^ words[1] ^ key[0], low1, high0 ^ words[3] ^ key[1], low0]
        key = [values.pin(half + uint32(step), "key") for half, step in zip(key, _KEY_STEPS, strict=True)]
    return words


def _draw(words: list[Value], position: Value) -> Value:
    result = words[3]
    for lane in (2, 1, 0):
        result = maths.if_then_else(position & 3 == lane, words[lane], result)
    return result


def _at(what: str, *numbers: Integer) -> tuple[list[Value], Value]:
    """The run that holds the draw for a seed, a sequence and an offset, and the draw's place in it.

    Exact indices do not wrap at 2**31, and show the compiler which four neighbours share a run.
    """
    tracer.in_kernel(what)
    seed, sequence, offset = (values.to_index(number, f"each argument of {what}") for number in numbers)
    parts = seed, sequence, arith.floordiv(offset, 4), arith.floormod(offset, 4)
    key, stream, run, place = (values.from_expr(build.cast(part, dtypes.uint64)) for part in parts)
    return _philox(key, stream, run & (1 << 62) - 1), uint32(place)


def _between_0_and_1(bits: Value) -> Value:
    """It is exact, so every backend gives the same."""
    return values.pin(float32(bits >> 8 | 1) * 2.0**-24, "uniform")


def random_bits(seed: Integer, offset: Integer, sequence: Integer = 0) -> Value:
    """A uint32 that depends on these three 64-bit numbers alone."""
    return values.pin(_draw(*_at("T.random_bits", seed, sequence, offset)), "bits")


def random_uniform(seed: Integer, offset: Integer, sequence: Integer = 0) -> Value:
    """`random_bits` as a float32 that is above 0 and below 1."""
    return _between_0_and_1(random_bits(seed, offset, sequence))


def random_normal(seed: Integer, offset: Integer, sequence: Integer = 0) -> Value:
    """A standard normal float32. An even offset and the next share their two draws, and are independent."""
    words, position = _at("T.random_normal", seed, sequence, offset)
    radius, angle = _polar(*(_between_0_and_1(_draw(words, position & 2 | n)) for n in (0, 1)))
    return values.pin(radius * maths.sin(angle + float32(position & 1) * (math.pi / 2)), "normal")


def _polar(first: Value, second: Value) -> tuple[Value, Value]:
    """Of a normal point in the plane, from two uniform numbers."""
    radius = values.pin(maths.sqrt(-2 * maths.log(first)), "radius")
    return radius, values.pin(second * (2 * math.pi), "angle")


def rng_rand() -> Value:
    """The next 32 random bits, as a uint32."""
    seed, sequence, next_position, leap, _ = _stream("T.rng_rand")
    position = values.pin(next_position.read(), "position")
    result = _draw(_philox(seed.read(), sequence.read(), position >> 2), position)
    next_position.write(position + (leap == 0))
    seed.write(seed + leap)
    return values.pin(result, "bits")


def _uniform() -> Value:
    return values.pin(maths.ieee_fmaf(float32(rng_rand()), 2.0**-32, 2.0**-33), "uniform")


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """The next random float of 32 or 64 bits: "uniform" in (0, 1], or standard "normal"."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        hint = 'use 32 or 64, and "uniform" or "normal"'
        raise UnsupportedError(f"T.rng_rand_float does not take bit={bit}, dist={dist!r}", hint=hint)
    if dist == "uniform":
        return _uniform() if bit == 32 else (float64(rng_rand()) + 1) * 2.0**-32
    if bit == 64:
        mantissas = (uint64(rng_rand()) ^ uint64(rng_rand()) << 21 for _ in range(2))
        radius, angle = _polar(*((float64(bits) + 0.5) * 2.0**-53 for bits in mantissas))
        return radius * maths.sin(angle)
    _, _, next_position, _, next_spare = _stream("T.rng_rand_float")
    spare, position = values.pin(next_spare.read()), values.pin(next_position.read())
    (radius, angle), is_fresh = _polar(_uniform(), _uniform()), maths.isnan(spare)
    next_position.write(maths.if_then_else(is_fresh, next_position, position))
    next_spare.write(maths.if_then_else(is_fresh, radius * maths.cos(angle), math.nan))
    return maths.if_then_else(is_fresh, radius * maths.sin(angle), spare)
