"""How attention is divided among blocks, chosen from its shape without running anything."""

import functools
from typing import NamedTuple

from zellige.templates.integers import align, ceil_div, next_power_of_two
from zellige.templates.machines import Machine

LARGEST_HEAD = 256


class Tiles(NamedTuple):
    """A block takes `rows` queries through the keys, `keys` at a step.

    If `packed`, its rows are the queries of all the heads that share a key head, so that few queries
    read the keys once. With `workers`, the keys are split until there are about that many blocks.
    `run` is the number of steps after which the sums move to float64, or 0.
    """

    rows: int
    keys: int
    stages: int = 0
    threads: int = 128
    packed: bool = False
    workers: int = 0
    run: int = 0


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
    return next(
        t for t in options if shared_bytes(t, size, value_size, element_bytes) <= machine.shared_bytes
    )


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
        tiles = Tiles(min(max(next_power_of_two(rows), 4), 128), 128)
    blocks = key_heads * (1 if packed else group) * ceil_div(rows, tiles.rows)
    is_split = 2 * blocks <= machine.workers and keys >= 4 * tiles.keys and rows <= tiles.rows
    most = most_keys(machine, element_bytes)
    run = most // 16 // tiles.keys * (keys > most)
    return tiles._replace(packed=packed, workers=machine.workers * is_split, run=run)
