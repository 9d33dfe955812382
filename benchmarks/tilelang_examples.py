"""TileLang's own examples at large sizes, on Zellige and on the installed TileLang.

`--tilelang` names a checkout of tile-ai/tilelang at commit a35008a42. Each example gets a process for each
compiler. Its call of `do_bench` is intercepted, so both sides have the same seeded inputs and the same
clock, `flushed`. Their results must agree.
"""

import importlib
import os
import sys
from functools import partial
from pathlib import Path

import torch
from harness import CLOCKS, OURS, Case, Entry, Rules

from zellige import compat

RULES = Rules(["tilelang"], per_core=3)
PLAIN = {
    "gemm/example_gemm": (
        "timed(matmul.compile(M=4096, N=4096, K=4096, block_M=128, block_N=128, block_K=32))"
    ),
    "gemm/example_gemm_persistent": "run_regression_perf()",
    "dynamic_shape/example_dynamic": "run_regression_perf()",
    "gemm_fp8/example_tilelang_gemm_fp8": "run_regression_perf()",
    "gemm_splitk/example_tilelang_gemm_splitk": "run_regression_perf()",
    "flash_attention/example_mha_fwd_bshd": "run_regression_perf(batch=2)",
    "flash_attention/example_mha_fwd_bhsd": "run_regression_perf(2, 32, 4096, 4096, 128, True)",
    "flash_attention/example_gqa_fwd_bshd": "run_regression_perf()",
    "attention_sink/example_mha_sink_fwd_bhsd": "run_regression_perf(2, 32, 4096, 4096)",
    "flash_attention/example_mha_bwd_bshd": "timed_backward(attention, (4, 4096, 32, 64), False)",
    "attention_sink/example_mha_sink_bwd_bhsd": "run_regression_perf(N_CTX=4096)",
    "flash_decoding/example_mha_inference": "run_regression_perf(BATCH=4)",
    "deepseek_mla/example_mla_decode": "run_regression_perf(batch=66)",
    "dequantize_gemm/example_dequant_gemm_w4a8": "run_regression_perf()",
    "dequantize_gemm/example_dequant_gemm_fp4_hopper": "run_regression_perf()",
    "fusedmoe/example_fusedmoe_tilelang": "run_regression_perf(seq_len=2048)",
    "attention_sink/example_gqa_sink_bwd_bhsd": "run_regression_perf(1, 64, 4096, 128, 8)",
    "blocksparse_attention/example_tilelang_sparse_gqa_decode_varlen_indice": "run_regression_perf()",
    "cast/example_group_per_split_token_cast_to_fp8": "run_regression_perf()",
    "cast/example_per_token_cast_to_fp8": "run_regression_perf()",
    "convolution/example_convolution": "run_regression_perf([])",
    "deepseek_mhc/example_mhc_post": "run_regression_perf()",
    "deepseek_mhc/example_mhc_pre": "run_regression_perf()",
    "deepseek_v32/fp8_lighting_indexer": "run_regression_perf()",
    "deepseek_v32/sparse_mla_bwd": "run_regression_perf(S=1024)",
    "deepseek_v32/sparse_mla_fwd": "run_regression_perf(S=1024)",
    "dequantize_gemm/example_dequant_gemm_bf16_mxfp4_hopper": "run_regression_perf()",
    "dequantize_gemm/example_dequant_gemv_fp16xint4": "run_regression_perf()",
    "flash_attention/example_gqa_bwd_tma_reduce_varlen": "run_regression_perf()",
    "flash_attention/example_mha_fwd_varlen": "run_regression_perf()",
    "flash_decoding/example_gqa_decode": "run_regression_perf(batch=16)",
    "gemm_fp8/example_tilelang_gemm_fp8_2xAcc": "run_regression_perf()",
    "grouped_gemm/example_grouped_gemm_fwd": (
        "run_tilelang_grouped_gemm([1000, 3000, 500, 2048], 4096, 4096, 128, 128, 64, False, 3, 256, True)"
    ),
    "hadamard_transform/example_hadamard": (
        "timed_on(hadamard, torch.randn(64, 32768).cuda(), 32768, T.float32)"
    ),
    "linear_attention/example_retention_fwd": "main()",
}
BY_HAND = {
    "warp_specialize/example_warp_specialize_gemm_barrierpipe_stage2": (
        "run_regression_perf(8192, 8192, 8192)"
    ),
    "warp_specialize/example_warp_specialize_gemm_softpipe_stage2": "run_regression_perf(8192, 8192, 8192)",
    "warp_specialize/example_warp_specialize_flashmla": "main(batch=132, heads=128, kv_ctx=4096)",
    "deepseek_mla/example_mla_decode_ws": "main(batch=66)",
    "deepseek_v32/sparse_mla_fwd_pipelined": "run_regression_perf(S=1024)",
    "deepseek_v32/sparse_mla_fwd_seesaw": "test_sparse_mla_fwd_pipelined(S=1024, check_correctness=False)",
    "gemm/example_gemm_intrinsics": "run_regression_perf()",
    "gemm_sp/example_gemm_sp": "main(8192, 8192, 8192)",
}
SAMPLED_ELEMENTS = 50_000


