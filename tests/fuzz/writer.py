"""The state of a random program while it is written.

Tiles hold integers, whatever their dtype, and each has a bound on their magnitude. Bounds are kept low
enough that every sum and product is exact in any order, so all backends must agree exactly.
"""

import math
import random
from contextlib import contextmanager
from dataclasses import dataclass, field

from zellige import dtypes

INPUT_BOUND = 4
EXACT_BOUND = 2**22
ROUND_SIZES = [16, 32, 32, 64, 64, 64, 128, 128]
ODD_SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 17, 24, 33, 40, 48, 56, 72, 96, 100, 104, 229]
LONG_SIZES = [256, 384, 448, 512, 1000, 1003, 1024, 2048]
SWITCHES = ["tl.disable_wgmma", "tl.disable_tma_lower", "tl.disable_warp_specialized"]
THREADS = [32, 64, 128, 128, 128, 128, 256, 256, 48, 96, 160, 384, 512, 1024, 1, 7, 100]
COMMON_DTYPES = ["float32"] * 6 + ["float16"] * 3 + ["bfloat16"] * 2 + ["int32"] * 3
RARE_DTYPES = ["int8", "uint8", "int16", "int64", "uint32", "float64", "float8_e4m3fn", "float8_e5m2", "bool"]


def capacity(dtype):
    """The largest bound that a tile of this dtype may have."""
    return 2**15 if dtype == "float16" else EXACT_BOUND


def converted_bound(bound, source, target):
    source, target = dtypes.parse(source), dtypes.parse(target)
    if target.is_narrow_float:
        bound = 2 ** math.ceil(math.log2(max(bound, 1)))
    elif target.kind == "uint" and source.kind == "int":
        bound = target.highest
    return bound if target == "float16" else min(bound, int(target.highest) + 1)


@dataclass(eq=False)
class Storage:
    bound: int
    depth: int
    """How many loops were open when it got its first value."""
    read_in: set = field(default_factory=set)
    added_to_in: set = field(default_factory=set)
    is_shown: bool = False


@dataclass(eq=False)
class Tile:
    """A buffer, or a box in one: along each axis a start, an extent (None drops the axis) and a step."""

    name: str
    dtype: str
    scope: str
    shape: tuple
    storage: Storage
    box: tuple | None = None

    @property
    def bound(self):
        return self.storage.bound

    def __str__(self):
        if self.box is None:
            return self.name
        axes = [
            f"{start}"
            if extent is None
            else f"{start}:{start} + {extent * step - step + 1}" + f":{step}" * (step > 1)
            for start, extent, step in self.box
        ]
        return f"{self.name}[{', '.join(axes)}]"

    def buffer_axis(self, axis):
        return axis if self.box is None else [n for n, part in enumerate(self.box) if part[1]][axis]

    def at(self, indices):
        rest = iter(indices)
        if self.box is not None:
            indices = [
                s if extent is None else f"{s} + ({next(rest)}) * {step}" for s, extent, step in self.box
            ]
        return f"{self.name}[{', '.join(map(str, indices))}]"


@dataclass(eq=False)
class Loop:
    var: str
    trips: int
    may_jump: bool


