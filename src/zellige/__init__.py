"""A tensor compiler for NVIDIA GPUs and CPUs."""
