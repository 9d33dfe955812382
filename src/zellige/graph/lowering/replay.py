"""CUDA graphs for a fixed list of launches.

A graph's launch has its addresses built in, and copying weights into fixed buffers would cost more
than it saves. So each set of addresses gets its own graph, once it has come up twice. In a steady
loop torch's allocator hands out the same few sets again and again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from zellige.cuda import driver, graphs

_MOST_GRAPHS, _MOST_REMEMBERED = 16, 256

Launch = Callable[[Any, Sequence[int]], None]
"""Takes a stream or a `graphs.Chain`, and addresses. It allocates nothing."""


class Replays:
    def __init__(self, device_index: int) -> None:
        self.device_index, self._has_other_gpus = device_index, driver.device_count() > 1
        self.graphs: dict[tuple[int, ...], graphs.Graph] = {}
        self._seen: set[tuple[int, ...]] = set()

    def run(self, launch: Launch, stream: int, addresses: tuple[int, ...]) -> None:
        """Do what `launch(stream, addresses)` does."""
        if self._has_other_gpus and not driver.is_current(self.device_index):
            with driver.on_device(self.device_index):
                return self.run(launch, stream, addresses)
        if not graphs.takes_graphs(stream, self.device_index):
            return launch(stream, addresses)
        graph = self.graphs.get(addresses)
        if graph is None and addresses in self._seen and len(self.graphs) < _MOST_GRAPHS:
            graph = graphs.Graph(lambda chain: launch(chain, addresses), self.device_index)
            self.graphs[addresses] = graph
        if graph is not None:
            return graph.launch(stream)
        launch(stream, addresses)
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.clear()
        self._seen.add(addresses)