class Writer(random.Random):
    def __init__(self, seed, wants_gemms=False):
        super().__init__(seed)
        style = self.choice(["odd", "odd", "round", "hopper", "hopper" if wants_gemms else "long"])
        self.is_round, self.is_long, self.is_tidy = style != "odd", style == "long", style == "hopper"
        self.threads = self.choice(THREADS[:8] if self.is_round else THREADS)
        self.sizes = [self.size() for _ in range(3)]
        if self.is_long:
            self.sizes = [self.choice(LONG_SIZES), self.choice([1, 2, 4, 6, 8]), self.choice([2, 4, 16])]
        if self.is_tidy:
            self.threads = self.choice([128, 128, 256, 256, 384, 512, 1024])
            self.sizes[0] = min(self.threads // 2, 256) if self.chance(0.7) else self.choice([64, 128])
            self.sizes[1] = self.choice([self.sizes[1]] * 4 + [96, 192, 256])
        self.grid = [self.choice([1, 2, 3, 5]) for _ in range(self.choice([1, 1, 2]))]
        if self.is_tidy:
            self.grid = self.choice([[1], [3], [5], [2, 2], [3, 2], [1, 3]])
        self.block = "bx" if len(self.grid) == 1 else f"(by * {self.grid[0]} + bx)"
        self.arguments, self.parameters, self.allocations, self.lines = {}, [], [], []
        self.tiles, self.loops, self.indices = [], [], ["bx", self.block]
        self.indent, self.names, self.steps = 2, 0, 0

    def chance(self, probability):
        return self.random() < probability

    def quirk(self, probability):
        """A chance of something that rules out the fastest instructions, which tidy programs mostly keep."""
        return self.chance(probability / 5 if self.is_tidy else probability)

    def gemm_sizes(self):
        return self.sizes if self.is_tidy and self.chance(0.8) else self.sample(self.sizes, 3)

    def size(self):
        sizes = ROUND_SIZES if self.is_round or self.chance(0.3) else ODD_SIZES
        most_elements = (32 if self.threads % 32 else 128) * self.threads
        return self.choice([size for size in sizes if size**2 <= most_elements] or [4])

    def dtype(self):
        return self.choice(RARE_DTYPES if self.chance(0.15) else COMMON_DTYPES)

    def shape(self):
        """Often that of a live tile, so that statements depend on each other."""
        if self.tiles and self.chance(0.7):
            return self.choice(self.tiles[-4:]).shape
        shape = self.sample(self.sizes, self.choice([1, 2, 2, 2]))
        if self.is_long and self.chance(0.7):
            shape.sort()
        if self.chance(0.1) and math.prod(shape) <= 2048:
            shape.insert(self.randrange(len(shape) + 1), self.choice([2, 3, 4]))
        return tuple(shape) if math.prod(shape) <= 128 * max(self.threads, 16) else (shape[0],)

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def write(self, line):
        self.lines.append("    " * self.indent + line)

    @contextmanager
    def nested(self, header, loop=None, always_runs=False):
        self.write(header)
        tiles, indices = list(self.tiles), list(self.indices)
        self.indent += 1
        if loop:
            self.loops.append(loop)
            self.indices += [loop.var] * 3
        yield
        if loop:
            self.loops.pop()
        self.indent, self.indices = self.indent - 1, indices
        if not always_runs:
            self.tiles = tiles
        for tile in self.tiles:
            tile.storage.depth = min(tile.storage.depth, len(self.loops))

    def tensor(self, stem, dtype, shape, contents="small"):
        """A new parameter, which is sometimes strided, misaligned or of a dynamic size."""
        name, declared = self.name(stem), [str(extent) for extent in shape]
        if self.quirk(0.25):
            axis = self.randrange(len(shape)) if self.chance(0.3) else 0
            declared[axis] = f"T.dynamic('{name}_size')"
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        annotation = f"T.Tensor(({', '.join(declared)},), '{dtype}')"
        if len(shape) == 2 and self.quirk(0.12):
            strides[0] += self.choice([1, 8, 16])
            pitch = self.choice([strides[0], f"T.dynamic('{name}_pitch')"])
            annotation = f"T.StridedTensor(({', '.join(declared)},), ({pitch}, 1), '{dtype}')"
        self.parameters.append(f"{name}: {annotation}")
        self.arguments[name] = dtype, tuple(shape), tuple(strides), int(self.quirk(0.03)), contents
        return name

    def alias(self, tensor):
        """Another parameter, which is passed the same tensor."""
        name = self.name("Alias")
        self.parameters += [p.replace(tensor, name, 1) for p in self.parameters if p.startswith(f"{tensor}:")]
        self.arguments[name] = tensor
        return name

    def scalar(self, low, high):
        """An integer that the compiler cannot know, the same on every thread."""
        if self.chance(0.5):
            name = self.name("n")
            self.parameters.append(f"{name}: T.int32")
            self.arguments[name] = self.randint(low, high)
            return name
        table = self.tensor("Table", "int32", (math.prod(self.grid),), (low, high))
        return f"{table}[{self.block}]"

    def allocate(self, shape, dtype, scope=None, bound=0):
        """A tile that the caller must fill before it is `keep`-t."""
        scope = scope or self.choice(["shared", "fragment", "fragment"])
        tile = Tile(self.name(scope[0]), dtype, scope, tuple(shape), Storage(bound, len(self.loops)))
        self.spend(math.prod(shape))
        self.allocations.append(f"        {tile.name} = T.alloc_{scope}({tile.shape}, '{dtype}')")
        return tile

    def spend(self, elements):
        """Count the steps of one thread, which decide how long a program takes to compile and simulate."""
        self.steps += elements / self.threads * math.prod(loop.trips for loop in self.loops)

    def keep(self, tile):
        tile.storage.is_shown = False
        if tile.box is None and tile not in self.tiles:
            self.tiles.append(tile)
        return tile

    def read(self, tile):
        tile.storage.read_in.update(self.loops)
        return tile

    def limit(self, tile):
        """The bound that a write must keep to. It cannot grow once a loop has relied on it."""
        storage = tile.storage
        relied_on = (storage.read_in | storage.added_to_in).intersection(self.loops[storage.depth :])
        return tile.bound if relied_on else capacity(tile.dtype)

    def wrote(self, tile, bound, source):
        tile.storage.bound = max(tile.bound, converted_bound(bound, source, tile.dtype))
        return self.keep(tile)

    def add_to(self, tile, bound, most=EXACT_BOUND):
        """Account for adding up to `bound` to the tile on every trip, or return False."""
        loops = self.loops[tile.storage.depth :]
        total = tile.bound + bound * math.prod(loop.trips for loop in loops)
        if tile.storage.read_in.intersection(loops) or total > min(most, capacity(tile.dtype)):
            return False
        tile.storage.added_to_in.update(loops)
        self.wrote(tile, total, tile.dtype)
        return True

    def find(self, shape, accept=lambda tile: True, may_step=True):
        """A live tile of this shape, or a box in a larger one."""
        tiles = [tile for tile in self.tiles if accept(tile)]
        if (same := [tile for tile in tiles if tile.shape == shape]) and self.chance(0.85):
            return self.choice(same[-3:])
        self.shuffle(tiles)
        for tile in tiles:
            dropped = len(tile.shape) - len(shape)
            if dropped < 0 or not self.chance(0.6):
                continue
            extents = [None] * dropped + list(shape)
            if may_step and dropped and self.chance(0.3):
                extents = [*shape, *[None] * dropped]
            if all((extent or 1) <= size for extent, size in zip(extents, tile.shape, strict=True)):
                box = tuple(
                    self._axis(e, size, may_step) for e, size in zip(extents, tile.shape, strict=True)
                )
                return Tile(tile.name, tile.dtype, tile.scope, shape, tile.storage, box)
        return None

    def _axis(self, extent, size, may_step):
        count = extent or 1
        step = 2 if may_step and extent and 2 * extent <= size and self.chance(0.15) else 1
        slack = size - (count - 1) * step - 1
        if slack >= count and self.chance(0.3):
            return f"{self.choice(self.indices)} % {slack // count + 1} * {count}", extent, step
        return self.choice([0, slack, slack // count * count, self.randint(0, slack)]), extent, step

    def source(self):
        blocks = "bx" if len(self.grid) == 1 else "(bx, by)"
        return "\n".join(
            [
                "import zellige.language as T",
                f"ARGUMENTS = {self.arguments!r}",
                f"OPTIONS = {dict.fromkeys([key for key in SWITCHES if self.chance(0.06)], True)}",
                f"ORDER = {self.randrange(100) if self.is_tidy and self.chance(0.4) else None}",
                "@T.prim_func",
                f"def main({', '.join(self.parameters)}):",
                f"    with T.Kernel({', '.join(map(str, self.grid))}, threads={self.threads}) as {blocks}:",
                "        tx = T.get_thread_binding()",
                *self.allocations,
                *self.lines,
                "",
            ]
        )
