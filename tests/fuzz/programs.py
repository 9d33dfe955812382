"""Random valid tile programs, as Python source. Blocks write disjoint parts of every output."""

import math
from contextlib import ExitStack

from fuzz.orders import ORDERS
from fuzz.threads import thread_code
from fuzz.values import EDGE_DTYPES, Value, combine, condition, edge_value, value
from fuzz.writer import EXACT_BOUND, INPUT_BOUND, Loop, Tile, Writer, capacity, converted_bound

from zellige import dtypes

GEMM_DTYPES = (
    ["float16"] * 6 + ["bfloat16"] * 3 + ["float32", "tfloat32", "int8", "float8_e4m3fn", "float8_e5m2"]
)
MOST_STEPS = 1000
WIDE_DTYPES = ("float32", "int32", "int64", "float64")


def parallel(w, shape, may_stop_short=False):
    axes, extents = list(zip("ijk", shape, strict=False)), list(map(str, shape))
    if may_stop_short and w.chance(0.15):
        axis = w.randrange(len(shape))
        extents[axis] = w.scalar(0, shape[axis])
    hint = f", coalesced_width={w.choice([1, 2, 4])}" if w.chance(0.03) else ""
    return axes, w.nested(f"for {', '.join(v for v, _ in axes)} in T.Parallel({', '.join(extents)}{hint}):")


def names(axes):
    return [var for var, _ in axes]


