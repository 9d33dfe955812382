"""CUDA source to machine code, with NVRTC. It needs no GPU."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from zellige.cuda.driver import INSTALL_HINT
from zellige.errors import ArgumentError, DeviceError, ResourceError, UnsupportedError, ZelligeError

_FLAGS = ("--std=c++17", "--minimal", "--disable-warnings", "--ptxas-options=--verbose")
_LEAST_VERSION = 12, 6
_FIRST_WITH_A_CACHE = 12, 9
"""That cache would start the driver, and gives no ptxas log on a hit."""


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


def _resources(log: str) -> Resources:
    counts = r"Used (\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes stack frame"
    registers, spilled, stack = (max(map(int, re.findall(count, log)), default=0) for count in counts)
    warnings = re.findall(r"\(C75\d\d\).*|Potential Performance Loss.*", log)
    return Resources(registers, spilled, stack, tuple(warnings))


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except Exception as error:  # The bindings raise their own types when the library is missing.
        raise DeviceError(
            "compiling for a GPU needs the package cuda-bindings, and NVRTC of the same major version",
            hint=INSTALL_HINT,
        ) from error
    return nvrtc


def version() -> tuple[int, int]:
    _, major, minor = _api().nvrtcVersion()
    if (major, minor) < _LEAST_VERSION:
        raise DeviceError(
            "NVRTC {}.{} is too old: Zellige needs {}.{} or later".format(major, minor, *_LEAST_VERSION),
            hint="install a build of torch for a later CUDA, which brings its own NVRTC",
        )
    return major, minor


def _run(source: str, flags: Sequence[str], kind: str = "CUBIN") -> tuple[bytes | None, str]:
    nvrtc = _api()
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1] + 1)
        nvrtc.nvrtcGetProgramLog(program, log)
        cubin = None
        if not failed:
            cubin = bytes(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
            getattr(nvrtc, f"nvrtcGet{kind}")(program, cubin)
        return cubin, log.rstrip(b"\0").decode(errors="replace")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _is_unknown(flag: str) -> bool:
    _, log = _run("", ["--gpu-architecture=sm_80", flag])
    return bool(re.search(r"(?i)(unknown|unrecognized) option", log))


def compile_source(
    source: str, arch: str, user_flags: Sequence[str] = (), kind: str = "CUBIN"
) -> tuple[bytes, Resources]:
    """The "CUBIN" or "PTX" for `arch`. A flag that this NVRTC does not have is left out, and no other."""
    flags = [f"--gpu-architecture={arch}", *_FLAGS, *["--no-cache"] * (version() >= _FIRST_WITH_A_CACHE)]
    cubin, log = _run(source, [*flags, *user_flags], kind)
    if cubin is not None:
        return cubin, _resources(log)
    if any(map(_is_unknown, user_flags)):
        return compile_source(source, arch, [flag for flag in user_flags if not _is_unknown(flag)], kind)
    complaints = [line.strip() for line in log.splitlines() if "error" in line or "fatal" in line][:3]
    if user_flags and _run(source, flags)[0] is not None:
        raise ArgumentError(
            f"compile_flags: NVRTC cannot compile the kernel with {' '.join(user_flags)}",
            notes=complaints,
            hint="correct the flags, or leave them out",
        )
    if "--gpu-architecture" in log:
        raise UnsupportedError(
            "NVRTC {}.{} cannot compile for {}".format(*version(), arch),
            hint="name another architecture, or install a build of torch for a later CUDA",
        )
    if re.search(r"C760\d|Register allocation failed|Insufficient registers", log):
        raise RegisterError(
            "the kernel needs more registers than its threads have",
            hint="use smaller fragments, or fewer threads",
        )
    error = CompilerError(
        f"internal error: NVRTC refused the code that Zellige generated for {arch}",
        notes=complaints,
        hint="this is a fault in Zellige, not in the program; please report it with the program",
    )
    error.source, error.log = source, log
    raise error
