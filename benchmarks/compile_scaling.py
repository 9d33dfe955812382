"""How compile time and memory grow when a kernel is ten times as long, or unrolled ten times as far.

Prints processor seconds and peak memory at the usual size and at ten times it. It needs no GPU.
"""

import argparse
import multiprocessing
import resource
import time

import zellige
import zellige.language as T
from zellige.bench.clocks import once
from zellige.errors import ResourceError

Tile = T.Tensor((64, 64), "float32")
Halves = T.Tensor((64, 64), "float16")


def elementwise_loops(count):
    @T.prim_func
    def program(x: Tile, out: Tile):
        with T.Kernel(1):
            tile = T.alloc_fragment((64, 64), "float32")
            T.copy(x, tile)
            for step in list(range(count)):
                result = T.alloc_fragment((64, 64), "float32")
                for i, j in T.Parallel(64, 64):
                    result[i, j] = tile[i, j] * x[i, j] + step
                tile = result
            T.copy(tile, out)

    return program


def reductions(count):
    @T.prim_func
    def program(x: Tile, out: Tile):
        with T.Kernel(1):
            tile, top = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
            T.copy(x, tile)
            for step in list(range(count // 2)):
                T.reduce_max(tile, top, dim=1)
                for i, j in T.Parallel(64, 64):
                    tile[i, j] -= top[i] * step
            T.copy(tile, out)

    return program


def gemms(count):
    @T.prim_func
    def program(x: Halves, out: Tile):
        with T.Kernel(1):
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in list(range(count // 2)):
                T.copy(x[step % 8 * 8, 0], a)
                T.gemm(a, a, total)
            T.copy(total, out)

    return program


def thread_statements(count):
    @T.prim_func
    def program(x: Tile, out: T.Tensor((64, 8192), "float32")):
        with T.Kernel(1, threads=64):
            tx, staged = T.get_thread_binding(), T.alloc_shared((2 * count, 64), "float32")
            for step in list(range(2 * count)):
                staged[step, tx] = x[step % 64, tx] * step
                out[tx, step] = staged[step, tx]

    return program


def one_long_expression(count):
    @T.prim_func
    def program(x: Tile, out: Tile):
        with T.Kernel(1):
            for i, j in T.Parallel(64, 64):
                out[i, j] = sum(x[i, (j + step) % 64] * step for step in list(range(count)))

    return program


def unrolled_loop(count):
    @T.prim_func
    def program(x: T.Tensor((64, 65536), "float32"), out: Tile):
        with T.Kernel(1, threads=64):
            tx, total = T.get_thread_binding(), T.alloc_var("float32")
            for step in T.unroll(4 * count):
                total = total * 0.5 + x[tx, step]
            out[0, tx] = total

    return program


def measure(make, count, target):
    """Processor seconds for one compilation, the process's peak megabytes, and any refusal."""
    zellige.disable_cache()
    zellige.compile(gemms(2), target=target)

    def refusal():
        try:
            zellige.compile(make(count), target=target)
        except ResourceError as error:
            return error.message
        return ""

    outcome, seconds = once(refusal, time.process_time)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, outcome


def in_a_new_process(*arguments):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(measure, arguments)


KINDS = [elementwise_loops, reductions, gemms, thread_statements, one_long_expression, unrolled_loop]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10, help="the statements of a usual kernel")
    parser.add_argument("--factor", type=int, default=10)
    parser.add_argument("--targets", nargs="*", default=["cuda:sm_90a", "cpu"])
    parser.add_argument("--kinds", nargs="*", default=[make.__name__ for make in KINDS])
    options = parser.parse_args()
    for target in options.targets:
        for make in (make for make in KINDS if make.__name__ in options.kinds):
            usual, usual_peak, _ = in_a_new_process(make, options.count, target)
            long, long_peak, refusal = in_a_new_process(make, options.count * options.factor, target)
            print(
                f"{target:12} {make.__name__:20} {usual:6.2f} s {long:6.2f} s {long / usual:5.1f}x "
                f"{usual_peak:5.0f} MB {long_peak:5.0f} MB {refusal}",
                flush=True,
            )
