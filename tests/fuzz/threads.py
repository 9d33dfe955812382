"""Random code that every thread runs, with branches and loops that differ between threads."""

import math

_MODULUS = 17


class ThreadCode:
    """Threads in lockstep share two arrays and a tensor. No statement writes one element twice."""

    def __init__(self, w):
        self.w, self.count = w, w.threads
        self.tiles = [w.allocate((self.count,), "int32", "shared", _MODULUS) for _ in range(2)]
        out = w.tensor("Out", "int32", (math.prod(w.grid), self.count))
        self.places = [*(f"{tile}[{{}}]" for tile in self.tiles * 2), f"{out}[{w.block}, {{}}]"]
        self.cells, self.counters = [w.name("cell") for _ in range(2)], []

    def write(self):
        w = self.w
        for number, cell in enumerate(self.cells):
            w.write(f"{cell} = T.alloc_var('int32', init=tx * {number + 1} % 7)")
        for tile in self.tiles:
            w.write(w.choice([f"T.fill({tile}, 2)", f"{tile}[tx] = tx % 5"]))
        self.block(w.randint(2, 5), 0)
        w.write(f"{self.places[-1].format('tx')} += {self.cells[0]} + 3 * {self.cells[1]}")
        for tile in self.tiles:
            w.keep(tile)

    def permuted(self):
        shift = self.w.choice([1, 32, 33, *self.w.indices])
        forms = "tx", "tx", f"{self.count - 1} - tx", f"(tx + {shift}) % {self.count}"
        return self.w.choice(forms)

    def term(self):
        w = self.w
        anywhere = [self.permuted(), self.permuted(), "tx // 2", 0, f"{w.choice(self.cells)} % {self.count}"]
        loaded = w.choice(self.places).format(w.choice(anywhere))
        return w.choice([loaded, loaded, *self.cells, w.choice(["tx", *self.counters, *w.indices])])

    def value(self):
        return f"({self.term()} + {self.w.randint(1, 3)} * {self.term()}) % {_MODULUS}"

    def condition(self):
        w = self.w
        forms = [
            f"tx < {w.randint(1, self.count)}",
            "tx % 2 == 0",
            "tx // 32 == 1",
            f"{self.term()} % 3 == 0",
        ]
        return w.choice([*forms, f"{w.choice(w.indices)} % 2 == 0"])

    def block(self, count, depth):
        for _ in range(count):
            self.w.choice([self.simple] * 3 + [self.branch, self.loop] * (depth < 2))(depth)

    def simple(self, depth):
        w, kind = self.w, self.w.randrange(8)
        if kind < 3:
            w.write(f"{w.choice(self.cells)} = {self.value()}")
        elif kind < 6:
            w.write(f"{w.choice(self.places).format(self.permuted())} = {self.value()}")
        elif kind == 6:
            w.write(f"T.atomic_max({w.choice(self.places).format('tx // 4')}, {self.value()})")
        else:
            with w.nested(f"if tx == {w.randrange(self.count)}:"):
                w.write(f"{w.choice(self.places).format(w.randrange(self.count))} = {self.value()}")

    def branch(self, depth):
        w = self.w
        with w.nested(f"if {self.condition()}:"):
            self.block(w.randint(1, 2), depth + 1)
            if self.counters and w.chance(0.5):
                w.write(w.choice(["break", "continue"]))
        if w.chance(0.4):
            with w.nested("else:"):
                self.block(1, depth + 1)

    def loop(self, depth):
        w, counter = self.w, self.w.name("step")
        trips = w.choice([2, 3, "tx % 3", f"{self.term()} % 4", f"{w.block} % 3"])
        self.counters.append(counter)
        if w.chance(0.3):
            w.write(f"{counter} = T.alloc_var('int32', init=0)")
            with w.nested(f"while {counter} < {trips}:"):
                w.write(f"{counter} += 1")
                self.block(w.randint(1, 3), depth + 1)
        else:
            with w.nested(f"for {counter} in T.serial({trips}):"):
                self.block(w.randint(1, 3), depth + 1)
        self.counters.pop()


def thread_code(w):
    ThreadCode(w).write()
