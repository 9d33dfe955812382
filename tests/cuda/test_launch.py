"""The launcher, against a driver that only records what it is asked."""

import ctypes
import json
import struct
import threading
from ctypes import POINTER, c_int, c_uint, c_uint64, c_void_p
from dataclasses import replace
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as bindings

import zellige
import zellige.language as T
from zellige import dtypes, export
from zellige.cuda import driver, graphs
from zellige.cuda.backend import CudaBackend
from zellige.cuda.isa import CudaProgram, TensorMap
from zellige.cuda.launch import describe
from zellige.errors import DeviceError, ResourceError
from zellige.ir import Buffer, Call, Kernel, Store, Var, arith, build
from zellige.ir.patches import Patches
from zellige.runtime.arrays import Device
from zellige.runtime.backend import GridTooLarge, Options, kernel_arguments
from zellige.runtime.launcher import launcher_on_addresses
from zellige.simt.grid import GridMap, hardware_blocks

SUCCESS = bindings.CUresult.CUDA_SUCCESS
FUNCTION, EMPTY_TENSORS, FIRST_CONTEXT = 0x7F00_0000_1000, 0x7F00_0000_2000, 0x7F00_0000_3000
ADDRESS, STREAM = 0x7F12_3456_7800, 0x5555_0000_0040


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(c_int)),
        ("attribute_count", c_uint),
    )


def described(key, value):
    """A launch attribute, as the bindings read it."""
    name = bindings.CUlaunchAttributeID(key).name.removeprefix("CU_LAUNCH_ATTRIBUTE_")
    return name, {
        "PROGRAMMATIC_STREAM_SERIALIZATION": value.programmaticStreamSerializationAllowed,
        "COOPERATIVE": value.cooperative,
        "CLUSTER_DIMENSION": (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z),
    }[name]


