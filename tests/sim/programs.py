"""Short ways to write thread IR by hand."""

from zellige.cuda.isa import CudaProgram
from zellige.cuda.sim import simulate
from zellige.errors import Span
from zellige.ir import Call, For, If, Store, arith, build, walk
from zellige.simt.grid import GridMap, hardware_blocks

BLOCKS = hardware_blocks()
block, thread = BLOCKS[0], arith.counter("thread", 1024)
lane, warp = arith.floormod(thread, 32), arith.floordiv(thread, 32)
ALL_LANES = build.const(-1, build.dtypes.uint32)


def line(number):
    return Span("user.py", number)


def tensor(name, dtype, *shape):
    return build.buffer(name, dtype, shape, "global")


def shared(name, dtype, size):
    return build.buffer(name, dtype, (size,), "shared")


def registers(name, dtype, size):
    return build.buffer(name, dtype, (size,), "local")


def at(buffer, start, count=1):
    return build.region(buffer, (start,), (count,))


def linear(*pairs, offset=0):
    return arith.combine([*pairs, (offset, 1)])


def store(buffer, position, value, span=None):
    value = arith.lift(value) if isinstance(value, int) else value
    return Store(buffer, (arith.lift(position),), build.cast(value, buffer.dtype), span=span)


def call(op, /, *args, results=(), span=None, **attrs):
    args = tuple(arith.lift(arg) if isinstance(arg, int) else arg for arg in args)
    return Call(op, args, attrs, results, span=span)


def below(a, b):
    return build.compare("lt", a, b)


def when(condition, *body, otherwise=()):
    return If(condition, body, tuple(otherwise))


def loop(extent, body):
    counter = arith.counter("i", extent)
    return For(counter, arith.lift(extent), tuple(body(counter)))


def run(body, arrays, *, threads=64, blocks=1, offsets=None, traffic=None, seed=None, **fields):
    """Shared buffers lie 1024-byte aligned one after another, unless `offsets` places them."""
    offsets, end = dict(offsets or {}), 0
    for root in dict.fromkeys(b.root for b in walk.buffers(body) if b.scope == "shared"):
        end = max(end, offsets.setdefault(root, -(-end // 1024) * 1024) + root.size_bytes)
    program = CudaProgram(
        "test", tuple(arrays), GridMap("direct"), BLOCKS, thread, threads, tuple(body), offsets, end, **fields
    )
    simulate(program, (blocks,), list(arrays.values()), traffic=traffic, seed=seed)


def without(body, stmt):
    """`body` less the call `stmt`."""
    return walk.rewrite_statements(body, lambda other: () if other is stmt else None)
