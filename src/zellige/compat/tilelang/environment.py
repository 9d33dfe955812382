"""`tilelang.env`: the settings that programs read. In TileLang it is both a module and an object."""

import os
import sys

from zellige.compat.aliases import missing_names
from zellige.runtime import cache
from zellige.runtime.cache import disable_cache, enable_cache, is_cache_enabled

__all__ = ["CUDA_HOME", "TILELANG_CACHE_DIR", "disable_cache", "enable_cache", "env", "is_cache_enabled"]

CUDA_HOME = os.environ.get("CUDA_HOME", "")
TILELANG_CACHE_DIR = str(cache.folder())
env = sys.modules[__name__]

__getattr__ = missing_names("tilelang.env")
