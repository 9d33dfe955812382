"""`pytest --zellige` runs a suite that was written for TileLang, TileKernels or TVM."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("zellige")
    group.addoption(
        "--zellige", action="store_true", help="let Zellige stand in for tilelang, tile_kernels and tvm"
    )
    group.addoption("--zellige-only", metavar="NAMES", help="the same for some of them, separated by commas")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    options = early_config.known_args_namespace
    if not (options.zellige or options.zellige_only):
        return
    from zellige import compat
    from zellige.errors import ZelligeError

    try:
        compat.install(options.zellige_only.split(",") if options.zellige_only else compat.NAMES)
    except ZelligeError as error:
        raise pytest.UsageError(str(error)) from None
    compat.map_cuda_to_cpu(unless_gpu=True)