class MockDriver:
    """Stands for both the bindings and the library. The library's calls cross a real C boundary."""

    CUresult, CUfunction_attribute = bindings.CUresult, bindings.CUfunction_attribute

    def __init__(self):
        self.gpus, self.status, self.formats = 1, 0, ()
        self.launches, self.maps, self.modules, self.settings = [], [], [], {}
        self._contexts = {}
        sizes, counts = POINTER(c_uint64), POINTER(c_uint)
        self.library = SimpleNamespace(
            cuLaunchKernelEx=self._exported(
                self._launch, POINTER(LaunchConfig), c_void_p, POINTER(c_void_p), c_void_p
            ),
            cuTensorMapEncodeTiled=self._exported(
                self._encode, c_void_p, c_int, c_uint, c_void_p, sizes, sizes, counts, counts, *[c_int] * 4
            ),
            cuTensorMapEncodeIm2col=self._exported(
                self._encode_patches,
                *(c_void_p, c_int, c_uint, c_void_p, sizes, sizes, POINTER(c_int), POINTER(c_int)),
                *(c_uint, c_uint, counts, *[c_int] * 4),
            ),
            cuCtxGetCurrent=self._exported(self._get_current, POINTER(c_void_p)),
        )

    def _exported(self, function, *types):
        callback = ctypes.CFUNCTYPE(c_int, *types)(function)
        untyped = ctypes.cast(callback, ctypes.CFUNCTYPE(c_int))
        untyped.argtypes = None
        return untyped

    @property
    def stack(self):
        return self._contexts.setdefault(threading.current_thread(), [0])

    def _get_current(self, result):
        result[0] = self.stack[-1]
        return 0

    def _launch(self, config, function, parameters, extra):
        if self.stack[-1] != self.modules[-1].context:
            return 400
        config = config.contents
        values = [
            struct.unpack(code, ctypes.string_at(parameters[i], struct.calcsize(code)))[0]
            for i, code in enumerate(self.formats)
        ]
        first, size = ctypes.cast(config.attributes, c_void_p).value, 72
        listed = (bindings.CUlaunchAttribute(_ptr=first + size * i) for i in range(config.attribute_count))
        attributes = [described(attribute.id, attribute.value) for attribute in listed]
        shape = list(config.grid), list(config.block), config.shared_bytes
        self.launches.append(
            SimpleNamespace(
                function=function, shape=shape, stream=config.stream, values=values, attributes=attributes
            )
        )
        return self.status

    def _encode(
        self, result, kind, rank, address, extents, strides, box, steps, interleave, swizzle, l2, fill
    ):
        if result % 64 or address % 16 or 0 in extents[:rank] or any(s % 16 for s in strides[: rank - 1]):
            return 1
        self.maps.append(
            (kind, address, extents[:rank], strides[: rank - 1], box[:rank], steps[:rank], swizzle)
        )
        ctypes.memset(result, len(self.maps), 128)
        return 0

    def _encode_patches(self, *arguments):
        *_, extents, _, lower, upper, channels, pixels, steps, _, swizzle, _, _ = arguments
        if any(size + upper[0] <= lower[0] for size in extents[1:3]):
            return 1
        self.maps.append((extents[:4], lower[:2], upper[:2], channels, pixels, steps[:4], swizzle))
        return 0

    def cuDeviceGetCount(self):
        return SUCCESS, self.gpus

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)
        return (SUCCESS,)

    def cuCtxPopCurrent(self):
        return SUCCESS, self.stack.pop()

    def cuCtxSetCurrent(self, context):
        self.stack[-1] = context
        return (SUCCESS,)

    def cuModuleLoadData(self, image):
        self.modules.append(SimpleNamespace(image=image, context=self.stack[-1]))
        return SUCCESS, self.modules[-1]

    def cuModuleGetFunction(self, module, name):
        assert name in module.image
        return SUCCESS, bindings.CUfunction(FUNCTION)

    def cuModuleGetGlobal(self, module, name):
        assert name in module.image
        return SUCCESS, bindings.CUdeviceptr(EMPTY_TENSORS), 16

    def cuFuncSetAttribute(self, function, attribute, value):
        self.settings[attribute.name.removeprefix("CU_FUNC_ATTRIBUTE_")] = value
        return (SUCCESS,)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        assert int(bindings.CUfunction(function)) == FUNCTION and self.stack[-1] == self.modules[-1].context
        return SUCCESS, min(2048 // threads, 233472 // (shared_bytes + 1024))

    def cuGetErrorString(self, result):
        return SUCCESS, b"it was told to"


@pytest.fixture
def mock(monkeypatch):
    fake = MockDriver()
    monkeypatch.setattr(driver, "api", lambda: fake)
    monkeypatch.setattr(driver, "library", lambda: fake.library)
    monkeypatch.setattr(driver, "_primary_context", lambda index: FIRST_CONTEXT + index)
    monkeypatch.setattr(
        driver, "device_info", lambda _: driver.DeviceInfo("H100", "sm_90a", 132, 232448, 233472)
    )
    return fake


def loaded(
    body=(), arch="sm_90a", device_index=0, grid="direct", workers=0, shared_bytes=0, merged=(), **fields
):
    blocks, thread = hardware_blocks(), arith.counter("thread", 96)
    kernel = Kernel("probe", blocks, (arith.ONE,) * 3, thread, 96, tuple(body))
    arguments, grid_map = kernel_arguments(kernel), GridMap(grid, workers, merged)
    calls = tuple(stmt for stmt in body if isinstance(stmt, Call))
    program = CudaProgram("probe", arguments, grid_map, blocks, thread, 96, calls, {}, shared_bytes, **fields)
    backend = CudaBackend(arch)
    binary = backend.assemble(kernel, program, Options())
    return backend.load(kernel, replace(binary, meta=json.loads(json.dumps(binary.meta))), device_index)


def uses(*scalars):
    return [Call("print", scalars, {"texts": ("",) * (len(scalars) + 1)})]


def test_a_launch_passes_its_grid_stream_and_arguments(mock):
    kinds = [dtypes.bool_, dtypes.float64, dtypes.int8, dtypes.bfloat16, dtypes.uint64, dtypes.index]
    scalars = [*(Var("s", dtype) for dtype in kinds), Var("n", dtypes.index, (-5, 2**31 - 1))]
    element = build.load(build.buffer("data", dtypes.float32, (4,), "global"), 0)
    mock.formats, values = "Q?dbfQqi", [ADDRESS, True, 0.1, -3, 1.5, 2**64 - 1, -(2**40), -5]
    loaded(uses(element, *scalars))(STREAM, 2, 3, 4, *values)
    (launch,) = mock.launches
    assert (launch.function, launch.stream, launch.values) == (FUNCTION, STREAM, values)
    assert (launch.shape, launch.attributes, mock.settings) == (([2, 3, 4], [96, 1, 1], 0), [], {})


def test_the_grid_map_shapes_the_hardware_grid(mock):
    loaded(grid="folded")(0, 5, 70000, 1)
    loaded(grid="flat", workers=132)(0, 50, 60, 70)
    assert [launch.shape[0] for launch in mock.launches] == [[5, 65535, 2], [132, 1, 1]]
    with pytest.raises(DeviceError, match="a grid of 4294967296 blocks"):
        loaded(grid="flat")(0, 1 << 16, 1 << 16, 1)


def test_large_shared_memory_is_asked_for_or_refused(mock):
    loaded(shared_bytes=200_000)(0, 1, 1, 1)
    assert mock.settings["MAX_DYNAMIC_SHARED_SIZE_BYTES"] == mock.launches[0].shape[2] == 200_000
    with pytest.raises(ResourceError, match=r"300000 bytes.*allows 232448"):
        loaded(shared_bytes=300_000)


def test_only_a_kernel_that_awaits_earlier_ones_may_overlap_them(mock):
    for arch in ("sm_90a", "sm_80"):
        loaded([Call("await_earlier_kernels")], arch)(0, 1, 1, 1)
    assert [launch.attributes for launch in mock.launches] == [[("PROGRAMMATIC_STREAM_SERIALIZATION", 1)], []]


@pytest.mark.parametrize("size", [8, 16])
def test_clusters_lie_along_x_and_large_ones_are_asked_for(mock, size):
    loaded([Call("await_earlier_kernels")], grid="flat", cluster_size=size)(0, 4, 12, 1)
    (launch,) = mock.launches
    assert launch.attributes == [
        ("CLUSTER_DIMENSION", (size, 1, 1)),
        ("PROGRAMMATIC_STREAM_SERIALIZATION", 1),
    ]
    assert launch.shape[0] == [48, 1, 1]
    assert mock.settings == ({"NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 1} if size > 8 else {})


def test_a_folded_cluster_is_launched_as_one_block(mock):
    loaded(merged=(2, 3))(0, 4, 12, 1)
    assert (mock.launches[0].shape[0], mock.launches[0].attributes) == ([2, 4, 1], [])


def test_a_cooperative_launch_is_made_only_if_all_its_blocks_fit(mock):
    launch = loaded([Call("await_earlier_kernels"), Call("grid_meeting")], shared_bytes=100_000)
    launch(0, 132, 2, 1)
    with pytest.raises(GridTooLarge):
        launch(0, 5, 1, 53)
    assert [launch.attributes for launch in mock.launches] == [[("COOPERATIVE", 1)]]
    mock.status = bindings.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE
    with pytest.raises(GridTooLarge):
        launch(0, 132, 2, 1)


def test_an_export_for_a_gpu_keeps_both_ways_past_a_grid_barrier(mock, tmp_path):
    @T.prim_func
    def program(a: T.Tensor((T.dynamic("blocks"),))):
        with T.Kernel(a.shape[0], threads=1024) as block:
            last = a[a.shape[0] - 1 - block]
            T.sync_grid()
            a[block] = last

    export.save(zellige.compile(program), tmp_path / "kernel", target="cuda:sm_90a")
    stored, device = export.load(tmp_path / "kernel"), Device("cuda", 0)
    signature, kernels = stored._signature, stored._load(stored.processor.target, device)
    for blocks in (264, 265):
        launcher_on_addresses(signature, kernels, device)(blocks, 0, STREAM, 2 * ADDRESS, ADDRESS)
    kinds = [(launch.shape[0][0], launch.attributes[0][0]) for launch in mock.launches]
    assert kinds == [(264, "COOPERATIVE"), *[(265, "PROGRAMMATIC_STREAM_SERIALIZATION")] * 2]


@pytest.mark.parametrize("has_edge_data", [True, False])
def test_launches_become_a_graph_whose_edges_allow_overlap(mock, has_edge_data):
    nodes, edges, calls, attributes = [], [], [], []

    def add_node(node, graph, after, count, address):
        fields = bindings.CUDA_KERNEL_NODE_PARAMS(_ptr=address)
        value = c_int.from_address(c_void_p.from_address(fields.kernelParams).value).value
        nodes.append((int(fields.func), fields.gridDimY, fields.blockDimX, fields.sharedMemBytes, value))
        node[0] = len(nodes)
        edges.extend((before, node[0], 0, 0) for before in after[:count])
        return 0

    def add_edge(graph, before, after, address, count):
        data = bindings.CUgraphEdgeData(_ptr=address)
        edges.append((before[0], after[0], data.from_port, data.type))
        return 0

    def set_attribute(node, key, address):
        attributes.append((node, *described(key, bindings.CUkernelNodeAttrValue(_ptr=address))))
        return 0

    handles, library = POINTER(c_void_p), mock.library
    library.cuGraphKernelNodeSetAttribute = mock._exported(set_attribute, c_void_p, c_int, c_void_p)
    library.cuGraphAddKernelNode_v2 = mock._exported(add_node, handles, c_void_p, handles, c_uint64, c_void_p)
    if has_edge_data:
        library.cuGraphAddDependencies_v2 = mock._exported(
            add_edge, c_void_p, handles, handles, c_void_p, c_uint64
        )
    for name in ("Create", "InstantiateWithFlags", "Destroy", "Launch", "ExecDestroy"):
        setattr(library, f"cuGraph{name}", lambda *arguments, name=name: calls.append(name))
    library.cuThreadExchangeStreamCaptureMode = lambda mode: 0
    number = uses(Var("n", dtypes.int32))
    plain, early = loaded(number), loaded([Call("await_earlier_kernels"), *number], shared_bytes=64)
    meeting = loaded([Call("await_earlier_kernels"), Call("grid_meeting"), *number])
    kernels = early, early, plain, meeting, early, loaded(number, cluster_size=2)
    graphs.Graph(lambda chain: [k(chain, 1, n, 1, -n) for n, k in enumerate(kernels, 1)], 0).launch(0)
    assert attributes == [(4, "COOPERATIVE", 1), (6, "CLUSTER_DIMENSION", (2, 1, 1))]
    assert nodes[:3] == [(FUNCTION, 1, 96, 64, -1), (FUNCTION, 2, 96, 64, -2), (FUNCTION, 3, 96, 0, -3)]
    programmatic = (
        bindings.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
        bindings.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC,
    )
    assert edges == [
        (1, 2, *(programmatic if has_edge_data else (0, 0))),
        (2, 3, 0, 0),
        (3, 4, 0, 0),
        (4, 5, 0, 0),
        (5, 6, 0, 0),
    ]
    assert (calls, mock.launches) == (
        ["Create", "InstantiateWithFlags", "Destroy", "Launch", "ExecDestroy"],
        [],
    )


def test_threads_launch_with_their_own_arguments_and_get_a_context(mock):
    mock.formats, launch = "i", loaded(uses(Var("n", dtypes.int32)))
    threads = [
        threading.Thread(target=lambda n=n: [launch(0, n, 1, 1, n) for _ in range(50)]) for n in range(1, 5)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(mock.launches) == 200
    assert all(launch.shape[0][0] == launch.values[0] for launch in mock.launches)


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_launch_uses_its_devices_context_and_restores_the_callers(mock, gpus):
    mock.gpus, mock.stack[-1] = gpus, 0xBEEF
    loaded(device_index=gpus - 1)(0, 1, 1, 1)
    assert (len(mock.launches), mock.modules[0].context, mock.stack) == (
        1,
        FIRST_CONTEXT + gpus - 1,
        [0xBEEF],
    )


def test_a_launch_on_a_second_gpu_does_not_make_it_the_threads_default(mock):
    mock.gpus = 2
    loaded(device_index=1)(0, 1, 1, 1)
    assert (len(mock.launches), mock.stack) == (1, [0])


def test_a_refused_launch_names_the_kernel(mock):
    mock.status = 701
    with pytest.raises(DeviceError, match=r"launch the kernel 'probe'.*OUT_OF_RESOURCES"):
        loaded()(0, 1, 1, 1)


def test_an_older_architecture_is_rebuilt_for_the_device_and_a_newer_one_refused(mock):
    loaded(arch="sm_80")
    assert b"sm_90a" in mock.modules[0].image
    with pytest.raises(DeviceError, match="sm_100 cannot run on GPU 0"):
        loaded(arch="sm_100")


def test_maps_for_patches_and_for_sums_say_what_the_hardware_must_know(mock):
    image = build.buffer("image", dtypes.float16, (2, 9, 7, 64), "global")
    sums, tile = build.buffer("sums", dtypes.float32, (8, 32), "global"), build.region(image, (0,) * 4)
    kernel = Kernel(
        "probe",
        hardware_blocks(),
        (arith.ONE,) * 3,
        arith.counter("thread", 32),
        32,
        tuple(uses(tile.origin, build.load(sums, 0, 0))),
    )
    maps = TensorMap(image, (40, 1, 1, 32), 64, Patches(3, 2, 2, 1)), TensorMap(sums, (8, 32), 128)
    plain = CudaProgram(
        "probe", (image, sums), GridMap("direct"), hardware_blocks(), kernel.thread, 32, (), {}, 0
    )
    binary = CudaBackend("sm_90a").assemble(kernel, replace(plain, tensor_maps=maps), Options())
    adding = replace(plain, tensor_maps=maps, body=(Call("tma_store", (), {"map": 1, "adds": True}),))
    binary.meta["tensor_maps"][:] = describe(kernel, adding, False)["tensor_maps"]
    mock.formats = "128s", "128s", "Q", "Q"
    CudaBackend("sm_90a").load(kernel, binary, 0)(0, 1, 1, 1, ADDRESS, ADDRESS)
    assert mock.maps[0] == ([64, 7, 9, 2], [-1, -1], [-3, -3], 32, 40, [1, 2, 2, 1], 2)
    assert mock.maps[1][0] == bindings.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32


def test_an_empty_batch_of_images_has_a_map_for_patches(mock):
    count = Var("count", dtypes.index, (0, 2**31 - 1))
    image = build.buffer("image", dtypes.float16, (count, 9, 7, 64), "global")
    patches = TensorMap(image, (40, 1, 1, 32), 64, Patches(3, 1, 1, 0))
    mock.formats = "128s", "Q", "i"
    store = Store(image, (arith.ZERO,) * 4, build.const(0, image.dtype))
    loaded([store], tensor_maps=(patches,))(0, 1, 1, 1, 0, 0)
    assert mock.maps[0][0] == [1, 7, 9, 1]


@pytest.mark.parametrize(
    ("gpu", "rows", "is_cleared"), [("sm_100a", 512, True), ("sm_100a", 513, False), ("sm_90a", 512, False)]
)
def test_blackwell_maps_of_small_tensors_lose_the_bit_that_drivers_set_wrongly(
    mock, monkeypatch, gpu, rows, is_cleared
):
    monkeypatch.setattr(driver, "device_info", lambda _: driver.DeviceInfo("", gpu, 132, 232448, 233472))
    data = Buffer(
        "data", dtypes.float16, (arith.lift(rows), arith.lift(64)), (arith.lift(128), arith.ONE), "global"
    )
    mock.formats, mock.maps = ("128s", "Q"), [None] * 254  # The next map is filled with 255.
    store = Store(data, (arith.ZERO,) * 2, build.const(0, data.dtype))
    launch = loaded([store], gpu, tensor_maps=(TensorMap(data, (8, 64), 128),))
    launch(0, 1, 1, 1, ADDRESS)
    assert struct.unpack("16q", mock.launches[0].values[0]) == (-1, ~(is_cleared << 21), *[-1] * 14)


def test_tensor_maps_follow_the_arguments_and_are_cached(mock):
    rows, pitch = (Var(name, dtypes.index, (0, 2**31 - 1)) for name in ("rows", "pitch"))
    shape, strides = (rows, arith.lift(4), arith.lift(100)), (pitch, arith.lift(104), arith.ONE)
    data = Buffer("data", dtypes.bfloat16, shape, strides, "global")
    store = Store(data, (arith.ZERO,) * 3, build.const(0, data.dtype))
    launch, mock.formats = (
        loaded([store], tensor_maps=(TensorMap(data, (8, 1, 64), 128),)),
        ("128s", "Q", "i", "i"),
    )
    for arguments in [
        (ADDRESS, 9, 512),
        (ADDRESS, 9, 512),
        (ADDRESS + 16, 9, 512),
        (ADDRESS, 1, 7),
        (0, 0, 512),
    ]:
        launch(0, 1, 1, 1, *arguments)
    tiling = [64, 1, 8], [1, 1, 1], bindings.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B
    two_bytes = bindings.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16
    assert mock.maps == [
        (two_bytes, ADDRESS, [100, 4, 9], [208, 1024], *tiling),
        (two_bytes, ADDRESS + 16, [100, 4, 9], [208, 1024], *tiling),
        (two_bytes, ADDRESS, [100, 4, 1], [208, 208], *tiling),
        (two_bytes, EMPTY_TENSORS, [1, 1, 1], [16, 16], *tiling),
    ]
    assert [launch.values[0] for launch in mock.launches] == [bytes([n]) * 128 for n in (1, 1, 2, 3, 4)]
    assert mock.launches[2].values[1:] == [ADDRESS + 16, 9, 512]
    with pytest.raises(DeviceError, match=r"tensor map for 'data'.*\[14, 208\] bytes"):
        launch(0, 1, 1, 1, ADDRESS, 2, 7)
