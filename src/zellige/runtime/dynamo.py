"""Keeps `torch.compile` out of Zellige: a call of a kernel is a graph break, and runs as it always does."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any


def opaque(function: Callable[..., Any]) -> Callable[..., Any]:
    """Tell Dynamo to trace neither `function` nor what it calls.

    This is `torch.compiler.disable` without its wrapper, and without the seconds that its import takes.
    """
    plain: Any = getattr(function, "__func__", function)
    plain._torchdynamo_disable = True
    # The interface is private, and torch may not be loaded. Without it calls are slower, and as right.
    with contextlib.suppress(AttributeError, KeyError):
        frames = sys.modules["torch"]._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(plain.__code__, frames._FrameExecStrategy(skip, skip))
    return function
