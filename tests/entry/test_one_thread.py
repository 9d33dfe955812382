"""The targets "c" and "llvm", on which TileLang gives a block one thread."""

import pytest
import torch

import zellige
import zellige.language as T
from zellige.errors import UnsupportedError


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
def test_an_update_that_every_thread_would_repeat_is_refused(target):
    for make in (lambda: zellige.compile(counting(), target=target), zellige.jit(counting, target=target)):
        with pytest.raises(UnsupportedError, match="threads=1"):
            make()


@pytest.mark.parametrize("args", [(1,), (128, "in parallel"), (128, "on one thread")])
def test_an_update_that_is_made_once_runs(args):
    zellige.compile(counting(*args), target="c")(total := torch.zeros(1, dtype=torch.int32))
    assert total == 6
