"""Picks the fastest of a kernel's configurations, and remembers the choice on disk."""

from zellige.autotuner.search import AutotuneResult
from zellige.autotuner.tuner import AutoTuner, autotune, get_autotune_inputs, set_autotune_inputs

__all__ = ["AutoTuner", "AutotuneResult", "autotune", "get_autotune_inputs", "set_autotune_inputs"]
