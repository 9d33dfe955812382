"""The settings that programs read from `tilelang.env`."""

import os

from zellige.runtime import cache

CUDA_HOME = os.environ.get("CUDA_HOME", "")
TILELANG_CACHE_DIR = str(cache.folder())