def global_box(w, shape, dtype, moving=None):
    """A box of a new input, which may overhang. Along axis `moving` it follows the innermost loop."""
    sizes, box = [], []
    for axis, extent in enumerate(shape):
        count, counter = w.choice([1, 2, 3]), w.choice(w.indices)
        if axis == moving:
            count, counter = w.loops[-1].trips + 1, w.loops[-1].var
        start = (
            f"{counter} * {extent}" if axis == moving or w.chance(0.4) else f"{counter} % {count} * {extent}"
        )
        if w.quirk(0.12):
            start += f" + {w.choice([1, -1, 8, -8, 3, w.scalar(-2, 9)])}"
        sizes.append(max(count * extent - w.choice([0, 0, 0, 8, 16, 3 * w.quirk(1)]), extent // 2, 1))
        box.append((start, extent, 1))
    if w.chance(0.2):
        position = w.randrange(len(shape) + w.chance(0.2))
        sizes.insert(position, 2)
        box.insert(position, (f"{w.choice(w.indices)} % {w.choice([2, 2, 3])}", None, 1))
    return Tile(w.tensor("In", dtype, sizes), dtype, "global", shape, None, tuple(box))


def load(w, shape=None, dtype=None, scope=None, moving=None):
    shape, dtype = shape or w.shape(), dtype or w.dtype()
    converts = dtypes.parse(dtype).kind != "uint" and w.quirk(0.15)
    src = global_box(w, shape, w.dtype() if converts else dtype, moving)
    dst = w.allocate(shape, dtype, scope, INPUT_BOUND)
    if dst.scope == "shared" and src.dtype == dtype and w.quirk(0.06):
        w.write(f"T.async_copy({src}, {dst})")
        w.write("T.ptx_wait_group(0)")
    else:
        w.write(f"T.copy({src}, {dst})")
    return w.keep(dst)


def operand(w, shape, accept=lambda tile: True, dtype=None, scope=None):
    return w.read(w.find(shape, accept) or load(w, shape, dtype, scope))


def destination(w, shape, bound, src, dtype=None):
    """A tile, old or new, that can take values of `src` up to `bound`."""

    def accept(tile):
        fits = converted_bound(bound, src.dtype, tile.dtype) <= w.limit(tile)
        return fits and tile.storage is not src.storage and dtype in (None, tile.dtype)

    if w.chance(0.4) and (old := w.find(shape, accept)):
        return old
    dtype = dtype or w.choice([src.dtype, w.dtype()])
    return w.allocate(
        shape, dtype if converted_bound(bound, src.dtype, dtype) <= capacity(dtype) else "float32"
    )


def show(w, tile):
    """Write a tile to a new output."""
    tile.storage.is_shown, blocks, shape = True, math.prod(w.grid), tile.shape
    dtype = tile.dtype if w.chance(0.7) else w.choice(["float32", "bfloat16"])
    cut = [min(w.choice([0, 0, 0, int(w.quirk(1)), 8]), extent - 1) for extent in shape]
    sizes, box = [extent - c for extent, c in zip(shape, cut, strict=True)], [(0, e, 1) for e in shape]
    if w.chance(0.4):
        sizes, box = [blocks, *sizes], [(w.block, None, 1), *box]
    else:
        axis = w.randrange(len(shape))
        sizes[axis] += (blocks - 1) * shape[axis]
        box[axis] = f"{w.block} * {shape[axis]}", shape[axis], 1
    out = Tile(w.tensor("Out", dtype, sizes), dtype, "global", shape, None, tuple(box))
    if tile.scope == "fragment" and w.chance(0.5 if w.is_tidy else 0.1):
        w.write(f"T.copy({tile}, {(staged := w.allocate(shape, dtype, 'shared'))})")
        tile = staged
    if w.chance(0.7):
        w.write(f"T.copy({tile}, {out})")
        return out
    axes, loop = parallel(w, shape)
    with loop:
        w.write(f"{out.at(names(axes))} = {tile.at(names(axes))}")
    return out


def through_global(w):
    """A block reads back what it wrote."""
    src = operand(w, w.shape())
    out, axes = show(w, src), list(zip("ijk", src.shape, strict=False))
    dst = w.allocate(
        src.shape, out.dtype, bound=converted_bound(max(src.bound, INPUT_BOUND), out.dtype, out.dtype)
    )
    if w.chance(0.4):
        out.name = w.alias(out.name)
    if w.chance(0.5):
        w.write(f"T.copy({out}, {dst})")
    else:
        with parallel(w, src.shape)[1]:
            w.write(f"{dst.at(names(axes))} = {out.at([f'{extent - 1} - {var}' for var, extent in axes])}")
    w.keep(dst)


def assign(w, dst, indices, result):
    result = result.stored_in(dst.dtype, w.limit(dst))
    w.write(f"{dst.at(indices)} = {result.text}")
    return result


def elementwise(w):
    shape = w.shape()
    old = w.find(shape) if w.chance(0.45) else None
    dst = old or w.allocate(shape, w.dtype())
    second = not old and w.chance(0.25) and w.allocate(shape, w.dtype())
    axes, loop = parallel(w, shape, may_stop_short=bool(old))
    with loop, ExitStack() as stack:
        if old and w.chance(0.25):
            stack.enter_context(w.nested(f"if {condition(w, axes, dst.storage)}:"))
        result = inner_sum(w, axes, dst.storage) if w.chance(0.1) else value(w, axes, dst.storage)
        if w.chance(0.15):
            w.write(f"{(name := w.name('x'))} = {result.text}")
            result = result._replace(text=name)
        if old and w.chance(0.6):
            mine = Value(w.read(dst).at(names(axes)), dst.bound, dst.dtype)
            result = combine(w, mine.to("float32"), result.to("float32"), axes, dst.storage)
        result = assign(w, dst, names(axes), result)
        if second:
            mine = Value(
                dst.at(names(axes)), converted_bound(result.bound, result.dtype, dst.dtype), dst.dtype
            )
            other = value(w, axes, dst.storage, dtype="float32")
            other = assign(w, second, names(axes), combine(w, mine.to("float32"), other, axes, dst.storage))
    if second:
        w.wrote(second, other.bound, other.dtype)
    w.wrote(dst, result.bound, result.dtype)
    return dst


def inner_sum(w, axes, avoid):
    total, extent = w.name("total"), w.choice([2, 3, min(w.sizes)])
    w.write(f"{total} = T.alloc_var('float32', init=0)")
    trips = w.choice([extent, extent, f"{axes[0][0]} % {extent}"])
    with w.nested(f"for r in T.serial({trips}):"):
        term = value(w, [*axes, ("r", extent)], avoid).within(1024).to("float32")
        w.write(f"{total} += {term.text}")
    return Value(total, term.bound * extent, "float32")


def copy(w):
    src = operand(w, w.shape())
    dst = destination(w, src.shape, src.bound, src)
    w.write(f"T.copy({src}, {dst})")
    w.wrote(dst, src.bound, src.dtype)


def overwrite(w):
    """Fill or reload a part of a live tile."""
    shape = tuple(w.choice([extent, -(-extent // 2), w.randint(1, extent)]) for extent in w.shape())
    dst = w.find(shape, lambda tile: w.limit(tile) >= INPUT_BOUND) or w.allocate(shape, w.dtype())
    if w.chance(0.5):
        w.write(f"T.copy({global_box(w, shape, dst.dtype)}, {dst})")
    else:
        w.write(
            w.choice([f"T.clear({dst})", f"T.fill({dst}, 3)", f"T.fill({dst}, {w.choice(w.indices)} % 3)"])
        )
    w.wrote(dst, INPUT_BOUND, dst.dtype)


def reduce(w):
    src = operand(w, w.shape(), lambda tile: tile.bound < 2**13 and tile.dtype != "bool", "float32")
    axis = w.randrange(len(src.shape))
    ops = ["sum", "sum", "max", "min", "absmax", "abssum"]
    op = w.choice(ops + ["bitxor", "bitor"] * dtypes.parse(src.dtype).is_integer)
    shape = src.shape[:axis] + (1,) * (len(src.shape) == 1 or w.chance(0.1)) + src.shape[axis + 1 :]
    bound = src.bound * (src.shape[axis] if op.endswith("sum") else 2)
    dtype = src.dtype if op.startswith("bit") or (bound < 2**14 and w.chance(0.7)) else "float32"
    old = w.find(shape, lambda tile: tile.dtype == dtype and tile.storage is not src.storage)
    joins = op != "abssum" and old and dtype in WIDE_DTYPES and w.add_to(old, bound + old.bound)
    dst = old if joins else w.allocate(shape, dtype)
    w.write(f"T.reduce_{op}({src}, {dst}, dim={src.buffer_axis(axis)}{', clear=False' * bool(joins)})")
    w.wrote(dst, bound, dtype)


def scan(w):
    src = operand(w, w.shape(), lambda tile: tile.bound < 2**13 and tile.dtype in WIDE_DTYPES, "float32")
    axis = w.randrange(len(src.shape))
    bound = src.bound * src.shape[axis]
    dst = src if bound <= w.limit(src) and w.chance(0.4) else w.allocate(src.shape, src.dtype)
    operands = src if dst is src else f"{src}, {dst}"
    w.write(f"T.cumsum({operands}, dim={src.buffer_axis(axis)}, reverse={w.chance(0.3)})")
    w.wrote(dst, bound, src.dtype)


def view(w):
    if not (tiles := [tile for tile in w.tiles if len(tile.shape) < 3]):
        return
    tile = w.choice(tiles)
    size = math.prod(tile.shape)
    factor = w.choice([f for f in (1, 2, 3, 4, 8, 16, 32, 64, tile.shape[-1]) if size % f == 0])
    shape = w.choice([(size,), (size // factor, factor), (factor, size // factor)])
    if max(shape) <= 256:
        w.allocations.append(f"        {(name := w.name('view'))} = T.reshape({tile.name}, {shape})")
        w.tiles.append(Tile(name, tile.dtype, tile.scope, shape, tile.storage))


def gemm_operand(w, shape, dtype, scope, moving):
    if moving is None or w.chance(0.15):
        most = 8 if dtypes.parse(dtype).bits == 8 else 64
        if (found := w.find(shape, may_step=False)) and w.chance(0.8):
            w.read(found)
            if found.dtype == dtype and found.bound <= most:
                return found
            made, (axes, loop) = w.allocate(shape, dtype, scope), parallel(w, shape)
            element = Value(found.at(names(axes)), found.bound, found.dtype).within(most)
            if found.bound <= most and w.chance(0.7):
                w.write(f"T.copy({found}, {made})")
            else:
                with loop:
                    w.write(f"{made.at(names(axes))} = {element.text}")
            return w.read(w.wrote(made, element.bound, element.dtype))
    return w.read(load(w, shape, dtype, scope, moving))


def gemm(w, c=None, k=None, dtype=None, clear="False", is_pipelined=False):
    dtype = dtype or w.choice(GEMM_DTYPES)
    total = "int32" if dtype == "int8" else "float32"
    m, n, some = w.gemm_sizes()
    if c is None and len(shape := w.shape()) == 2 and w.chance(0.6):
        m, some = shape
    if c is None and w.chance(0.4):
        c = w.find((m, n), lambda tile: tile.scope == "fragment" and tile.dtype == total, may_step=False)
    (m, n), k = c.shape if c else (m, n), k or some
    flip_a, flip_b = w.chance(0.2), w.chance(0.5)
    scopes = "fragment" if w.chance(0.3) else "shared", "fragment" if w.chance(0.05) else "shared"
    a = gemm_operand(
        w, (k, m) if flip_a else (m, k), dtype, scopes[0], int(not flip_a) if is_pipelined else None
    )
    b = gemm_operand(w, (n, k) if flip_b else (k, n), dtype, scopes[1], int(flip_b) if is_pipelined else None)
    bound = a.bound * b.bound * k
    # Hopper's fp8 instruction keeps about 14 bits of a sum.
    most = 2**13 if dtype.startswith("float8") else EXACT_BOUND
    if c is None or c.storage in (a.storage, b.storage) or not w.add_to(c, bound, most):
        c, clear = w.allocate((m, n), total, "fragment", bound), "True"
        if w.chance(0.5):
            w.write(f"T.clear({c})")
            clear = "False"
    policy = f", policy=T.GemmWarpPolicy.{w.choice(['FullRow', 'FullCol'])}" * w.chance(0.3)
    w.write(f"T.gemm({a}, {b}, {c}, transpose_A={flip_a}, transpose_B={flip_b}, clear_accum={clear}{policy})")
    return w.keep(c)


def loop_header(w, kinds):
    """Returns the context of a loop's body."""
    var, trips, kind = w.name("t"), w.choice([1, 2, 3, 4, 5]), w.choice(kinds)
    stop = (
        trips
        if kind == "unroll" or w.chance(0.55)
        else w.choice([w.scalar(0, trips), f"{w.block} % {trips + 1}"])
    )
    if kind == "Pipelined":
        bounds = f"{w.choice([1, 2])}, {stop} + 1" if w.chance(0.15) else stop
        arguments = f"{bounds}, num_stages={w.choice([0, 1, 2, 2, 3, 3, 4])}"
    else:
        arguments = w.choice([stop, stop, f"{stop} - 1, -1, -1", f"1, 2 * ({stop}), 2"])
    loop = Loop(var, trips, may_jump=kind != "unroll" and w.chance(0.12))
    always_runs = (
        arguments in (trips, f"{trips}, num_stages=2", f"{trips}, num_stages=3") and not loop.may_jump
    )
    return w.nested(f"for {var} in T.{kind}({arguments}):", loop, always_runs)


def softmax_like(w, scores, c):
    """What attention does between its gemms: a mask, a row maximum, and a rescaling of the accumulator."""
    rows, columns = scores.shape
    if w.chance(0.6):
        with parallel(w, scores.shape)[1]:
            visible = f"{w.loops[-1].var} * {columns} + j <= bx * {rows} + i"
            w.write(f"{scores}[i, j] = T.if_then_else({visible}, {scores}[i, j], -3)")
    top = w.allocate((rows,), scores.dtype, "fragment", scores.bound)
    w.write(f"T.reduce_max({scores}, {top}, dim=1)")
    if w.chance(0.7):
        with parallel(w, c.shape)[1]:
            w.write(f"{c}[i, j] *= T.cast({top}[i], 'int32') % 2 * 2 - 1")
    with parallel(w, scores.shape)[1]:
        w.write(f"{scores}[i, j] = T.cast({scores}[i, j] - {top}[i], 'int32') % 9 - 4")
    scores.storage.bound = INPUT_BOUND


def attend(w, query, c):
    (m, depth), n = query.shape, c.shape[1]
    length = w.choice(w.sizes[1:])
    keys, scores = (
        load(w, (length, depth), query.dtype, "shared", 0),
        w.allocate((m, length), c.dtype, "fragment"),
    )
    values = w.chance(0.3) and load(w, (length, n), query.dtype, "shared", 0)
    w.write(f"T.gemm({w.read(query)}, {w.read(keys)}, {scores}, transpose_B=True, clear_accum=True)")
    w.wrote(scores, INPUT_BOUND * query.bound * depth, c.dtype)
    if w.chance(0.7):
        softmax_like(w, scores, c)
    statements(w, w.chance(0.3))
    weights = gemm_operand(w, (m, length), query.dtype, "fragment" if w.chance(0.8) else "shared", None)
    values = values or load(w, (length, n), query.dtype, "shared", 0)
    if w.add_to(c, weights.bound * values.bound * length, 2**13 if "float8" in query.dtype else EXACT_BOUND):
        w.write(f"T.gemm({weights}, {w.read(values)}, {c}, policy=T.GemmWarpPolicy.FullRow)")


def pipeline(w):
    """A loop of loads and gemms, as in a matmul; with a second gemm, as in attention."""
    dtype, (m, n, k) = w.choice(GEMM_DTYPES if w.quirk(1) else GEMM_DTYPES[:9]), w.gemm_sizes()
    c = w.allocate((m, n), "int32" if dtype == "int8" else "float32", "fragment")
    w.write(f"T.clear({c})")
    query = load(w, (m, k), dtype, "shared" if w.chance(0.8) else None) if w.chance(0.5) else None
    # Statements in the loop see the accumulator only sometimes, since that rules out most overlap.
    if w.quirk(1):
        w.keep(c)
    with loop_header(w, ["Pipelined"] * 5 + ["serial"]):
        known = list(w.tiles)
        if query:
            attend(w, query, c)
        else:
            statements(w, w.chance(0.2))
            for _ in range(w.choice([1, 1, 1, 2])):
                gemm(
                    w, c, k, dtype, f"{w.loops[-1].var} == 0" if w.chance(0.1) else "False", is_pipelined=True
                )
        statements(w, w.chance(0.15))
        for tile in w.tiles:
            tile.storage.is_shown |= tile not in known and not w.quirk(0.15)
    for tile in w.tiles:
        tile.storage.is_shown |= tile is query and w.chance(0.8)
    w.keep(c)


def scope(w, count):
    known = list(w.tiles)
    if w.loops and w.loops[-1].may_jump and w.chance(0.7):
        statements(w, 1)
        with w.nested(f"if {w.loops[-1].var} == {w.choice([0, 1, w.scalar(0, 2)])}:"):
            w.write(w.choice(["break", "continue"]))
    size = len(w.lines)
    statements(w, count)
    for tile in [tile for tile in w.tiles if tile not in known and not tile.storage.is_shown][-1:]:
        show(w, tile)
    if len(w.lines) == size:
        w.write("pass")


def repeat(w):
    if w.chance(0.15):
        w.allocations.append(f"        {(counter := w.name('count'))} = T.alloc_var('int32')")
        w.write(f"{counter} = 0")
        with w.nested(f"while {counter} < {w.scalar(0, 3)}:", Loop(counter, 3, False)):
            scope(w, w.randint(1, 2))
            w.write(f"{counter} += 1")
        return
    with loop_header(w, ["serial", "serial", "unroll", "Pipelined", "Pipelined"]):
        if w.chance(0.5):
            load(w, scope="shared", moving=0)
        scope(w, w.randint(1, 3))


def on_some_threads(w):
    """Tile operations under a thread condition are shared among those threads."""
    with w.nested(f"if {w.choice(['tx < 32', 'tx >= 32', f'tx < {w.threads // 2}'])}:"):
        for _ in range(w.randint(1, 2)):
            w.choice([elementwise, copy, overwrite, reduce])(w)
        show(w, w.tiles[-1])


def branch(w):
    tests = [f"{w.choice(w.indices)} % 2 == {w.randrange(2)}", f"{w.scalar(0, 2)} > 0", condition(w, [])]
    if w.threads > 32 and w.chance(0.2):
        on_some_threads(w)
        return
    with w.nested(f"if {w.choice(tests)}:"):
        scope(w, w.randint(1, 2))
    if w.chance(0.4):
        with w.nested("else:"):
            scope(w, 1)


def per_thread(w):
    """Threads exchange values through shared memory or shuffles, some of them under a condition."""
    axes, dst = [("tx", w.threads)], w.allocate((w.threads,), w.choice(["float32", "int32"]), "shared")
    mine = value(w, axes).within(2**12).to(dst.dtype)
    if w.threads % 32 == 0 and w.chance(0.4):
        w.write(f"{(name := w.name('x'))} = {mine.text}")
        forms = "T.shfl_xor({}, 5)", "T.shfl_down({}, 2)", "T.shfl_up({}, 3)", "T.warp_reduce_sum({})"
        mine = Value(w.choice(forms).format(name), 32 * mine.bound, mine.dtype)
    elif w.chance(0.3):
        local = w.allocate((w.choice([2, 4, 8]),), dst.dtype, "local")
        with w.nested(f"for v in T.{w.choice(['serial', 'unroll', 'vectorized'])}({local.shape[0]}):"):
            mine = value(w, [*axes, ("v", local.shape[0])]).within(2**12).to(dst.dtype)
            w.write(f"{local}[v] = {mine.text}")
        mine = Value(f"{local}[0] - {local}[tx % {local.shape[0]}]", 2 * mine.bound, mine.dtype)
    w.write(f"{dst}[tx] = {mine.text}")
    w.wrote(dst, mine.bound, mine.dtype)
    if w.chance(0.6):
        test = w.choice(["True", f"tx < {w.randint(1, w.threads)}", "tx % 2 == 0", condition(w, axes)])
        with w.nested(f"if {test}:"):
            w.write(f"{dst}[tx] = {dst}[tx] + {dst}[(tx + {w.choice([1, 16, 33])}) % {w.threads}]")
        w.wrote(dst, 2 * dst.bound, dst.dtype)


def atomics(w):
    shape, dtype, op = w.shape(), w.choice(["float32", "int32"]), w.choice(["add", "add", "max", "min"])
    slots, (axes, loop) = w.choice([1, 3, shape[0]]), parallel(w, shape)
    if w.chance(0.5):
        dst = w.allocate((slots,), dtype, "shared", 8 * math.prod(shape))
        w.write(f"T.clear({dst})")
    else:
        dst = w.tensor("Out", dtype, (slots,))
    with loop:
        w.write(
            f"T.atomic_{op}({dst}[{w.choice(axes)[0]} % {slots}], {value(w, axes).within(8).to(dtype).text})"
        )
    if isinstance(dst, Tile):
        w.keep(dst)


def add_tile(w):
    """Every block adds a tile to the same output."""
    src = operand(w, w.shape(), lambda tile: tile.bound <= 64 and tile.dtype in WIDE_DTYPES[:2], "float32")
    out = w.tensor("Out", src.dtype, [max(extent - w.choice([0, 0, 1, 4]), 1) for extent in src.shape])
    box = ", ".join(f"0:{extent}" for extent in src.shape)
    w.write(f"T.atomic_add({out}[{box}], {src})")


def serial_walk(w):
    """Statements outside T.Parallel, which every thread runs, read and write single elements."""
    tile = operand(w, w.shape(), lambda tile: tile.bound <= 2**12)
    steps, total = min(tile.shape[0], 5), w.name("total")
    dst = w.allocate((steps,), "float32", bound=tile.bound * steps)
    w.write(f"{total} = T.alloc_var('float32', init=0)")
    with w.nested(f"for r in T.{w.choice(['serial', 'unroll'])}({steps}):"):
        rest = [w.choice([w.randrange(extent), f"r % {extent}"]) for extent in tile.shape[1:]]
        w.write(f"{total} += T.cast({tile.at(['r', *rest])}, 'float32')")
        w.write(f"{dst}[r] = {total}")
    w.keep(dst)


def other_width(w):
    """The bits of an integer tile, through a view of another dtype; or a tile of float4."""
    shape, dtype = w.shape(), w.choice(["int32", "int16", "uint8"])
    if shape[-1] % 2 == 0 and w.chance(0.5):
        src, narrow = operand(w, shape), w.allocate(shape, "float4_e2m1fn")
        w.write(f"T.copy({src}, {narrow})")
        dst = w.allocate(shape, "float32", bound=8)
        w.write(f"T.copy({narrow}, {dst})")
        w.keep(dst)
        return
    src, target = load(w, shape, dtype), w.choice(["uint8", "int16", "int32"])
    columns, rest = divmod(shape[-1] * dtypes.parse(dtype).bits, dtypes.parse(target).bits)
    if not rest:
        seen = Tile(w.name("view"), target, src.scope, (*shape[:-1], columns), src.storage)
        w.write(f"{seen} = T.view({src}, {seen.shape}, '{target}')")
        show(w, seen)


def leave_early(w):
    with w.nested(f"if {w.block} == {w.choice([1, w.scalar(0, 2)])}:"):
        w.write("T.thread_return()")


def reducer(w):
    shape, op = w.shape(), w.choice(["sum", "max", "min"])
    (axes, loop), name = parallel(w, shape), w.name("reducer")
    var, extent = w.choice(axes)
    dst = w.allocate((extent,), "float32", "fragment", 64 * math.prod(shape))
    w.allocations.append(f"        {name} = T.alloc_reducer({dst.shape}, 'float32', op='{op}')")
    w.write(f"T.reducer_init({name})")
    with loop:
        w.write(f"T.reducer_update({name}[{var}], {value(w, axes).within(64).to('float32').text})")
    w.write(f"T.finalize_reducer({name}, {dst})")
    w.keep(dst)


def edges(w):
    """Scalar operations on NaN, infinities, ties and the ends of every integer type."""
    extent, dtype = w.choice([256, 512, 100]), w.choice(EDGE_DTYPES)
    size, (_, loop) = extent * math.prod(w.grid), parallel(w, (extent,))

    def element(stem, dtype, contents):
        return f"{w.tensor(stem, dtype, (size,), contents)}[{w.block} * {extent} + i]"

    with loop:
        text = edge_value(w, dtype, lambda of: element("Edge", of, "edges"), w.randint(1, 3))
        w.write(f"{element('Out', dtype, 'small')} = {text}")


def edge_tiles(w):
    """The same values through converting copies, and through the reductions that have one right result."""
    shape, dtype = w.shape()[:2], w.choice(EDGE_DTYPES)
    tile = w.allocate(shape, dtype)
    w.write(f"T.copy({w.tensor('Edge', dtype, shape, 'edges')}, {tile})")
    for _ in range(w.randrange(3)):
        tile, src = w.allocate(shape, w.choice([*EDGE_DTYPES, "float32", "bfloat16"])), tile
        w.write(f"T.copy({src}, {tile})")
    if tile.dtype not in ("bool", "float8_e8m0fnu") and w.chance(0.6):
        axis, is_float = w.randrange(len(shape)), dtypes.parse(tile.dtype).is_float
        op = w.choice(["max", "min", "absmax"] + ["sum", "bitand"] * (not is_float))
        tile, src = w.allocate(shape[:axis] + shape[axis + 1 :] or (1,), tile.dtype), tile
        w.write(
            f"T.reduce_{op}({src}, {tile}, dim={axis}{', nan_propagate=True' * (is_float and w.chance(0.5))})"
        )
    show(w, tile)


def short_slices(w):
    """A tile between slices that end early, at run time or not, and may count from the end."""
    shape, dtype = w.shape(), w.dtype()

    def cut(size):
        ends = [size, w.randint(2, size + 1), w.scalar(0, size + 2), f"T.min({w.scalar(0, size)}, {size})"]
        return w.choice([f"0:{end}" for end in ends] + [f"-{size}:", f"-{size + 1}:-1"])

    def box():
        return ", ".join(cut(size) if size > 1 else "0" for size in shape)

    sizes = [size + 3 for size in shape]
    tile, source = w.allocate(shape, dtype, bound=INPUT_BOUND), w.tensor("In", dtype, sizes)
    if math.prod(shape) > 1:
        longest = ", ".join(f"0:{w.scalar(0, size + 2)}" if size > 1 else "0" for size in shape)
        w.write(f"T.copy({source}[{longest}], {tile})")
        w.write(f"T.copy({tile}, {w.tensor('Out', dtype, [math.prod(w.grid), *sizes])}[{w.block}, {box()}])")
        w.keep(tile)


def own_rows(w):
    """Tile operations on a row for each thread."""
    shape = w.threads, w.randint(2, 5)
    rows, out = (w.allocate(shape, "float32", "shared", 5 * INPUT_BOUND) for _ in range(2))
    other = f"(tx + {w.choice([1, 33, *w.indices])}) % {w.threads}"
    w.write(f"T.copy({w.tensor('In', 'float32', shape)}[{other}, :], {rows}[tx, :])")
    w.write(f"T.fill({out}[tx, :], tx % 3)")
    forms = ["T.copy({}, {}])", "T.cumsum({}, {}])", "T.atomic_max({1}], {0})", "T.reduce_sum({}, {}1])"]
    w.write(w.choice(forms).format(f"{rows}[tx, :]", f"{out}[{other}, :"))
    w.keep(out)


def tally(w):
    """Iterations that update the same elements."""
    src, bins = operand(w, w.shape(), lambda tile: tile.bound < 64, "int32"), w.choice([1, 3, 8])
    counts = w.allocate((bins,), "int32", bound=64 * math.prod(src.shape))
    w.write(f"T.clear({counts})")
    axes, loop = parallel(w, src.shape, may_stop_short=True)
    term = f"T.cast({src.at(names(axes))}, 'int32')"
    slot = f"{counts}[{w.choice(['0', f'i % {bins}', f'{term} % {bins}'])}]"
    with loop, w.nested(f"if {w.choice(['True', f'{term} > 0'])}:"):
        w.write(w.choice([f"{slot} += {term}", f"{slot} -= 1", f"{slot} = T.max({slot}, {term})"]))
    w.keep(counts)


WEIGHTS = {
    load: 2,
    elementwise: 7,
    copy: 3,
    overwrite: 2,
    reduce: 4,
    scan: 1,
    view: 1,
    gemm: 2,
    through_global: 0.5,
    per_thread: 1,
    thread_code: 1,
    atomics: 0.7,
    reducer: 0.5,
    edges: 1,
    edge_tiles: 1,
    add_tile: 0.5,
    serial_walk: 0.7,
    other_width: 0.7,
    leave_early: 0.2,
    short_slices: 1,
    own_rows: 0.5,
    tally: 0.7,
    **ORDERS,
}
NESTING = {repeat: 2, branch: 1.5, pipeline: 1.5}


def statements(w, count):
    for _ in range(count if w.steps < MOST_STEPS else 0):
        weights = WEIGHTS | NESTING if w.indent < 4 and w.steps < MOST_STEPS / 2 else WEIGHTS
        weights = {kind: weight for kind, weight in weights.items() if kind.__name__ not in w.left_out}
        w.choices(list(weights), list(weights.values()))[0](w)


def generate(seed, left_out=(), first=None):
    """`left_out` and `first` name kinds of statement: the keys of WEIGHTS and NESTING."""
    w = Writer(seed, wants_gemms=first in ("gemm", "pipeline"))
    w.left_out = (*left_out, "gemm", "pipeline") if w.is_long else left_out
    first = first or (w.is_tidy and w.chance(0.6) and "pipeline" not in left_out and "pipeline")
    if w.chance(0.05):
        w.write(f"T.annotate_min_blocks_per_sm({w.choice([1, 2])})")
    if len(w.grid) == 2 and w.chance(0.2):
        w.write(f"T.use_swizzle({w.choice([2, 3])})")
    if first:
        next(kind for kind in WEIGHTS | NESTING if kind.__name__ == first)(w)
    statements(w, w.randint(0, 2) if first else w.randint(1, 5))
    if not w.tiles:
        load(w)
    for tile in [tile for tile in w.tiles if not tile.storage.is_shown][-4:]:
        show(w, tile)
    return w.source()
