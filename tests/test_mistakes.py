"""Mistakes as a new user makes them. Each message has the line marked `# here`, a cause and a remedy."""

import math
import re

import numpy as np
import pytest
import torch

import zellige
import zellige.language as T
from zellige import graph, kernels
from zellige.errors import ZelligeError
from zellige.graph import R, dpl

Vector, Square = T.Tensor((64,), "float32"), T.Tensor((64, 64), "float16")
MISTAKES = []


def mistake(cause, remedy):
    return lambda function: MISTAKES.append(pytest.param(function, cause, remedy, id=function.__name__))


@T.prim_func
def double(x: Vector, out: Vector):
    with T.Kernel(1):
        for i in T.Parallel(64):
            out[i] = 2 * x[i]


@zellige.jit(out_idx=[-1])
def scale(n, block=32):
    @T.prim_func
    def program(x: T.Tensor((n,), "float32"), out: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, block)) as b:
            for i in T.Parallel(block):
                out[b * block + i] = 2 * x[b * block + i]

    return program


@R.function
def layer(x: R.Tensor(("n", 8), "float32")):
    return R.nn.relu(x)


@mistake("outside any T.Kernel", "move it into")
def the_launch_is_forgotten():
    @T.prim_func
    def program(x: Vector):
        for i in T.Parallel(64):  # here
            x[i] = 0


@mistake("is no loop", "with T.Kernel")
def the_launch_is_a_loop():
    @T.prim_func
    def program(x: Vector):
        for b in T.Kernel(64):  # here
            x[b] = 0


@mistake("needs a tensor or scalar annotation", "write T.Tensor")
def a_parameter_has_torchs_type():
    @T.prim_func  # here
    def program(x: torch.Tensor):
        with T.Kernel(1):
            x[0] = 0


@mistake("must be an integer", "use //")
def the_grid_uses_true_division():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(64 / 32) as b:  # here
            x[b] = 0


@mistake("2 names are given 1", "one index for each extent")
def a_grid_of_one_axis_is_unpacked():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(64) as (bx, by):  # here
            x[bx + by] = 0


@mistake("got a tuple of 2", "unpack them")
def a_loop_over_two_axes_has_one_name():
    @T.prim_func
    def program(x: Square):
        with T.Kernel(1):
            for i in T.Parallel(64, 64):
                x[i, i] = 0  # here


@mistake("'fp16' is not a dtype", "float16")
def a_dtype_is_abbreviated():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(1):
            T.clear(T.alloc_shared((64,), "fp16"))  # here


@mistake("a shape is one argument", "as a tuple")
def a_shape_is_spread_over_arguments():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(1):
            T.clear(T.alloc_shared(64, 64, "float16"))  # here


@mistake("missing 1 required", "shape, dtype")
def the_dtype_of_a_tile_is_left_out():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(1):
            T.clear(T.alloc_fragment((64, 64)))  # here


@mistake("known at compile time", "a tile of fixed size")
def a_tile_has_a_dynamic_size():
    @T.prim_func
    def program(x: T.Tensor((T.dynamic("n"),))):
        with T.Kernel(1):
            T.copy(x, T.alloc_fragment((x.shape[0],), "float32"))  # here


@mistake("known only at run time", "T.exp")
def pythons_maths_is_used():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(64) as b:
            x[b] = math.exp(x[b])  # here


@mistake("torch's sigmoid", "the functions of T")
def torchs_maths_is_used():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(64) as b:
            x[b] = torch.sigmoid(x[b])  # here


@mistake("NumPy runs while", "the functions of T")
def numpys_maths_is_used():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(64) as b:
            x[b] = np.sqrt(x[b])  # here


@mistake("@ is not defined", "T.gemm")
def whole_tiles_are_multiplied():
    @T.prim_func
    def program(x: Square):
        with T.Kernel(1):
            a = T.alloc_shared((64, 64), "float16")
            T.copy(x, a)
            T.copy(a @ a, x)  # here


@mistake("no attribute 'sum'", "T.reduce_sum")
def a_tile_is_summed_as_in_torch():
    @T.prim_func
    def program(x: Square, out: Vector):
        with T.Kernel(1):
            a = T.alloc_fragment((64, 64), "float32")
            T.copy(x, a)
            T.copy(a.sum(dim=1), out)  # here


@mistake("argument: 'out'", "buffer, out, dim")
def a_reduction_is_expected_to_return_its_result():
    @T.prim_func
    def program(x: Square, out: Vector):
        with T.Kernel(1):
            a = T.alloc_fragment((64, 64), "float32")
            T.copy(x, a)
            T.copy(T.reduce_sum(a, dim=1), out)  # here


@mistake("'NoneType'", "return nothing")
def the_result_of_a_reduction_is_used():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(1):
            a, top = T.alloc_fragment((64,), "float32"), T.alloc_fragment((1,), "float32")
            T.copy(x, a)
            x[0] = x[0] - T.reduce_max(a, top)  # here


@mistake("not iterable", "T.serial(n)")
def a_loop_runs_over_a_number():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(1):
            for i in x.shape[0]:  # here
                x[i] = 0


@mistake("keyword argument 'axis'", "out, dim")
def a_reduction_names_an_axis():
    @T.prim_func
    def program(x: Square):
        with T.Kernel(1):
            a, top = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
            T.copy(x, a)
            T.reduce_max(a, top, axis=1)  # here


@mistake("along axis 0 gives (64,)", "the axis that goes away")
def a_reduction_is_along_the_wrong_axis():
    @T.prim_func
    def program(x: Square):
        with T.Kernel(1):
            a, top = T.alloc_fragment((16, 64), "float32"), T.alloc_fragment((16,), "float32")
            T.copy(x[0, 0], a)
            T.reduce_max(a, top, dim=0)  # here


