"""A kernel's code as text, line information, and the rest of TileLang's methods."""

import inspect
import re
import runpy

import cuda.pathfinder
import pytest
import torch
from small_programs import add, scale
from tile_programs import matmul

import zellige
import zellige.language as T
from zellige.errors import ArgumentError, DeviceError, ZelligeWarning

HOPPER = "cuda:sm_90a"
needs_nvdisasm = pytest.mark.skipif(
    not cuda.pathfinder.find_nvidia_binary_utility("nvdisasm"), reason="needs nvidia-cuda-nvdisasm"
)


def test_ptx_is_of_the_kernel_with_its_flags(tmp_path, capsys):
    kernel = zellige.compile(scale(64, 3.0), target="cuda:sm_80", compile_flags="--ftz=true")
    assert ".target sm_80" in (ptx := kernel.get_ptx()) and "mul.ftz.f32" in ptx
    kernel.export_ptx(tmp_path / "new" / "kernel.ptx")
    kernel.show_ptx()
    assert (tmp_path / "new" / "kernel.ptx").read_text() == ptx == capsys.readouterr().out[:-1]


def test_a_kernel_that_runs_elsewhere_still_has_ptx():
    kernel = zellige.compile(add(), target="simulator:sm_89")
    assert ".target sm_89" in kernel.get_ptx()
    with pytest.raises(ArgumentError, match="cpu has no PTX"):
        kernel.get_ptx(target="cpu")


def test_sass_without_nvdisasm_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(cuda.pathfinder, "find_nvidia_binary_utility", lambda name: None)
    with pytest.raises(DeviceError, match="pip install nvidia-cuda-nvdisasm"):
        zellige.compile(add(), target=HOPPER).show_sass()


@needs_nvdisasm
def test_line_information_names_python_lines_and_changes_no_instruction(monkeypatch):
    def instructions(sass):
        return re.findall(r"/\*[0-9a-f]{4}\*/ +(.*);", sass)

    program = matmul((128, 128, 128), (64, 64, 64))
    plain = zellige.compile(program, target=HOPPER).get_sass()
    monkeypatch.setenv("ZELLIGE_LINE_INFO", "1")
    located = zellige.compile(program, target=HOPPER).get_sass()
    assert instructions(plain) == instructions(located) and "tile_programs.py" not in plain
    lines, first = inspect.getsourcelines(matmul)
    product = first + next(number for number, line in enumerate(lines) if "T.gemm(" in line)
    places = [part.splitlines()[0] for part in located.split("//## ") if "HGMMA" in part]
    assert f'File "{inspect.getsourcefile(matmul)}", line {product}' in places


def test_only_line_information_puts_positions_in_the_cache_key(empty_cache, tmp_path):
    def ptx(blank_lines, **options):
        path = tmp_path / f"moved {blank_lines} é.py"
        path.write_text(
            "\n" * blank_lines + "import zellige.language as T\n" + inspect.getsource(add), "utf-8"
        )
        return zellige.compile(runpy.run_path(str(path))["add"](), target=HOPPER, **options).get_ptx()

    assert ptx(0) == ptx(20) and len(list(empty_cache.glob("kernels/*"))) == 1
    here, moved = (ptx(count, compile_flags="-lineinfo") for count in (0, 20))
    assert re.search(r"\.loc\s+\d 9 ", here) and re.search(r"\.loc\s+\d 29 ", moved) and "moved 20" in moved
    assert ptx(20, pass_configs={"tl.emit_line_directives": True}) == moved


def test_sources_are_shown_and_written(tmp_path, capsys):
    kernel = zellige.compile(add(), target="cpu")
    host = kernel.get_host_source()
    assert "a: global float32[n]" in host and "(n + 255) // 256" in host and "parallel" not in host
    kernel.export_sources(tmp_path / "kernel.ll", tmp_path / "host.txt")
    kernel.show_source("both")
    written = [(tmp_path / name).read_text() for name in ("kernel.ll", "host.txt")]
    assert written == [kernel.kernel_source, host] and capsys.readouterr().out == "{}\n{}\n".format(*written)
    for mistake in (kernel.export_sources, lambda: kernel.show_source("all"), kernel.get_tuner_result):
        with pytest.raises(ArgumentError):
            mistake()


def test_a_kernel_runs_once_and_keeps_a_tuning_result():
    kernel = zellige.compile(scale(8, 0.0), out_idx=-1, target="interpreter")
    assert kernel.update_tuner_result(2.0, {"block": 8}, 3.0).run_once().tolist() == [0] * 8
    assert kernel.get_tuner_result() == {"latency": 2.0, "config": {"block": 8}, "ref_latency": 3.0}


def test_several_configurations_compile_together():
    function, configs = (
        zellige.jit(scale, out_idx=-1),
        [(4, 2.0), {"n": -4, "factor": 1.0}, {"n": 4, "factor": 3.0}],
    )
    with zellige.target("interpreter"), pytest.warns(ZelligeWarning, match="left out"):
        double, failed, triple = function.par_compile(configs, num_workers=2, ignore_error=True)
    assert failed is None and double is function(4, 2.0)
    assert [kernel(torch.ones(4)).tolist() for kernel in (double, triple)] == [[2] * 4, [3] * 4]
    with pytest.raises(zellige.errors.ShapeError):
        function.par_compile(configs)


def test_an_annotation_stands_for_a_tensor_ahead_of_the_call():
    @zellige.jit(target="interpreter")
    def clear(x):
        rows, pitch = T.const("rows, pitch")
        x: T.StridedTensor((rows, 4), (pitch, 1), "float32")
        with T.Kernel(1):
            T.clear(x)

    (kernel,) = clear.par_compile([{"x": T.StridedTensor((3, 4), (8, 1))}])
    assert kernel is clear.compile(torch.ones(3, 8)[:, :4]) is not clear.compile(T.Tensor((3, 4)))
