"""Programs that specialise their own warps, and order them with mbarriers."""

import pytest
import torch
from language.harness import assert_same, distinct, refused, run

import zellige
import zellige.language as T
from zellige.errors import ExecutionError, UnsupportedError
from zellige.ir import While, walk
from zellige.passes.legalise import legalise


def ring_product(steps, shape):
    """A producer fills a ring of two slots, and a consumer multiplies what it finds there."""

    @T.prim_func
    def program(
        a: T.Tensor((64, 32 * steps), "float16"), b: T.Tensor((32, 32), "float16"), out: T.Tensor((64, 32))
    ):
        with T.Kernel(1, threads=256):
            slots, right = T.alloc_shared((2, 64, 32), "float16"), T.alloc_shared((32, 32), "float16")
            total = T.alloc_fragment((64, 32), "float32")
            full, empty = T.alloc_barrier([1, 1]), T.alloc_barrier([128, 128])

            @T.macro
            def produce(step):
                T.barrier_wait(empty[step % 2], (step // 2 & 1) ^ 1)
                if T.shuffle_elect(128):
                    T.tma_copy(a[0, 32 * step], slots[step % 2, :, :], barrier=full[step % 2])
                    T.mbarrier_arrive_expect_tx(full[step % 2], 64 * 32 * 2)

            @T.macro
            def consume(step):
                T.mbarrier_wait_parity(full[step % 2], step // 2 % 2)
                T.wgmma_gemm(slots[step % 2, :, :], right, total)
                T.wait_wgmma(0)
                T.barrier_arrive(empty[step % 2])

            T.copy(b, right)
            with T.ws(0):
                T.clear(total)
            if shape == "own loops":
                if T.get_thread_binding() < 128:
                    for step in range(steps):
                        consume(step)
                else:
                    T.set_max_nreg(24, 0)
                    for step in range(steps):
                        produce(step)
            else:
                for step in range(steps):
                    for group, work in [(1, produce), (0, consume)][:: 1 if shape == "in order" else -1]:
                        with T.ws(group):
                            work(step)
            with T.ws(0):
                T.copy(total, out)

    return program


@pytest.mark.parametrize(
    ("shape", "steps"),
    [("in order", 5), ("consumer first", 5), ("own loops", 5), ("own loops", T.dynamic("steps"))],
    ids=["in order", "consumer first", "own loops", "dynamic"],
)
def test_a_producer_and_a_consumer_share_a_ring(backend, shape, steps):
    program = ring_product(steps, shape)
    takes_turns = any(isinstance(stmt, While) for stmt in walk.statements(legalise(program.func, ()).body))
    assert takes_turns == (shape != "in order")
    a, b = distinct(64, 160, dtype=torch.float16), distinct(32, 32, dtype=torch.float16)
    assert_same(run(backend, program, a, b), a.float().view(64, 5, 32).sum(1) @ b.float())


def test_a_tensor_is_read_after_the_wait_for_the_role_that_writes_it(backend):
    @T.prim_func
    def program(note: T.Tensor(1), out: T.Tensor(256)):
        with T.Kernel(1, threads=256):
            thread, written = T.get_thread_binding(), T.alloc_barrier(128)
            with T.ws(1):
                T.mbarrier_wait_parity(written, 0)
            with T.ws(0):
                if thread == 0:
                    note[0] = 7
                T.mbarrier_arrive(written)
                T.mbarrier_wait_parity(written, 0)
            value = note[0]
            out[thread] = value

    assert_same(run(backend, program, torch.zeros(1)), torch.full((256,), 7.0))


def test_roles_keep_their_threads_own_values_across_waits(backend):
    @T.prim_func
    def program(a: T.Tensor(64, "int32"), rounds: T.int32, out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            thread, ball = T.get_thread_binding(), T.alloc_shared(32, "int32")
            served, returned = T.alloc_barrier(32), T.alloc_barrier(32)
            total = T.alloc_var("int32")
            if thread < 32:
                mine = T.shfl_xor(a[thread], 1)
                for turn in range(100):
                    if turn == rounds:
                        break
                    T.barrier_wait(served, turn % 2)
                    total += ball[31 - thread]
                    T.sync_threads(1, 32)
                    ball[thread] = mine
                    T.barrier_arrive(returned)
            else:
                for turn in range(rounds):
                    ball[thread - 32] = a[thread] * turn
                    T.barrier_arrive(served)
                    T.barrier_wait(returned, turn % 2)
                    if turn % 2 == 1:
                        continue
                    total += ball[thread - 32]
            out[thread] = total

    a = distinct(64, dtype=torch.int32)
    expected = torch.cat((a[32:].flip(0) * 10, a[:32].view(16, 2).flip(1).flatten() * 3))
    assert_same(run(backend, program, a, 5), expected)


@pytest.mark.parametrize("target", ["interpreter", "cpu"])
def test_a_wait_that_nothing_ends_is_an_error(target):
    @T.prim_func
    def program(out: T.Tensor(1)):
        with T.Kernel(1, threads=256):
            never = T.alloc_barrier(256)
            with T.ws(0):
                T.barrier_wait(never, 0)
                out[0] = 1
            with T.ws(1):
                T.barrier_arrive(never)

    with pytest.raises(ExecutionError, match="waiting at an mbarrier"):
        zellige.compile(program, target=target)(torch.zeros(1))


def test_arrivals_that_depend_on_a_threads_own_data_need_real_mbarriers(backend):
    @T.prim_func
    def program(a: T.Tensor(128), out: T.Tensor(128)):
        with T.Kernel(1):
            thread, ready, found = T.get_thread_binding(), T.alloc_barrier(1), T.alloc_shared(1, "float32")
            if a[thread] > 0:  # here
                found[0] = a[thread]
                T.barrier_arrive(ready)
            T.barrier_wait(ready, 0)
            out[thread] = found[0]

    a = torch.zeros(128).index_fill(0, torch.tensor(77), 5)
    if backend.name in ("simulator", "cuda"):
        assert_same(run(backend, program, a), [5] * 128)
    else:
        with refused(UnsupportedError, "may differ between the threads"):
            run(backend, program, a)


def test_roles_steer_by_counters_of_their_own(backend):
    """Both roles step the one `step`, which stands for a variable of each thread."""

    @T.prim_func
    def program(a: T.Tensor((6, 64), "int32"), wanted: T.Tensor(6, "int32"), out: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=256):
            slots, total = T.alloc_shared((2, 64), "int32"), T.alloc_fragment(64, "int32")
            full, empty = T.alloc_barrier([128] * 2), T.alloc_barrier([128] * 2)
            step = T.alloc_var("int32", 0)
            if T.get_thread_binding() < 128:
                T.clear(total)
                for row in range(6):
                    if wanted[row] != 0:
                        T.barrier_wait(full[step % 2], step // 2 % 2)
                        for i in T.Parallel(64):
                            total[i] += slots[step % 2, i] * (step + 1)
                        T.barrier_arrive(empty[step % 2])
                        step += 1
                T.copy(total, out)
            else:
                for row in range(6):
                    if wanted[row] != 0:
                        T.barrier_wait(empty[step % 2], (step // 2 % 2) ^ 1)
                        T.tma_copy(a[row, :], slots[step % 2, :], barrier=full[step % 2])
                        T.barrier_arrive(full[step % 2])
                        step += 1

    a, wanted = distinct(6, 64, dtype=torch.int32), torch.tensor([1, 1, 0, 1, 1, 1], dtype=torch.int32)
    assert_same(run(backend, program, a, wanted), (a * (wanted * wanted.cumsum(0))[:, None]).sum(0))


def test_a_variable_that_one_role_changes_keeps_its_value_on_the_others(backend):
    @T.prim_func
    def program(out: T.Tensor((2, 256), "int32")):
        with T.Kernel(1, threads=256):
            thread, seen_later, own = T.get_thread_binding(), T.alloc_var("int32", 1), T.alloc_var("int32", 5)
            with T.ws(0):
                seen_later += 1
                own += 2
                out[0, thread] = own
            with T.ws(1):
                own += thread
                out[0, thread] = own
            out[1, thread] = seen_later

    assert_same(run(backend, program), [[7] * 128 + list(range(133, 261)), [2] * 128 + [1] * 128])


def test_roles_take_turns_at_named_barriers(backend):
    @T.prim_func
    def program(out: T.Tensor(128, "int32")):
        with T.Kernel(1, threads=256):
            lane, digits = T.get_thread_binding() % 128, T.alloc_shared(128, "int32")
            with T.ws(0):
                for _ in range(3):
                    T.sync_threads(1, 256)
                    digits[127 - lane] = digits[127 - lane] * 10 + 1
                    T.named_barrier_arrive(2, 256)
            with T.ws(1):
                digits[lane] = lane
                for _ in range(3):
                    T.named_barrier_arrive(1, 256)
                    T.sync_threads(2, 256)
                    digits[lane] = digits[lane] * 10 + 2
                out[lane] = digits[lane]

    assert_same(run(backend, program), torch.arange(128) * 10**6 + 121212)


def test_the_test_for_a_deadlock_leaves_wgmmas_free_to_overlap():
    report = zellige.compile(ring_product(5, "own loops")).explain(target="cuda:sm_90a")
    assert "uses wgmma" in report
    assert "serialized" not in report


def test_each_warp_may_have_an_mbarrier_and_a_copy_of_its_own(backend):
    @T.prim_func
    def program(a: T.Tensor((3, 32)), out: T.Tensor((96,))):
        with T.Kernel(1, threads=96):
            warp, lane = T.get_warp_idx(), T.get_lane_idx()
            rows, landed = T.alloc_shared((3, 32), "float32"), T.alloc_barrier([32] * 3)
            T.tma_copy(a[warp, :], rows[warp, :], barrier=landed[warp], leader_scope_threads=32)
            T.mbarrier_arrive(landed[warp])
            T.mbarrier_wait_parity(landed[2 - warp], 0)
            out[warp * 32 + lane] = rows[2 - warp, lane]

    assert_same(run(backend, program, distinct(3, 32)), distinct(3, 32).flip(0).flatten())


@pytest.mark.filterwarnings("ignore:.*take turns")
def test_one_thread_of_a_role_waits_for_an_earlier_block(backend):
    @T.prim_func
    def program(flag: T.Tensor((1,), "int32"), out: T.Tensor((2, 64))):
        with T.Kernel(2, threads=256) as block:
            tile, full = T.alloc_shared(64, "float32"), T.alloc_barrier(128)
            with T.ws(0):
                T.fill(tile, block + 1)
                T.barrier_arrive(full)
            with T.ws(1):
                T.barrier_wait(full, 0)
                if T.get_thread_binding() == 130:
                    while T.atomic_load(flag[0]) != block:
                        pass
                for i in T.Parallel(64):
                    out[block, i] = tile[i] + (out[0, 63 - i] if block else 0)
                if T.get_thread_binding() == 128:
                    T.atomic_store(flag[0], block + 1)

    out = backend.compile(program, out_idx=-1)(torch.zeros(1, dtype=torch.int32, device=backend.device))
    assert out.tolist() == [[1] * 64, [3] * 64]


@pytest.mark.parametrize(("jump", "expected"), [("break", 2), ("continue", 4)])
@pytest.mark.filterwarnings("ignore:.*take turns")
def test_a_roles_own_jump_skips_its_tile_work(backend, jump, expected):
    @T.prim_func
    def program(stops: T.Tensor((256,), "int32"), out: T.Tensor((64,))):
        with T.Kernel(1, threads=256):
            tile, full = T.alloc_shared(64, "float32"), T.alloc_barrier(128)
            with T.ws(0):
                T.clear(tile)
                T.barrier_arrive(full)
            with T.ws(1):
                T.barrier_wait(full, 0)
                for step in T.serial(5):
                    if stops[T.get_thread_binding()] == step:
                        if jump == "break":
                            break
                        continue
                    for i in T.Parallel(64):
                        tile[i] += 1
                T.copy(tile, out)

    stops = torch.full((256,), 2, dtype=torch.int32, device=backend.device)
    assert backend.compile(program, out_idx=-1)(stops).tolist() == [expected] * 64


@pytest.mark.filterwarnings("ignore:.*take turns")
def test_a_role_does_no_tile_work_in_a_shared_loop_that_it_has_left(backend):
    @T.prim_func
    def program(stops: T.Tensor((256,), "int32"), out: T.Tensor((64,))):
        with T.Kernel(1, threads=256):
            tile, full = T.alloc_shared(64, "float32"), T.alloc_barrier(128)
            with T.ws(1):
                T.barrier_wait(full, 0)
            with T.ws(0):
                T.clear(tile)
                T.barrier_arrive(full)
            for step in T.serial(5):
                if stops[T.get_thread_binding()] == step:
                    break
                with T.ws(1):
                    for i in T.Parallel(64):
                        tile[i] += 1
            T.copy(tile, out)

    stops = torch.tensor([4] * 128 + [2] * 128, dtype=torch.int32, device=backend.device)
    assert backend.compile(program, out_idx=-1)(stops).tolist() == [2] * 64


@pytest.mark.filterwarnings("ignore:.*take turns")
@pytest.mark.parametrize("jump", ["break", "continue"])
def test_roles_that_take_turns_in_a_loop_must_jump_together(backend, jump):
    @T.prim_func
    def program(stops: T.Tensor((256,), "int32"), out: T.Tensor((64,))):
        with T.Kernel(1, threads=256):
            tile, full = T.alloc_shared(64, "float32"), T.alloc_barrier([128] * 5)
            T.clear(tile)
            for step in T.serial(5):
                if stops[T.get_thread_binding()] == step:
                    if jump == "break":
                        break
                    continue
                with T.ws(0):
                    T.barrier_arrive(full[step])
                with T.ws(1):
                    T.barrier_wait(full[step], 0)
                    for i in T.Parallel(64):
                        tile[i] += 1
            T.copy(tile, out)

    kernel = backend.compile(program, out_idx=-1)
    together = torch.full((256,), 2, dtype=torch.int32, device=backend.device)
    assert kernel(together).tolist() == [2 if jump == "break" else 4] * 64
    if backend.device == "cpu":  # A failed assertion would end a GPU's context.
        with pytest.raises(ExecutionError, match="only some threads jumped"):
            kernel(torch.tensor([9] * 128 + [2] * 128, dtype=torch.int32))