class Intercepted(BaseException):
    """Carries the function that the example was about to time."""


def intercept(function, *args, **named):
    raise Intercepted(function)


def timed(kernel):
    inputs = [
        (torch.randn([int(extent) for extent in param.shape], device="cuda"), param.torch_dtype())
        for position, param in enumerate(kernel.params)
        if position not in kernel.out_idx
    ]
    inputs = [x.to(dtype) if dtype.is_floating_point else (x * 40).int().to(dtype) for x, dtype in inputs]
    intercept(lambda: kernel(*inputs))


def timed_on(function, *args):
    intercept(lambda: function(*args))


def timed_backward(attention, shape, *settings):
    *inputs, gradient = (torch.randn(shape, device="cuda").half().requires_grad_() for _ in range(4))
    output = attention(*inputs, *settings)
    intercept(lambda: torch.autograd.grad(output, inputs, gradient, retain_graph=True))


class Profiler:
    def __init__(self, kernel):
        self.do_bench = lambda *args, **named: timed(kernel)
        self.assert_allclose = lambda *args, **named: None


def with_producers_own_barrier(source, target):
    """TileLang 0.1.15 gives the producer of sparse_mla_fwd_pipelined a consumer's named barrier.

    Warps of the two can then release each other, and leave the rest waiting. Only the number changes.
    """
    consumers, start, producer = source.rpartition("warpgroup_reg_dealloc")
    return consumers + start + producer.replace("__sync_thread_partial(3,", "__sync_thread_partial(5,")


def function_to_time(side, path, call):
    if side == OURS:
        compat.install()
    elif path.stem == "sparse_mla_fwd_pipelined":
        peer = importlib.import_module("tilelang")
        peer.disable_cache()
        peer.register_cuda_postproc(with_producers_own_barrier)
    importlib.import_module("tilelang.profiler").do_bench = intercept
    importlib.import_module("tilelang").JITKernel.get_profiler = lambda kernel, *a, **k: Profiler(kernel)
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    names = vars(importlib.import_module(path.stem)) | {
        f.__name__: f for f in (timed, timed_on, timed_backward)
    }
    torch.manual_seed(0)
    try:
        eval(call, names)
    except Intercepted as caught:
        return caught.args[0]
    raise RuntimeError("the example timed nothing")


def sampled_results(function):
    """What `function` returns, or else the tensors within its reach, among which are those it writes."""
    found = function()
    if found is None or (isinstance(found, list | tuple) and not found):
        found = [cell.cell_contents for cell in function.__closure__]
        found += [part for item in found if isinstance(item, torch.nn.Module) for part in vars(item).values()]
    tensors = [
        x.detach().flatten() for x in ([found] if torch.is_tensor(found) else found) if torch.is_tensor(x)
    ]
    return [x[:: x.numel() // SAMPLED_ELEMENTS | 1].double().cpu().numpy() for x in tensors]


def entries(row, side, path, call):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    function = function_to_time(side, path, call)
    yield Entry(row, side, partial(CLOCKS.flushed, function), sample=sampled_results(function))


def cases(options):
    if not options.tilelang:
        sys.exit("tilelang_examples needs --tilelang CHECKOUT")
    for name, call in (BY_HAND | PLAIN).items():
        row = f"{'by hand' if name in BY_HAND else 'plain'}: {Path(name).name.removeprefix('example_')}"
        path = options.tilelang.resolve() / f"examples/{name}.py"
        sides = [OURS] if options.alone else [OURS, "TileLang"]
        yield Case(row, [partial(entries, row, side, path, call) for side in sides], gib=2.9)
