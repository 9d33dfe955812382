"""The modules of TileLang 0.1.15 beside its language. `compat.aliases` says how this is read."""

from zellige import dtypes

__version__ = "0.1.15"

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

MODULES: dict[str, dict[str, str]] = {
    "tilelang": {
        __name__: "__file__ __version__",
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
    "tilelang.env": {
        "": "env",
        "zellige.compat.tilelang.environment": "CUDA_HOME TILELANG_CACHE_DIR",
        "zellige.runtime.cache": "disable_cache enable_cache is_cache_enabled",
    },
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
