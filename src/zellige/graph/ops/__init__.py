"""The operators. Each is `R.<name>` in a script and `is_op("relax.<name>")` in a pattern."""

# ruff: noqa: F403

from zellige.graph.ops import calls, checks, contractions, elementwise, nn, shapes
from zellige.graph.ops.calls import *
from zellige.graph.ops.checks import *
from zellige.graph.ops.contractions import *
from zellige.graph.ops.elementwise import *
from zellige.graph.ops.shapes import *

__all__ = ["nn"]
__all__ += calls.__all__
__all__ += checks.__all__
__all__ += contractions.__all__
__all__ += elementwise.__all__
__all__ += shapes.__all__
