"""CUDA graphs for a fixed list of launches.

A captured launch has its addresses built in, and copying weights into fixed buffers would cost more
than it saves. So each set of addresses gets its own graph, once it has come up twice. In a steady
loop torch's allocator hands out the same few sets again and again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import torch

_MOST_GRAPHS, _MOST_REMEMBERED = 16, 256

Launch = Callable[[Sequence[int]], None]
_capturing = threading.Lock()


class Replays:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graphs: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}
        self._seen: set[tuple[int, ...]] = set()

    def run(self, launch: Launch, addresses: tuple[int, ...]) -> None:
        """Do what `launch(addresses)` does, on the current stream."""
        if torch.cuda.is_current_stream_capturing():
            launch(addresses)
            return
        graph = self.graphs.get(addresses)
        if graph is None and addresses in self._seen and len(self.graphs) < _MOST_GRAPHS:
            graph = self.graphs[addresses] = self._capture(launch, addresses)
        if graph is not None:
            graph.replay()
            return
        # The first run compiles and loads whatever these addresses need, which a capture must not do.
        launch(addresses)
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.clear()
        self._seen.add(addresses)

    def _capture(self, launch: Launch, addresses: tuple[int, ...]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.device(self.device), torch.cuda.stream(torch.cuda.Stream(self.device)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch(addresses)
            finally:
                graph.capture_end()
        return graph
