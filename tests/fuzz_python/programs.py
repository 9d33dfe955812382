"""Writes scalar programs that lean on Python itself: its names, objects, helpers, iterators and comparisons.

Each is valid Python once `T.serial` is `range` and `T.alloc_var` gives its first value. `x` and `y` are
plain names and `v` is a variable. A program uses one or two other kinds, or nearly all would be refused.
"""

import random
import re

SIZE = 8

HEAD = """\
import collections, dataclasses, functools, itertools, types

SCALE, TOTAL, SETTINGS, TABLE = 2, 0, {"shift": 1}, [3, 1, 4]

@dataclasses.dataclass(slots=True)
class Pair:
    left: int
    right: int

class Box:
    bias = 1

    def __init__(self, n):
        self.n = n

    def add(self, n):
        self.n = self.n + n
        return self.n

    def __call__(self, n):
        return n + self.bias

def scaled(n):
    return n * SCALE + SETTINGS["shift"]

def tally(n):
    global TOTAL
    TOTAL += n
    return TOTAL

def is_true(flag):
    return (flag is True) + 0

def running(a, count, first):
    total = first
    for k in T.serial(count):
        total += a[k]
        a[k] = total

def latest(a, count, first):
    for k in T.serial(count):
        term = a[k] + 1
        a[k] = first
        first = term

def twice(a, count):
    for k in T.serial(count):
        term = a[k] + 1
        a[k] = term
    for k in T.serial(count):
        term = a[k] * 2
        a[k] = term

def evens(count):
    for k in T.serial(count):
        yield 2 * k

def numbered(count):
    n = 0
    for _ in T.serial(count):
        n += 1
        yield n

@T.macro
def larger(p, q):
    p += 1
    return p if p > q else q

def program(a, option):
    a: T.Tensor((8,), "int32")
    with T.Kernel(1, threads=1):
        x, y, v = 1, a[0], T.alloc_var("int32", 2)
"""

# What a kind sets up, its values and its statements. V is a value, C a condition, N a trip count.
KINDS = {
    "list": ("held = [3]", ["held[0]", "held[-1]", "len(held)", "sum(held)"],
             ["held[0] = V", "held[0] += V", "held.append(V)", "held += [V]", "held.reverse()"]),
    "dict": ("held = {'p': 1}", ["held['p']", "held.get('q', 5)", "len(held)"],
             ["held['q'] = V", "held['p'] += V", "held.update(p=V)", "held.pop('q', 0)"]),
    "set": ("seen = {1}", ["len(seen)", "(1 if V in seen else 0)"], ["seen.add(2)", "seen.discard(1)"]),
    "deque": ("window = collections.deque([0, 1], 2)", ["window[0]"],
              ["window.append(V)", "window.rotate()"]),
    "object": ("box = Box(1)", ["box.n", "box.add(V)", "box(V)", "getattr(box, 'extra', 0)"],
               ["box.n = V", "box.n += V", "box.extra = V", "setattr(box, 'n', V)", "Box.bias += 1"]),
    "slots": ("pair = Pair(1, 2)", ["pair.left"], ["pair.left, pair.right = pair.right, V"]),
    "namespace": ("state = types.SimpleNamespace(last=None)", ["(0 if state.last is None else state.last)"],
                  ["state.last = V"]),
    "cells": ("cells, box = [T.alloc_var('int32', n) for n in (1, 2)], Box(T.alloc_var('int32', 3))",
              ["cells[0]", "cells[1]", "box.n", "(cells[0] if SCALE else box.n)",
               "larger(cells[0], V)"],
              ["cells[0] = cells[1]", "cells[1] += V", "cells[0], cells[1] = cells[1], cells[0]",
               "x = cells[0]", "box.n = V", "box.n += V", "y = box.n", "box.n, cells[0] = cells[0], box.n"]),
    "nonlocal": ("def bump(n):\n    nonlocal x\n    x = x + n\n    return x", ["bump(V)"], ["bump(1)"]),
    "closure": ("def peek():\n    return x + y\nlook = lambda: y",
                ["peek()", "look()", "(lambda k=x: k)()"], []),
    "global": ("", ["tally(V)", "TOTAL"], ["tally(1)", "TABLE.append(2)"]),
    "settings": ("", ["SCALE", "scaled(V)", "TABLE[1]", "option.n", "option(V)", "Box.bias"], []),
    "iterator": ("count, ring = itertools.count(), itertools.cycle((1, 2, 3))\nrest = iter(range(500))\n"
                 "squares = (n * n for n in range(500))",
                 ["next(count)", "next(ring)", "next(rest)", "next(squares)"], []),
    "walrus": ("", ["(x := V)", "(y := V)", "(v := V)"], []),
    "definition": ("def pick():\n    return 1", ["pick()"],
                   ["def pick():\n    return 2", "pick = functools.partial(int, 3)",
                    "from os import EX_OK as x"]),
    "helper": ("", ["larger(V, V)"], ["running(a, N, V)", "latest(a, N, V)", "twice(a, N)"]),
    "gathering": ("", ["sum(a[k] for k in T.serial(N))", "len([k for k in T.serial(N)])", "sum(evens(N))",
                       "len(list(T.serial(N)))", "sum([a[k] for k in (0, 1) for _ in T.serial(N)])",
                       "sum([x for x in (x, 1)])"], []),
    "identity": ("", ["(1 if (V < V) is True else 0)", "is_true(V < V)", "(1 if (V > 1) is not False else 0)",
                      "(1 if V is None else 2)", "(1 if V in {0, 2} else 0)", "(1 if V not in [V, 3] else 0)",
                      "(1 if V in range(-3, 9, 2) else 0)", "{0: 5, 1: 6}.get(V, 7)", "len({V, V})",
                      "(1 if (V, V) in {(1, 1)} else 0)", "(1 if 0 < V in (1, 2) else 0)", "max(V, V)"], []),
    "buffer": ("flag = T.alloc_local((1,), 'int32')\nflag[0] = V",
               ["(1 if flag else 0)", "(1 if flag == 0 else 0)", "(1 if flag != 1 else 0)",
                "(0 if not flag else 1)", "(1 if flag in (0, 1) else 0)", "flag[0]"], ["flag[0] = V"]),
    "handler": ("", [], ["try:\n    a[1] = 9 // V\nexcept ZeroDivisionError:\n    a[1] = 7",
                         "try:\n    a[2] = SETTINGS['missing']\nexcept KeyError:\n    a[2] = V"]),
    "match": ("", [], []),
    "finally": ("", [], []),
    "loops": ("", [], []),
}  # fmt: skip
_PATTERNS = [
    ("V", "0", "1 | 2", "_"),
    ("V", "1 if C", "3", "other"),
    ("V < V", "True", "False"),
    ("(V < V, V)", "(True, _)", "(_, 1)"),
    ("V", "int()", "_"),
]
_PLAIN_LOOPS = ["for I in range(N)", "for I in T.serial(N)", "for I in (1, 2)"]
_OTHER_LOOPS = [
    "for I, _ in enumerate(T.serial(N))",
    "for _, I in zip(T.serial(N), (5, 6, 7))",
    "for I in evens(N)",
    "for I in numbered(N)",
    "for I, _ in enumerate(evens(N))",
    "for I in (k + 1 for k in T.serial(N))",
    "for I in itertools.accumulate(T.serial(N))",
]


