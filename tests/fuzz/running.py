"""Runs a program's source on a backend and compares every byte of its tensors with the interpreter's."""

import itertools
import linecache
import traceback
import warnings
import zlib
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import zellige
from zellige import dtypes
from zellige.cuda.sim import SimulatorBackend
from zellige.entry.targets import gpu_count
from zellige.errors import ResourceError, ZelligeError
from zellige.interpreter import scalars

_GUARD_ELEMENTS = 64


class Failure(NamedTuple):
    """`kind` stays the same while a program shrinks."""

    kind: str
    detail: str


def _edge_values(rng, dtype, count):
    words = rng.integers(0, 256, count * dtype.bytes, np.uint8).view(dtype.as_numpy())
    if dtype.is_float:
        special = [
            0.0,
            np.inf,
            np.nan,
            0.25,
            0.75,
            2.5,
            5.0,
            448.0,
            464.0,
            65520.0,
            2.0**31,
            2.0**63,
            1 + 2.0**-8,
        ]
        scaled = rng.integers(-4096, 4096, count) * 2.0 ** rng.integers(-20, 6, count)
        usual = np.where(
            rng.random(count) < 0.3, rng.choice(special, count) * rng.choice([-1, 1], count), scaled
        )
    else:
        usual = rng.choice(
            [0, 1, -1, 2, -3, 7, 100, 257, 2**24 + 1, dtype.lowest, min(dtype.highest, 2**63 - 1)], count
        )
    with scalars.quietly():
        usual = usual.astype(words.dtype) if dtype.bits > 8 else scalars.cast(usual, dtype)
    return np.where(rng.random(count) < 0.4, words, usual)


def _memory(name, dtype, shape, strides, contents):
    """A tensor's elements with guard bands, which are as random as the rest."""
    rng, dtype = np.random.default_rng(zlib.crc32(name.encode())), dtypes.parse(dtype)
    count = 2 * _GUARD_ELEMENTS + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if contents == "edges" and dtype.kind != "bool":
        return _edge_values(rng, dtype, count)
    low, high = (
        contents if isinstance(contents, tuple) else (-4 * dtype.is_signed, 1 if dtype == "bool" else 4)
    )
    with scalars.quietly():
        return scalars.cast(rng.integers(low, high + 1, count), dtype)


class Case:
    def __init__(self, source):
        filename, namespace = "fuzzed.py", {}
        linecache.cache[filename] = len(source), None, source.splitlines(True), filename
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            exec(compile(source, filename, "exec"), namespace)
        self.program, specs = namespace["main"], namespace["ARGUMENTS"]
        self.options, self.order = namespace.get("OPTIONS", {}), namespace.get("ORDER")
        self.specs = {param.name: specs[param.name] for param in self.program.func.params}
        self.initial = {
            name: _memory(name, *spec[:3], spec[4])
            for name, spec in self.specs.items()
            if isinstance(spec, tuple)
        }
        self.expected = self.run("interpreter")

    def compile(self, target):
        return zellige.compile(self.program, target=target, pass_configs=self.options)

    def run(self, target):
        device = "cuda" if target.startswith("cuda") else "cpu"
        storage = {
            name: torch.from_numpy(values.view(np.uint8)).to(device, copy=True)
            for name, values in self.initial.items()
        }

        def argument(name, spec):
            if isinstance(spec, str):
                return argument(spec, self.specs[spec])
            if name not in storage:
                return spec
            dtype, shape, strides, offset, _ = spec
            typed = storage[name].view(dtypes.parse(dtype).as_torch())
            return typed.as_strided(shape, strides, _GUARD_ELEMENTS + offset)

        with mock.patch.object(SimulatorBackend, "seed", self.order):
            self.compile(target)(*itertools.starmap(argument, self.specs.items()))
        return {name: data.cpu().numpy().view(self.initial[name].dtype) for name, data in storage.items()}

    def check(self, target):
        """None if the target agrees with the interpreter, or has too little memory for the program.

        Without a GPU, a CUDA target only has to compile it.
        """
        try:
            if target.startswith("cuda") and not gpu_count():
                self.compile(target)
                return None
            found = self.run(target)
        except ResourceError:
            return None
        except Exception as error:
            return describe(error)
        for name, expected in self.expected.items():
            with scalars.quietly():
                a, b = (x if x.dtype.kind in "biu" else x.astype("f8") for x in (found[name], expected))
            if len(wrong := np.flatnonzero((a != b) & ((a == a) | (b == b)))):
                first = wrong[:6]
                places = (first - _GUARD_ELEMENTS - self.specs[name][3]).tolist()
                detail = (
                    f"{len(wrong)} elements of {name} differ; at {places}: {a[first]}, expected {b[first]}"
                )
                return Failure("wrong result", detail)
        return None


def describe(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    kind = f"{type(error).__name__} in {frame.filename.rsplit('zellige/')[-1]}:{frame.name}"
    if isinstance(error, ZelligeError):
        return Failure(kind, str(error)[:1500])
    return Failure(kind, "".join(traceback.format_exception(error, limit=-3))[-900:])
