"""The seconds from the first import to the first result, in a new process whose cache is full.

    python benchmarks/startup.py     # beside TileKernels, if that and a GPU are there

torch is imported, and the device started, before the clock.
"""

import compileall
import importlib.util
import subprocess
import sys

import torch

CHILD = """
import importlib, sys, time, torch
x = torch.randn(512, 2048, device=sys.argv[2]).bfloat16()
start = time.perf_counter()
data, scales = importlib.import_module(sys.argv[1]).quant.per_token_cast(x, "e4m3", 128)
scales.cpu()
print(time.perf_counter() - start)
"""


def seconds(package, device):
    command = [sys.executable, "-c", CHILD, package, device]
    return float(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()[-1])


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    has_peer = device == "cuda" and importlib.util.find_spec("tile_kernels")
    # pip compiles what it installs, and a checkout should not be slower for the lack of that.
    for name in ["zellige", *(["tile_kernels", "tilelang", "tvm_ffi"] if has_peer else [])]:
        compileall.compile_dir(
            importlib.util.find_spec(name).submodule_search_locations[0], quiet=2, workers=0
        )
    for package in ["zellige.kernels", *(["tile_kernels"] if has_peer else [])]:
        print(f"{package:20}{min(seconds(package, device) for _ in range(3)):6.2f} s on {device}")


if __name__ == "__main__":
    main()
