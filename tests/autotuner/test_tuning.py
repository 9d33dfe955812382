"""The autotuner, with fault kinds 16 and 30."""

import contextlib
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from small_programs import scale

import zellige
import zellige.language as T
from zellige.autotuner import AutoTuner, autotune, set_autotune_inputs
from zellige.autotuner.search import Choice
from zellige.autotuner.trials import Trials
from zellige.errors import ArgumentError, ResourceError, TuningError, ZelligeWarning
from zellige.interpreter import InterpreterBackend
from zellige.runtime import cache

QUICK = {"warmup": 0.1, "rep": 0.1}
BLOCKS = [{"block": block} for block in (32, 64, 128)]


@pytest.fixture(autouse=True)
def timed(empty_cache, monkeypatch):
    """The configurations that were timed. They really run, but the block nearest 64 counts as fastest."""
    configs, time = [], Trials.time

    def scripted(self, kernel, best_ms):
        assert time(self, kernel, best_ms) > 0
        configs.append(kernel.config)
        return 1 + abs(kernel.config["block"] - 64)

    monkeypatch.setattr(Trials, "time", scripted)
    return configs


def tuned_scale(configs=BLOCKS, target="cpu", **keywords):
    @autotune(configs=configs, **QUICK, **keywords)
    @zellige.jit(out_idx=-1, target=target)
    def tuned(n, factor=2.0, block=16):
        assert block > 0, "the block is empty"
        return scale(n, factor, block)

    return tuned


def test_the_fastest_configuration_wins(device, timed):
    tuned = tuned_scale(target=device, ref_prog=lambda x: 2 * x)
    kernel = tuned(100)
    assert (kernel.config, kernel.latency) == ({"block": 64}, 1) and kernel.ref_latency > 0
    assert tuned(100) is kernel and timed == BLOCKS
    assert kernel(torch.ones(100, device=device)).tolist() == [2] * 100


def test_passing_a_tuned_parameter_skips_tuning(timed):
    tuned = tuned_scale()
    assert tuned(100, block=16).config is tuned(100, 2.0, 32).config is None and not timed
    assert tuned(100).config == {"block": 64}


