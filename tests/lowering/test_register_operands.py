"""A wgmma's operand in registers holds its values for as long as they are read, whatever ptxas assumes."""

import pytest
import torch
from tile_programs import small_integers

import zellige
import zellige.language as T

TRIPS = 5


def chained_gemms(threads, refills):
    """Two gemms a trip. The first reads a fragment of which each trip refills `refills` columns."""

    @T.prim_func
    def program(
        q: T.Tensor((128, 64), "float16"),
        k: T.Tensor((TRIPS * 128, 64), "float16"),
        v: T.Tensor((TRIPS * 128, 128), "float16"),
        out: T.Tensor((128, 128), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            queries, weights = T.alloc_fragment((128, 64), "float16"), T.alloc_fragment((128, 128), "float16")
            keys, values = T.alloc_shared((128, 64), "float16"), T.alloc_shared((128, 128), "float16")
            scores, total = T.alloc_fragment((128, 128), "float32"), T.alloc_fragment((128, 128), "float32")
            T.copy(q, queries)
            T.clear(total)
            for trip in T.Pipelined(TRIPS, num_stages=2):
                if refills:
                    for i, j in T.Parallel(128, refills):
                        queries[i, j] = q[i, j]
                T.copy(k[trip * 128, 0], keys)
                T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
                T.copy(scores, weights)
                T.copy(v[trip * 128, 0], values)
                T.gemm(weights, values, total)
                for i, j in T.Parallel(128, 128):
                    total[i, j] = -total[i, j]
            T.copy(total, out)

    return program


@pytest.mark.parametrize(("threads", "refills"), [(256, 0), (512, 0), (256, 32), (256, 64)])
def test_an_operand_from_before_the_trip_survives_a_later_gemm(gpu, threads, refills):
    q, k = small_integers(128, 64, dtype="float16"), small_integers(TRIPS * 128, 64, dtype="float16")
    v = small_integers(TRIPS * 128, 128, dtype="float16")
    got = gpu.compile(chained_gemms(threads, refills), out_idx=-1)(*(x.to(gpu.device) for x in (q, k, v)))
    want = torch.zeros(128, 128, dtype=torch.float64)
    for keys, values in zip(k.double().split(128), v.double().split(128), strict=True):
        want = -(want + q.double() @ keys.T @ values)
    assert torch.equal(got.cpu().double(), want)


@pytest.mark.parametrize(("refills", "is_kept"), [(0, True), (32, True), (64, False)])
def test_only_an_operand_that_outlives_its_trip_is_kept_alive(refills, is_kept):
    source = zellige.compile(chained_gemms(256, refills), target="cuda:sm_90a").get_kernel_source()
    assert ("@never" in source) == is_kept


def operand_prepared_in_other_registers():
    @T.prim_func
    def program(
        a: T.Tensor((128, TRIPS * 64), "float16"),
        b: T.Tensor((256, TRIPS * 64), "float16"),
        out: T.Tensor((128, 256), "float32"),
    ):
        with T.Kernel(1, threads=256):
            loaded, operand = T.alloc_fragment((128, 64), "float16"), T.alloc_fragment((128, 64), "float16")
            left, right = T.alloc_shared((128, 64), "float16"), T.alloc_shared((256, 64), "float16")
            total = T.alloc_fragment((128, 256), "float32")
            T.clear(total)
            for trip in T.Pipelined(TRIPS, num_stages=2):
                T.copy(a[0, trip * 64], left)
                T.copy(b[0, trip * 64], right)
                T.copy(left, loaded)
                T.copy(loaded, operand)
                T.gemm(operand, right, total, transpose_B=True)
            T.copy(total, out)

    return program


def test_the_next_operand_does_not_replace_the_one_in_flight(gpu):
    a, b = (small_integers(rows, TRIPS * 64, dtype="float16") for rows in (128, 256))
    got = gpu.compile(operand_prepared_in_other_registers(), out_idx=-1)(a.to(gpu.device), b.to(gpu.device))
    assert torch.equal(got.cpu().double(), a.double() @ b.double().T)


def test_an_operand_that_the_loop_refills_is_not_in_flight_across_its_end():
    source = zellige.compile(operand_prepared_in_other_registers(), target="cuda:sm_90a").get_kernel_source()
    assert source.count("wgmma.wait_group") == 1
    assert source.index("wgmma.commit_group") < source.index("wgmma.wait_group")
