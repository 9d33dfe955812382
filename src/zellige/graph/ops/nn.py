"""`R.nn`: the activations, and every operator of another file whose name starts with `nn.`."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from zellige.graph.ops.attention import attention  # noqa: F401
from zellige.graph.ops.deferred import T
from zellige.graph.ops.elementwise import numpy_erf, numpy_sigmoid, unary
from zellige.graph.ops.normalisation import layer_norm, log_softmax, rms_norm, softmax  # noqa: F401
from zellige.graph.ops.registry import offer_in
from zellige.graph.ops.rules import tensor

_smooth = functools.partial(unary, is_costly=True, is_accurate=True)


def _like(x: Any, number: float) -> Any:
    """A literal of x's own precision. A bare one would be float32."""
    return T.cast(T.float64(number), x.dtype)


def _gelu_tanh(x: Any) -> Any:
    doubled = _like(x, 2 * math.sqrt(2 / math.pi)) * (x + _like(x, 0.044715) * x * x * x)
    return x * (1 / (1 + T.exp(-doubled)))


relu = unary(
    "nn.relu",
    lambda x: np.maximum(x, x.dtype.type(0)),
    lambda x: T.Select(x < 0, T.cast(0, x.dtype), x),
    tensor,
    is_accurate=True,
)
gelu = _smooth(
    "nn.gelu",
    lambda x: x * (1 + numpy_erf(x * math.sqrt(0.5))) / 2,
    lambda x: x * (1 + T.erf(x * _like(x, math.sqrt(0.5)))) * 0.5,
)
gelu_tanh = _smooth(
    "nn.gelu_tanh",
    lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    _gelu_tanh,
)
silu = _smooth("nn.silu", lambda x: x * numpy_sigmoid(x), lambda x: x / (1 + T.exp(-x)))

offer_in(globals(), "nn")

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
