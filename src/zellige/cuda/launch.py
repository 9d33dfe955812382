"""Loading a binary, and launching it with as little work on the host as Python allows.

A launch is one generated function. It packs the launch configuration and every parameter into its
thread's frame with a single `struct` call, then calls `cuLaunchKernelEx`, which copies them:

    def launch(stream, x, y, z, a0, a1):
        buffer, config, parameters = frames.mine
        pack(buffer, 0, x, y, z, block, stream, attributes, map0(a0), a0, a1)
        if launch_kernel(config, function, parameters, None):
            launch_in_context(config, parameters)

Nothing here waits for the device or allocates on it, so launches can be captured in a CUDA graph.
Given a `Chain` for its stream, a launch becomes a node of that graph instead.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zellige.cuda import driver, target
from zellige.cuda.emit import EMPTY_TENSOR_BYTES, EMPTY_TENSORS, entry_name, passed_as
from zellige.cuda.graphs import CLUSTER_DIMENSION, COOPERATIVE, EARLY_START, Chain
from zellige.cuda.isa import CudaProgram
from zellige.dtypes import DType
from zellige.errors import DeviceError, ResourceError
from zellige.ir import Buffer, Kernel, Var, walk
from zellige.runtime.backend import Binary, GridTooLarge, Launch, kernel_arguments
from zellige.runtime.host_code import HostCode, evaluator
from zellige.simt.grid import MOST_BLOCKS_X, GridMap

_CONFIG_FORMAT = "=3I20sQ16s"
"""CUlaunchConfig: the grid, the block with its shared bytes, the stream, and the list of attributes."""
_SHARED_BYTES_WITHOUT_OPT_IN = 48 * 1024
_COOPERATIVE_LAUNCH_TOO_LARGE = 720

_TENSOR_MAP_BYTES = 128
_TENSOR_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
"""CUtensorMapDataType by element size. To move bits, the unsigned types serve for all."""
_SUMMED_TYPES = {"uint32": 2, "int32": 3, "float16": 6, "float32": 7, "bfloat16": 9}
_TENSOR_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128B = 2
_TENSOR_MAP_STRIDE_ALIGN_BYTES = 16
_CACHED_TENSOR_MAPS = 1024
_BLACKWELL, _LARGE_TENSOR_BYTES, _LARGE_TENSOR_BIT = range(100, 130), 128 * 1024, 85
"""Drivers may set this bit of a smaller tensor's map, and TMA then faults (known issues of driver 595.71)."""


def _struct_code(dtype: DType) -> str:
    if dtype.is_float:
        return "f" if dtype.bits == 32 else "d"
    code = "?" if dtype.kind == "bool" else {8: "b", 16: "h", 32: "i", 64: "q"}[dtype.bits]
    return code if dtype.is_signed else code.upper()


def _global_buffers(kernel: Kernel) -> list[Buffer]:
    touched = [buffer for buffer in walk.buffers(kernel.body) if buffer.scope == "global"]
    return list(dict.fromkeys([*touched, *(buffer.root for buffer in touched)]))


def describe(kernel: Kernel, program: CudaProgram, may_start_early: bool) -> dict[str, Any]:
    """What `load` needs in `Binary.meta`.

    A kernel `may_start_early` if it waits for the one before it, and only then releases the next.
    """
    buffers = _global_buffers(kernel) if program.tensor_maps else []
    summed = {call.attrs["map"] for call in walk.calls(program.body, "tma_store") if call.attrs.get("adds")}
    return {
        "entry": entry_name(program),
        "threads": program.threads,
        "shared_bytes": program.shared_bytes,
        "grid": [program.grid.kind, program.grid.workers, list(program.grid.merged)],
        "cluster_size": program.cluster_size,
        "parameters": "".join(_struct_code(passed_as(argument)) for argument in program.arguments),
        "tensor_maps": [
            {"buffer": buffers.index(m.buffer), "box": list(m.box), "swizzle_bytes": m.swizzle_bytes}
            | ({"windows": [*m.patches.corners, m.patches.stride]} if m.patches else {})
            | ({"adds": True} if number in summed else {})
            for number, m in enumerate(program.tensor_maps)
        ],
        "may_start_early": may_start_early,
        "is_cooperative": bool(walk.calls(program.body, "grid_meeting")),
    }


