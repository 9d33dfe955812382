"""`tvm.dlight`. The build schedules every kernel, so rules such as `dl.gpu.Matmul()` are only names."""

from functools import partial

from zellige.compat.aliases import missing_names
from zellige.compat.tvm.relax.transform import left_to_the_build
from zellige.graph.script.evaluator import Namespace

_RULES = "Fallback", "GEMV", "GeneralReduction", "LowBatchGEMV", "Matmul", "RMSNorm", "Reduction", "Transpose"
gpu = cpu = Namespace("tvm.dlight.gpu", **{name: partial(left_to_the_build, name) for name in _RULES})
ApplyDefaultSchedule = partial(left_to_the_build, "ApplyDefaultSchedule")
DefaultGPUSchedule = partial(left_to_the_build, "DefaultGPUSchedule")
__getattr__ = missing_names("tvm.dlight")
