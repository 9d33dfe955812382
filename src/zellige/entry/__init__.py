"""The entry points for tile programs: targets, `compile`, `jit` and the kernels that they return."""
