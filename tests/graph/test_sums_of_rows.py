"""Reductions down many rows, rows that are added to a table, and softmax along rows that no block holds."""

import pytest
import torch
from graph_programs import function_of

from zellige import graph
from zellige.graph import R
from zellige.graph.lowering import schedules


@pytest.mark.parametrize("shape", [(1030, 20), (2, 600, 3), (2, 32771, 1)])
def test_a_last_run_of_rows_may_be_short(backend, shape):
    x = -torch.randint(1, 9, shape, device=backend.device).float()
    built = graph.build(
        function_of([shape], lambda x: R.sum(x * x - x / x, -2) + R.max(x, -2) * R.min(-x, -2))
    )
    assert torch.equal(built(x), (x * x - 1).sum(-2) + x.amax(-2) * (-x).amin(-2))


def test_a_long_softmax_keeps_infinities_and_nans(backend, monkeypatch):
    monkeypatch.setattr(schedules, "LONGEST_HELD_ROW", 16)
    x = 9 * torch.randn(6, 2100, device=backend.device)
    x[0, :2050], x[1], x[2, 2070], x[3, 5], x[4] = -torch.inf, -torch.inf, torch.inf, torch.nan, x[4] - 1e6
    found = graph.build(function_of([x.shape], R.nn.log_softmax))(x)
    torch.testing.assert_close(found, x.log_softmax(-1), equal_nan=True)


def test_sorted_rows_are_added_to_their_places(backend):
    def body(table, places, rows):
        return R.add_rows(table, places.astype("int64"), rows)

    table, rows = (torch.randint(9, (n, 37), device=backend.device).float() for n in (6, 150))
    places = torch.where(torch.arange(150) % 20 == 0, torch.arange(150) % 3 * 2 + 1, 2).to(backend.device)
    found = graph.build(function_of([table.shape, places.shape, rows.shape], body))(
        table, places.float(), rows
    )
    assert torch.equal(found, table.index_add(0, places, rows))
