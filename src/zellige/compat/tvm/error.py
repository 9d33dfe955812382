"""`tvm.error`."""

from zellige.errors import ZelligeError as TVMError
from zellige.graph.errors import GraphError as DiagnosticError
