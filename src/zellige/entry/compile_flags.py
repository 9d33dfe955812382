"""The flags of nvcc that a user may give. Each takes effect, is known to change no result, or is refused."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

from zellige.errors import ArgumentError

FAST_MATH = "--use_fast_math"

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


def parse_flags(flags: str | Iterable[str] | None) -> tuple[str, ...]:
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
