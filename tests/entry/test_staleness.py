"""A `@jit` function never runs a kernel that was traced from source or state that has changed since."""

import dataclasses
import functools
import importlib
import os
import sys
import types

import ml_dtypes
import numpy as np
import pytest
import torch

import zellige
import zellige.language as T
from zellige.errors import ProgramError, ZelligeWarning

MODULE = """import zellige, zellige.language as T

@zellige.jit
def eager(x):
    x: T.Tensor(({size},), T.float32)
    with T.Kernel(1, threads=1):
        x[0] = {value}

@zellige.jit
def lazy():
    @T.prim_func
    def main(x: T.Tensor(({size},), T.float32)):
        with T.Kernel(1, threads=1):
            x[0] = {value}
    return main
"""


def stored_by(kernel, *more, size=1):
    kernel(x := np.zeros(size, "float32"), *more)
    return x[0]


@pytest.fixture
def edit(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield (tmp_path / "edited.py").write_text
    del sys.modules["edited"]


@pytest.mark.parametrize(("size", "value"), [(1, 3), (2, 2)], ids=["body", "annotation alone"])
def test_each_version_of_a_reloaded_module_keeps_its_own_kernels(edit, size, value):
    edit(MODULE.format(size=1, value=2))
    old = types.SimpleNamespace(**vars(module := importlib.import_module("edited")))
    edit(MODULE.format(size=size, value=value) + "\n")
    importlib.reload(module)
    assert stored_by(module.eager, size=size) == stored_by(module.lazy(), size=size) == value
    assert stored_by(old.eager) == stored_by(old.lazy()) == 2


def test_an_edit_without_a_reload_changes_nothing(edit):
    edit(MODULE.format(size=1, value=2))
    module = importlib.import_module("edited")
    edit("\n\n" + MODULE.format(size=1, value=30))
    assert stored_by(module.eager) == stored_by(module.lazy()) == 2


def test_source_that_was_edited_before_anyone_read_it_is_refused(edit):
    edit(MODULE.format(size=1, value=2).replace("@zellige.jit", ""))
    module = importlib.import_module("edited")
    edit(MODULE.format(size=1, value=30).replace("@zellige.jit", ""))
    with pytest.raises(ProgramError, match="has been edited since Python loaded it"):
        module.lazy()


def test_a_function_without_source_says_so():
    exec(MODULE.format(size=1, value=2), names := {})
    with pytest.raises(ProgramError, match="the source of eager cannot be read"):
        stored_by(names["eager"])


SCALE, SIZE, SETTINGS, TABLE, ARRAY, TENSOR = 2.0, 1, {"scale": 2}, [0, 2], np.full(1, 2), torch.tensor(2)


class Config:
    shared = 2

    def __init__(self):
        self.scale, self.steps = 2, 0

    @property
    def doubled(self):
        return 2 * self.scale


class Derived(Config):
    pass


CONFIG, LATE = Config(), {}
cached = functools.cache(lambda: {"scale": 2})


def helper():
    return SCALE


@T.macro
def macro():
    return helper()


def set_global(name, value):
    return lambda patch: patch.setitem(globals(), name, value)


WAYS = {
    "global": (lambda: SCALE, set_global("SCALE", 3.0)),
    "global of a macro's helper": (macro, set_global("SCALE", 3.0)),
    "helper": (lambda: helper(), set_global("helper", lambda: 3)),
    "helper's code": (
        lambda: helper(),
        lambda patch: patch.setattr(helper, "__code__", (lambda: 3).__code__),
    ),
    "dict": (lambda: SETTINGS["scale"], lambda patch: patch.setitem(SETTINGS, "scale", 3)),
    "new key": (lambda: SETTINGS.get("other", 2), lambda patch: patch.setitem(SETTINGS, "other", 3)),
    "list": (lambda: TABLE[-1], lambda patch: TABLE.append(TABLE[-1] + 1)),
    "attribute": (lambda: CONFIG.scale, lambda patch: patch.setattr(CONFIG, "scale", 3)),
    "property": (lambda: CONFIG.doubled / 2, lambda patch: patch.setattr(CONFIG, "scale", 3)),
    "class": (lambda: CONFIG.shared, lambda patch: patch.setattr(Config, "shared", 3)),
    "override": (lambda: Derived.shared, lambda patch: patch.setattr(Derived, "shared", 3, raising=False)),
    "cached object": (lambda: cached()["scale"], lambda patch: patch.setitem(cached(), "scale", 3)),
    "set up on first use": (
        lambda: LATE.setdefault("scale", [2])[0],
        lambda patch: LATE["scale"].insert(0, 3),
    ),
    "array": (lambda: int(ARRAY[0]), lambda patch: np.add(ARRAY, 1, out=ARRAY)),
    "shape": (lambda: ARRAY.shape[0], set_global("ARRAY", np.zeros(2))),
    "tensor": (lambda: TENSOR.item(), lambda patch: TENSOR.data.add_(1)),
    "environment": (lambda: int(os.environ.get("A_SCALE", 2)), lambda patch: patch.setenv("A_SCALE", "3")),
    "installed module": (lambda: ml_dtypes.a_scale, lambda patch: patch.setattr(ml_dtypes, "a_scale", 3)),
    "torch's setting": (
        lambda: int(torch.backends.cuda.matmul.allow_tf32),
        lambda patch: torch.set_float32_matmul_precision("high"),
    ),
    "getenv": (lambda: int(os.getenv("A_SCALE", 2)), lambda patch: patch.setenv("A_SCALE", "3")),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_call_sees_what_has_changed(way, monkeypatch, request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    read, change = WAYS[way]
    monkeypatch.setattr(ml_dtypes, "a_scale", 2, raising=False)

    @zellige.jit(target="interpreter")
    def eager(x: T.Tensor((1,))):
        with T.Kernel(1, threads=1):
            x[0] = read()

    @zellige.jit(target="interpreter")
    def lazy(given):
        value = given()

        @T.prim_func
        def main(x: T.Tensor((1,))):
            with T.Kernel(1, threads=1):
                x[0] = value

        return main

    before = stored_by(eager)
    assert stored_by(lazy(read)) == before and lazy(read) is lazy(read)
    change(monkeypatch)
    assert stored_by(eager) == stored_by(lazy(read)) == before + 1


def test_a_call_sees_a_closure_an_argument_and_an_annotation_change(monkeypatch):
    offset, config = 0, Config()

    @zellige.jit(target="interpreter")
    def eager(x, options):
        x: T.Tensor((SIZE,))
        with T.Kernel(1, threads=1):
            x[0] = options[0].scale + offset

    assert stored_by(eager, [config]) == 2
    offset = 10
    assert stored_by(eager, [config]) == 12
    config.scale = 3
    assert stored_by(eager, [config]) == 13
    monkeypatch.setitem(globals(), "SIZE", 2)
    assert stored_by(eager, [config], size=2) == 13


def test_what_a_trace_does_not_read_or_itself_changes_causes_no_other(monkeypatch):
    config, log = Config(), {"traces": 0, "scale": 1}

    @zellige.jit(target="interpreter")
    def eager(x: T.Tensor((1,)), number):
        with T.Kernel(1, threads=1):
            log["traces"] += 1
            x[0] = config.scale * number * log["scale"] * ARRAY.shape[0]
            x[0] *= SETTINGS["scale"] // 2 * int(os.getenv("A_SCALE", "1"))

    for _ in range(3):
        config.steps += 1
        monkeypatch.setitem(SETTINGS, "steps", config.steps)
        monkeypatch.setenv("SOME_STEPS", str(config.steps))
        monkeypatch.setitem(globals(), "ARRAY", np.ones(1))
        assert (stored_by(eager, 1), stored_by(eager, 2)) == (2, 4)
    assert log["traces"] == 2
    log["scale"] = 5
    assert stored_by(eager, 1) == 10
    log["scale"] = 1
    assert stored_by(eager, 1) == 2 and log["traces"] == 3


def test_a_dataclass_is_also_keyed_by_its_other_attributes():
    @dataclasses.dataclass
    class Options:
        given: dataclasses.InitVar[int]

        def __post_init__(self, given):
            self.scale = given

    @zellige.jit(target="interpreter")
    def eager(x: T.Tensor((1,)), options):
        with T.Kernel(1, threads=1):
            x[0] = options.scale

    assert [stored_by(eager, Options(n)) for n in (1, 2)] == [1, 2]


def test_state_that_changes_at_every_call_is_named():
    config = Config()

    @zellige.jit(target="interpreter")
    def eager(x: T.Tensor((1,))):
        with T.Kernel(1, threads=1):
            x[0] = config.steps

    with pytest.warns(ZelligeWarning, match="config.steps keeps changing"):
        for config.steps in range(10):
            assert stored_by(eager) == config.steps
