"""`compile_ahead`: no size in a range compiles anything."""

import weakref

import pytest
import torch

import zellige
from zellige import graph
from zellige.graph.lowering import ahead, programs
from zellige.runtime import cache


@pytest.fixture(autouse=True)
def _only_these_graphs(monkeypatch):
    monkeypatch.setattr(ahead, "_spans", weakref.WeakKeyDictionary())


def forbid_compiling(monkeypatch):
    def fail(*arguments):
        pytest.fail("it compiled")

    monkeypatch.setattr(programs, "trace", fail)
    monkeypatch.setattr(cache, "compile_kernel", fail)


class Mixer(torch.nn.Module):
    def forward(self, x, weight):
        return (x @ weight).relu()


def test_lengths_between_two_calls_compile_nothing(device, monkeypatch):
    weight, compiled = torch.randn(32, 32, device=device), torch.compile(Mixer(), backend="zellige")
    for length in (2, 20):
        torch._dynamo.mark_dynamic(x := torch.randn(length, 32, device=device), 0)
        compiled(x, weight)
    graph.compile_ahead()
    forbid_compiling(monkeypatch)
    for length in range(2, 21):
        x = torch.randn(length, 32, device=device)
        torch.testing.assert_close(compiled(x, weight), Mixer()(x, weight), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", ["simulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_odd_lengths_that_misalign_rows_compile_nothing(target, monkeypatch):
    def function(x):
        return x @ x.mT, x[1] * 2

    def rows(length):
        x = torch.randint(-3, 4, (8, length), device="cuda" if target == "cuda" else "cpu").half()
        torch._dynamo.mark_dynamic(x, 1)
        return x

    with zellige.target(target):
        compiled = torch.compile(function, backend="zellige")
        compiled(rows(40)), compiled(rows(64))
        graph.compile_ahead()
        forbid_compiling(monkeypatch)
        for x in map(rows, (41, 50, 63)):
            torch.testing.assert_close(compiled(x), function(x))


def test_an_export_carries_the_kernels(tmp_path):
    weight, sizes = torch.randn(32, 32), ({0: torch.export.Dim.DYNAMIC}, None)
    program = torch.export.export(Mixer(), (torch.randn(2, 32), weight), dynamic_shapes=sizes)
    built = graph.build(graph.from_exported_program(program))
    built(torch.randn(2, 32), weight), built(torch.randn(12, 32), weight)
    zellige.export.save(built, tmp_path / "ends")
    graph.compile_ahead()
    zellige.export.save(built, tmp_path / "range")
    assert (tmp_path / "range").stat().st_size > (tmp_path / "ends").stat().st_size
    x = torch.randn(7, 32)
    assert torch.equal(zellige.export.load(tmp_path / "range")(x, weight)[0], built(x, weight)[0])
