"""`tvm.error`."""

from zellige.compat.aliases import missing_names
from zellige.errors import ZelligeError as TVMError
from zellige.graph.errors import GraphError as DiagnosticError

__getattr__ = missing_names("tvm.error")
