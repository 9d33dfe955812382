"""Random programs whose threads branch, loop and jump apart, before and after `converge`."""

import random
from dataclasses import replace

import numpy as np
import pytest

from zellige.cpu import CpuBackend
from zellige.dtypes import int32
from zellige.interpreter import InterpreterBackend
from zellige.ir import Call, For, If, Jump, Kernel, Let, Parallel, Store, Var, While, arith, build, walk
from zellige.ir.build import cast, compare, const, load, op
from zellige.passes.lockstep import converge
from zellige.passes.simplify import inline_integer_lets, nest_early_jumps
from zellige.passes.uniformity import Uniformity
from zellige.runtime.backend import Caveats, Options, kernel_arguments

THREADS = 24
block, thread = arith.counter("block", 1), arith.counter("thread", THREADS)
memory = build.buffer("memory", int32, (2, THREADS), "global")


def assign(element, value):
    return Store(element.buffer, element.indices, value)


class Generator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.cells = [load(build.buffer(name, int32, (1,), "local"), 0) for name in "ab"]

    def kernel(self):
        start = [assign(cell, const(n, int32)) for n, cell in enumerate(self.cells)]
        finish = assign(load(memory, 1, thread), op("add", *self.cells))
        return Kernel(
            "random", (block,), (arith.ONE,), thread, THREADS, (*start, *self.block(3, [], False), finish)
        )

    def element(self):
        shifted = arith.floormod(arith.add(thread, self.rng.choice([0, 0, 1, 7])), THREADS)
        return load(memory, self.rng.randrange(2), shifted)

    def value(self, names):
        uniform = [load(memory, 0, 3), const(5, int32)]
        a, b = self.rng.choices(
            [*self.cells, *names, *names, cast(thread, int32), self.element(), *uniform], k=2
        )
        return op("add", op("mul", a, const(3, int32)), b)

    def small(self, names, limit):
        return op("floormod", self.value(names), const(limit, int32))

    def condition(self, names):
        return compare("ne", self.small(names, self.rng.choice([2, 3, 7])), const(0, int32))

    def block(self, depth, outer_names, in_loop):
        names, stmts = list(outer_names), []
        for _ in range(self.rng.randint(1, 4)):
            stmts += self.statements(depth, names, in_loop)
        return tuple(stmts)

    def statements(self, depth, names, in_loop):
        rng = self.rng
        simple = ["let", "cell", "store", "store", "barrier", "vote", "parallel", "jump"]
        match rng.choice(simple + ["if", "if", "for", "for", "while"] * (depth > 0)):
            case "let":
                value = self.value(names)
                names.append(Var("x", int32))
                return [Let(names[-1], value)]
            case "cell":
                return [assign(rng.choice(self.cells), self.value(names))]
            case "store":
                return [assign(self.element(), self.value(names))]
            case "barrier":
                return [Call("barrier")]
            case "vote":
                found = Var("found", build.TRUE.dtype)
                vote = Call("block_any", (build.not_(self.condition(names)),), results=(found,))
                names.append(cast(found, int32))
                return [vote]
            case "parallel":
                i = arith.counter("i", 5)
                return [Parallel((i,), (arith.lift(5),), (assign(load(memory, 0, i), load(memory, 1, i)),))]
            case "jump":
                kind = rng.choice(["break", "continue", "exit"] if in_loop else ["exit"])
                return [If(build.not_(self.condition(names)), (Jump(kind),))]
            case "if":
                arms = [self.block(depth - 1, names, in_loop) for _ in range(rng.randint(1, 2))]
                return [If(self.condition(names), *arms)]
            case "for":
                k = arith.counter("k", 4)
                extent = rng.choice([arith.lift(3), cast(self.small(names, 4), k.dtype)])
                return [For(k, extent, self.block(depth - 1, [*names, cast(k, int32)], True))]
        fuel = load(build.buffer("fuel", int32, (1,), "local"), 0)
        body = assign(fuel, op("sub", fuel, const(1, int32))), *self.block(depth - 1, names, True)
        return [assign(fuel, self.small(names, 4)), While(compare("lt", const(0, int32), fuel), body)]


def run(kernel, backend=None):
    backend = backend or InterpreterBackend()
    data = np.random.default_rng(0).integers(0, 1000, (2, THREADS)).astype(np.int32)
    launch = backend.load(kernel, backend.compile(kernel, Options(), Caveats()), 0)
    launch(0, 1, 1, 1, *(data.ctypes.data for _ in kernel_arguments(kernel)))
    return data.tolist()


def needs_all(stmt):
    return isinstance(stmt, Parallel | Call)


def assert_collectives_are_under_uniform_control(stmts, uniformity):
    for stmt in stmts:
        for inner in walk.blocks_of(stmt) if not isinstance(stmt, Parallel) else ():
            if any(map(needs_all, walk.statements(inner))):
                assert not uniformity.diverges(stmt), stmt
            assert_collectives_are_under_uniform_control(inner, uniformity)


@pytest.mark.parametrize("first_seed", [0, 50])
def test_converging_keeps_the_meaning_and_leaves_no_collective_under_divergence(first_seed):
    for seed in range(first_seed, first_seed + 50):
        kernel = Generator(seed).kernel()
        converged = converge(kernel, needs_all)
        assert_collectives_are_under_uniform_control(converged.body, Uniformity(converged))
        assert run(converged) == run(kernel), seed


def test_simplifying_keeps_the_meaning():
    for seed in range(60):
        kernel = Generator(seed).kernel()
        assert run(replace(kernel, body=nest_early_jumps(inline_integer_lets(kernel.body), "exit"))) == run(
            kernel
        ), seed


@pytest.mark.parametrize("seed", range(20))
def test_loops_over_threads_keep_the_meaning(seed):
    kernel = Generator(seed).kernel()
    assert run(kernel, CpuBackend()) == run(kernel)


def test_a_variable_varies_once_any_thread_may_write_it_differently():
    same, split = (load(build.buffer(name, int32, (1,), "local"), 0) for name in ("same", "split"))
    one, k = const(1, int32), arith.counter("k", 9)
    loop = For(k, arith.lift(9), (If(compare("eq", k, thread), (Jump("break"),)), assign(split, one)))
    uniformity = Uniformity(Kernel("k", (block,), (arith.ONE,), thread, THREADS, (assign(same, one), loop)))
    assert uniformity.diverges(loop) and uniformity.varies(split)
    assert (
        not uniformity.varies(same) and not uniformity.varies(k) and not uniformity.varies(load(memory, 0, k))
    )
