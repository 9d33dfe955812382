import copy
import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from small_programs import add, scale

import zellige
import zellige.language as T
from zellige.errors import ArgumentError, ProgramError


@dataclasses.dataclass
class Tiling:
    block: int


@zellige.jit
def any_argument(value, other=1):
    return add(4)


def test_equal_arguments_give_one_kernel_however_they_are_spelt():
    assert any_argument(3) is any_argument(3, 1) is any_argument(other=1, value=3) is any_argument.compile(3)
    for make in (lambda: [1, (2, 3)], lambda: {"a": [1]}, lambda: Tiling(4), lambda: torch.float16):
        assert any_argument(make()) is any_argument(make())


def test_arguments_that_python_finds_equal_may_still_differ():
    values = [1, 1.0, True, 0, 0.0, -0.0, False, (1,), (1.0,), [1], "1", None, float("nan")]
    first, second = ([any_argument(value) for value in values] for _ in range(2))
    assert first == second and len(set(first)) == len(values)


def test_a_mutated_argument_gives_another_kernel():
    tiling = Tiling(4)
    before = any_argument(tiling)
    tiling.block = 8
    assert any_argument(tiling) is not before


def test_a_tensor_given_to_a_factory_is_refused():
    with pytest.raises(ArgumentError, match="'value' is fixed at compile time"):
        any_argument(torch.ones(4))
    with pytest.raises(TypeError, match="pass the tensors to that kernel"):
        any_argument(*torch.ones(3, 4))


def test_a_wrong_call_fails_as_the_plain_function_would():
    with pytest.raises(TypeError, match=r"any_argument\(\) missing 1 required positional argument: 'value'"):
        any_argument()


def test_every_kind_of_parameter_is_in_the_key():
    @zellige.jit(out_idx=-1)
    def factory(n, /, *terms, times=1, **more):
        return scale(n, float(times * sum([*terms, *more.values()])))

    x = torch.ones(4)
    with zellige.target("interpreter"):
        kernels = factory(4, 1, 2), factory(4, 1), factory(4, 1, times=5), factory(4, 1, extra=6)
        assert [kernel(x)[0] for kernel in kernels] == [3, 1, 5, 7]


def test_a_factory_that_returns_nothing_is_told_so():
    @zellige.jit
    def forgetful(n):
        add(n)

    with pytest.raises(ProgramError, match=r"(?s)forgetful returned None, not a T.prim_func.*test_jit.py"):
        forgetful(4)


def test_jit_takes_a_prim_func():
    assert zellige.jit(out_idx=-1)(scale(4, 2.0))(torch.ones(4)).tolist() == [2] * 4


def make_eager(traces):
    @zellige.jit
    def shifted(x, bias, shift: T.int32, block=32):
        rows, columns = T.dynamic("rows"), T.const("columns")
        x: T.Tensor((rows, columns), T.float32)
        bias: T.Tensor((columns,), T.float32)
        out = T.empty((rows, columns), T.float32)
        with T.Kernel(rows, threads=block) as row:
            traces.append(columns)
            for i in T.Parallel(columns):
                out[row, i] = x[row, i] + bias[i] + shift
        return out

    return shifted


def test_an_eager_function_is_traced_once_for_each_constant_size(backend):
    shifted = make_eager(traces := [])
    for shift, shape in enumerate([(2, 8), (3, 8), (2, 16), (2, 8), (5, 16)]):
        x, bias = torch.randn(shape, device=backend.device), torch.randn(shape[1], device=backend.device)
        assert torch.equal(shifted(x, bias, shift=shift), x + bias + shift)
    assert traces == [8, 16]


def test_an_eager_function_checks_and_takes_any_array():
    shifted = make_eager([])
    x, bias = np.ones((2, 8), np.float32), np.ones(8, np.float32)
    assert shifted(x, bias, 1).tolist() == [[3] * 8] * 2
    with pytest.raises(ArgumentError, match="'bias': expected dtype float32, got float16"):
        shifted(x, bias.astype(np.float16), 1)
    with pytest.raises(ArgumentError, match="'bias': expected shape"):
        shifted(x, bias[:4], 1)


def test_an_eager_function_compiles_from_sizes_alone():
    shifted = make_eager([])
    kernel = shifted.compile(columns=8, block=64)
    assert kernel is shifted.compile(torch.ones(3, 8), torch.ones(8), 0, 64)
    assert kernel(torch.ones(3, 8), torch.ones(8), 2).tolist() == [[4] * 8] * 3


def test_an_eager_function_takes_no_out_idx():
    with pytest.raises(ArgumentError, match="takes no out_idx"):
        zellige.jit(out_idx=-1)(make_eager([]).func)(torch.ones(2, 8), torch.ones(8), 1)


def test_a_kernel_describes_its_parameters():
    kernel = zellige.compile(add(8, "bfloat16"), out_idx=-1)
    assert [(p.name, p.shape, p.torch_dtype()) for p in kernel.params] == [
        (name, [8], torch.bfloat16) for name in ("a", "b", "out")
    ]
    assert kernel.out_idx == [2]
    assert copy.deepcopy([kernel, any_argument]) == [kernel, any_argument]


def test_the_ambient_target_reaches_a_kernel_that_has_run_before():
    kernel, x = zellige.compile(add(4), out_idx=-1), torch.ones(4)
    sources = []
    for name in ("cpu", "interpreter", "cpu"):
        with zellige.target(name):
            assert zellige.default_target() == name
            kernel(x, x)
        sources.append(kernel.get_kernel_source())
    assert sources[0] == sources[2] != sources[1]


def test_cuda_source_needs_no_gpu():
    assert "__global__" in zellige.compile(add(4)).get_kernel_source(target="cuda -arch=sm_80")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"target": "hip"}, "'hip' is not a target"),
        ({"target": "cpu:sm_80"}, "is not a target"),
        ({"pass_configs": {"tl.enable_fastmath": True}}, "did you mean 'tl.enable_fast_math'"),
    ],
)
def test_an_unknown_option_is_named(keywords, message):
    with pytest.raises(ArgumentError, match=message):
        zellige.compile(add(4), **keywords)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)


def test_importing_zellige_loads_no_heavy_library():
    loaded = python("import sys, zellige, zellige.language; print(*sys.modules)").stdout.split()
    assert "zellige" in loaded and not {"torch", "llvmlite", "cuda"} & {*loaded}


def test_a_missing_nvrtc_says_what_to_install(empty_cache, pytestconfig):
    result = python(
        f"import sys; sys.modules['cuda'] = None; sys.path.append({str(pytestconfig.rootpath / 'tests')!r})\n"
        "import small_programs, zellige; zellige.compile(small_programs.add(), target='cuda')"
    )
    assert "DeviceError" in result.stderr and "[cuda]" in result.stderr.splitlines()[-1]
