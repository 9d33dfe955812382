from pathlib import Path

import numpy as np
import pytest
import torch
from export_without_compilers import run_in_new_process
from small_programs import add

from zellige import export, graph
from zellige.errors import ArgumentError
from zellige.graph import R

FIXTURES = Path(__file__).parent / "fixtures"


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = torch.nn.LayerNorm(32), torch.nn.Linear(32, 32)

    def forward(self, x):
        y = self.linear(self.norm(x)).relu()
        return x + y, y.softmax(0)


def imported(layer, **options):
    exported = torch.export.export(
        layer, (torch.ones(4, 32),), dynamic_shapes=[{0: torch.export.Dim("rows")}]
    )
    return graph.from_exported_program(exported, **options)


@torch.no_grad()
def test_a_model_goes_from_torch_to_a_file_and_gives_the_same_bits_in_a_new_process(device, tmp_path):
    layer, x = Layer(), torch.randn(37, 32, device=device)
    built = graph.build(imported(layer))
    expected = built(x)
    export.save(built, tmp_path / "layer")
    assert all(map(torch.equal, run_in_new_process(tmp_path / "layer", x), expected))

    loaded, layer = export.load(tmp_path / "layer"), layer.to(device)
    for rows in (1, 37, 300):
        x = torch.randn(32, rows, device=device).T
        torch.testing.assert_close(loaded(x), layer(x), rtol=1e-4, atol=1e-4)
    with pytest.raises(ArgumentError, match=r"argument 'x': expected shape \(s\d+ = 4, 32\), got \(4, 31\)"):
        loaded(torch.ones(4, 31, device=device))
    with pytest.raises(ArgumentError, match="takes 1 arguments, got 2"):
        loaded(x, x)


@torch.no_grad()
def test_an_imported_model_can_take_its_weights_as_arguments():
    layer, x = Layer(), torch.randn(3, 32)
    arrays = [tensor.detach().numpy() for tensor in (x, *layer.parameters())]
    found = graph.evaluate(imported(layer, keep_params_as_input=True), *arrays)
    torch.testing.assert_close(tuple(map(torch.from_numpy, found)), layer(x))


def test_an_operator_that_cannot_be_imported_is_named_with_its_line():
    class Counts(torch.nn.Module):
        def forward(self, x):
            return x.mode().values

    with pytest.raises(NotImplementedError, match=r"(?s)aten::mode cannot be imported.*x\.mode\(\)"):
        graph.from_exported_program(torch.export.export(Counts(), (torch.ones(3),)))


def test_a_graph_with_a_users_kernel_that_never_ran_is_exported(tmp_path):
    kernel = add()

    @R.function
    def main(unused: R.Tensor((2,), "int32"), x: R.Tensor(("n",), "float32"), y: R.Tensor(("m",), "float32")):
        total = R.call_tir(kernel, (x, x), x.struct_info)
        return R.matmul(total, y), (x,)

    export.save(graph.build(main), tmp_path / "graph", target="cpu")
    loaded, unused, x = export.load(tmp_path / "graph"), np.zeros(2, "int32"), np.arange(5, dtype="float32")
    product, (same,) = loaded(unused, x, x)
    assert product == 60 and isinstance(same, np.ndarray) and same.tolist() == x.tolist()
    with pytest.raises(ArgumentError, match="exported for n equal to m, and got 5 and 4"):
        loaded(unused, x, x[:4])


def test_control_flow_is_refused_by_name(tmp_path):
    @R.function
    def main(flag: R.Tensor((), "bool"), x: R.Tensor((2,), "float32")):
        if flag:  # noqa: SIM108
            y = R.exp(x)
        else:
            y = R.negative(x)
        return y

    with pytest.raises(export.ExportError, match="it has control flow"):
        export.save(graph.build(main), tmp_path / "graph")


def test_a_graph_of_format_1_still_runs(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the fixture is for sm_90a")
    x = torch.arange(12.0, device=device).view(3, 4)
    found = export.load(FIXTURES / f"centre-{device}-v1.zellige")(x)
    assert torch.equal(found, (x - x.mean(0)) * torch.arange(4, device=device))
