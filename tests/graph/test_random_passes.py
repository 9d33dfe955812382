"""Passes in random orders keep the values and the effects of random modules, and take linear time."""

import cProfile
import pstats
import random

import numpy as np
import pytest
from graph_programs import function_of, random_arrays

from zellige import graph
from zellige.graph import R, analysis, nodes
from zellige.graph import transform as tr
from zellige.graph.dpl import is_op, wildcard

EFFECTS = []
graph.register_func("tests.note", lambda x: EFFECTS.append(x.numpy()), override=True)


def op(name, count=1):
    return is_op(f"relax.{name}")(*(wildcard() for _ in range(count)))


PATTERNS = [
    ("a.product", is_op("relax.tanh")(op("matmul", 2))),
    ("a.sum", op("add", 2) * wildcard() | op("add", 2)),
    ("a.split", op("split")),
    ("b.sin", op("sin")),
    ("b.fill", op("ones")),
    ("a.tanh", op("tanh")),
]
PASSES = [
    tr.AdjustMatmulOrder(), tr.CanonicalizeBindings(), tr.CombineParallelMatmul(), tr.ConvertToDataflow(),
    tr.DeadCodeElimination(), tr.EliminateCommonSubexpr(), tr.EliminateCommonSubexpr(True),
    tr.ExpandMatmulOfSum(), tr.FoldConstant(), tr.InlinePrivateFunctions(), tr.Normalize(),
    tr.RemoveUnusedOutputs(), tr.RemoveUnusedParameters(), tr.ReorderPermuteDimsAfterConcat(),
    tr.ReorderTakeAfterMatmul(), tr.ToNonDataflow(), tr.FuseOpsByPattern(PATTERNS, False, True),
    graph.Sequential([tr.FuseOpsByPattern(PATTERNS), tr.MergeCompositeFunctions()]),
    tr.ApplyPassToFunction(graph.Sequential([tr.RemoveUnusedOutputs(), tr.FuseOpsByPattern(PATTERNS)]), "f1"),
    *(tr.TopologicalSort(order, "from-inputs") for order in ("depth-first", "breadth-first")),
    *(tr.TopologicalSort(order, "from-outputs") for order in ("depth-first", "breadth-first")),
]  # fmt: skip