def _attributes(meta: Mapping[str, Any]) -> dict[int, bytes]:
    """The CUlaunchAttributeValue of each attribute that a launch needs."""
    flag = struct.pack("=I60x", 1)
    if meta.get("is_cooperative"):
        return {COOPERATIVE: flag}
    size = meta.get("cluster_size", 1)
    cluster = {CLUSTER_DIMENSION: struct.pack("=3I52x", size, 1, 1)} if size > 1 else {}
    return cluster | ({EARLY_START: flag} if meta.get("may_start_early") else {})


_attribute_lists: dict[bytes, ctypes.Array[ctypes.c_char]] = {}


def _attribute_list(*attributes: tuple[int, bytes]) -> ctypes.Array[ctypes.c_char]:
    """An array of CUlaunchAttribute that stays in its place. In a cache, another thread could replace it."""
    packed = b"".join(struct.pack("=I4x64s", *each) for each in attributes)
    return _attribute_lists.setdefault(packed, ctypes.create_string_buffer(packed, 256))


def _aligned(size_bytes: int, align_bytes: int) -> ctypes.Array[ctypes.c_char]:
    storage = ctypes.create_string_buffer(size_bytes + align_bytes)
    return (ctypes.c_char * size_bytes).from_buffer(storage, -ctypes.addressof(storage) % align_bytes)


def _tensor_map_encoder(
    buffer: Buffer, symbols: Sequence[Var], tiling: Mapping[str, Any], empty_address: int, device_index: int
) -> Callable[..., bytes]:
    """A cached function from the buffer's address and the values of `symbols` to its CUtensorMap."""
    assert buffer.dtype.bits >= 8
    element_bytes, rank = buffer.dtype.bytes, len(buffer.shape)
    kind = _SUMMED_TYPES[buffer.dtype] if tiling.get("adds") else _TENSOR_MAP_TYPES[element_bytes]
    extents_of = [evaluator(extent) for extent in reversed(buffer.shape)]
    strides_of = [evaluator(stride) for stride in reversed(buffer.strides[:-1])]
    box: tuple[Any, ...] = tuple(
        struct.pack(f"={rank}I", *each) for each in (tiling["box"][::-1], [1] * rank)
    )
    encode_map = driver.library().cuTensorMapEncodeTiled
    is_blackwell = target.version(driver.device_info(device_index).arch) in _BLACKWELL
    if "windows" in tiling:
        (*corners, step), (pixels, *_, channels) = tiling["windows"], tiling["box"]
        lower, upper = (struct.pack("=2i", corner, corner) for corner in corners)
        box = lower, upper, channels, pixels, struct.pack("=4I", 1, step, step, 1)
        encode_map = driver.library().cuTensorMapEncodeIm2col

    @functools.lru_cache(maxsize=_CACHED_TENSOR_MAPS)
    def encode(address: int, *sizes: int) -> bytes:
        values = dict(zip(symbols, sizes, strict=True))
        extents = [extent(values) for extent in extents_of]
        strides = [stride(values) for stride in strides_of]
        if min(extents) <= 0:
            # The driver refuses an image with no room for a window, so all its pixels share one address.
            pixels = extents[1:3] if "windows" in tiling else [1] * rank
            address, extents, strides = empty_address, [1, *pixels, 1][:rank], [0] * (rank - 1)
        # The stride of an axis with one element means nothing, but the driver checks it all the same.
        row_bytes = extents[0] * element_bytes
        row_bytes += -row_bytes % _TENSOR_MAP_STRIDE_ALIGN_BYTES
        strides_bytes = [
            stride * element_bytes if extent > 1 else row_bytes
            for extent, stride in zip(extents[1:], strides, strict=True)
        ]
        encoded = _aligned(_TENSOR_MAP_BYTES, _TENSOR_MAP_BYTES)
        with driver.on_device(device_index):
            status = encode_map(
                *(encoded, kind, rank, ctypes.c_void_p(address)),
                (ctypes.c_uint64 * rank)(*extents),
                (ctypes.c_uint64 * rank)(*strides_bytes),
                *(*box, 0, _TENSOR_MAP_SWIZZLES[tiling["swizzle_bytes"]], _L2_PROMOTION_128B, 0),
            )
        if status:
            layout = f"shape {extents[::-1]} and strides of {strides_bytes[::-1]} bytes"
            raise driver.failure(status, f"make a tensor map for {buffer.name!r}, with {layout}")
        reach = sum((extent - 1) * step for extent, step in zip(extents[1:], strides_bytes, strict=True))
        is_flawed = is_blackwell and extents[0] * element_bytes + reach < _LARGE_TENSOR_BYTES
        bits = int.from_bytes(encoded.raw, "little") & ~(is_flawed << _LARGE_TENSOR_BIT)
        return bits.to_bytes(_TENSOR_MAP_BYTES, "little")

    return encode


