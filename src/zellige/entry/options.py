"""TileLang's `pass_configs` and `compile_flags`, translated to `Options`.

Each key and each flag of nvcc takes effect, is known to change no result, or is refused.
"""

import difflib
import numbers
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import StrEnum
from typing import Any

from zellige.errors import ArgumentError
from zellige.ir import Kernel
from zellige.runtime.backend import Options
from zellige.runtime.cache import LINE_INFO

PassConfigs = Mapping[Any, Any] | None
Flags = str | Iterable[str] | None

_FAST_MATH = "--use_fast_math"

_LONG_NAMES = {
    "D": "define-macro",
    "U": "undefine-macro",
    "I": "include-path",
    "include": "pre-include",
    "Xptxas": "ptxas-options",
    "lineinfo": "generate-line-info",
}
_TAKES_A_VALUE = re.compile(
    r"(un)?define-macro|include-path|isystem|ptxas-options|fmad|ftz|prec-(div|sqrt)|maxrregcount|std"
    r"|arch|gpu-architecture|code|gencode|generate-code|Xcompiler|compiler-options|Xcudafe|ccbin|diag-\w+"
    r"|t|threads|split-compile|optimize|pre-include"
)
_TAKES_EFFECT = re.compile(
    r"use_fast_math|generate-line-info|extra-device-vectorization|(fmad|ftz|prec-div|prec-sqrt)=(true|false)"
    r"|maxrregcount=\d+|define-macro=[A-Za-z_].*|undefine-macro=\w+|pre-include=(?!tl_templates/).+"
)
_CHANGES_NO_RESULT = re.compile(
    # Optimisation, diagnostics and debugging. Zellige chooses the dialect and the architecture itself.
    r"O\w*|W.*|[gGvw]|verbose|debug|device-debug|disable-warnings|res(ource)?-usage|keep|src-in-ptx"
    r"|source-in-ptx|(expt-)?(relaxed-constexpr|extended-lambda)|restrict|allow-unsupported-compiler"
    r"|(std|arch|gpu-architecture|code|gencode|generate-code|Xcudafe|diag-\w+|t|threads|split-compile|optimize"
    r"|dopt|rdc|relocatable-device-code)=.*"
    # The host's compiler, folders of headers, and TileLang's headers. A function that is missing is an error.
    r"|(Xcompiler|compiler-options|ccbin|include-path|isystem|march|mtune)=.*|fPIC|fopenmp|ffast-math"
    r"|funroll-loops|[lL][\w/.+-]+|pre-include=tl_templates/.+"
)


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
    if (text := str(spelling)) not in (known := [key.value for key in PassConfigKey]):
        close = difflib.get_close_matches(text, known, n=1)
        hint = f"did you mean {close[0]!r}?" if close else "see zellige.PassConfigKey"
        raise ArgumentError(f"{spelling!r} is not a key of pass_configs", hint=hint)
    return PassConfigKey(text)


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


def options_from(pass_configs: PassConfigs, compile_flags: Flags) -> Options:
    if not isinstance(pass_configs, Mapping | None):
        raise ArgumentError(f"pass_configs: expected a dict, got {type(pass_configs).__name__}")
    get = {_key(key): value for key, value in (pass_configs or {}).items()}.get
    if get(PassConfigKey.TIR_ADD_LOWER_PASS):
        message = "pass_configs: Zellige cannot run the TVM passes of 'tirx.add_lower_pass'"
        raise ArgumentError(message, hint="write what they do in the program, and leave out the key")
    flags = _parse_flags(get(PassConfigKey.TL_DEVICE_COMPILE_FLAGS)) + _parse_flags(compile_flags)
    chosen: dict[str, Any] = {"fast_math": True} if _FAST_MATH in flags else {}
    for key, (name, when_on) in _SWITCHES.items():
        if get(key) is not None:
            chosen[name] = when_on if _is_on(key, get(key)) else chosen.get(name, getattr(Options, name))
    flags = tuple(flag for flag in flags if flag != _FAST_MATH)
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


def _parse_flags(flags: Flags) -> tuple[str, ...]:
    """Those that take effect, each as one word in NVRTC's long spelling."""
    texts = [flags] if isinstance(flags, str) else list(flags or ())
    if not all(isinstance(text, str) for text in texts):
        raise ArgumentError(f"compile_flags: expected strings, got {flags!r}")
    words, kept = (word for text in texts for word in shlex.split(text)), list[str]()
    for word in words:
        name, _, value = re.sub(r"^-([DUI])(?=[^=])", r"\1=", word).lstrip("-").partition("=")
        name = _LONG_NAMES.get(name, name)
        if not value and _TAKES_A_VALUE.fullmatch(name):
            value = next(words, "")
        flag = f"{name}={value}" if value else name
        if word.startswith("-") and name == "ptxas-options":
            # nvcc splits these at commas, and NVRTC does not. Zellige sets its own register budgets.
            kept += (f"--{name}={part}" for part in value.split(",") if "register-usage-level=" not in part)
        elif word.startswith("-") and _TAKES_EFFECT.fullmatch(flag):
            kept.append(f"--{flag}")
        elif not (word.startswith("-") and _CHANGES_NO_RESULT.fullmatch(flag)):
            raise ArgumentError(
                f"compile_flags: Zellige cannot honour {word!r}",
                hint="leave it out; definitions (-D), --fmad, --ftz, --prec-div, --prec-sqrt, "
                "--use_fast_math, --maxrregcount, -lineinfo and -Xptxas take effect",
            )
    return tuple(kept)