@mistake("T.program_id is not part", "with T.Kernel")
def a_name_of_tritons_is_used():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(64):
            x[T.program_id(0)] = 0  # here


@mistake("must be an integer", "T.int32")
def an_index_is_a_float():
    @T.prim_func
    def program(x: Vector, out: Vector):
        with T.Kernel(64) as b:
            out[b] = x[x[b]]  # here


@mistake("x has 2 axes", "write :")
def a_matrix_is_indexed_twice():
    @T.prim_func
    def program(x: Square):
        with T.Kernel(64) as b:
            x[b][b] = 0  # here


@mistake("known only at run time", "loop over a list")
def a_python_list_is_indexed_at_run_time():
    weights = [0.25, 0.5, 0.25]

    @T.prim_func
    def program(x: Vector):
        with T.Kernel(1, threads=1):
            for k in range(3):
                x[k] *= weights[k]  # here


@mistake("torch's __getitem__", "pass tensors as parameters")
def a_torch_tensor_is_captured():
    bias = torch.ones(64)

    @T.prim_func
    def program(x: Vector):
        with T.Kernel(64) as b:
            x[b] += bias[b]  # here


@mistake("returns a value", "out_idx")
def a_program_returns_its_tile():
    @T.prim_func
    def program(x: Vector):
        with T.Kernel(1):
            tile = T.alloc_fragment((64,), "float32")
            T.copy(x, tile)
            return tile  # here


@mistake("accumulates across", "T.reduce_sum")
def a_sum_is_kept_across_a_parallel_loop():
    @T.prim_func
    def program(x: Vector, out: Vector):
        with T.Kernel(1):
            total = 0.0
            for i in T.Parallel(64):
                total += x[i]  # here
            out[0] = total


@mistake("total is read before anything", "T.clear")
def an_accumulator_is_not_cleared():
    @T.prim_func
    def program(x: Square):
        with T.Kernel(1):
            a, total = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(x, a)
            T.gemm(a, a, total)  # here
            T.copy(total, x)

    zellige.compile(program, target="interpreter")(torch.ones(64, 64).half())


@mistake("fixed at compile time", "the kernel that comes back")
def the_builder_is_called_with_tensors():
    scale(torch.ones(64))  # here


@mistake("takes 1 arguments, got 2", "allocates and returns out")
def the_output_is_passed_as_well():
    scale(64)(torch.ones(64), torch.ones(64))  # here


@mistake("not yet a kernel", "zellige.compile")
def a_program_is_called_without_compiling():
    double(torch.ones(64), torch.ones(64))  # here


@mistake("got float64", "convert the argument")
def numpys_default_dtype_is_passed():
    scale(64)(np.ones(64))  # here


@mistake("got list", "torch.tensor")
def a_list_is_passed():
    scale(2)([1.0, 2.0])  # here


@mistake("'gpu' is not a target", "cuda")
def the_target_is_misnamed():
    zellige.compile(double, target="gpu")  # here


@mistake("got 2", "count from 0")
def the_output_index_counts_from_one():
    zellige.compile(double, out_idx=[2])  # here


@mistake("no parameter 'blocks'", "it has n, block")
def a_tuned_parameter_is_misspelt():
    zellige.autotune(configs=[{"blocks": 32}, {"blocks": 64}])(scale)(64)  # here


@mistake("got 'fp8'", "'e4m3' or 'e2m1'")
def a_format_is_called_fp8():
    kernels.quant.per_token_cast(torch.ones(4, 128), "fp8", 128)  # here


@mistake("expected 16 rows", "transpose_b=True")
def a_weight_is_not_transposed():
    kernels.gemm(torch.ones(4, 16), torch.ones(32, 16))  # here


@mistake("of shape (2, 16, 64)", "expected rank 4")
def attention_has_no_axis_of_heads():
    kernels.attention(*[torch.ones(2, 16, 64)] * 3)  # here


@mistake("float16 and float32 differ", "R.astype")
def a_graph_mixes_dtypes():
    @R.function
    def mixed(x: R.Tensor((4,), "float32"), y: R.Tensor((4,), "float16")):
        return R.add(x, y)  # here


@mistake("only in its dataflow block", "R.output(y)")
def a_dataflow_block_has_no_output():
    @R.function
    def hidden(x: R.Tensor((4,), "float32")):
        with R.dataflow():
            y = R.exp(x)
        return y  # here


@mistake("there is no 'relu'", "nn.relu")
def an_operator_is_in_the_wrong_namespace():
    @R.function
    def rectified(x: R.Tensor((4,), "float32")):
        return R.relu(x)  # here


@mistake("no operator 'matmul'", "relax.matmul")
def a_pattern_lacks_the_prefix():
    dpl.is_op("matmul")  # here


@mistake("got R.Tensor((8, 4)", "expected R.Tensor((n, 8)")
def a_built_graph_gets_the_wrong_width():
    graph.build(layer)(torch.ones(8, 4))  # here


@pytest.mark.filterwarnings("ignore::zellige.errors.ZelligeWarning")
@pytest.mark.parametrize(("make", "cause", "remedy"), MISTAKES)
def test_a_mistake_gets_its_line_a_cause_and_a_remedy(make, cause, remedy):
    with pytest.raises(ZelligeError) as caught:
        make()
    text = str(caught.value)
    assert re.search(rf"{re.escape(__file__)}:\d+\n.*# here$", text, re.MULTILINE), text
    assert cause in text and remedy in text
