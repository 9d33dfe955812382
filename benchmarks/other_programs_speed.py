"""Times TileLang's own examples at large sizes, on Zellige and on the installed TileLang, in one run.

    python benchmarks/other_programs_speed.py CHECKOUT [--only TEXT ...]

CHECKOUT is tile-ai/tilelang at commit a35008a42. Each example gets a process for each compiler. A batch of
them compiles at once, and then takes turns on the GPU. The example's call of `do_bench` is intercepted, so
both sides have the same seeded inputs and the same clock, and their results are compared.
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import sys
import time
from pathlib import Path

import torch

PROGRAMS = {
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
    "hadamard_transform/example_hadamard": "main()",
    "linear_attention/example_retention_fwd": "main()",
    # Scheduled by hand.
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
SIDES = "zellige", "tilelang"
SAMPLED_ELEMENTS = 50_000
MOST_ERROR = 1e-2
AT_ONCE = 12
"""Programs. All of them together would not fit in a GPU's memory."""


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


def timed_backward(attention, shape, *settings):
    *inputs, gradient = (torch.randn(shape, device="cuda").half().requires_grad_() for _ in range(4))
    output = attention(*inputs, *settings)
    intercept(lambda: torch.autograd.grad(output, inputs, gradient, retain_graph=True))


class Profiler:
    def __init__(self, kernel):
        self.do_bench = lambda *args, **named: timed(kernel)
        self.assert_allclose = lambda *args, **named: None


def function_to_time(side, path, call):
    if side == "zellige":
        from zellige import compat

        compat.install()
    importlib.import_module("tilelang.profiler").do_bench = intercept
    importlib.import_module("tilelang").JITKernel.get_profiler = lambda kernel, *a, **k: Profiler(kernel)
    sys.path.insert(0, str(path.parent))
    sys.argv = [str(path)]
    names = vars(importlib.import_module(path.stem)) | {"timed": timed, "timed_backward": timed_backward}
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


def median_ms(function, repeats=20):
    cache_filler = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(3 + repeats)]
    for start, end in events:
        cache_filler.zero_()
        start.record()
        function()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events[3:])


def serve(side, path, call, pipe):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        function = function_to_time(side, path, call)
        pipe.send(sampled_results(function))
        while pipe.recv():
            pipe.send(median_ms(function))
    except Exception as error:
        pipe.send(f"{side}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")


def answer(pipe, deadline):
    try:
        return pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else "out of time"
    except EOFError:
        return "the process died"


def relative_error(ours, theirs):
    def error(a, b):
        """Equal infinities, such as masked logits, count as equal."""
        a, b = (x.masked_fill((a == b) & a.isinf(), 0) for x in (a, b))
        return (a - b).norm() / b.norm().clamp(min=1e-30)

    pairs = [(torch.from_numpy(a), torch.from_numpy(b)) for a, b in zip(ours, theirs, strict=True)]
    return torch.stack([error(*pair) for pair in pairs]).max().item()


def ratios_of(names, options):
    """For each program that runs and agrees, TileLang's time divided by ours."""
    pipes, processes = {name: [] for name in names}, []
    for name in names:
        for side in SIDES:
            near, far = multiprocessing.Pipe()
            arguments = side, options.checkout.resolve() / f"examples/{name}.py", PROGRAMS[name], far
            processes.append(multiprocessing.get_context("fork").Process(target=serve, args=arguments))
            processes[-1].start()
            far.close()
            pipes[name].append(near)
    deadline, ratios = time.monotonic() + options.limit, []
    results = {name: [answer(pipe, deadline) for pipe in pipes[name]] for name in names}
    for name in names:
        if failures := [result for result in results[name] if isinstance(result, str)]:
            print(f"{name}: FAILED {'; '.join(failures)}", flush=True)
            continue
        rounds = [[pipe.send(True) or pipe.recv() for pipe in pipes[name]] for _ in range(2)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        error = relative_error(*results[name])
        verdict = "" if error < MOST_ERROR else ", WHICH IS TOO MUCH"
        ratios += [] if verdict else [theirs / ours]
        print(
            f"{name}: {ours:.4f} against {theirs:.4f} ms, {theirs / ours:.2f}x; "
            f"results differ by {error:.0e}{verdict}",
            flush=True,
        )
    for process in processes:
        process.kill()
        process.join()
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--only", nargs="*", default=[""], help="parts of paths")
    parser.add_argument("--limit", type=float, default=300, help="seconds for each batch to compile")
    options = parser.parse_args()
    names = [name for name in PROGRAMS if any(text in name for text in options.only)]
    batches = (names[first : first + AT_ONCE] for first in range(0, len(names), AT_ONCE))
    if ratios := [ratio for batch in batches for ratio in ratios_of(batch, options)]:
        mean, median = statistics.geometric_mean(ratios), statistics.median(ratios)
        print(f"{len(ratios)} ratios: geomean {mean:.2f}, median {median:.2f}, worst {min(ratios):.2f}")
    return len(ratios) < len(names)


if __name__ == "__main__":
    sys.exit(main())
