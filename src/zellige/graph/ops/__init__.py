"""The operators. Each is `R.<name>` in a script and `is_op("relax.<name>")` in a pattern.

`registry` says how to declare one, which also makes it a member of this package.
"""

# ruff: noqa: F401, F403, I001

from typing import TYPE_CHECKING

from zellige.graph.ops import attention, calls, checks, compounds, creation, elementwise, host, image
from zellige.graph.ops import indexing, nn, products, reductions, registry, sequences, shapes, slices

if TYPE_CHECKING:
    from zellige.graph.ops.calls import *
    from zellige.graph.ops.checks import *
    from zellige.graph.ops.creation import *
    from zellige.graph.ops.elementwise import *
    from zellige.graph.ops.host import *
    from zellige.graph.ops.products import *
    from zellige.graph.ops.reductions import *
    from zellige.graph.ops.shapes import *
    from zellige.graph.ops.slices import *
    from zellige.graph.ops.compounds import *  # type: ignore[assignment]
    from zellige.graph.ops.indexing import *  # type: ignore[assignment]
    from zellige.graph.ops.sequences import *  # type: ignore[assignment]

registry.offer("nn", nn)
registry.offer("image", image)
registry.offer_in(globals())
