"""A search for each power of two of a dynamic size."""

import pytest
import torch
from small_programs import scale

import zellige
import zellige.language as T
from zellige.autotuner import search, winners
from zellige.autotuner.trials import Trials
from zellige.errors import ArgumentError, TuningError

BLOCKS = [{"block": block} for block in (16, 256)]


@pytest.fixture(autouse=True)
def searched(empty_cache, monkeypatch):
    """The length of each search's input. The block that is nearest to it counts as fastest."""
    lengths = []

    class Recorded(Trials):
        def __init__(self, inputs, *rest):
            super().__init__(inputs, *rest)
            self.length = len(inputs[0])

        def time(self, kernel, best_ms):
            lengths.extend([self.length] * (kernel.config == BLOCKS[0]))
            return 1 + abs(kernel.config["block"] - self.length)

    monkeypatch.setattr(search, "Trials", Recorded)
    return lengths


def eager(**keywords):
    @zellige.autotune(configs=BLOCKS, **keywords)
    @zellige.jit(target="interpreter")
    def double(x, block):
        n = T.dynamic("n")
        x: T.Tensor((n,), "float32")
        out = T.empty((n,), "float32")
        with T.Kernel(T.ceildiv(n, block), threads=32) as tile:
            for i in T.Parallel(block):
                out[tile * block + i] = 2 * x[tile * block + i]
        return out

    return double


@pytest.mark.parametrize("keywords", [{}, {"skip_check": True}, {"supply_prog": lambda _: [torch.ones(9)]}])
def test_each_magnitude_is_searched_once_and_keeps_its_winner(searched, keywords):
    double = eager(by_magnitude="n", **keywords)
    for length, block in [(256, 256), (16, 16), (200, 256), (9, 16), (257, 256), (256, 256), (16, 16)]:
        x = torch.arange(float(length))
        assert torch.equal(double(x), 2 * x) and double.compile(x).config == {"block": block}
    assert searched == [256, 16, 257]


def test_a_lazy_kernel_changes_winners_between_calls(searched):
    @zellige.autotune(configs=BLOCKS, by_magnitude=["n"], skip_check=True)
    @zellige.jit(out_idx=-1, target="interpreter")
    def double(block):
        return scale(T.dynamic("n"), 2.0, block)

    kernel = double()
    for length in (16, 300, 12, 500):
        assert kernel(torch.ones(length)).tolist() == [2] * length
    assert searched == [16, 300] and kernel.config == {"block": 256}


def test_a_capture_takes_the_winner_of_its_magnitude_or_else_one_that_was_checked(searched, monkeypatch):
    double = eager(by_magnitude="n")
    double(torch.ones(16)), double(torch.ones(256))
    monkeypatch.setattr(winners, "_is_capturing", lambda: True)
    assert [double.compile(torch.ones(n)).config["block"] for n in (16, 256, 0)] == [16, 256, 256]
    with pytest.raises(TuningError, match="once before the capture"):
        double(torch.ones(13))
    assert searched == [16, 256]


def test_an_unknown_size_is_refused_before_any_search(searched):
    with pytest.raises(ArgumentError, match=r"(?s)no dynamic size or integer scalar 'm'.*it has n"):
        eager(by_magnitude=["m"])(torch.ones(4))
    assert not searched
