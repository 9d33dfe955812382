"""TileLang's `pass_configs` and `compile_flags`, translated to `Options`."""

from __future__ import annotations

import difflib
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import StrEnum
from typing import Any

from zellige.entry.compile_flags import FAST_MATH, parse_flags
from zellige.errors import ArgumentError
from zellige.ir import Kernel
from zellige.runtime.backend import Options
from zellige.runtime.cache import LINE_INFO


class PassConfigKey(StrEnum):
    """The keys of `pass_configs`. Each equals its string."""

    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_EMIT_LINE_DIRECTIVES = "tl.emit_line_directives"
    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"

    # Refused unless it is empty.
    TIR_ADD_LOWER_PASS = "tirx.add_lower_pass"

    # The rest steer passes that Zellige does not have, and no result depends on them.
    CUDA_KERNELS_OUTPUT_DIR = "cuda.kernels_output_dir"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TIR_ENABLE_DEBUG = "tirx.enable_debug"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_NOALIAS = "tirx.noalias"
    TIR_SIMPLIFY = "tirx.Simplify"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"
    TL_AST_PRINT_ENABLE = "tl.ast_print_enable"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_DUMP_IR_DIR = "tl.dump_ir_path"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_ENABLE_DUMP_IR = "tl.enable_dump_ir"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_ENABLE_REDUCER_PLAN_VERBOSE = "tl.enable_reducer_plan_verbose"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = "tl.if_stmt_binding_inline_replayable_binds"
    TL_LAYOUT_COST_MODEL = "tl.layout_cost_model"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_PASS_PROFILE = "tl.pass_profile"
    TL_PASS_PROFILE_THRESHOLD_MS = "tl.pass_profile_threshold_ms"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = "propagate_knowns_to_simplify_expressions"
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"


def _key(spelling: object) -> PassConfigKey:
    try:
        return PassConfigKey(str(spelling))
    except ValueError:
        close = difflib.get_close_matches(str(spelling), [key.value for key in PassConfigKey], n=1)
        raise ArgumentError(
            f"{spelling!r} is not a key of pass_configs",
            hint=f"did you mean {close[0]!r}?" if close else "see zellige.PassConfigKey",
        ) from None


_SWITCHES = {
    PassConfigKey.TL_ENABLE_FAST_MATH: ("fast_math", True),
    PassConfigKey.TL_DISABLE_FAST_MATH: ("fast_math", False),
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: ("automatic_barriers", False),
    PassConfigKey.TL_DISABLE_TMA_LOWER: ("tma", False),
    PassConfigKey.TL_DISABLE_WGMMA: ("wgmma", False),
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: ("warp_specialization", False),
}
"""The field of `Options` that a key sets, and its value when the key is on. Later rows prevail."""


def _is_on(key: PassConfigKey, value: Any) -> bool:
    if not isinstance(value.item() if hasattr(value, "item") else value, numbers.Integral):
        raise ArgumentError(f"pass_configs: expected True or False for {key.value!r}, got {value!r}")
    return bool(value)


def options_from(
    pass_configs: Mapping[Any, Any] | None, compile_flags: str | Iterable[str] | None
) -> Options:
    if not isinstance(pass_configs, Mapping | None):
        raise ArgumentError(f"pass_configs: expected a dict, got {type(pass_configs).__name__}")
    get = {_key(key): value for key, value in (pass_configs or {}).items()}.get
    if get(PassConfigKey.TIR_ADD_LOWER_PASS):
        raise ArgumentError(
            "pass_configs: Zellige cannot run the TVM passes of 'tirx.add_lower_pass'",
            hint="write what they do in the program, and leave out the key",
        )
    flags = parse_flags(get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS)) + parse_flags(compile_flags)
    chosen: dict[str, Any] = {"fast_math": True} if FAST_MATH in flags else {}
    for key, (name, when_on) in _SWITCHES.items():
        if get(key) is not None:
            chosen[name] = when_on if _is_on(key, get(key)) else chosen.get(name, getattr(Options, name))
    flags = tuple(flag for flag in flags if flag != FAST_MATH)
    if get(key := PassConfigKey.TL_EMIT_LINE_DIRECTIVES) is not None and _is_on(key, get(key)):
        flags += (LINE_INFO,) * (LINE_INFO not in flags)
    return Options(**chosen, compile_flags=flags, stated=tuple(chosen))


def with_annotations(options: Options, kernels: Iterable[Kernel]) -> Options:
    """The caller's `options`, completed by the environment and by the program's annotations."""
    if os.environ.get("ZELLIGE_LINE_INFO") == "1" and LINE_INFO not in options.compile_flags:
        options = replace(options, compile_flags=(*options.compile_flags, LINE_INFO))
    for kernel in kernels:
        try:
            own = options_from(dict(kernel.hints.get("pass_configs", ())), kernel.hints.get("compile_flags"))
        except ArgumentError as error:
            error.span = kernel.span
            raise
        chosen = {name: getattr(own, name) for name in own.stated if name not in options.stated}
        added = (flag for flag in own.compile_flags if flag not in options.compile_flags)
        options = replace(options, **chosen, compile_flags=(*added, *options.compile_flags))
    return options