class _Frames(threading.local):
    """Each thread's buffer for the launch configuration and the parameters, and pointers into it."""

    def __init__(self, size_bytes: int, offsets: Sequence[int], device_index: int) -> None:
        driver.ensure_context(device_index)
        buffer = _aligned(size_bytes, _TENSOR_MAP_BYTES)
        start = ctypes.addressof(buffer)
        parameters = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self.mine = buffer, ctypes.byref(buffer), ctypes.byref(parameters) if offsets else None
        self.parameters_address = ctypes.addressof(parameters) if offsets else 0


def _layout(tensor_maps: int, codes: str) -> tuple[struct.Struct, list[int]]:
    """The frame's format, and the offset of each parameter in it."""
    layout, offsets = _CONFIG_FORMAT, []
    for code in [f"{_TENSOR_MAP_BYTES}s"] * tensor_maps + list(codes):
        end = struct.calcsize(layout)
        padding = -end % struct.calcsize(f"={code}")
        layout += f"{padding}x{code}" if padding else code
        offsets.append(end + padding)
    # The native codes for 64 bits pack a quarter faster, and the padding above is the native one.
    return struct.Struct(layout.translate(str.maketrans("=Qq", "@Pn"))), offsets


def _load_function(kernel: Kernel, binary: Binary, device_index: int) -> tuple[int, int]:
    """The handle of the kernel, and the address of its stand-ins for empty tensors."""
    api, meta = driver.api(), binary.meta
    allowed_bytes = driver.device_info(device_index).shared_bytes_per_block
    if meta["shared_bytes"] > allowed_bytes:
        raise ResourceError(
            f"the kernel needs {meta['shared_bytes']} bytes of shared memory, "
            f"and GPU {device_index} allows {allowed_bytes}",
            kernel.span,
            hint="use smaller tiles or fewer stages",
        )
    if (found := driver.version()) and (built_by := meta.get("nvrtc")) and found[0] < built_by[0]:
        raise DeviceError(
            "the NVIDIA driver is too old: it is for CUDA {}.{}, and NVRTC {}.{} compiled this kernel".format(
                *found, *built_by
            ),
            kernel.span,
            hint=f"update the driver, or compile with the CUDA {found[0]} builds of torch and cuda-bindings",
        )
    # The module is never unloaded: a captured graph may outlive every reference that we could count.
    with driver.on_device(device_index):
        action = f"load the kernel {kernel.name!r}"
        module = driver.checked(api.cuModuleLoadData(binary.code), action)
        function = driver.checked(api.cuModuleGetFunction(module, meta["entry"].encode()), action)
        if meta["shared_bytes"] > _SHARED_BYTES_WITHOUT_OPT_IN:
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.checked(api.cuFuncSetAttribute(function, limit, meta["shared_bytes"]), action)
        if meta.get("cluster_size", 1) > target.PORTABLE_CLUSTER_SIZE:
            allowance = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
            driver.checked(api.cuFuncSetAttribute(function, allowance, 1), action)
        empty = 0
        if meta["tensor_maps"]:
            empty = int(driver.checked(api.cuModuleGetGlobal(module, EMPTY_TENSORS.encode()), action))
    return int(function), empty


def _resident_blocks(function: int, meta: Mapping[str, Any], device_index: int) -> int:
    query = driver.api().cuOccupancyMaxActiveBlocksPerMultiprocessor
    with driver.on_device(device_index):
        each = driver.checked(query(function, meta["threads"], meta["shared_bytes"]), "count resident blocks")
    return int(each) * driver.device_info(device_index).multiprocessors


