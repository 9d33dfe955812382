"""Huawei's compiler, from the package `ascendnpu-ir`.

It maps the MLIR onto the chip's units, plans on-chip memory and inserts synchronisation. Its last stage,
`hivmc`, makes machine code and comes with CANN. Without that, a kernel is accepted but cannot be launched.
"""

import functools
import re
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from zellige.ascend.emit.statements import Function
from zellige.ascend.target import Chip
from zellige.errors import DeviceError, ResourceError, Span, UnsupportedError

_MOST_SECONDS = 90
_ARGUMENTS = """
    kernel.mlir -o kernel --enable-hfusion-compile=true --enable-triton-kernel-compile=true --save-temps=.
    --mlir-disable-threading --enable-tuning-mode --mlir-print-ir-after-failure
"""
"""Outside its tuning mode, the compiler starts again four times, even when only its last stage is missing."""
_LOWERED = "module.hivm.opt.mlir"
_ERROR = re.compile(r'(?:kernel.mlir"?:(\d+):.*?)?error: (?!Failed to run|External hivmc)(.{0,200})')


class Compiled(NamedTuple):
    """`code` is empty without CANN. Each core needs `workspace_bytes` of device memory."""

    code: bytes
    workspace_bytes: int


@functools.cache
def package() -> metadata.Distribution:
    try:
        return metadata.distribution("ascendnpu-ir")
    except metadata.PackageNotFoundError:
        cause = "Ascend's targets need Huawei's compiler, which is not installed"
        raise DeviceError(cause, hint="pip install ascendnpu-ir (the extra [ascend])") from None


def last_stage(chip: Chip) -> str | None:
    """The path of `hivmc`, if CANN is set up."""
    return shutil.which(chip.compiler.replace("bishengir-compile", "hivmc"))


def compile_function(function: Function, chip: Chip, flags: list[str], span: Span | None) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="zellige-") as name:
        folder = Path(name)
        (folder / "kernel.mlir").write_text(function.text)
        command = [str(package().locate_file(f"ascendnpuir/bin/{chip.compiler}")), *_ARGUMENTS.split()]
        command += [f"--target={chip.soc}", *["--disable-ffts"] * ("ffts" not in chip.features), *flags]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_MOST_SECONDS)
        except subprocess.TimeoutExpired:
            cause = f"Huawei's compiler did not finish in {_MOST_SECONDS} seconds"
            raise UnsupportedError(cause, span, hint="split the kernel") from None
        log = done.stderr.decode(errors="replace")
        # Without its last stage, the compiler has done all the rest by the time that it looks for it.
        stops_short = not last_stage(chip) and (folder / _LOWERED).exists()
        if (done.returncode and not stops_short) or _ERROR.search(log):
            raise _complaint(log, function, chip, span)
        lowered = (folder / _LOWERED).read_text()
        if "_infer_sync_block_lock_num" in lowered:
            raise UnsupportedError("Huawei's compiler wants a lock for an atomic", span, hint="use float32")
        workspace = re.search(r"_infer_workspace_shape_function\(.*\n.*constant (\d+)", lowered)
        code = (folder / "kernel.o").read_bytes() if done.returncode == 0 else b""
        return Compiled(code, int(workspace[1]) if workspace else 0)


def _complaint(log: str, function: Function, chip: Chip, span: Span | None) -> Exception:
    if "PlanMemory Failed" in log:
        cause = "the tiles and the values computed from them do not fit in Ascend's on-chip memory"
        hint = f"use smaller tiles; a vector core has {chip.shared_bytes_per_block >> 10} KiB"
        return ResourceError(cause, span, hint=hint)
    first = _ERROR.search(log)
    lines = function.spans[int(first[1]) - 1 :] if first and first[1] else []
    return UnsupportedError(
        f"Huawei's compiler {f'rejects this: {first[2]}' if first else 'fails on this kernel'}",
        next(iter(lines), None) or span,
        hint="it is surest with tiles whose rows are multiples of 32 bytes, and with few indirect accesses",
    )
