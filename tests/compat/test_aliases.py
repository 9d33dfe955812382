import importlib
import sys
from types import ModuleType

import pytest
import torch

import zellige
from zellige import compat
from zellige.compat.aliases import TABLES
from zellige.errors import ArgumentError, UnsupportedError


@pytest.fixture(autouse=True)
def no_aliases_before_or_after():
    compat.uninstall()
    yield
    compat.uninstall()


def test_nothing_is_shadowed_until_asked_for():
    assert not [finder for finder in sys.meta_path if "zellige.compat" in type(finder).__module__]
    compat.install("tile_kernels")
    assert importlib.import_module("tile_kernels") is zellige.kernels
    spec = importlib.util.find_spec("tilelang")
    assert spec is None or "zellige" not in type(spec.loader).__module__


def test_an_alias_is_the_module_itself():
    compat.install()
    import tile_kernels.config
    import tilelang.cuda.language
    import tilelang.language as T
    from tilelang import jit

    assert T is tilelang.cuda.language is tilelang.language is zellige.language
    assert tile_kernels.config is importlib.import_module("zellige.kernels.config")
    assert (jit, T.__name__, T.__spec__.name) == (zellige.jit, "zellige.language", "zellige.language")


def test_importing_submodules_by_alias_rebinds_nothing():
    compat.install()
    quant = importlib.import_module("tile_kernels.quant")
    before = dict(vars(quant))
    for name in [name for name in sys.modules if name.startswith("zellige.kernels.quant.")]:
        assert importlib.import_module(name.replace("zellige.kernels", "tile_kernels")) is sys.modules[name]
    assert vars(quant) == before


@pytest.mark.parametrize("alias", TABLES)
def test_every_listed_name_exists(alias):
    compat.install()
    namespace = {}
    exec(f"from {alias} import *", namespace)
    listed = {entry.partition("=")[0] for entries in TABLES[alias].values() for entry in entries.split()}
    assert namespace.keys() >= listed - {"*", "__file__", "__version__"}


def test_helpers_are_reached_without_importing_their_modules():
    compat.install()
    import tilelang

    assert [tilelang.math.next_power_of_2(n) for n in (0, 1, 5, 64)] == [1, 1, 8, 64]
    assert tilelang.cdiv(9, 4) == 3
    assert tilelang.carver.arch.driver.get_num_sms() > 0
    major, _ = tilelang.contrib.nvcc.parse_compute_version(tilelang.contrib.nvcc.get_target_compute_version())
    assert major >= 8
    assert tilelang.__version__ == "0.1.15"


def test_a_module_does_not_replace_the_function_or_object_of_its_name():
    compat.install()
    import tilelang
    from tilelang.env import env
    from tilelang.jit import JITImpl

    assert isinstance(tilelang.jit(lambda: None), JITImpl)
    assert env.TILELANG_CACHE_DIR == tilelang.env.TILELANG_CACHE_DIR


def test_a_library_may_import_tvm_internals_that_it_never_calls():
    compat.install()
    from tvm.tirx.stmt_functor import post_order_visit

    with pytest.raises(UnsupportedError, match="post_order_visit is out of scope"):
        post_order_visit(None, print)


def test_tirx_builds_values_of_the_tile_language():
    compat.install()
    import tilelang.language as T
    from tilelang.language.fp8 import determine_fp8_type
    from tvm import DataType, tirx

    def high_nibble(byte: tirx.PrimExpr):
        return (byte >> tirx.const(4, "uint8")) & tirx.const(15, T.uint8)

    @T.prim_func
    def decode(x: T.Tensor((4,), "uint8"), out: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(4):
                out[i] = tirx.reinterpret(T.float32, (tirx.Cast("uint32", high_nibble(x[i])) + 127) << 23)

    x = torch.tensor([0x0F, 0x1F, 0x30, 0xA1], dtype=torch.uint8)
    assert zellige.compile(decode, out_idx=-1, target="interpreter")(x).tolist() == [1, 2, 8, 1024]
    assert DataType(determine_fp8_type()).bits == 8


def test_what_is_out_of_scope_says_so():
    compat.install()
    import tilelang
    from tilelang.carver.template import MatmulTemplate

    with pytest.raises(UnsupportedError, match=r"tilelang\.carver\.template\.MatmulTemplate is out of scope"):
        MatmulTemplate(M=1)
    with pytest.raises(AttributeError, match=r"tilelang\.lower is out of scope"):
        _ = tilelang.lower
    with pytest.raises(ImportError, match=r"tilelang\.autodd is out of scope"):
        from tilelang import autodd  # noqa: F401
    with pytest.raises(ImportError, match=r"tile_kernels\.absent is out of scope"):
        import tile_kernels.absent  # noqa: F401


def test_a_real_package_that_is_already_imported_is_not_replaced(monkeypatch):
    monkeypatch.setitem(sys.modules, "tilelang", real := ModuleType("tilelang"))
    with pytest.raises(ImportError, match="the real tilelang is already imported"):
        compat.install()
    compat.install(["tile_kernels"])
    assert sys.modules["tilelang"] is real


def test_an_unknown_name_is_refused():
    with pytest.raises(ArgumentError, match="cannot stand in for 'triton'"):
        compat.install(["triton"])


def test_simplifying_drops_untouched_tensors_but_for_those_that_give_a_size():
    compat.install()
    import tilelang
    import tilelang.language as T
    from tilelang.transform import simplify_prim_func

    @simplify_prim_func
    def counting():
        @T.prim_func
        def program(bias: T.Tensor((4,)), sized: T.Tensor((T.dynamic("n"),)), out: T.Tensor((1,))):
            with T.Kernel(1, threads=1):
                out[0] = sized.shape[0]

        return program

    kernels = tilelang.JITKernel(counting(), out_idx=-1), *tilelang.par_compile([counting()], out_idx=-1)
    for kernel in kernels:
        assert type(kernel) is tilelang.JITKernel
        assert kernel(torch.zeros(7)).item() == 7
