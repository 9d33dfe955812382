"""`PatternContext`, which records the edges between patterns."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from zellige.graph.analysis import UseDef
from zellige.graph.errors import GraphError, GraphTypeError
from zellige.graph.nodes import BindingBlock, Var

if TYPE_CHECKING:
    from zellige.graph.dpl.patterns import DFPattern, SameShapeConstraint


class Edge(NamedTuple):
    """`user`'s binding reads `source`'s variable: at `position` unless that is -1, and alone if exclusive."""

    source: DFPattern
    user: DFPattern
    position: int
    is_exclusive: bool


_open: ContextVar[tuple[PatternContext, ...]] = ContextVar("zellige.graph.contexts", default=())


class Explainable:
    def explain(self, graph: Any) -> str:
        """Where the pattern matches in a function or module, or the nearest candidate and why it fails."""
        from zellige.graph.dpl.explain import explain

        return explain(self, graph)


class PatternContext(Explainable):
    """A graph pattern: the edges made inside `with PatternContext() as ctx`.

    With `incremental`, it starts from a copy of the enclosing context's edges.
    """

    def __init__(self, incremental: bool = False) -> None:
        self.edges: list[Edge] = list(self.current().edges) if incremental else []
        self.constraints: list[SameShapeConstraint] = list(self.current().constraints) if incremental else []

    def __enter__(self) -> PatternContext:
        _open.set((*_open.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _open.set(_open.get()[:-1])

    @staticmethod
    def current() -> PatternContext:
        if not _open.get():
            raise GraphError("no PatternContext is open")
        return _open.get()[-1]

    @staticmethod
    def record(constraint: Any) -> None:
        """Add an edge or a constraint to the innermost context. Outside any, drop it."""
        for context in _open.get()[-1:]:
            (context.edges if isinstance(constraint, Edge) else context.constraints).append(constraint)

    def match_dfb(self, dfb: BindingBlock) -> dict[DFPattern, Var] | None:
        """The variable for each pattern that is on an edge, in the block's first match; or None."""
        from zellige.graph.dpl.search import Search

        if not isinstance(dfb, BindingBlock):
            hint = "pass function.body.blocks[0]"
            raise GraphTypeError(f"match_dfb takes a block, got {type(dfb).__name__}", hint=hint)
        return next(Search(self, UseDef(dfb.bindings)).matches(), None)
