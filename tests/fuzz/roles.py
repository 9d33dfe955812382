"""Random programs with roles: a producer fills a ring of slots, which consumers sum or multiply."""

from contextlib import ExitStack, contextmanager

from fuzz import programs
from fuzz.writer import INPUT_BOUND, Loop, Writer

_NOT_IN_A_ROLE = ("per_thread", "thread_code", "own_rows", "leave_early", "branch")
"""The kinds of statement that count on all the block's threads."""


class _Ring:
    def __init__(self, w):
        self.w, self.stages, self.trips = w, w.randint(1, 3), w.randint(1, 5)
        self.multiplies = w.chance(0.4)
        counts = [w.choice([128, 128, 128, 256] if self.multiplies else [32, 64, 96, 128, 128])]
        counts += [w.choice([128, 128, 64]) for _ in range(w.randrange(2))]
        counts.insert(place := w.choice([0, len(counts)]), w.choice([128, 128, 128, 32, 64]))
        roles = [range(sum(counts[:n]), sum(counts[: n + 1])) for n in range(len(counts))]
        w.threads, self.producer = sum(counts), roles.pop(place)
        self.consumers, self.shares_loop, self.has_counter = roles, w.chance(0.35), w.chance(0.25)
        self.shape = (64 if self.multiplies else w.choice([1, 4, 16, 20, 64]), w.choice([32, 64, 128]))
        self.dtype = "float16" if self.multiplies else w.choice(["float16", "float32", "int32"])
        self.slots = w.allocate((self.stages, *self.shape), self.dtype, "shared")
        rows = self.trips * self.shape[0] - w.choice([0, 0, 3])
        self.source = w.tensor("In", self.dtype, (max(rows, 1), 2 * self.shape[1]))
        self.extent = w.scalar(0, self.trips) if w.chance(0.3) else self.trips
        self.fill = w.choice([self.by_tma, self.by_tma, self.by_one_thread, self.by_cp_async, self.by_all])
        self.is_elected = (w.chance(0.3) and self.fill != self.by_cp_async) or self.fill == self.by_one_thread
        self.is_released_by_one = w.chance(0.3)
        empties = len(roles) if self.is_released_by_one else sum(map(len, roles))
        w.write(f"full = T.alloc_barrier([{1 if self.is_elected else len(self.producer)}] * {self.stages})")
        w.write(f"empty = T.alloc_barrier([{empties}] * {self.stages})")
        w.write("count = T.alloc_var('int32', init=0)")
        step = "count" if self.has_counter else "step"
        self.stage, self.phase = f"{step} % {self.stages}", f"{step} // {self.stages} % 2"

    @contextmanager
    def role(self, threads):
        w = self.w
        if len(threads) == 128 and threads.start % 128 == 0 and w.chance(0.5):
            header = f"with T.ws({threads.start // 128}):"
        else:
            header = f"if tx >= {threads.start} and tx < {threads.stop}:"
        saved = w.left_out, w.tiles
        w.left_out, w.tiles = (*w.left_out, *_NOT_IN_A_ROLE), []
        with w.nested(header):
            yield
        w.left_out, w.tiles = saved

    def loop(self):
        return self.w.nested(f"for step in T.serial({self.extent}):", Loop("step", self.trips, False))

    def signal(self, name, threads, by_one):
        with self.w.nested(
            f"if tx == {self.w.choice([threads.start, threads[-1]])}:" if by_one else "if True:"
        ):
            self.w.write(f"T.barrier_arrive({name}[{self.stage}])")

    def other_work(self):
        """Statements of any kind, on tiles of their own."""
        w, tiles = self.w, self.w.tiles
        if w.chance(0.3):
            w.tiles = []
            programs.scope(w, 1)
            w.tiles = tiles

    def copy(self, name, columns=None, keywords=""):
        (rows, width), (first, last) = self.shape, columns or (0, self.shape[1])
        start = f"bx % 2 * {width}"
        far = f"{self.source}[step * {rows}:step * {rows} + {rows}, {start} + {first}:{start} + {last}]"
        self.w.write(f"T.{name}({far}, {self.slots}[{self.stage}, :, {first}:{last}]{keywords})")

    def by_tma(self):
        half = self.shape[1] // 2
        for columns in self.w.choice([[None], [(0, half), (half, 2 * half)]]):
            self.copy("tma_copy", columns, f", barrier=full[{self.stage}]")
        self.signal("full", self.producer, self.is_elected)

    def by_one_thread(self):
        w, size = self.w, self.shape[0] * self.shape[1] * (2 if self.dtype == "float16" else 4)
        arrive = f"T.mbarrier_arrive_expect_tx(full[{self.stage}], {size})"
        is_first = w.chance(0.5)
        with w.nested(f"if tx == {self.producer.start}:"):
            w.write(arrive if is_first else "pass")
            self.copy("tma_copy", keywords=f", barrier=full[{self.stage}]")
            w.write("pass" if is_first else w.choice([arrive, f"T.barrier_arrive(full[{self.stage}])"]))

    def by_cp_async(self):
        w, (rows, width), threads = self.w, self.shape, len(self.producer)
        run = w.choice([2, 4])
        with w.nested(f"for r in T.serial({-(-rows * width // (run * threads))}):"):
            w.write(f"at = (r * {threads} + tx - {self.producer.start}) * {run}")
            near = f"{self.slots}[{self.stage}, at // {width}, at % {width}]"
            far = f"{self.source}[step * {rows} + at // {width}, bx % 2 * {width} + at % {width}]"
            with w.nested(f"if at < {rows * width}:"):
                w.write(f"T.ptx_cp_async(T.access_ptr({near}, 'w'), T.access_ptr({far}, 'r'), {run})")
        if w.chance(0.6):
            w.write(f"T.cp_async_barrier_noinc(full[{self.stage}])")
            return
        w.write("T.ptx_commit_group()")
        w.write("T.ptx_wait_group(0)")
        self.signal("full", self.producer, False)

    def by_all(self):
        w = self.w
        self.copy(name := w.choice(["copy", "async_copy"]))
        w.write("T.ptx_wait_group(0)" if name == "async_copy" else "pass")
        if w.chance(0.4):
            with w.nested(f"for i, j in T.Parallel{self.shape}:"):
                w.write(f"{self.slots}[{self.stage}, i, j] *= -1")
        self.signal("full", self.producer, self.is_elected)

    def produce(self):
        is_alone = self.fill == self.by_one_thread and self.w.chance(0.5)
        with self.w.nested(f"if tx == {self.producer.start}:" if is_alone else "if True:"):
            self.w.write(f"T.barrier_wait(empty[{self.stage}], {self.phase} ^ 1)")
        self.fill()
        self.w.write("count += 1")

    def consume(self, threads, total, common):
        w, slot = self.w, f"{self.slots}[{self.stage}, :, :]"
        with w.nested(f"if tx < {threads.start + 32}:" if w.chance(0.15) else "if True:"):
            w.write(f"T.barrier_wait(full[{self.stage}], {self.phase})")
        if not self.multiplies:
            i, j = w.choice([("i", "j"), (f"{self.shape[0] - 1} - i", f"(j + 5) % {self.shape[1]}")])
            with w.nested(f"for i, j in T.Parallel{self.shape}:"):
                w.write(f"{total}[i, j] += {self.slots}[{self.stage}, {i}, {j}] * {common}[i, j]")
        elif w.chance(0.4):
            w.write(f"T.gemm({slot}, {common}, {total}, transpose_B=True)")
        else:
            w.write(f"T.wgmma_gemm({slot}, {common}, {total}, transpose_B=True)")
            is_followed = w.chance(0.5)
            w.write(f"T.wgmma_gemm({common}, {common}, {total}, transpose_B=True)" if is_followed else "pass")
            w.write(f"T.wait_wgmma({int(is_followed)})")
        self.signal("empty", threads, self.is_released_by_one)
        w.write("T.wait_wgmma(0)")
        self.other_work()
        w.write("count += 1")

    def write(self):
        w, bound = self.w, 2 * self.trips * self.shape[1] * INPUT_BOUND**2
        self.other_work()
        common = programs.load(w, self.shape, self.dtype, "shared")
        shape, scope = ((64, 64), "fragment") if self.multiplies else (self.shape, None)
        totals = [w.allocate(shape, "float32", scope, bound) for _ in self.consumers]
        for threads, total in zip(self.consumers, totals, strict=True):
            with self.role(threads) if w.chance(0.6) else ExitStack():
                w.write(f"T.clear({total})")
        steps = [(self.producer, self.produce)]
        for threads, total in zip(self.consumers, totals, strict=True):
            steps.append((threads, lambda threads=threads, total=total: self.consume(threads, total, common)))
        w.shuffle(steps)
        if w.threads == 384 and len(self.producer) == 128 and w.chance(0.5):
            for threads, _ in steps:
                with self.role(threads):
                    w.write("T.dec_max_nreg(72)" if threads is self.producer else "T.inc_max_nreg(216)")
        with self.loop() if self.shares_loop else ExitStack():
            for threads, step in steps:
                with self.role(threads), ExitStack() if self.shares_loop else self.loop():
                    step()
        for threads, total in zip(self.consumers, totals, strict=True):
            with self.role(threads) if w.chance(0.6) else ExitStack():
                programs.show(w, total)
                self.other_work()


def generate(seed):
    w = Writer(seed)
    w.sizes, w.left_out = [w.choice([8, 16, 24, 32, 64]) for _ in range(3)], ("leave_early",)
    w.is_long, w.is_tidy = False, True
    _Ring(w).write()
    return w.source()
