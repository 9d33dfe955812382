"""CUDA source to machine code, with NVRTC. It needs no GPU."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from zellige.cuda.driver import INSTALL_HINT
from zellige.errors import DeviceError, ResourceError, UnsupportedError, ZelligeError

# NVRTC's own cache would start the driver, and gives no ptxas log on a hit.
_FLAGS = ("--std=c++17", "--minimal", "--no-cache", "--disable-warnings", "--ptxas-options=--verbose")
_USER_FLAG = re.compile(
    r"--?(lineinfo|generate-line-info|extra-device-vectorization"
    r"|(fmad|ftz|prec-div|prec-sqrt)=(true|false)|maxrregcount=\d+|(ptxas-options|Xptxas)=[\w=,-]+)"
)


class CompilerError(ZelligeError, RuntimeError):
    """NVRTC refused generated source, which is a fault in Zellige. `source` and `log` hold the details."""

    source = log = ""


class RegisterError(ResourceError):
    """ptxas could not fit a kernel into its registers, even by spilling."""


@dataclass(frozen=True)
class Resources:
    """What ptxas reports of a kernel. `warnings` are the lines on wgmma and setmaxnreg that cost speed."""

    registers: int
    spill_bytes: int
    stack_bytes: int
    warnings: tuple[str, ...]

    @classmethod
    def parse(cls, log: str) -> Resources:
        def most(pattern: str) -> int:
            return max(map(int, re.findall(pattern, log)), default=0)

        return cls(
            registers=most(r"Used (\d+) registers"),
            spill_bytes=most(r"(\d+) bytes spill stores"),
            stack_bytes=most(r"(\d+) bytes stack frame"),
            warnings=tuple(re.findall(r"\(C75\d\d\).*|Potential Performance Loss.*", log)),
        )


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # The bindings raise their own types when the library is missing.
        raise DeviceError(
            "compiling for a GPU needs the packages cuda-bindings and nvidia-cuda-nvrtc", hint=INSTALL_HINT
        ) from error
    return nvrtc


def version() -> tuple[int, int]:
    _, major, minor = _api().nvrtcVersion()
    return major, minor


def _run(source: str, flags: Sequence[str]) -> tuple[bytes | None, str]:
    nvrtc = _api()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1] + 1)
        nvrtc.nvrtcGetProgramLog(program, log)
        cubin = None
        if not failed:
            cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
            nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin, log.rstrip(b"\0").decode(errors="replace")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_source(source: str, arch: str, user_flags: Sequence[str] = ()) -> tuple[bytes, Resources]:
    """The cubin for `arch`. Flags of the user's that NVRTC does not take are dropped."""
    flags = [f"--gpu-architecture={arch}", *_FLAGS]
    extra = [flag for flag in user_flags if _USER_FLAG.fullmatch(flag)]
    cubin, log = _run(source, flags + extra)
    if cubin is None and extra:
        cubin, log = _run(source, flags)
    if cubin is not None:
        return cubin, Resources.parse(log)
    if "--gpu-architecture" in log:
        raise UnsupportedError(
            "NVRTC {}.{} cannot compile for {}".format(*version(), arch),
            hint="name another architecture, or upgrade the package nvidia-cuda-nvrtc",
        )
    if re.search(r"C760\d|Register allocation failed|Insufficient registers", log):
        raise RegisterError(
            "the kernel needs more registers than its threads have",
            hint="use smaller fragments, or fewer threads",
        )
    error = CompilerError(
        f"internal error: NVRTC refused the code that Zellige generated for {arch}",
        notes=[line.strip() for line in log.splitlines() if "error" in line or "fatal" in line][:3],
        hint="this is a fault in Zellige, not in the program; please report it with the program",
    )
    error.source, error.log = source, log
    raise error
