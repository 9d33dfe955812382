"""The PTX and the SASS of a binary. Neither needs a GPU."""

import subprocess
import tempfile
from pathlib import Path

from zellige.cuda import nvrtc
from zellige.errors import DeviceError
from zellige.runtime.backend import Binary

_HINT = "pip install nvidia-cuda-nvdisasm, or set CUDA_HOME to a CUDA toolkit that is as new as NVRTC"


def ptx(binary: Binary) -> str:
    """The cache keeps only machine code, so the source is compiled again."""
    flags = [
        flag for flag in binary.meta["options"]["compile_flags"] if not flag.startswith("--pre-include=")
    ]
    return nvrtc.compile_source(binary.source, binary.meta["arch"], flags, "PTX")[0].rstrip(b"\0").decode()


def sass(binary: Binary) -> str:
    from cuda.pathfinder import find_nvidia_binary_utility

    if (program := find_nvidia_binary_utility("nvdisasm")) is None:
        raise DeviceError("listing SASS needs NVIDIA's nvdisasm, which was not found", hint=_HINT)
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(binary.code)
        command = program, "--print-code", "--print-line-info", str(cubin)
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise DeviceError(f"{program} cannot read the kernel", notes=done.stderr.splitlines(), hint=_HINT)
    return done.stdout
