"""Each pass config, compile flag and annotation takes effect, changes no result, or is refused."""

import numpy as np
import pytest
import torch

import zellige
import zellige.language as T
from zellige import PassConfigKey as Key
from zellige import export
from zellige.errors import ArgumentError, UnsupportedError

FAST = {Key.TL_ENABLE_FAST_MATH: True}


def exponential(annotate=lambda: None):
    @T.prim_func
    def main(x: T.Tensor((128,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(128):
                x[i] = T.exp(x[i])
        annotate()

    return main


def is_fast(program, **options):
    return "approx" in zellige.compile(program, target="cuda", **options).get_kernel_source()


@pytest.mark.parametrize(
    "annotate",
    [
        lambda: T.annotate_pass_configs(FAST),
        lambda: T.annotate_pass_configs({"tl.device_compile_flags": ["-O3", "-use_fast_math"]}),
        lambda: T.annotate_compile_flags("-O3 --use_fast_math"),
        lambda: (T.annotate_compile_flags(["--use_fast_math"]), T.annotate_compile_flags(["-O3"])),
        lambda: T.func_attr({"tilelang_pass_configs": FAST, "tir.noalias": True}),
    ],
)
def test_a_programs_own_options_apply_unless_its_caller_overrides_them(annotate):
    program = exponential(annotate)
    assert is_fast(program) and is_fast(program, pass_configs={Key.TL_DISABLE_WGMMA: True})
    assert not is_fast(program, pass_configs={Key.TL_ENABLE_FAST_MATH: False})


def test_options_go_with_a_program_through_with_attr_jit_and_export(tmp_path):
    program = exponential().with_attr("tilelang_pass_configs", FAST)
    assert is_fast(program) and not is_fast(exponential())
    assert "approx" in zellige.jit(lambda: program, target="cuda")().get_kernel_source()
    export.save(kernel := zellige.compile(program, target="cpu"), tmp_path / "kernel")
    a, b = np.full((2, 128), 0.7, np.float32)
    kernel(a), export.load(tmp_path / "kernel")(b)
    assert (a == b).all()


def test_a_kernel_that_is_its_own_function_takes_annotations():
    @zellige.jit
    def kernel(x):
        T.annotate_pass_configs(FAST)
        x: T.Tensor((128,), T.float32)
        with T.Kernel(1):
            for i in T.Parallel(128):
                x[i] = T.exp(x[i])

    assert is_fast(kernel.get_tir())


def scaled(annotate=lambda: None):
    @T.prim_func
    def main(by: T.Tensor((1,), "float32")):
        annotate()
        with T.Kernel(1, threads=1):
            T.import_source("__device__ float scale() { return by; }")
            by[0] = T.call_extern("float32", "scale")

    return main


@pytest.mark.parametrize("flags", ["-Dby=2.5f", ["-D", "by=2.5f"], ["--define-macro", "by=(2+0.5f)"]])
def test_a_definition_reaches_imported_source_and_spares_the_programs_names(flags):
    zellige.compile(scaled(), target="cuda", compile_flags=flags)
    zellige.compile(scaled(lambda: T.annotate_compile_flags(flags)), target="cuda")


@pytest.mark.parametrize("flags", ["--fmad=false", "-fmad false"])
def test_products_are_rounded_when_fusing_is_off(device, flags):
    @T.prim_func
    def main(x: T.Tensor((64,), "float32"), y: T.Tensor((64,), "float32"), out: T.Tensor((64,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(64):
                out[i] = x[i] * x[i] - y[i]

    x = torch.rand(64, device=device)
    assert not zellige.compile(main, out_idx=-1, compile_flags=flags)(x, x * x).any()


def test_an_option_that_ptxas_lacks_takes_no_other_flag_with_it():
    zellige.compile(scaled(), target="cuda", compile_flags="-Xptxas=--from-the-future -Dby=1")


@pytest.mark.parametrize("flags", [["-include", "/nowhere/mine.h"], "--pre-include=mine.h"])
def test_a_header_is_refused_only_where_it_could_matter(flags):
    zellige.compile(exponential(), target="cuda", compile_flags=flags)
    zellige.compile(scaled(), target="cuda", compile_flags="-Dby=1 -include tl_templates/cuda/gemm.h")
    with pytest.raises(ArgumentError, match=r"(?s)cannot honour -include.*test_options\.py"):
        zellige.compile(
            scaled(lambda: T.annotate_compile_flags("-Dby=1")), target="cuda", compile_flags=flags
        )


def test_flags_that_change_no_result_are_accepted():
    flags = "-O3 -std=c++20 --expt-relaxed-constexpr -Wno-x -I /usr/include -Xcompiler -fPIC -arch=sm_80 -UX"
    zellige.compile(
        exponential(),
        target="cuda",
        compile_flags=[flags, "-Xptxas -v,--register-usage-level=10,-O2", "-maxrregcount 64"],
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compile_flags": "--options-file=mine"}, "cannot honour '--options-file"),
        ({"compile_flags": "--fmad=off"}, "cannot honour '--fmad=off'"),
        ({"compile_flags": "fmad=false"}, "cannot honour"),
        ({"compile_flags": [3]}, "expected strings"),
        ({"compile_flags": "-Xptxas=--opt-level=fastest"}, "cannot compile the kernel with"),
        ({"pass_configs": {Key.TL_ENABLE_FAST_MATH: "false"}}, "expected True or False"),
        ({"pass_configs": {Key.TIR_ADD_LOWER_PASS: [(1, print)]}}, "cannot run the TVM passes"),
    ],
)
def test_an_option_that_would_be_lost_is_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        zellige.compile(exponential(), target="cuda", **options)


def test_a_wrong_annotation_is_refused_with_its_place():
    with pytest.raises(ArgumentError, match=r"(?s)not a key of pass_configs.*test_options\.py"):
        zellige.compile(exponential(lambda: T.annotate_pass_configs({"tl.enable_fastmath": True})))
    with pytest.raises(UnsupportedError, match=r"(?s)tilelang_out_idx.*test_options\.py"):
        exponential(lambda: T.func_attr({"tilelang_out_idx": [0]}))
