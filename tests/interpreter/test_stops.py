"""Breakpoints show tiles and variables as arrays."""

import inspect
import io
from pathlib import Path

import numpy as np
import pytest

import zellige
import zellige.language as T
from zellige.errors import ArgumentError, ZelligeWarning


@T.macro
def twice(tile):
    for i, j in T.Parallel(4, 8):
        tile[i, j] *= 2


@T.prim_func
def program(x: T.Tensor((T.dynamic("rows"), 8), "float32"), out: T.Tensor((12, 8), "float32")):
    with T.Kernel(3, threads=32) as bx:
        tile, half = T.alloc_fragment((4, 8), "float32"), T.alloc_shared((4, 8), "bfloat16")
        mine = T.alloc_var("int32", init=T.get_thread_binding() * 3)
        T.copy(x[bx * 4, 0], tile)
        T.copy(tile[0:2, :], half[0:2, :])
        for step in T.serial(2):
            twice(tile)  # in the loop
            mine += step
        for i, j in T.Parallel(4, 8):
            total = tile[i, j] + 1
            if j < 6:
                out[bx * 4 + i, j] = total  # in the branch


X = np.arange(96, dtype="f4").reshape(12, 8)
kernel = zellige.compile(program)


def line_of(comment):
    lines = Path(inspect.getfile(line_of)).read_text().splitlines()
    return next(number for number, text in enumerate(lines, 1) if text.endswith(f"# {comment}"))


def stops_at(line, **options):
    seen = []
    with zellige.stop_at(line, lambda stop: seen.append({**stop, "block": stop.block}), **options):
        kernel(X, np.zeros_like(X))
    return seen


def test_a_line_stops_before_each_trip_of_each_block():
    seen = stops_at(line_of("in the loop"))
    assert [(stop["block"], stop["step"]) for stop in seen] == [((b,), s) for b in range(3) for s in range(2)]
    np.testing.assert_array_equal(seen[3]["tile"], 2 * X[4:8])
    np.testing.assert_array_equal(seen[3]["x"], X)
    assert seen[3]["mine"].tolist() == list(range(0, 96, 3))
    assert seen[3]["half"].tolist() == [*X[4:6].tolist(), *[[None] * 8] * 2]


def test_a_parallel_loop_stops_once_with_all_its_iterations():
    (stop,) = stops_at(f"test_stops.py:{line_of('in the branch')}", block=2)
    assert stop["total"].tolist() == [[*row[:6], None, None] for row in (4 * X[8:] + 1).tolist()]


def test_without_an_action_a_prompt_opens(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("print(tile.sum())\n"))
    with zellige.stop_at(line_of("in the branch"), block=0):
        kernel(X, np.zeros_like(X))
    assert str(4 * X[:4].sum()) in capsys.readouterr().out


def test_a_line_that_is_never_reached_or_is_no_line_is_reported():
    with pytest.warns(ZelligeWarning, match="no kernel stopped"):
        assert not stops_at(f"stops.py:{line_of('in the loop')}")
    with pytest.raises(ArgumentError, match="not a source line"):
        stops_at("attention.py")
