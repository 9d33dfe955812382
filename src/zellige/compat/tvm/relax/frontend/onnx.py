"""`tvm.relax.frontend.onnx`."""

from zellige.compat.aliases import missing_names
from zellige.graph.onnx.importer import from_onnx

__all__ = ["from_onnx"]
__getattr__ = missing_names("tvm.relax.frontend.onnx")
