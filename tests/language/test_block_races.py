"""The simulator finds two blocks that meet at an element of a tensor, unless something orders them."""

import linecache
import re

import pytest
import torch
from language.harness import Out, assert_same, distinct, run

import zellige
import zellige.language as T
from zellige.cuda.sim import plan
from zellige.errors import DeadlockError, RaceError


@pytest.fixture(params=["together", "one by one"])
def simulate(request, monkeypatch):
    """Runs a program on zeros, with its blocks in one batch or in one each."""
    if request.param == "one by one":
        monkeypatch.setattr(plan, "_LANES_PER_BATCH", 1)

    def call(program):
        kernel = zellige.compile(program, target="simulator")
        tensors = [torch.zeros(p.shape, dtype=p.torch_dtype()) for p in kernel.params]
        kernel(*tensors)
        return tensors

    return call


def marks_in(error):
    """The comments that end the two lines of a report."""
    places = (re.search(r" at (.+?\.py):(\d+)", note) for note in error.notes)
    return {linecache.getline(__file__, int(place[2])).split("# ")[-1].strip() for place in places}


def reads_a_neighbour(a, out, block, step):
    a[block] = block  # one
    out[block] = a[(block + step) % 3]  # other


def overwrites_what_one_other_reads(a, out, block, step):
    out[block] = a[0]  # one
    if block == step:
        a[0] = 0  # other


def stores_at_a_loaded_place(a, out, block, step):
    out[T.cast(a[block], "int32") + step] = block  # one


def clears_a_total_for_the_others(a, out, block, step):
    if block == step:
        out[0] = 0  # one
    T.atomic_add(out[0], 1)  # other


def all_replace_what_they_read(a, out, block, step):
    old = a[0]  # one
    a[0] = 2 * old + step  # other


def reads_a_total_too_soon(a, out, block, step):
    T.atomic_add(a[0], 1)  # one
    if block == step:
        out[0] = a[0]  # other


@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize(
    "body",
    [
        reads_a_neighbour,
        all_replace_what_they_read,
        overwrites_what_one_other_reads,
        stores_at_a_loaded_place,
        clears_a_total_for_the_others,
        reads_a_total_too_soon,
    ],
)
def test_a_race_between_blocks_has_both_lines(simulate, body, step):
    @T.prim_func
    def program(a: T.Tensor((3,)), out: T.Tensor((3,))):
        with T.Kernel(3, threads=32) as block:
            T.macro(body)(a, out, block, step)

    with pytest.raises(RaceError, match="two blocks touch one element") as caught:
        simulate(program)
    assert marks_in(caught.value) == ({"one"} if body is stores_at_a_loaded_place else {"one", "other"})
    assert len({note.split(")")[0] for note in caught.value.notes}) == 2


def test_blocks_may_store_one_value_and_read_it_back(simulate):
    @T.prim_func
    def program(table: T.Tensor((64,)), out: T.Tensor((3, 64))):
        with T.Kernel(3, threads=32) as block:
            for i in T.Parallel(64):
                table[i] = i
            for i in T.Parallel(64):
                out[block, i] = table[63 - i]

    assert_same(simulate(program)[1], torch.arange(64).flip(0).expand(3, 64))


def test_a_grid_barrier_orders_only_what_came_before_it(simulate):
    @T.prim_func
    def program(a: T.Tensor((3,)), out: T.Tensor((3,))):
        with T.Kernel(3, threads=32) as block:
            for _ in T.serial(2):
                a[block] = block  # one
                T.sync_grid()
                out[block] = a[(block + 1) % 3]  # other

    with pytest.raises(RaceError) as caught:
        simulate(program)
    assert marks_in(caught.value) == {"one", "other"}


