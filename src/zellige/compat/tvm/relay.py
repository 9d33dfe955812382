"""`tvm.relay`, which programs import and then leave alone. Only a call to match patterns on can be made."""

from typing import Any

from zellige.compat.aliases import missing_names
from zellige.graph.nodes import Call, Op
from zellige.graph.script.evaluator import Namespace


def _conv2d(data: Any, weight: Any, **attrs: Any) -> Call:
    return Call(Op.get("nn.conv2d"), (data, weight), attrs)


nn = Namespace("tvm.relay.nn", conv2d=_conv2d)
__getattr__ = missing_names("tvm.relay")
