"""How attention is divided among blocks, chosen from its shape without running anything."""

import functools
from typing import NamedTuple

from zellige.templates.integers import align, ceil_div, next_power_of_two
from zellige.templates.machines import Machine

LARGEST_HEAD = 256
MOST_SPLITS = 256
_STEPS_OF_A_PLAN = 8
"""A block takes about as long for these as a launch that plans, and the loads that follow it."""


class Tiles(NamedTuple):
    """A block takes `rows` queries through the keys, `keys` at a step.

    If `packed`, its rows are the queries of all the heads that share a key head, so that few queries
    read the keys once. With `workers`, the keys are split until there are about that many blocks:
    evenly, or by the sequences' lengths if it `is_planned`. Then `merged` splits are added up at a time.
    `run` is the number of steps after which the sums move to float64, or 0. If `swapped`, both products are
    transposed, which puts few rows where the matrix instructions can be narrow. If `is_fused`, a single
    instruction scales a score and subtracts from it, which 16-bit tensor cores need to stay busy.
    A block that `retries` leaves room for huge values only after its sums have overflowed.
    """

    rows: int
    keys: int
    stages: int = 0
    threads: int = 128
    packed: bool = False
    workers: int = 0
    run: int = 0
    is_planned: bool = False
    merged: int = 32
    swapped: bool = False
    is_fused: bool = False
    retries: bool = False


def padded(size: int) -> int:
    """The width of a tile that holds one head. Zeros fill the rest."""
    return align(max(size, 1), 32)


def shared_bytes(tiles: Tiles, size: int, value_size: int, element_bytes: int) -> int:
    """The queries, the result, and each stage's keys and values; in float32, the weights too."""
    weights = tiles.rows * tiles.keys * (element_bytes > 2)
    return (
        (tiles.rows + tiles.stages * tiles.keys) * (padded(size) + padded(value_size)) + weights
    ) * element_bytes


def most_keys(machine: Machine, element_bytes: int) -> int:
    """Up to how many keys the sums are accurate without runs."""
    return 2**20 if (machine.gpu or machine.ascend) and element_bytes <= 2 else 2**14


def _gpu_tiles(machine: Machine, rows: int, size: int, value_size: int, element_bytes: int) -> Tiles:
    is_tall = rows > 64 and element_bytes == 2
    keys = 128 if machine.has_warpgroups and element_bytes == 2 and value_size <= 128 else 64
    options = [Tiles(128, keys, 2, 256), Tiles(128, 64, 2, 256)] * is_tall
    options += [Tiles(64, keys, 2), Tiles(64, 64, 2), Tiles(64, 32, 2)] * (element_bytes == 2)
    options += [Tiles(64, 32, 2, 256)] * (rows > 32 and element_bytes > 2) + [Tiles(32, 32, 2)] * (rows > 16)
    options += [Tiles(16, 32, 2), Tiles(16, 16, 1)]
    fitting = (t for t in options if shared_bytes(t, size, value_size, element_bytes) <= machine.shared_bytes)
    return next(fitting, options[-1])._replace(is_fused=element_bytes == 2)


