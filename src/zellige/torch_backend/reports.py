"""What stayed with torch, and how much of the time it takes."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

OPEN: list[Report] = []
"""Not a context variable, because autograd runs backward graphs on threads of its own."""


@dataclass
class Fallback:
    """An operator that torch ran. `source` is the line of one of its calls, if torch recorded it."""

    operator: str
    reason: str
    source: str = ""
    calls: int = 0
    seconds: float = 0.0


@dataclass
class Report:
    """Time within compiled graphs. What Dynamo could not capture, and compilation, are not in it."""

    zellige_seconds: float = 0.0
    graphs: list[Any] = field(default_factory=list)
    """The function of each run of operators that was executed, after the user's rules."""
    _fallbacks: dict[tuple[str, str], Fallback] = field(default_factory=dict)

    @property
    def fallbacks(self) -> list[Fallback]:
        """The slowest first."""
        return sorted(self._fallbacks.values(), key=lambda fallback: -fallback.seconds)

    @property
    def seconds(self) -> float:
        return self.zellige_seconds + sum(fallback.seconds for fallback in self.fallbacks)

    @property
    def zellige_share(self) -> float:
        return self.zellige_seconds / self.seconds if self.seconds else 0.0

    def __str__(self) -> str:
        if not self.seconds:
            return "no graph that Zellige compiled was run"
        lines = [f"{self.zellige_share:6.1%}  in Zellige's kernels, of {self.seconds * 1e3:.3g} ms"]
        for each in self.fallbacks:
            calls = f"{each.calls} call{'s' * (each.calls > 1)}"
            lines.append(f"{each.seconds / self.seconds:6.1%}  {each.operator}, {calls}: {each.reason}")
            lines += [f"        {each.source}"] * bool(each.source)
        return "\n".join(lines)


@contextlib.contextmanager
def report() -> Iterator[Report]:
    """Time each part of the compiled graphs that run within the block. A GPU is synchronised around each."""
    OPEN.append(opened := Report())
    try:
        yield opened
    finally:
        OPEN[:] = [each for each in OPEN if each is not opened]


def timed(
    function: Callable[..., Any], device: torch.device, kind: Fallback | None, graph: Any = None
) -> Any:
    """`function`, with its time added to the open reports. `kind` is None for Zellige's own kernels."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def call(*args: Any, **kwargs: Any) -> Any:
        start = now()
        result = function(*args, **kwargs)
        seconds = now() - start
        for each in OPEN:
            if kind is None:
                each.zellige_seconds += seconds
                each.graphs += [graph] * (graph is not None and graph not in each.graphs)
            else:
                entry = each._fallbacks.setdefault((kind.operator, kind.reason), Fallback(**vars(kind)))
                entry.calls, entry.seconds = entry.calls + 1, entry.seconds + seconds
        return result

    return call
