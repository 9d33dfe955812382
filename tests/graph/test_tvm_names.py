"""A program written for TVM, in either spelling, through `zellige run`."""

import subprocess
import sys

import numpy as np
import pytest

from zellige.compat.aliases import stand_in

tvm = stand_in("tvm")

PROGRAM = """
from tvm import relax, relay, {tir}
from tvm.relax.analysis import get_var2val
from tvm.relax.dpl import *
from tvm.script import relax as R, {tir} as T
import numpy, tvm_ffi

@tvm.script.ir_module
class Module:
    @R.function(private=True)
    def main(x: R.Tensor(("n", 2), "float32")):
        y = R.add(x, x)
        return (y, x)

x = wildcard()
def double(expr, found):
    assert isinstance(found[x].{type}, relax.{tensor}) and isinstance(expr.{type}.shape[1], {tir}.IntImm)
    return found[x] * relax.const(2.0)

mod = tvm.IRModule({{"main": rewrite_call(is_op("relax.add")(x, x), double, Module["main"])}})
assert not tvm_ffi.structural_equal(mod, Module)
vm = relax.VirtualMachine({build}(mod, target="llvm"), tvm.cpu())
y, _ = vm["main"]({array}(numpy.ones((1, 2), "float32")))
print([var.{name} for var in get_var2val(mod["main"])], y.shape, y.dtype, y.numpy())
"""

OLD = dict(
    tir="tir",
    type="struct_info",
    tensor="TensorStructInfo",
    build="relax.build",
    array="tvm.nd.array",
    name="name_hint",
)
NEW = dict(
    tir="tirx", type="ty", tensor="TensorType", build="tvm.compile", array="tvm.runtime.tensor", name="name"
)


@pytest.mark.parametrize("spelling", [OLD, NEW], ids=["old", "new"])
def test_a_tvm_program_runs_unchanged(spelling, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM.format(**spelling))
    done = subprocess.run(
        [sys.executable, "-m", "zellige", "run", tmp_path / "program.py"], capture_output=True, text=True
    )
    assert done.stdout == "['y'] (1, 2) float32 [[2. 2.]]\n", done.stderr


@pytest.fixture
def module():
    return tvm.script.from_source("""
@I.ir_module
class Module:
    @R.function(private=True)
    def used(x: R.Tensor((2, 2), "float32")):
        return R.flatten(R.split(x, 1))

    @R.function(private=True)
    def unused(x: R.Tensor((2, 2), "float32")):
        return x

    @R.function
    def main(x: R.Tensor((2, 2), "float32")):
        return Module.used(x)
""")


@pytest.mark.parametrize("keyword", ["pipeline", "relax_pipeline"])
def test_a_build_runs_the_users_pipeline(module, keyword):
    flatten = tvm.relax.dpl.is_op("relax.flatten")(x := tvm.relax.dpl.wildcard())
    negate = tvm.relax.dpl.PatternMatchingRewriter.from_pattern(
        flatten, lambda expr, found: -tvm.relax.op.reshape(found[x], [4])
    )
    ones = np.ones((2, 2), "float32")
    assert tvm.relax.build(module, "llvm")(ones).tolist() == [1] * 4
    assert tvm.relax.build(module, "llvm", **{keyword: negate})(ones).tolist() == [-1] * 4


def test_dead_code_elimination_keeps_what_an_entry_leads_to(module):
    assert set(tvm.relax.transform.DeadCodeElimination()(module)) == {"main", "used"}
    assert set(tvm.relax.transform.DeadCodeElimination(["unused"])(module)) == set(module)


@pytest.mark.parametrize(
    "use",
    [
        lambda module: tvm.relax.build(module, "llvm", params={"x": np.ones((2, 2), "float32")}),
        lambda module: tvm.relax.build(module, "llvm", tir_pipeline=lambda mod: mod),
        lambda module: tvm.relax.build(module, "llvm", relax_pipeline="static_shape_tuning"),
        lambda module: tvm.transform.PassContext(num_evals=3),
        lambda module: tvm.runtime.empty((2, 2)).copyfrom(np.ones(2, "float32")),
        lambda module: tvm.runtime.empty(2).copyfrom(tvm.runtime.empty(2, "int32")),
        lambda module: tvm.device("metal"),
    ],
)
def test_what_would_be_ignored_is_refused(module, use):
    with pytest.raises(tvm.TVMError):
        use(module)


def test_a_device_keeps_its_number():
    assert tvm.device("cuda:1") == tvm.device("cuda", 1) == tvm.device(tvm.cuda(1)) == tvm.cuda(1)
