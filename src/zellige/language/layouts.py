"""Layouts that a program states."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any


class Layout:
    def __init__(self, shape: Sequence[Any], forward_fn: Callable[..., Any]) -> None:
        self.shape, self.forward_fn = shape, forward_fn


class Fragment:
    def __init__(self, shape: Sequence[Any], forward_fn: Any = None, **rest: Any) -> None:
        self.shape, self.forward_fn = shape, forward_fn


def annotate_layout(layout_map: Mapping[Any, Any]) -> None:
    pass