class Writer:
    def __init__(self, seed):
        self.rng, self.loops = random.Random(seed), 0
        first = list(KINDS)[seed % len(KINDS)]
        self.kinds = [first, *self.rng.sample(sorted(KINDS), self.rng.randrange(2))]
        if {"list", "dict"} <= set(self.kinds) or {"object", "cells"} <= set(self.kinds):
            self.kinds.pop()  # They use one name.
        self.values = [text for kind in self.kinds for text in KINDS[kind][1]]
        self.statements = [text for kind in self.kinds for text in KINDS[kind][2]]

    def fill(self, template, counters, depth):
        makers = {
            "V": lambda: self.value(counters, depth),
            "C": lambda: self.condition(counters, depth),
            "N": lambda: self.rng.choice(["3", "3", "1", "0", f"a[{self.rng.randrange(SIZE)}] % 3"]),
        }
        return re.sub(r"\b[VCN]\b", lambda mark: makers[mark[0]](), template)

    def value(self, counters, depth):
        pick, chance = self.rng.choice, self.rng.random()
        if self.values and chance < 0.25:
            return self.fill(pick(self.values), counters, 0)
        if depth == 0 or chance < 0.6:
            return pick(["x", "y", "v", pick("0123"), f"a[{self.rng.randrange(SIZE)}]", *counters])
        return self.fill(
            pick(["(V + V)", "(V - V)", f"a[V % {SIZE}]", "(V if C else V)"]), counters, depth - 1
        )

    def condition(self, counters, depth):
        forms = ["V < V", "V <= V < V", "not V % 2 or V > V", "V % 3 == 0 and V"]
        return self.fill(self.rng.choice(forms), counters, depth)

    def simple(self, counters, in_loop):
        pick = self.rng.choice
        store, name = f"a[{self.rng.randrange(SIZE)}]", pick("xyvv")
        forms = [f"{name} = V", f"{name} += V", f"{store}, v = v, V", f"{store} = V", f"{store} += V"]
        forms += [f"if C:\n    {pick(['break', 'continue'])}"] * in_loop
        forms += [pick(self.statements)] * 3 if self.statements else []
        return self.fill(pick(forms), counters, 1).splitlines()

    def compound(self, counters, depth, in_loop):
        pick = self.rng.choice

        def clause(head, counters=counters, in_loop=in_loop):
            return [f"{self.fill(head, counters, 0)}:", *self.block(counters, depth - 1, in_loop)]

        kind = pick(["if", "else", "for", "for", *self.kinds * 2])
        if kind == "match":
            subject, *patterns = pick(_PATTERNS)
            cases = [f"    {line}" for pattern in patterns for line in clause(f"case {pattern}")]
            return [self.fill(f"match {subject}:", counters, 0), *cases]
        if kind == "finally":
            return clause("try") + clause("finally", in_loop=False)
        if kind in ("if", "else"):
            return clause("if C") + (clause(pick(["else", "elif C"])) if kind == "else" else [])
        self.loops += 1
        counter, head = f"i{self.loops}", pick(_OTHER_LOOPS if kind == "loops" else _PLAIN_LOOPS)
        head = self.fill(head, counters, 0).replace("I", counter)
        return clause(head, [*counters, counter], True)

    def block(self, counters, depth, in_loop=False):
        lines = []
        for _ in range(self.rng.randint(1, 3)):
            nests = depth and self.rng.random() < 0.45
            lines += self.compound(counters, depth, in_loop) if nests else self.simple(counters, in_loop)
        return [f"    {line}" for line in lines]

    def program(self):
        values, self.values = self.values, []
        setup = [line for kind in self.kinds for line in self.fill(KINDS[kind][0], [], 0).splitlines()]
        self.values = values
        body = [*self.block([], 2), *self.block([], 1), self.fill("    a[7] += v + V", [], 0)]
        return HEAD + "".join(f"    {line}\n" for line in (*(f"    {line}" for line in setup), *body))


def generate(seed):
    return Writer(seed).program()