class Writer:
    """Every tensor is (rows, 4) or (4, 4), where the rows may go by several symbols."""

    def __init__(self, seed):
        self.rng, self.builder, self.helpers = random.Random(seed), graph.BlockBuilder(), []

    def constant(self, *shape):
        return R.const(np.random.default_rng(self.rng.randrange(3)).uniform(-1, 1, shape), "float32")

    def step(self, tall, square, flag, depth):
        rng, emit, pick = self.rng, self.builder.emit, self.rng.choice
        x, y, v, w = pick(tall[-3:]), pick(tall), pick(square[-3:]), pick(square)
        bias, activation = pick([None, (4,), (1,)]), pick([R.nn.relu, R.nn.silu, R.sin])

        order = pick([[0, 1], None])

        def branch(weight):
            return activation(x @ weight + self.constant(*bias) if bias else x @ weight)

        def cast():
            vague = emit(x) if rng.random() < 0.5 else self.builder.match_cast(x, R.Tensor(ndim=2))
            named = self.builder.match_cast(vague, R.Tensor((graph.Symbol("m"), 4), "float32"))
            return self.builder.match_cast(named * R.ones(named.ty.shape, "float32"), x.ty)

        def call():
            result = emit(pick(self.helpers)(x, y, v, flag))
            return result[pick([0, 0, 2])]

        steps = [
            (tall, lambda: pick([R.tanh, R.sin])(x)),
            (tall, lambda: R.tanh((x + y) * pick([x, self.constant(4) + self.constant(4)]))),
            (tall, lambda: x),
            (tall, lambda: emit((x, emit((y, v))))[1][0]),
            (tall, lambda: R.concat(tuple(emit(R.split(x, 2, 1)))[:: pick([1, -1])], 1)),
            (tall, lambda: R.tanh(x @ pick([v @ w, R.permute_dims(v @ w), v + w, R.permute_dims(v + w)]))),
            (tall, lambda: R.tanh(x @ (v + self.constant(pick([1, 4]), pick([1, 4]))))),
            (tall, lambda: R.tanh(x @ v @ self.constant(4, 1) @ self.constant(1, 4))),
            (tall, lambda: R.tanh(branch(v) * branch(w) + branch(self.constant(4, 4)))),
            (tall, lambda: R.tanh(x @ R.take(v, R.const([1, 1, -1, 0]), pick([0, 1, -1])))),
            (tall, cast),
            (square, lambda: R.tanh(v @ w)),
            (square, lambda: self.constant(4, 4)),
            (square, lambda: R.split(R.concat([R.permute_dims(v), R.permute_dims(w, order)]), 2)[1]),
            *[(tall, call)] * (2 * bool(self.helpers)),
        ]  # fmt: skip
        if depth < 2 and not self.builder.current_block_is_dataflow():
            steps += 2 * [
                (tall, lambda: nodes.If(flag, *(self.branch(tall, square, flag, depth) for _ in "ab")))
            ]
        pool, make = pick(steps)
        pool.append(emit(make()))

    def branch(self, tall, square, flag, depth):
        self.builder._begin_binding_block()
        rows, tall, square = tall[0].ty, list(tall), list(square)
        for _ in range(self.rng.randrange(3)):
            self.step(tall, square, flag, depth + 1)
        return nodes.SeqExpr([self.builder._end_block()], next(x for x in reversed(tall) if x.ty == rows))

    def function(self, name, length):
        rng, builder, rows = self.rng, self.builder, graph.Symbol("n")
        tall = [graph.Var(each, R.Tensor((rows, 4), "float32")) for each in "xy"]
        square, flag = [graph.Var("w", R.Tensor((4, 4), "float32"))], graph.Var("flag", R.Tensor((), "bool"))
        is_main = name == "main"
        with builder.function(name, [*tall, *square, flag], pure=not is_main, private=not is_main):
            for _ in range(rng.randrange(1, 4)):
                if rng.random() < 0.5:
                    with builder.dataflow():
                        inner = list(tall), list(square)
                        for _ in range(length):
                            self.step(*inner, flag, 0)
                            self.settle(inner[0])
                        tall += map(builder.emit_output, rng.choices(inner[0][-4:], k=2))
                for _ in range(rng.randrange(length)):
                    self.step(tall, square, flag, 0)
                    self.settle(tall)
                if is_main and rng.random() < 0.5:
                    builder.emit(R.call_packed("tests.note", rng.choice(tall)))
            return builder.emit_func_output((tall[-1], square[-1], rng.choice(tall)))

    def settle(self, tall):
        if tall[-1].ty != tall[0].ty:
            tall[-1] = self.builder.match_cast(tall[-1], tall[0].ty)

    def module(self):
        for name in ("f1", "f2"):
            self.helpers.append(self.function(name, 2))
        self.function("main", 5)
        return self.builder.get()


def outcome(run, module, flag):
    EFFECTS.clear()
    *arrays, _ = random_arrays(module["main"], n=3)
    return [*run(*arrays, np.array(flag)), *EFFECTS]


def check_passes(seed, builds=False):
    module = original = Writer(seed).module()
    rng, text = random.Random(seed), original.script()
    expected = [
        outcome(lambda *args: graph.evaluate(original, *args), original, flag) for flag in (True, False)
    ]
    for each in rng.sample(PASSES, 6):
        module = each(module)
        analysis.check_well_formed(module, checks_types=True)
    assert original.script() == text
    run = graph.build(module, "interpreter") if builds else lambda *args: graph.evaluate(module, *args)
    for flag, wanted in zip((True, False), expected, strict=True):
        for pair in zip(outcome(run, original, flag), wanted, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-3, atol=1e-3, strict=True)


@pytest.mark.parametrize("seed", range(24))
def test_passes_keep_values_and_effects(seed):
    check_passes(seed, builds=seed < 2)


def layers(count):
    def body(x, w):
        for _ in range(count):
            w = R.sin(w) + w
            joined = R.concat([R.permute_dims(w), R.permute_dims(w)], 1)
            x = R.tanh(x @ w) + R.tanh(x @ (w @ w)) * R.split(x @ joined, 2, 1)[0] + x @ w @ w
        return x

    return graph.IRModule({"main": function_of([("n", 4), (4, 4)], body)})


def calls_made(run, module):
    with cProfile.Profile() as profile:
        run(module)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("index", range(len(PASSES)))
def test_a_pass_does_work_in_proportion_to_the_graph(index):
    assert calls_made(PASSES[index], layers(24)) < 2.3 * calls_made(PASSES[index], layers(12))
