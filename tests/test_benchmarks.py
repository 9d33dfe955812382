"""The harness of benchmarks/ keeps the rows that it can, and the manual shows the rows that are stored."""

import importlib
import os
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from zellige.bench.records import OURS, Record, summary


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    return importlib.import_module


def record(name, ours_ms, *theirs_ms):
    return Record(
        name, {OURS: {"ms": ours_ms}, **{f"peer {i}": {"ms": ms} for i, ms in enumerate(theirs_ms)}}
    )


def test_the_manual_shows_the_stored_rows(script):
    assert [path.name for path in script("tables").outdated()] == [], "run python benchmarks/tables.py"


@pytest.mark.parametrize("suite", ["attention", "gemm", "library", "specialists"])
def test_suites_that_reach_into_the_library_load_and_list_their_cases(script, suite):
    cases = [case.name for case in script(suite).cases(SimpleNamespace(vary=False))]
    rows = [row.name for row in script("tables").load("gpu", suite)]
    assert set(cases) & {name for row in rows for name in (row, row.partition(" @ ")[0])}


def test_a_summary_is_beside_the_fastest_peer_and_shows_what_a_mean_hides():
    rows = [record("a", 2, 1, 9), record("b", 1, 1), record("c", 1, 54), record("no peer", 1)]
    assert summary(rows) == "Median 1.00, geometric mean 3.00, worst 0.50 (a)."


def test_storing_a_row_again_leaves_the_others(script, tmp_path, monkeypatch):
    tables, path = script("tables"), tmp_path / "rows.json"
    monkeypatch.setattr(tables, "stored", lambda device: path)
    tables.store(path, "one", [record("a", 1, 2), record("b", 1, 3)])
    tables.store(path, "other", [record("a", 1, 4)])
    tables.store(path, "one", [record("a", 1, 5)])
    assert [(row.name, row.speed) for row in tables.load("cpu", "one")] == [("a", 5), ("b", 3)]
    assert [row.speed for row in tables.load("cpu", "other")] == [4]


def test_a_case_that_fails_dies_hangs_or_disagrees_costs_no_other_its_row(script):
    harness = script("harness")

    def side(name, clock=lambda: 2.0, values=(1.0, -np.inf)):
        return lambda: [harness.Entry("row", name, clock, sample=[np.array(values)])]

    peers = {
        "right": side("peer", lambda: 3.0),
        "ZeroDivisionError": lambda: 1 / 0,
        "the process died": side("peer", lambda: os._exit(1)),
        "results differ": side("peer", values=(np.nan, -np.inf)),
        "right again": side("peer", lambda: 1.0),
    }
    cases = [harness.Case(name, [peer, side(OURS)]) for name, peer in peers.items()]
    hanging = [harness.Case("out of time", [lambda: time.sleep(60)])]
    outcomes = [
        *harness.run(cases, harness.Rules(), gib=20, processes=10),
        *harness.run(hanging, harness.Rules(), gib=20, limit_s=0.1),
    ]
    assert [rows[0].speed for _, rows, failures in outcomes if not failures] == [1.5, 0.5]
    assert [case.name in failures[0] for case, _, failures in outcomes if failures] == [True] * 4
