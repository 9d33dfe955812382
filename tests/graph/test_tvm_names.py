"""A program written for TVM, in either spelling, through `zellige run`."""

import subprocess
import sys

import pytest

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