def test_configs_may_depend_on_the_arguments():
    assert tuned_scale(lambda n: [{"block": n // 2}, {"block": n}])(80).config == {"block": 80}


def test_the_choice_is_read_from_disk_until_the_program_or_the_candidates_change(timed):
    tuned_scale()(100)
    timed.clear()
    assert tuned_scale()(100).config == {"block": 64} and not timed
    tuned_scale()(100, 3.0)
    assert tuned_scale(BLOCKS[::2])(100).config == {"block": 32}
    assert len(timed) == 5


def test_a_stored_choice_must_pass_a_new_reference():
    tuned_scale(ref_prog=lambda x: 2 * x)(100)
    with pytest.raises(TuningError, match="elements differ"):
        tuned_scale(ref_prog=lambda x: 3 * x)(100)


def test_version_1_of_a_stored_choice_is_read_and_written(empty_cache):
    key, choice = "0123456789abcdef" * 4, Choice(2, 0.25, None)
    choice.write(key)
    assert (empty_cache / "tuning" / key).read_bytes() == Path(__file__).with_name(
        "choice-v1.entry"
    ).read_bytes()
    assert Choice.read(key) == choice
    cache.write("tuning", key, {"version": 2, "winner": 2})
    assert Choice.read(key) is None


def test_do_not_specialize_shares_a_search_but_not_a_kernel(timed):
    tuned = tuned_scale(do_not_specialize=["n"])
    tuned(100)
    assert tuned(7)(torch.ones(7)).tolist() == [2] * 7 and timed == BLOCKS


def loses_or_stops_the_search(reference):
    if reference is None:
        return pytest.raises(TuningError, match=r"(?s)different results.*ref_prog")
    return pytest.warns(ZelligeWarning, match="1 of the configurations")


def test_a_fast_but_wrong_candidate_loses():
    configs = [{"block": 64, "factor": 2.5}, {"block": 32}, {"block": 128}]
    with pytest.warns(ZelligeWarning, match=r"(?s)1 of the configurations .* gave wrong results.*2\.5"):
        assert tuned_scale(configs, ref_prog=lambda x: 2 * x)(100).config == {"block": 32}


def test_a_candidate_that_fails_to_trace_is_skipped():
    assert tuned_scale([{"block": 0}, {"block": 32}])(100).config == {"block": 32}
    with pytest.raises(TuningError, match=r"(?s)none is left.*'block': 0.*the block is empty"):
        tuned_scale([{"block": 0}])(100)


def test_an_error_in_the_reference_is_not_blamed_on_the_candidates():
    with pytest.raises(ZeroDivisionError):
        tuned_scale(ref_prog=lambda x: 1 / 0)(100)


@pytest.mark.parametrize("target", ["simulator:sm_89", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_candidate_that_needs_too_much_shared_memory_is_skipped(target):
    def reverse(block):
        @T.prim_func
        def kernel(x: T.Tensor((32,), "float32"), out: T.Tensor((32,), "float32")):
            with T.Kernel(1, threads=32):
                staged = T.alloc_shared((32, block * 32), "float32")
                for i in T.Parallel(32):
                    staged[i, 0] = x[i]
                for i in T.Parallel(32):
                    out[i] = staged[31 - i, 0]

        return kernel

    tuner = AutoTuner.from_kernel(reverse, [{"block": 64}, {"block": 2}]).set_compile_args([-1], target)
    result = tuner.set_profile_args(ref_prog=lambda x: x.flip(0)).run(**QUICK)
    ((config, error),) = result.failures
    assert (result.config, config, type(error)) == ({"block": 2}, {"block": 64}, ResourceError)


def test_candidates_compile_at_the_same_time(monkeypatch):
    meeting, compile_alone = threading.Barrier(2), InterpreterBackend.compile

    def compile_together(*args):
        meeting.wait(20)
        return compile_alone(*args)

    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr(InterpreterBackend, "compile", compile_together)
    assert tuned_scale(BLOCKS[:2], "interpreter")(100).config == {"block": 64}


def test_ctrl_c_stops_the_search_and_stores_no_choice(monkeypatch, empty_cache):
    def interrupt(*args):
        raise KeyboardInterrupt

    tuned = tuned_scale()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trials, "time", interrupt)
        tuned(100)
    assert not (empty_cache / "tuning").exists()
    assert tuned(100).config == {"block": 64}


def test_tuning_leaves_the_random_numbers_alone():
    before = torch.get_rng_state()
    tuned_scale()(100)
    assert torch.equal(torch.get_rng_state(), before)


def eager_accumulate(**keywords):
    @autotune(configs=BLOCKS, **QUICK, **keywords)
    @zellige.jit
    def accumulate(totals, lengths, step: T.int32, block):
        rows = T.dynamic("rows")
        totals: T.Tensor((rows, 128), T.int32)
        lengths: T.Tensor((rows,), T.int32)
        with T.Kernel(rows, 128 // block, threads=32) as (row, tile):
            for i in T.Parallel(block):
                if tile * block + i < lengths[row]:
                    totals[row, tile * block + i] += step

    return accumulate


def lazy_accumulate(**keywords):
    plain = eager_accumulate().jit_impl
    return autotune(configs=BLOCKS, **QUICK, **keywords)(
        zellige.jit(lambda block: plain.get_tir(block=block))
    )()


def added(totals, lengths, step):
    return totals + step * (torch.arange(128, device=totals.device) < lengths[:, None]).int()


@pytest.mark.parametrize("make", [eager_accumulate, lazy_accumulate])
def test_the_caller_sees_the_effect_of_exactly_one_call(device, timed, make):
    seen = []

    def reference(totals, lengths, step):
        seen.append((lengths.tolist(), step))
        totals.copy_(added(totals, lengths, step))

    accumulate = make(ref_prog=reference)
    for values in ([100, 0, 128], [5]):
        lengths = torch.tensor(values, dtype=torch.int32, device=device)
        totals = torch.randint(99, (len(values), 128), dtype=torch.int32, device=device)
        want = added(totals, lengths, 7)
        accumulate(totals, lengths, 7)
        assert torch.equal(totals, want)
    assert timed == BLOCKS and seen and all(each == ([100, 0, 128], 7) for each in seen)


def test_numpy_arguments_are_tuned_on_copies_too():
    totals = np.zeros((1, 128), np.int32)
    eager_accumulate()(totals, np.array([128], np.int32), 1)
    assert (totals == 1).all()


def test_captured_inputs_are_used_and_left_alone():
    totals, lengths = torch.zeros(2, 128, dtype=torch.int32), torch.full((2,), 9, dtype=torch.int32)
    with set_autotune_inputs(totals, lengths, 3):
        assert lazy_accumulate(ref_prog=added).config == {"block": 64}
    assert not totals.any()


def test_inputs_that_cannot_be_made_up_are_asked_for():
    with pytest.raises(ArgumentError, match=r"(?s)'rows' is not known.*set_autotune_inputs"):
        _ = lazy_accumulate().config


def test_a_wrong_argument_is_reported_once_and_plainly():
    with pytest.raises(ArgumentError, match="'totals': expected dtype int32"):
        eager_accumulate()(torch.zeros(1, 128), torch.zeros(1, dtype=torch.int32), 1)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: tuned_scale([{"blocks": 1}]), "has no parameter 'blocks'"),
        (lambda: tuned_scale({"block": [1, 2]}), "a list of dicts"),
        (lambda: tuned_scale([])(4), "at least one configuration"),
        (lambda: tuned_scale(reference=abs), "no option 'reference'"),
        (lambda: autotune(configs=BLOCKS)(scale), "above @jit"),
    ],
)
def test_misuse_is_named(attempt, message):
    with pytest.raises(ArgumentError, match=message):
        attempt()


def tuned_increment(blocks, **keywords):
    """It drops the tail that does not fill a block."""

    @autotune(configs=[{"block": block} for block in blocks], **QUICK, **keywords)
    @zellige.jit
    def increment(x, out, block):
        n = T.dynamic("n")
        x: T.Tensor((n,), T.float32)
        out: T.Tensor((n,), T.float32)
        with T.Kernel(n // block, threads=32) as tile:
            for i in T.Parallel(block):
                out[tile * block + i] = x[tile * block + i] + 1

    return increment


@pytest.mark.parametrize("reference", [lambda x, out: x + 1, None])
@pytest.mark.parametrize("before", [0.0, 2.0])
def test_a_dropped_tail_loses_though_it_is_short_or_common_or_right_by_chance(device, reference, before):
    x = torch.ones(64 * 50 + 8, device=device)
    with pytest.warns(ZelligeWarning, match="2 of the configurations"):
        kernel = tuned_increment([64, 32, 8], ref_prog=reference).compile(x, torch.full_like(x, before))
    assert kernel.config == {"block": 8}


@pytest.mark.filterwarnings("ignore::zellige.errors.ZelligeWarning")
@pytest.mark.parametrize("reference", [lambda x, out: x + 1, None])
def test_a_winner_is_checked_again_at_a_less_divisible_size(timed, reference):
    increment = tuned_increment([8, 64], ref_prog=reference)
    for size, searched in ((640, 2), (320, 2), (64 * 100, 2), (648, 3)):
        increment(torch.ones(size), out := torch.zeros(size))
        assert (out == 2).all() and len(timed) == searched


def tuned_shift(shifts, dtype="float32", size=1.0, **keywords):
    """Each configuration copies its input, and moves the last element by its shift. The first is fastest."""

    @autotune(configs=[{"block": 64 + k} for k in range(len(shifts))], **QUICK, **keywords)
    @zellige.jit
    def shift(x, block):
        n = T.const("n")
        x: T.Tensor((n,), dtype)
        out = T.empty((n,), dtype)
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                out[i] = x[i] + T.if_then_else(i == 999, T.cast(shifts[block - 64], dtype), 0)
        return out

    def winner(n=1000):
        x = torch.full((n,), size, dtype=getattr(torch, dtype))
        x[0] = 0  # Constant inputs would be varied.
        return shift.compile(x).config["block"] - 64

    return winner


@pytest.mark.parametrize(
    ("error", "dtype", "size"),
    [
        (1, "float32", 1),
        (0.03, "float32", 1),
        (np.nan, "float32", 1),
        (1e-4, "float32", 1e-4),
        (1, "int32", 900),
    ],
)
def test_one_wrong_element_loses(error, dtype, size):
    with pytest.warns(ZelligeWarning, match="1 of the configurations"):
        assert tuned_shift([error, 0], dtype, size, ref_prog=torch.clone)() == 1


def test_only_a_near_miss_is_forgiven_when_every_candidate_has_one():
    assert tuned_shift([0.03, 0.04], ref_prog=torch.clone)() == 0
    with pytest.raises(TuningError, match="1 of 1000 elements differ"):
        tuned_shift([1, 1], ref_prog=torch.clone)()
    assert tuned_shift([1, 1], ref_prog=torch.clone, max_mismatched_ratio=0.01)() == 0


@pytest.mark.parametrize("shifts", [[1, 0], [1, 1, 1, 0], [0, 0, 1], [1, 2, 3, 4, 5, 6, 7, 8, 9]])
def test_without_a_reference_candidates_must_all_agree(shifts):
    with pytest.raises(TuningError, match=r"(?s)different results.*ref_prog"):
        tuned_shift(shifts)()
    assert tuned_shift(shifts, skip_check=True)() == 0


def test_a_check_may_answer_instead_of_raising():
    def check(got, want):
        return torch.allclose(got[0], want[0])

    with pytest.warns(ZelligeWarning, match="returned False"):
        assert tuned_shift([1, 0], ref_prog=torch.clone, manual_check_prog=check)() == 1


def test_a_stored_or_shared_choice_is_checked_on_new_values():
    assert tuned_shift([1, 0, 0], size=1e4)() == 0
    shared = tuned_shift([1, 0, 0], do_not_specialize=["x"])
    assert shared(999) == 0
    for tuned in (tuned_shift([1, 0, 0]), shared):
        with loses_or_stops_the_search(None):
            tuned()


@pytest.mark.parametrize("reference", [lambda x, calls: (calls.add_(1), x)[1], None])
def test_an_argument_that_is_written_beside_a_result_counts_too(reference):
    @autotune(configs=BLOCKS, ref_prog=reference, **QUICK)
    @zellige.jit
    def counted(x, calls, block):
        x: T.Tensor((1,), T.float32)
        calls: T.Tensor((1,), T.int32)
        out = T.empty((1,), T.float32)
        with T.Kernel(1, threads=1):
            out[0] = x[0]
            calls[0] += 1 + (block == 64)
        return out

    with loses_or_stops_the_search(reference):
        counted(torch.ones(1), calls := torch.zeros(1, dtype=torch.int32))
    assert calls == (reference is not None)


def test_a_tuned_function_follows_what_its_closure_holds_now():
    factor = 2.0
    tuned = autotune(configs=BLOCKS, **QUICK)(
        zellige.jit(lambda block: scale(4, factor, block), out_idx=-1, target="cpu")
    )
    assert tuned()(torch.ones(4))[0] == 2
    factor = 3.0
    assert tuned()(torch.ones(4))[0] == 3


def doubling(block, factor=2, drops_the_rest=False):
    n = T.dynamic("n")

    @T.prim_func
    def double(x: T.Tensor((n,), T.float32), count: T.int32, out: T.Tensor((n,), T.float32)):
        with T.Kernel(T.ceildiv(n, block)) as tile:
            for i in T.Parallel(block):
                at, end = tile * block + i, T.min(count, n)
                end = end // block * block if drops_the_rest else end
                out[at] = T.if_then_else(at < end, factor * x[at], 0)

    return double


def doubled(x, count):
    return 2 * x * (torch.arange(len(x)) < count)


def tuned_doubling(mistake, **keywords):
    configs = [{"block": 64, **mistake}, {"block": 32}, {"block": 16}]
    return autotune(configs=configs, **QUICK, **keywords)(zellige.jit(doubling, out_idx=-1))()


@pytest.mark.parametrize(("size", "count"), [(100, 128), (128, 100)])
@pytest.mark.parametrize("reference", [doubled, None])
@pytest.mark.parametrize("supply", ["call", "captured", "supply_prog"])
def test_a_lazy_kernel_is_checked_again_at_an_odder_size_or_count(size, count, reference, supply):
    first = [torch.rand(128), 128]
    keywords = {"supply_prog": lambda params: first} if supply == "supply_prog" else {}
    with set_autotune_inputs(first) if supply == "captured" else contextlib.nullcontext():
        kernel = tuned_doubling({"drops_the_rest": True}, ref_prog=reference, **keywords)
    assert torch.equal(kernel(*first), doubled(*first)) and kernel.config["block"] == 64
    with loses_or_stops_the_search(reference):
        assert torch.equal(kernel(x := torch.rand(size), count), doubled(x, count))
        assert kernel.config == {"block": 32}


@pytest.mark.parametrize("reference", [doubled, None])
def test_a_warm_up_on_zeros_hides_no_mistake(reference, tmp_path):
    kernel, x = tuned_doubling({"factor": 3}, ref_prog=reference), torch.zeros(128)
    with loses_or_stops_the_search(reference):
        assert not kernel(x, 128).any() and not x.any()
        zellige.export.save(kernel, tmp_path / "kernel")
        for run in (kernel, zellige.export.load(tmp_path / "kernel")):
            assert torch.equal(run(x + 1, 128), x + 2)
