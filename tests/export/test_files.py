import os
from pathlib import Path

import pytest
import torch
from graph_programs import function_of
from small_programs import add

import zellige
from zellige import export, graph
from zellige.graph import R


@pytest.fixture(params=["graph", "export"])
def save(request):
    function = function_of([(2,)], lambda x: -x)
    if request.param == "graph":
        return lambda path: graph.save(function, path)
    return lambda path: export.save(graph.build(function), path, target="cpu")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_through_a_link_changes_only_the_content(save, mode, tmp_path):
    (file := tmp_path / ("long" * 63)).write_bytes(b"old")
    file.chmod(mode)
    (link := tmp_path / "link").symlink_to(file.name)
    save(link)
    assert link.is_symlink() and file.stat().st_mode & 0o777 == mode and file.stat().st_size > 3


def test_a_new_file_has_the_usual_mode(save, tmp_path):
    (tmp_path / "usual").touch()
    save(tmp_path / "new")
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_failed_save_loses_nothing(save, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is full")

    (file := tmp_path / "model").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="full"):
        save(file)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90a"])
def test_an_export_names_no_folder(target, tmp_path):
    kernel = add()
    function = function_of(
        [(8,), ((2,), "int64")], lambda x, at: R.take(R.call_tir(kernel, (x, x), x.struct_info), at)
    )
    export.save(graph.build(function), tmp_path / "model", target=target)
    for folder in (Path(zellige.__file__).parent, Path(__file__).parents[1]):
        assert os.fsencode(folder) not in (tmp_path / "model").read_bytes()


def test_an_imported_embedding_is_built_again_after_it_is_saved(tmp_path):
    layer, ids = torch.nn.Embedding(3, 2), torch.tensor([2, 0])
    graph.save(graph.from_exported_program(torch.export.export(layer, (ids,))), tmp_path / "model")
    assert torch.equal(graph.build(graph.load(tmp_path / "model"))(ids)[0], layer(ids))
