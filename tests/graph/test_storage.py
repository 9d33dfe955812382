"""Saving and loading, and drawing."""

from pathlib import Path
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from graph_programs import function_of, three_matmuls
from safetensors import safe_open
from safetensors.numpy import save_file

from zellige import graph
from zellige.graph import GraphError, R, stock

FIXTURE = Path(__file__).parent / "fixtures" / "module_v1.safetensors"


def layer():
    weight, bias = np.arange(6, dtype="float32").reshape(3, 2), np.array([-4, 0.5], ml_dtypes.bfloat16)
    return function_of([("n", 3)], lambda x: R.nn.relu(x @ R.const(weight) + R.const(bias).astype("float32")))


def test_a_saved_module_loads_equal(tmp_path):
    graph.save(layer(), tmp_path / "layer")
    graph.assert_structural_equal(graph.load(tmp_path / "layer")["main"], layer())
    assert [path.name for path in tmp_path.iterdir()] == ["layer"]


def test_version_1_still_loads():
    assert graph.evaluate(graph.load(FIXTURE), np.ones((1, 3), "float32")).tolist() == [[2, 9.5]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-3], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1] + b"\1", "altered"),
        (lambda data: data.replace(b"nn.relu", b"nn.gelu"), "altered"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "format version 2"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(damage, cause, tmp_path):
    (tmp_path / "file").write_bytes(damage(FIXTURE.read_bytes()))
    with pytest.raises(GraphError, match=cause):
        graph.load(tmp_path / "file")


def test_other_safetensors_files_are_told_apart(tmp_path):
    save_file({"w": np.zeros(2)}, tmp_path / "weights")
    with pytest.raises(GraphError, match="holds no Zellige graph"):
        graph.load(tmp_path / "weights")
    with safe_open(FIXTURE, "np") as file:
        assert "R.nn.relu" in file.metadata()["script"]


def shapes_in(svg):
    root = ElementTree.fromstring(svg)
    boxes = [each.get("fill") for each in root if each.get("class") == "value"]
    return boxes, [each.text for each in root if each.text]


def test_a_drawing_marks_matches_and_keeps_names_as_text():
    function = function_of([(4, 4)] * 4, lambda x, *ws: R.concat([x @ w for w in ws]))
    plain, _ = shapes_in(function._repr_svg_())
    marked, labels = shapes_in(graph.draw(function, three_matmuls()[0]).svg)
    assert len(plain) == 8 and len(set(plain)) == 1
    assert sorted(map(marked.count, set(marked))) == [1, 7] and "out = concat" in labels
    x = graph.Var("<script>&\0", R.Tensor((2,), "float32"))
    assert "<script>&?" in shapes_in(graph.draw(graph.IRModule.from_expr(R.exp(x))).svg)[1]


def test_a_drawing_marks_fused_groups():
    fused = graph.FuseOpsByPattern(stock.FUSIONS)(layer())
    assert "fused: zellige.matmul_bias_activation" in shapes_in(fused._repr_svg_())[1]
    assert "matmul_add_relu" in shapes_in(graph.build(layer())._repr_svg_())[1]


def test_version_1_with_its_index_kernels_is_built():
    built = graph.build(graph.load(FIXTURE.with_name("embedding_v1.safetensors")))
    embedded, indexed = built(np.array([2, 0]), np.array([-1, 1]))
    assert (embedded.tolist(), indexed.tolist()) == ([[4, 5], [0, 1]], [[4, 5], [2, 3]])
    with pytest.raises(RuntimeError, match="out of range"):
        built(np.array([-1, 0]), np.array([0, 0]))


def test_version_1_keeps_its_splits_into_one_part_as_tuples():
    first, (second,) = graph.evaluate(
        graph.load(FIXTURE.with_name("split_v1.safetensors")), np.ones(2, "float32")
    )
    assert first.tolist() == second.tolist() == [1, 1]
