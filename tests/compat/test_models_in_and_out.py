"""Importing, exporting and timing a model under TVM's names."""

import numpy as np
import pytest
import torch

from zellige.compat.aliases import stand_in
from zellige.export import ExportError

tvm = stand_in("tvm")
relax = tvm.relax
detach_params, nn = relax.frontend.detach_params, relax.frontend.nn
from_exported_program, from_fx = relax.frontend.torch.from_exported_program, relax.frontend.torch.from_fx


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 2)).eval()


def test_an_exported_program_goes_through_a_library(tmp_path):
    model, x = network(), torch.randn(3, 5)
    program = torch.export.export(model, (x,))
    mod = from_exported_program(program, keep_params_as_input=True, unwrap_unit_return_tuple=True)
    assert mod["main"].attrs["num_input"] == 1
    mod, params = detach_params(mod)
    tvm.compile(mod, "llvm").export_library(tmp_path / "model.so")
    vm = relax.VirtualMachine(tvm.runtime.load_module(tmp_path / "model.so"), tvm.cpu())
    result = vm["main"](tvm.runtime.tensor(x.numpy()), *params["main"])
    np.testing.assert_allclose(result.numpy(), model(x).detach().numpy(), atol=1e-5)


def test_a_traced_module_keeps_its_lone_result():
    model, x = network(), torch.randn(3, 5)
    mod = from_fx(torch.fx.symbolic_trace(model), [((3, 5), "float32")])
    torch.testing.assert_close(relax.build(mod, "llvm")(x), model(x).detach())


class Two(nn.Module):
    def double(self, x):
        return x * 2

    def total(self, x):
        return nn.sum(x)


@pytest.fixture(scope="module")
def two():
    spec = {"x": nn.spec.Tensor(["n"], "float32")}
    return relax.build(Two().export_tvm({"double": spec, "total": spec})[0], "llvm")


def test_a_library_holds_every_public_function(two, tmp_path):
    two.export_library(str(tmp_path / "two.so"))
    vm = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "two.so")), tvm.cpu())
    x = np.arange(4, dtype="float32")
    assert (vm["double"](x).numpy().tolist(), vm["total"](x).numpy()) == ([0, 2, 4, 6], 6)
    with pytest.raises(ExportError, match="no function 'main'"):
        vm["main"]


def test_the_timer_calls_as_often_as_it_is_told():
    calls = []
    vm = relax.VirtualMachine({"main": calls.append}, tvm.cpu())
    vm.save_function("main", "saved", 7)
    result = vm.time_evaluator("saved", tvm.cpu(), number=4, repeat=3)()
    assert calls == [7] * 13 and len(result.results) == 3 and result.min <= result.mean <= result.max


def test_a_stateful_call_keeps_its_result(two):
    vm = relax.VirtualMachine(two, tvm.cpu())
    vm.set_input("total", np.ones(5, "float32"))
    vm.invoke_stateful("total")
    assert vm.get_outputs("total").numpy() == 5