def load(kernel: Kernel, binary: Binary, device_index: int) -> Launch:
    meta, arguments, code = binary.meta, kernel_arguments(kernel), HostCode()
    handle, empty_tensors = _load_function(kernel, binary, device_index)
    function, launch_kernel = ctypes.c_void_p(handle), driver.library().cuLaunchKernelEx

    def launch_in_context(config: object, parameters: object) -> None:
        with driver.on_device(device_index):
            status = launch_kernel(config, function, parameters, None)
        if status == _COOPERATIVE_LAUNCH_TOO_LARGE:  # The stream may have only a part of the GPU.
            refuse_to_cooperate()
        if status:
            raise driver.failure(status, f"launch the kernel {kernel.name!r}")

    def refuse_to_cooperate() -> None:
        raise GridTooLarge("the GPU cannot hold all the blocks that meet at T.sync_grid", kernel.span)

    def refuse_grid(blocks: int) -> None:
        raise DeviceError(f"a grid of {blocks} blocks is more than a GPU's {MOST_BLOCKS_X}", kernel.span)

    maps, buffers = [], _global_buffers(kernel) if meta["tensor_maps"] else []
    for position, tiling in enumerate(meta["tensor_maps"]):
        buffer = buffers[tiling["buffer"]]
        used = frozenset().union(*(size.vars for size in (*buffer.shape, *buffer.strides)))
        symbols = sorted(used, key=arguments.index)
        empty = empty_tensors + position * EMPTY_TENSOR_BYTES
        encode = _tensor_map_encoder(buffer, symbols, tiling, empty, device_index)
        maps.append(f"{code.refer(encode)}({', '.join(map(code.name, (buffer.root, *symbols)))})")

    layout, offsets = _layout(len(maps), meta["parameters"])
    block = struct.pack("=4I4x", meta["threads"], 1, 1, meta["shared_bytes"])
    wanted = _attributes(meta)
    attributes = struct.pack("=QI4x", ctypes.addressof(_attribute_list(*wanted.items())), len(wanted))
    names = [code.name(argument) for argument in arguments]
    frames = _Frames(layout.size, offsets, device_index)

    def append(chain: Chain, x: int, y: int, z: int, *values: Any) -> None:
        layout.pack_into(frames.mine[0], 0, x, y, z, block, 0, attributes, *values)
        shape = x, y, z, meta["threads"], 1, 1, meta["shared_bytes"]
        chain.append(handle, shape, frames.parameters_address, wanted)

    code.line(f"buffer, config, parameters = {code.refer(frames)}.mine")
    if COOPERATIVE in wanted:
        most = _resident_blocks(handle, meta, device_index)
        code.line(f"if x * y * z > {most}: {code.refer(refuse_to_cooperate)}()")
    if (grid := GridMap(*meta["grid"])).kind != "direct" or grid.merged:
        code.line(f"x, y, z = {code.refer(grid.hardware_extents)}(x, y, z)")
    if grid.kind == "flat" or kernel.grid[0].hi > MOST_BLOCKS_X:
        code.line(f"if x > {MOST_BLOCKS_X}: {code.refer(refuse_grid)}(x)")
    as_node = f"{code.refer(append)}({', '.join(['stream, x, y, z', *maps, *names])})"
    code.line(f"if type(stream) is {code.refer(Chain)}: return {as_node}")
    fields = ["x, y, z", code.refer(block), "stream", code.refer(attributes), *maps, *names]
    code.line(f"{code.refer(layout.pack_into)}(buffer, 0, {', '.join(fields)})")
    # With one GPU the right context is all but always current, and the driver refuses the launch if not.
    is_elsewhere = f"not {code.refer(driver.is_current)}({device_index}) or " * (driver.device_count() > 1)
    attempt = f"{code.refer(launch_kernel)}(config, {code.refer(function)}, parameters, None)"
    code.line(f"if {is_elsewhere}{attempt}: {code.refer(launch_in_context)}(config, parameters)")
    return code.finish(", ".join(["stream, x, y, z", *names]))
