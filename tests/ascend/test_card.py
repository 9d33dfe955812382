"""The way to a card, with stand-ins for CANN's last compiler stage, ACL and torch_npu.

The stand-in for ACL has the C signatures of its manual. It unpacks a launch as Huawei's compiler lays out a
kernel's arguments, and runs the simulator's code for that kernel.
"""

import contextlib
import ctypes
import os
import struct
import sys
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from types import SimpleNamespace

import pytest
import torch

import zellige
import zellige.language as T
from zellige import cli, kernels
from zellige.ascend import acl, simulator
from zellige.ascend.target import CHIPS
from zellige.cpu import toolchain
from zellige.entry import targets
from zellige.errors import DeviceError, ExecutionError
from zellige.runtime import arrays
from zellige.runtime.backend import Caveats, Options

STREAM, SIGNALS = 0x7F00_0000_1000, 0x7F00_0000_2000


@T.prim_func
def scale(x: T.Tensor((T.dynamic("n"),)), out: T.Tensor((T.dynamic("n"),)), factor: T.float32):
    with T.Kernel(T.ceildiv(x.shape[0], 64)) as block:
        for i in T.Parallel(64):
            T.device_assert(x[block * 64 + i] >= 0, "negative")
            out[block * 64 + i] = factor * x[block * 64 + i]


def on_card(tensor):
    return arrays.view_of(tensor, "")._replace(device=arrays.Device("npu"), is_torch=False)


def forget_devices():
    for cached in (arrays.npu_count, arrays.stream_reader, targets.backend_for, kernels.config.get_device):
        cached.cache_clear()


class Card:
    def __init__(self, chip):
        self.chip, self.error, self.launches = chip, 0, []
        binary = simulator.AscendSimulator(chip).compile(scale.func.body[0], Options(), Caveats())
        simulator._load_runtime()
        self.code, handle = toolchain.link(binary.code, ["kernel"], {}), POINTER(c_void_p)
        self.aclrtBinaryLoadFromData = CFUNCTYPE(c_int, c_void_p, c_size_t, c_void_p, handle)(self.load)
        self.aclrtBinaryGetFunction = CFUNCTYPE(c_int, c_void_p, c_char_p, handle)(self.find)
        self.aclrtGetHardwareSyncAddr = CFUNCTYPE(c_int, handle)(self.signals)
        parameters = c_void_p, c_uint32, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t
        self.aclrtLaunchKernelWithHostArgs = CFUNCTYPE(c_int, *parameters)(self.launch)

    def load(self, data, length, options, handle):
        first, count = struct.unpack("PN", ctypes.string_at(options, 16))
        self.loaded = ctypes.string_at(data, length), count, *struct.unpack("iI", ctypes.string_at(first, 8))
        handle[0] = 1 << 40
        return 0

    def find(self, binary, name, function):
        function[0] = self.code[name.decode()]
        return binary != 1 << 40

    def signals(self, address):
        address[0] = SIGNALS
        return 0

    def launch(self, function, cores, stream, config, arguments, size, placeholders, count):
        layout = "P" * ("ffts" in self.chip.features) + "PP PPP qf iii 0q"
        *hidden, x, flags, out, n, factor, across, down, deep = struct.unpack(
            layout, ctypes.string_at(arguments, size)
        )
        self.launches.append((cores, stream, hidden))
        memrefs = [ctypes.c_int64(field) for at in (0, 0, x, flags, out) for field in (at, at, 0, 0, 1)]
        for core in range(cores):
            scalars = ctypes.c_int64(n), ctypes.c_float(factor)
            CFUNCTYPE(None)(function)(*memrefs, *scalars, across, down, deep, core, 0, 0)
        return self.error


@pytest.fixture
def install(monkeypatch, tmp_path, empty_cache):
    def install(arch, has_cann=True):
        card = Card(CHIPS[arch])
        npu = SimpleNamespace(
            device_count=lambda: 1,
            current_device=lambda: 0,
            get_device_name=lambda ordinal=0: card.chip.soc,
            device=lambda ordinal: contextlib.nullcontext(),
            current_stream=lambda ordinal=0: SimpleNamespace(npu_stream=STREAM),
        )
        monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=npu))
        monkeypatch.setattr(torch, "npu", npu, raising=False)
        on_host = SimpleNamespace(
            npu=npu, int32=torch.int32, zeros=lambda n, dtype, device: torch.zeros(n, dtype=dtype)
        )
        monkeypatch.setattr(acl, "torch_with_npu", lambda: on_host)
        monkeypatch.setattr(acl, "library", lambda: card)
        for name in ("hivmc", "hivmc-a5") * has_cann:
            script = (
                'while [ $# -gt 1 ]; do [ "$1" = -o ] && printf machine-code > "$2.o"; shift; done; exit 0'
            )
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        forget_devices()
        return card

    yield install
    monkeypatch.undo()
    forget_devices()


@pytest.mark.parametrize(("arch", "cores", "hidden"), [("950", 64, [0, 0]), ("910b", 48, [SIGNALS, 0, 0])])
def test_tensors_on_a_card_are_launched_through_acl_on_their_stream(install, arch, cores, hidden):
    card, kernel = install(arch), zellige.compile(scale)
    assert kernels.config.is_ascend() and kernels.config.get_device() == "npu"
    assert kernels.config.get_max_ub_per_vector_core() == card.chip.shared_bytes_per_block
    x, out = torch.rand(2, 5000)
    kernel(on_card(x), on_card(out), 3.0)
    assert torch.equal(out, 3 * x)
    assert card.loaded == (b"machine-code", 1, 2, 0x41415246)
    assert card.launches == [(cores, STREAM, hidden)]
    with pytest.raises(ExecutionError, match="negative"):
        kernel(on_card(-x), on_card(out), 3.0)
    card.error = 507015
    with pytest.raises(DeviceError, match="aclrtLaunchKernelWithHostArgs failed with the ACL error 507015"):
        kernel(on_card(x), on_card(out), 3.0)


def test_without_cann_a_kernel_is_accepted_and_cannot_be_launched(install):
    install("950", has_cann=False)
    kernel = zellige.compile(scale, target="ascend:950")
    assert "func.func @kernel" in kernel.get_kernel_source()
    with pytest.raises(DeviceError, match="hivmc, is not on the PATH"):
        kernel(on_card(torch.ones(8)), on_card(torch.ones(8)), 3.0)


def test_doctor_tries_the_simulator_and_says_what_a_card_needs(capsys):
    cli.main(["doctor"])
    report = capsys.readouterr().out
    assert "Huawei's compiler accepts kernels" in report
    assert kernels.config.is_ascend() != ("install the driver, CANN and torch_npu" in report)
