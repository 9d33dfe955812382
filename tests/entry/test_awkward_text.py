"""Users' names, messages and files stay text on their way through generated code."""

import linecache
import runpy

import pytest
import torch

import zellige
import zellige.language as T
from zellige.errors import ArgumentError, ExecutionError

AWKWARD = "50% \"of\" 'it' %s %n {0} \\ \n*/ ??/ <b>&amp; größe 尺寸"


def test_any_identifier_can_name_a_tensor_or_a_value(backend):
    n = T.dynamic(AWKWARD.translate({ord(" "): "_", ord("\n"): "_"}))

    @T.prim_func
    def main(int: T.Tensor((n,)), größe: T.Tensor((n,)), named: T.int32, 尺寸: T.Tensor((n,))):
        with T.Kernel(T.ceildiv(n, 32), threads=32) as blockIdx:
            extern = T.alloc_shared((32,), "float32")
            T.copy(int[blockIdx * 32], extern)
            for threadIdx in T.Parallel(32):
                NULL = blockIdx * 32 + threadIdx
                __syncthreads = extern[threadIdx] + größe[NULL]
                尺寸[NULL] = __syncthreads * named

    kernel = backend.compile(main.with_attr("global_symbol", AWKWARD), out_idx=-1)
    x = torch.arange(40.0, device=backend.device)
    for _ in range(2):
        assert torch.equal(kernel(x, x, named=3), 6 * x)
    with pytest.raises(ArgumentError, match="größe"):
        kernel(x, x[1:], 3)
    assert "<b>" not in kernel.explain().html()


def test_an_eager_function_may_use_the_names_of_our_own_parameters():
    @zellige.jit
    def fill(self, args, named=2, bind=3, default0=4):
        self: T.Tensor((1,), T.int32)
        with T.Kernel(1, threads=1):
            self[0] = args + named + bind + default0

    out = torch.zeros(1, dtype=torch.int32)
    fill(self=out, args=1)
    assert out.item() == 10
    fill(out, 1, named=5, default0=0)
    assert out.item() == 9


def test_a_printed_message_comes_out_as_it_is(backend, capfd):
    @T.prim_func
    def say(x: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            T.print(x[0], msg=AWKWARD)

    backend.compile(say)(torch.tensor([7], dtype=torch.int32, device=backend.device))
    if backend.device == "cuda":
        torch.cuda.synchronize()
    printed = capfd.readouterr().out
    assert AWKWARD in printed and printed.rstrip().endswith("7")


@pytest.mark.parametrize("target", ["interpreter", "simulator", "cpu"])
def test_a_failed_assertion_shows_its_message_as_it_is(target):
    @T.prim_func
    def check(x: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            T.device_assert(x[0] > 0, msg=AWKWARD)

    with pytest.raises(ExecutionError) as caught:
        zellige.compile(check, target=target)(torch.zeros(1, dtype=torch.int32))
    assert AWKWARD in str(caught.value)
    assert "assert" in zellige.compile(check).get_kernel_source(target="cuda")


SOURCE = '''\
import zellige, zellige.language as T

def make():
    @zellige.jit
    def triple(x):
        """Größe:
a line of text at the margin."""
        x: T.Tensor((4,), T.float32)
# A comment at the margin.
        with T.Kernel(1):
            for i in T.Parallel(4):
                x[i] = \\
  x[i] * 3
    return triple
'''


def triples(namespace):
    x = torch.ones(4)
    namespace["make"]()(x)
    return x.tolist() == [3] * 4


@pytest.mark.parametrize(
    "data",
    [
        SOURCE.replace("\n", "\r\n").encode(),
        SOURCE.replace("    ", "\t").encode(),
        SOURCE.encode("utf-8-sig"),
        f"# coding: latin-1\n{SOURCE}".encode("latin-1"),
        SOURCE.replace("def make", "\f\ndef make").rstrip().encode(),
    ],
    ids=["CRLF", "tabs", "byte order mark", "Latin-1", "form feed"],
)
def test_a_kernel_is_read_from_a_file_however_it_was_saved(tmp_path, data):
    (path := tmp_path / 'my "kernels" 100%.py').write_bytes(data)
    assert triples(runpy.run_path(str(path)))


def test_a_kernel_is_read_from_a_notebook_cell(monkeypatch):
    # This is how IPython makes a cell's source known.
    name, namespace = "<ipython-input-3-0123456789ab>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(SOURCE), None, SOURCE.splitlines(True), name))
    exec(compile(SOURCE, name, "exec"), namespace)
    assert triples(namespace)