@functools.lru_cache(maxsize=4096)
def choose(
    machine: Machine,
    key_heads: int,
    group: int,
    queries: int,
    keys: int,
    size: int,
    value_size: int,
    element_bytes: int,
) -> Tiles:
    """`key_heads` counts those of the whole batch, each of which serves `group` query heads."""
    packed = group > 1 and queries < 64
    rows = max(queries, 1) * (group if packed else 1)
    if machine.is_gpu:
        tiles = _gpu_tiles(machine, rows, size, value_size, element_bytes)
    elif machine.ascend:
        # A vector core's buffer holds the scores, the result and a few values computed from each.
        tall = machine.ascend.shared_bytes_per_block // (24 * max(padded(value_size), 128))
        tiles = Tiles(min(max(next_power_of_two(rows), 32), next_power_of_two(tall + 1) // 2), 64)
    else:
        # Few rows wait for memory, which stays busy only if keys, values and arithmetic take short turns.
        tiles = Tiles(min(next_power_of_two(rows), 128), 128 if rows > 8 else 16, retries=True)
    blocks = key_heads * (1 if packed else group) * ceil_div(rows, tiles.rows)
    is_split = 2 * blocks <= machine.workers and keys >= 4 * tiles.keys and rows <= tiles.rows
    most = most_keys(machine, element_bytes)
    run = most // 16 // tiles.keys * (keys > most)
    return tiles._replace(packed=packed, workers=machine.workers * is_split, run=run)


class GradientTiles(NamedTuple):
    """A block takes `keys` keys through the queries, `rows` at a step.

    Neighbouring blocks serve `together` key heads. If `in_order`, one block takes all the keys of a head,
    tile after tile, so that the queries' sums have a fixed order. If it `stays`, a block goes on to other
    tiles, which hides its start but can leave some with far more work. `is_fused` is as in `Tiles`.
    """

    rows: int
    keys: int
    stages: int = 0
    threads: int = 128
    together: int = 1
    in_order: bool = False
    stays: bool = False
    is_fused: bool = False


@functools.lru_cache(maxsize=4096)
def choose_for_pages(
    machine: Machine, sequences: int, shape: tuple[int, ...], shares_values: bool, cache_bytes: int
) -> Tiles:
    """`shape` is as for `choose`, with the keys that the table has room for."""
    tiles, (key_heads, group, queries, room, size, value_size, element_bytes) = choose(machine, *shape), shape
    if not machine.is_gpu:
        return tiles._replace(is_planned=tiles.workers > 0)
    if queries >= 64 and max(size, value_size) <= LARGEST_HEAD and cache_bytes == element_bytes:
        return tiles._replace(workers=0)
    # A step's tiles are small, so that two blocks share a multiprocessor and hide each other's start.
    widths, is_wide = (padded(size), padded(value_size) * (not shares_values)), value_size > LARGEST_HEAD
    cached_bytes = sum(align(width * cache_bytes, 128) for width in widths)  # Rows land in whole lines.
    for rows, keys, stages in ((64, 64, 2), (64, 32, 2), (32, 32, 2), (16, 32, 2), (16, 16, 2), (16, 16, 1)):
        staged = keys * (stages * cached_bytes + sum(widths) * element_bytes * (cache_bytes != element_bytes))
        used = staged + rows * (padded(size) + keys) * element_bytes
        if used <= machine.shared_bytes and rows <= (64 if element_bytes == 2 else 32 >> is_wide):
            break
    workers = machine.workers * (2 if 2 * used <= machine.shared_bytes else 1) * (queries < 64)
    run = tiles.run * tiles.keys // keys
    tiles = Tiles(rows, keys, stages, 128 << is_wide, group > 1, workers, run, is_fused=tiles.is_fused)
    # Without a plan, the longest sequence may be left with only its own blocks. A third of all fill the bus.
    splits = workers // max(key_heads * ceil_div(group * queries, rows), 1)
    is_planned = workers > 0 and sequences > 3 and room > _STEPS_OF_A_PLAN * keys * max(splits, 1)
    if splits < 2 and not is_planned:
        return tiles._replace(workers=0)
    merged = 4 if splits <= 4 else min(next_power_of_two(max(splits // 2 + 1, 32)), MOST_SPLITS)
    return tiles._replace(is_planned=is_planned, merged=merged)


@functools.lru_cache(maxsize=4096)
def choose_for_gradient(
    machine: Machine, key_heads: int, size: int, value_size: int, element_bytes: int, in_order: bool
) -> GradientTiles:
    if not machine.is_gpu:
        side = (64 if max(size, value_size) <= 64 else 32) if machine.ascend else 128
        return GradientTiles(side, side, in_order=True)
    width = padded(size) + padded(value_size)

    def fits(rows: int, keys: int, stages: int) -> bool:
        operands = (keys + stages * rows) * width + 3 * rows * keys
        return operands * element_bytes + 4 * rows * padded(size) <= machine.shared_bytes

    # Registers hold the sums of the keys and values, and two tiles of scores.
    options = [(128, 128, 2)] * (width <= 128 and machine.has_warpgroups) + [(64, 128, 2)] * (width <= 256)
    options = [*options, (64, 64, 2), (64, 64, 1), (32, 64, 2)] * (element_bytes == 2)
    shape = next(each for each in [*options, (32, 32, 2), (16, 32, 2), (16, 16, 1)] if fits(*each))
    # More heads together even out the last wave; fewer keep their queries and sums in the L2 cache.
    together = max(count for count in range(1, 9) if key_heads % count == 0)
    return GradientTiles(*shape, 256, together, in_order, is_fused=element_bytes == 2)
