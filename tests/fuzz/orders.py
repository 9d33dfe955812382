"""Statements that depend on the order of a tile's elements, and draws and swaps for each of them."""

import math

from zellige import dtypes

_OPERATORS = [
    # The last element that is not zero, the first such, and the composition of two maps x -> a * x + b.
    (1, "lambda a, b: T.if_then_else(b != 0, b, a)"),
    (1, "lambda a, b: T.if_then_else(a != 0, a, b)"),
    (1, "lambda a, b: T.max(T.max(a, b), {number})"),
    (2, "lambda a, b: (a[0] * b[0] % 7, (a[1] * b[0] + b[1]) % 7)"),
]
_MOST_SORTED_PER_THREAD = 32


def _operand(w, accept=lambda tile: True, dtype=None):
    from fuzz.programs import operand  # That file lists these statements.

    return operand(w, w.shape(), accept, dtype)


def _each(w, shape):
    indices = "ijk"[: len(shape)]
    return indices, w.nested(f"for {', '.join(indices)} in T.Parallel({', '.join(map(str, shape))}):")


def select(w):
    src = _operand(w)
    if math.prod(src.shape) > _MOST_SORTED_PER_THREAD * w.threads:
        return
    axis, kind = w.randrange(len(src.shape)), w.choice(["sort", "topk", "topk", "argmax", "argmin"])
    length, dim = src.shape[axis], f"dim={src.buffer_axis(axis)}"
    count = {"sort": length, "topk": w.randint(1, w.choice([min(length, 9), length]))}.get(kind, 1)
    shape = (*src.shape[:axis], count, *src.shape[axis + 1 :])
    wanted = ["indices"] if "arg" in kind else w.choice([["values"], ["indices"], ["values", "indices"]])
    kinds = {"values": (src.dtype, src.bound), "indices": (w.choice(["int16", "int32", "int64"]), length)}
    results = {name: w.allocate(shape, kinds[name][0], bound=kinds[name][1]) for name in wanted}
    named = ", ".join(f"{name}={tile}" for name, tile in results.items())
    forms = {
        "sort": f"{named}, descending={w.chance(0.5)}",
        "topk": f"{count}, {named}, largest={w.chance(0.5)}",
    }
    w.spend(math.prod(src.shape) * count.bit_length())
    w.write(f"T.{kind}({src}, {forms.get(kind) or results['indices']}, {dim})")
    for tile in results.values():
        w.keep(tile)


def own_scan(w):
    (count, operator), src = w.choice(_OPERATORS), _operand(w, lambda tile: tile.dtype != "bool", "float32")
    axis, sources = w.randrange(len(src.shape)), [src]
    if count > 1:
        sources, (indices, loop) = [w.allocate(src.shape, "int32") for _ in range(count)], _each(w, src.shape)
        with loop:
            for number, tile in enumerate(sources):
                w.write(f"{tile.at(indices)} = (T.int32({src.at(indices)}) + i * {number}) % 6 + 1")
    results = [w.allocate(src.shape, tile.dtype, bound=max(src.bound, 7)) for tile in sources]
    before, after = (f"({', '.join(map(str, tiles))})" for tiles in (sources, results))
    operator = operator.format(number=f"{w.block} % 3")
    dim = sources[0].buffer_axis(axis)
    w.write(f"T.associative_scan({before}, {operator}, {after}, dim={dim}, reverse={w.chance(0.4)})")
    for tile in results:
        w.keep(tile)


def draw(w):
    dst = w.allocate(w.shape(), w.choice(["int32", "float32"]), bound=16)
    (indices, loop), seed, start = _each(w, dst.shape), w.scalar(0, 99), w.choice([0, 3, *w.indices])
    offset = " + ".join(f"{index} * {math.prod(dst.shape[axis + 1 :])}" for axis, index in enumerate(indices))
    forms = ["T.random_bits({}) >> 28", "T.floor(T.random_uniform({}) * 16)"]
    w.spend(8 * math.prod(dst.shape))
    with loop:
        w.write(f"{dst.at(indices)} = {w.choice(forms).format(f'{seed}, {offset} + {start}, {w.block}')}")
    w.keep(dst)


def swap(w):
    """Each iteration has an element of its own, so the outcome is the same in any order."""
    src = _operand(w, lambda tile: dtypes.parse(tile.dtype).bits >= 16 and tile.bound < 128, "int32")
    places, old = (w.allocate(src.shape, src.dtype, scope, src.bound + 3) for scope in ("shared", None))
    indices, loop = _each(w, src.shape)
    w.write(f"T.copy({src}, {places})")
    with loop:
        # Not zero, since a float's two differ in their bits and backends may make either.
        w.write(f"{old.at(indices)} = T.atomic_cas({places.at(indices)}, i % 2 + 1, 3)")
    w.keep(places), w.keep(old)


ORDERS = {select: 1, own_scan: 1, draw: 0.3, swap: 0.3}