def last_block_sums(order):
    @T.prim_func
    def program(
        a: T.Tensor((5, 64)), count: T.Tensor(1, "int32"), parts: T.Tensor((5, 64)), out: T.Tensor(64)
    ):
        with T.Kernel(5, threads=64) as block:
            ticket, thread = T.alloc_shared(1, "int32"), T.get_thread_binding()
            parts[block, thread] = a[block, thread] * 2  # one
            if thread == 0:
                ticket[0] = T.atomic_add(count[0], 1, order, return_prev=True)
            if ticket[0] == 4:
                out[thread] = sum(parts[other, 63 - thread] for other in range(5))  # other
                count[0] = 0

    return program


def test_the_last_block_to_count_itself_sees_the_work_of_all(backend):
    a, count = distinct(5, 64), Out(torch.zeros(1, dtype=torch.int32))
    count, _, out = run(backend, last_block_sums("acq_rel"), a, count)
    assert_same(out, 2 * a.sum(0).flip(0))
    assert count == 0


def test_a_relaxed_count_orders_nothing_else(simulate):
    with pytest.raises(RaceError, match="a race on parts") as caught:
        simulate(last_block_sums("relaxed"))
    assert marks_in(caught.value) == {"one", "other"}


def test_the_last_to_take_from_a_queue_may_reset_it(simulate):
    @T.prim_func
    def program(count: T.Tensor(1, "int32"), out: T.Tensor(5)):
        with T.Kernel(5, threads=1):
            ticket = T.atomic_add(count[0], 1, return_prev=True)
            out[ticket] = 1
            if ticket == 4:
                count[0] = 0

    assert [tensor.tolist() for tensor in simulate(program)] == [[0], [1] * 5]


def relay(step, release="release", acquire="acquire", signals_early=False):
    """Each block adds to the running total of the block `step` away, as those of stream-K do."""

    @T.prim_func
    def program(flags: T.Tensor(4, "int32"), total: T.Tensor(64)):
        with T.Kernel(4, threads=64) as block:
            thread = T.get_thread_binding()
            if thread == 0 and 0 <= block + step < 4:
                seen = T.alloc_var("int32")
                while seen == 0:
                    seen = T.atomic_load(flags[block + step], acquire)
            if signals_early and thread == 0:
                T.atomic_store(flags[block], 1, release)
            total[thread] = total[thread] * 2 + block + 1
            if not signals_early and thread == 0:
                T.atomic_store(flags[block], 1, release)

    return program


@pytest.mark.parametrize("target", ["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("step", "expected"), [(-1, 26), (1, 49)])
def test_flags_order_blocks_either_way(target, step, expected):
    device = "cuda" if target == "cuda" else "cpu"
    total = torch.zeros(64, device=device)
    zellige.compile(relay(step), target=target)(torch.zeros(4, dtype=torch.int32, device=device), total)
    assert total.tolist() == [expected] * 64


def test_one_thread_signals_and_waits_for_all_its_block():
    source = zellige.compile(relay(-1), target="cuda:sm_90a").get_kernel_source()
    steps = re.findall(r"const volatile|__syncthreads|\*\(total \+ \w+\) =|atomicExch", source)
    assert [step[:6] for step in steps] == ["const ", "__sync", "*(tota", "__sync", "atomic"]


@pytest.mark.parametrize("fault", [{"release": "relaxed"}, {"acquire": "relaxed"}, {"signals_early": True}])
def test_a_flag_orders_only_what_it_releases(simulate, fault):
    with pytest.raises(RaceError, match="a race on total"):
        simulate(relay(-1, **fault))


def test_blocks_that_wait_for_each_other_are_a_deadlock():
    @T.prim_func
    def program(flags: T.Tensor(2, "int32")):
        with T.Kernel(2, threads=32) as block:
            seen = T.alloc_var("int32")
            while seen == 0:
                T.sync_threads()
                seen = T.atomic_load(flags[1 - block])
            T.atomic_store(flags[block], 1)

    with pytest.raises(DeadlockError, match="a loop that changes nothing"):
        zellige.compile(program, target="simulator")(torch.zeros(2, dtype=torch.int32))
