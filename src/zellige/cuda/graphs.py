"""A row of launches as a CUDA graph, built node by node.

Nothing is captured, so no stream, allocator or random generator of anyone else's takes part.
A `Chain` is passed to launch functions in place of a stream, and they append their kernels to it.
"""

import os
import struct
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from zellige.cuda import driver

_KERNEL_NODE = struct.Struct("=Q7I4xQ24x")
"""CUDA_KERNEL_NODE_PARAMS_v2: the function, the grid, the block, its shared bytes and the parameters."""
_PROGRAMMATIC_EDGE = struct.pack("=3B5x", 1, 0, 1)
"""CUgraphEdgeData: from the port that `launch_dependents` triggers, to the whole of the next kernel."""
_RELAXED_CAPTURE_MODE = 2

COOPERATIVE, CLUSTER_DIMENSION, EARLY_START = 2, 4, 6
"""CUlaunchAttributeIDs. The last is PROGRAMMATIC_STREAM_SERIALIZATION, which in a graph is a kind of edge."""


def _call(name: str, *arguments: object) -> None:
    if status := getattr(driver.library(), name)(*arguments):
        raise driver.failure(status, f"build a CUDA graph ({name})")


@contextmanager
def _beside_captures() -> Iterator[None]:
    """While any thread captures, the driver refuses some calls and ends that capture, unless told this."""
    exchange, mode = driver.library().cuThreadExchangeStreamCaptureMode, c_int(_RELAXED_CAPTURE_MODE)
    exchange(byref(mode))
    try:
        yield
    finally:
        exchange(byref(mode))


class Chain:
    """A graph under construction, in which each kernel follows the one before."""

    def __init__(self) -> None:
        self.handle, self._last = c_void_p(), c_void_p()
        self._may_be_overlapped = False
        _call("cuGraphCreate", byref(self.handle), 0)

    def append(
        self, function: int, shape: tuple[int, ...], parameters: int, attributes: Mapping[int, bytes]
    ) -> None:
        """`shape` is the grid, the block and its shared bytes. The values behind `parameters` are copied."""
        node, last = c_void_p(), self._last
        # Drivers before CUDA 12.3 have only plain edges.
        overlaps = hasattr(driver.library(), "cuGraphAddDependencies_v2")
        overlaps &= self._may_be_overlapped and EARLY_START in attributes
        after = (byref(last), c_size_t(1)) if last and not overlaps else (None, c_size_t(0))
        fields = _KERNEL_NODE.pack(function, *shape, parameters)
        _call("cuGraphAddKernelNode_v2", byref(node), self.handle, *after, fields)
        for key in attributes.keys() - {EARLY_START}:
            _call("cuGraphKernelNodeSetAttribute", node, key, attributes[key])
        if overlaps:
            edge = byref(last), byref(node), _PROGRAMMATIC_EDGE
            _call("cuGraphAddDependencies_v2", self.handle, *edge, c_size_t(1))
        self._last, self._may_be_overlapped = node, COOPERATIVE not in attributes


class Graph:
    """What `launch(chain)` appends, ready to run in a device's primary context."""

    def __init__(self, launch: Callable[[Chain], None], device_index: int) -> None:
        self._handle, self._launch = c_void_p(), driver.library().cuGraphLaunch
        with driver.on_device(device_index), _beside_captures():
            chain = Chain()
            try:
                launch(chain)
                _call("cuGraphInstantiateWithFlags", byref(self._handle), chain.handle, c_uint64(0))
            finally:
                driver.library().cuGraphDestroy(chain.handle)
        weakref.finalize(self, _destroy, self._handle, os.getpid()).atexit = False

    def launch(self, stream: int) -> None:
        if status := self._launch(self._handle, c_void_p(stream)):
            raise driver.failure(status, "launch a CUDA graph")


def _destroy(handle: c_void_p, owner: int) -> None:
    """The driver lets launches that are under way finish. A forked child may not call it."""
    if os.getpid() == owner:
        with _beside_captures():
            driver.library().cuGraphExecDestroy(handle)


def takes_graphs(stream: int, device_index: int) -> bool:
    """Not if the stream is being captured, or has a context of its own, such as a part of the GPU."""
    if not stream:
        return driver.is_current(device_index)
    library, handle, status, context = driver.library(), c_void_p(stream), c_int(), c_void_p()
    if library.cuStreamIsCapturing(handle, byref(status)) or status.value:
        return False
    library.cuStreamGetCtx(handle, byref(context))
    return driver.is_primary(context.value or 0, device_index)
