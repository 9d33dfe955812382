"""The modules of TileLang 0.1.15 beside its language, each made of names that Zellige has elsewhere."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any, NoReturn

from zellige import dtypes
from zellige.errors import UnsupportedError

_VERSION = "0.1.15"

_HELPERS = "zellige.compat.tilelang.helpers"
_DEVICES = "zellige.compat.tilelang.devices"
_FORMATS = "zellige.compat.tilelang.formats"
_MARKS = "zellige.compat.tilelang.marks"
_TUNER = {"zellige.autotuner": "AutoTuner AutotuneResult autotune get_autotune_inputs set_autotune_inputs"}
_TENSORS = {
    "zellige.profiler": "TensorSupplyType get_tensor_supply",
    "zellige.testing": "torch_assert_close",
    _FORMATS: "map_torch_type",
}
_INTRINSICS = {
    _HELPERS: "make_mma_swizzle_layout",
    "zellige.compat.tilelang.emitter": "TensorCoreIntrinEmitter",
}
_LAYOUTS = {
    "zellige.language": "Fragment Layout",
    _HELPERS: "make_full_bank_swizzled_layout make_half_bank_swizzled_layout make_linear_layout "
    "make_quarter_bank_swizzled_layout make_swizzled_layout make_wgmma_swizzled_layout "
    "make_fully_replicated_layout_fragment",
}
_TARGETS = {_DEVICES: "determine_target"}

_MODULES: dict[str, dict[str, str]] = {
    "tilelang": {
        "zellige": "JITKernel PassConfigKey TensorSupplyType autotune compile disable_cache enable_cache jit",
        "zellige.profiler": "Profiler",
        "zellige.language": "Fragment Layout",
        "zellige.runtime.cache": "is_cache_enabled",
        "zellige.compat.tilelang.tirx": "DataType",
        _HELPERS: "cdiv clear_cache next_power_of_2 par_compile set_log_level",
    },
    "tilelang.autotuner": _TUNER,
    "tilelang.autotuner.capture": _TUNER,
    "tilelang.autotuner.tuner": _TUNER,
    "tilelang.backend": {},
    "tilelang.backend.target": _TARGETS,
    "tilelang.cache": {_HELPERS: "clear_cache"},
    "tilelang.carver": {},
    "tilelang.carver.arch": {},
    "tilelang.carver.arch.driver": {
        _DEVICES: "get_device_name get_max_dynamic_shared_size_bytes get_num_sms get_shared_memory_per_block"
    },
    "tilelang.contrib": {},
    "tilelang.contrib.nvcc": {_DEVICES: "get_target_compute_version parse_compute_version"},
    "tilelang.cuda": {},
    "tilelang.cuda.intrinsics": _INTRINSICS,
    "tilelang.cuda.intrinsics.layout.mma_layout": _INTRINSICS,
    "tilelang.cuda.intrinsics.macro.mma_macro_generator": _INTRINSICS,
    "tilelang.cuda.intrinsics.sparse_layout": {_FORMATS: "GROUP_CONFIG get_e_factor"},
    "tilelang.cuda.language.intrinsics": _INTRINSICS,
    "tilelang.intrinsics": _INTRINSICS,
    "tilelang.intrinsics.mma_macro_generator": _INTRINSICS,
    "tilelang.engine": {"zellige.entry.kernel": "KernelParam"},
    "tilelang.engine.param": {"zellige.entry.kernel": "KernelParam"},
    "tilelang.jit": {"zellige": "JITKernel compile jit", _HELPERS: "JITImpl par_compile"},
    "tilelang.language.dtypes": {
        "zellige.language": " ".join(("dtype", "float", "float8_e4m3", *dtypes.ALL)),
        _FORMATS: "_TORCH_DTYPE_TO_STR _all_dtypes",
    },
    "tilelang.language.fp8": {_FORMATS: "determine_fp8_type determine_torch_fp8_type"},
    **{f"tilelang.layout{part}": _LAYOUTS for part in ("", ".fragment", ".layout", ".swizzle")},
    "tilelang.math": {_HELPERS: "cdiv next_power_of_2"},
    "tilelang.profiler": {"zellige.profiler": "Profiler TensorSupplyType do_bench"},
    "tilelang.profiler.bench": {"zellige.profiler": "do_bench"},
    "tilelang.rocm.target": {_DEVICES: "check_hip_availability"},
    "tilelang.testing": {
        "zellige.testing": "set_random_seed torch_assert_close",
        _MARKS: "main requires_cdna requires_cuda requires_cuda_compute_version requires_cuda_or_cdna "
        "requires_gfx950 requires_llvm requires_metal requires_package requires_rocm "
        + " ".join(f"requires_cuda_compute_version_{mode}" for mode in ("eq", "ge", "gt", "le", "lt")),
    },
    "tilelang.tileop": {},
    "tilelang.tileop.base": {"zellige.language": "GemmWarpPolicy"},
    "tilelang.transform": {"zellige": "PassConfigKey", _HELPERS: "simplify_prim_func"},
    "tilelang.transform.simplify": {_HELPERS: "apply_simplify simplify_prim_func"},
    "tilelang.utils": _TENSORS,
    "tilelang.utils.device": {_DEVICES: "get_current_device"},
    "tilelang.utils.target": _TARGETS,
    "tilelang.utils.tensor": _TENSORS,
}
"""For each module, where its names live."""

_ALIASED = (".language", ".tvm", "tilelang.env")
_SELDOM_TAKEN = {
    "tilelang": "ascend carver cuda.intrinsics cuda.language.intrinsics engine.callback engine.lower "
    "intrinsics layout rocm tools utils.language",
    "tvm": "ir.DummyGlobalInfo ir.VDevice relax.analysis.has_reshape_pattern relax.backend.contrib "
    "relax.backend.cuda script.ir_builder te tir.stmt_functor tirx.expr tirx.stmt_functor topi",
}
_REFUSED_ON_USE = [f"{root}.{name}" for root, names in _SELDOM_TAKEN.items() for name in names.split()]
"""Programs import from these for paths that they seldom take, so only a call is an error."""


def out_of_scope(name: str) -> str:
    return f"{name} is out of scope for Zellige, which stands in for {name.partition('.')[0]} here"


class _OutOfScope:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> _OutOfScope:
        if name.startswith("_"):
            raise AttributeError(name)
        return _OutOfScope(f"{self._name}.{name}")

    def __call__(self, *args: Any, **named: Any) -> NoReturn:
        raise UnsupportedError(out_of_scope(self._name))

    def __mro_entries__(self, bases: object) -> NoReturn:
        self()


def _is_refused_on_use(alias: str) -> bool:
    return any(f"{alias}.".startswith(f"{prefix}.") for prefix in _REFUSED_ON_USE)


def refuse(alias: str) -> Any:
    """Raise `AttributeError`, unless programs import the name for paths that they seldom take."""
    if not _is_refused_on_use(alias):
        raise AttributeError(out_of_scope(alias))
    return _OutOfScope(alias)


def provides(alias: str) -> bool:
    return alias in _MODULES or _is_refused_on_use(alias)


def fill(module: ModuleType) -> None:
    """Give the empty `module` its names. Each is imported when it is first read."""
    alias = module.__name__
    homes = {name: home for home, names in _MODULES.get(alias, {}).items() for name in names.split()}

    def look_up(name: str) -> Any:
        inner = f"{alias}.{name}"
        if name in homes:
            value = getattr(importlib.import_module(homes[name]), name)
        elif name.startswith("_"):
            raise AttributeError(out_of_scope(inner))
        elif inner in _MODULES or inner in _REFUSED_ON_USE or inner.endswith(_ALIASED):
            value = importlib.import_module(inner)
        else:
            value = refuse(inner)
        setattr(module, name, value)
        return value

    vars(module).update(__getattr__=look_up, __all__=sorted(homes), __dir__=lambda: sorted(homes))
    if alias == "tilelang":
        vars(module).update(__version__=_VERSION, __file__=__file__)
        # Once loaded, the module `tilelang.jit` no longer takes the decorator's place when it is imported.
        fill(sys.modules.setdefault("tilelang.jit", ModuleType("tilelang.jit")))
