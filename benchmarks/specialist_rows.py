"""What the files `specialists_*.py` share. Each has `ROWS`: by name, functions that give a `Row`."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from harness import DEVICE

from zellige.bench.comparison import check

Call = Callable[[], Any]


class Row(NamedTuple):
    ours: Call
    peer: str
    prepare_peer: Callable[[], Call]
    """Imports the specialist, and returns its call on the same inputs."""
    flops: int = 0
    """For the floor. Those of fp8 count half."""
    bytes: int = 0
    variants: dict[str, Call] | None = None
    """Our call under other schedules, for `--vary`."""
    compare: Callable[[Any, Any], Any] = check
    """Raises unless our result is as good as theirs."""


def ints(values):
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)


def rescheduled(call, module, name, changes):
    """Variants in which the function `module.name` gives its named tuple with other fields."""

    def variant(fields):
        def run():
            choose = getattr(module, name)
            with mock.patch.object(module, name, lambda *a, **k: choose(*a, **k)._replace(**fields)):
                return call()

        return run

    return {" ".join(f"{key}={value}" for key, value in each.items()): variant(each) for each in changes}
