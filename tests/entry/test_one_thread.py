"""The targets "c" and "llvm", on which TileLang gives a block one thread."""

import pytest
import torch

import zellige
import zellige.language as T


def counting(threads=128, where="anywhere"):
    @T.prim_func
    def count(total: T.Tensor((1,), T.int32)):
        with T.Kernel(3, threads=threads):
            if where == "in parallel":
                for _ in T.Parallel(2):
                    T.atomic_add(total[0], 1)
            elif where == "anywhere" or T.get_thread_binding() == 0:
                for _ in T.serial(2):
                    T.atomic_add(total[0], 1)

    return count


@pytest.mark.parametrize("target", ["c", "llvm", {"kind": "llvm"}])
def test_a_block_makes_an_update_once(target):
    for kernel in (zellige.compile(counting(), target=target), zellige.jit(counting, target=target)()):
        kernel(total := torch.zeros(1, dtype=torch.int32))
        assert total == 6


def test_a_thread_multiplies_its_own_arrays(backend):
    @T.prim_func
    def product(a: T.Tensor((32, 3, 2)), b: T.Tensor((4, 3)), out: T.Tensor((32, 2, 4))):
        with T.Kernel(1, threads=32):
            left, right, total = (T.alloc_local(shape, "float32") for shape in ((3, 2), (4, 3), (2, 4)))
            T.copy(a[T.get_thread_binding(), :, :], left)
            T.copy(b, right)
            T.fill(total, 7)
            for step in T.serial(3):
                T.gemm(left, right, total, True, True, clear_accum=step == 1)
            T.copy(total, out[T.get_thread_binding(), :, :])

    a, b = (torch.randint(9, shape, device=backend.device).float() for shape in ((32, 3, 2), (4, 3)))
    assert torch.equal(backend.compile(product, out_idx=-1)(a, b), 2 * a.mT @ b.T)


@pytest.mark.parametrize("args", [(1,), (128, "in parallel"), (128, "on one thread")])
def test_an_update_that_is_made_once_runs(args):
    zellige.compile(counting(*args), target="c")(total := torch.zeros(1, dtype=torch.int32))
    assert total == 6
