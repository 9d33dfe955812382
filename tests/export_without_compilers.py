"""Runs an export in a process that can neither trace nor compile, and has no NVRTC."""

import subprocess
import sys

import torch


def run_in_new_process(path, *arguments):
    exchange = f"{path}.tensors"
    torch.save(arguments, exchange)
    subprocess.run([sys.executable, __file__, path, exchange], check=True)
    return torch.load(exchange)


if __name__ == "__main__":
    sys.modules["cuda.bindings.nvrtc"] = None
    from zellige import export
    from zellige.cpu import CpuBackend
    from zellige.cuda.backend import CudaBackend
    from zellige.language.tracer import Tracer

    CpuBackend.compile = CudaBackend.compile = Tracer.__init__ = None
    torch.save(export.load(sys.argv[1])(*torch.load(sys.argv[2])), sys.argv[2])
