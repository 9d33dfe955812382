"""The loop that every rewriter shares: collect replacements in each region, place them, clean up, repeat."""

from collections.abc import Callable, Hashable, Iterable

from zellige.graph import builder, equality, nodes, walk
from zellige.graph.dpl.search import regions_of
from zellige.graph.errors import GraphTypeError, RewriteError
from zellige.graph.nodes import Binding, Call, Function, Var
from zellige.graph.rewrite.cleanup import clean
from zellige.graph.rewrite.region import Region, Session
from zellige.runtime.collector import collector_paused

Collect = Callable[[Region], None]
"""Finds the matches in a region and offers their replacements to it."""

_MOST_BINDING_VISITS = 300_000


class Round:
    """One visit to every region of a function."""

    def __init__(self, collect: Collect, session: Session, params: Iterable[Var], tries_result: bool = False):
        self.collect, self.session, self.tries_result = collect, session, tries_result
        self.visible, self.size = set(params), 0

    def sequence(self, sequence: nodes.SeqExpr) -> nodes.SeqExpr:
        """The sequence itself if nothing in it was replaced."""
        blocks, body, result = list(sequence.blocks), sequence.body, None
        if self.tries_result and not isinstance(body, Var):
            # A result that is no variable is tried as one more binding of the last block.
            result = nodes.VarBinding(Var("gv", nodes.type_of(body)), body)
            last = blocks.pop() if blocks else nodes.BindingBlock(())
            blocks.append(type(last)([*last.bindings, result]))
        rewritten = [self.block(block) for block in blocks]
        self.visible.difference_update(binding.var for block in rewritten for binding in block.bindings)
        if walk.are_same(rewritten, blocks):
            return sequence
        if result is not None:
            new = next(b for b in reversed(rewritten[-1].bindings) if b.var is result.var)
            needs_name = isinstance(new.value, Call | nodes.TupleGetItem | nodes.If | Function)
            body = new.var if needs_name or isinstance(new, nodes.MatchCast) else new.value
        return nodes.SeqExpr(rewritten, body)

    def block(self, block: nodes.BindingBlock) -> nodes.BindingBlock:
        bindings: list[Binding] = []
        for piece, is_region in regions_of(block):
            self.size += len(piece)
            piece = [self.scopes(binding) for binding in piece]
            if is_region:
                region = Region(piece, isinstance(block, nodes.DataflowBlock), self.visible, self.session)
                self.collect(region)
                piece = region.rewritten() if region.replaced else piece
            bindings += piece
        self.visible.difference_update(walk.local_vars(block))
        return walk.with_children(block, bindings)

    def scopes(self, binding: Binding) -> Binding:
        self.visible.add(binding.var)
        if type(binding.value) is Call:
            return binding
        self.visible.update(getattr(binding.value, "params", ()))
        return walk.rebind(binding, binding.var, walk.map_scopes(binding.value, self.sequence))


def normalised(function: Function) -> Function:
    if not isinstance(function, Function):
        hint = 'pass one function, as in mod["main"]'
        raise GraphTypeError(f"expected an R.function, got {type(function).__name__}", hint=hint)
    return function.with_body(builder.Blocks().finish(function.body))


def _diverges(why: str) -> RewriteError:
    hint = "make the callback decline what it has produced; raise max_rounds if it is only slow to settle"
    return RewriteError(f"the rewrite does not converge: {why}", hint=hint)


@collector_paused()
def rewrite(
    function: Function, collect: Collect, tries_result: bool, max_rounds: int | None, stop_after: int | None
) -> Function:
    """Run rounds until the function no longer changes, or `stop_after` of them."""
    session, current = Session(), normalised(function)
    latest: Hashable = None
    seen: dict[int, int] = {}
    rounds = most_bindings = 0
    while True:
        visit = Round(collect, session, current.params, tries_result)
        body = visit.sequence(current.body)
        if body is current.body:
            return current if rounds else function
        if not rounds:
            size = max(visit.size, 1)
            most_bindings = 2000 + min(64 * size, 50_000 + 8 * size)
            limit = max_rounds or max(20, min(100 + size, _MOST_BINDING_VISITS // size))
        body, renamed = clean(body)
        session.made.update(new for old, new in renamed.items() if old in session.made)
        current, rounds = current.with_body(body), rounds + 1
        if rounds == stop_after:
            return current
        if rounds > 1:
            key = equality.structural_key(current, reads_arrays=False)
            if key == latest:
                return current
            if (earlier := seen.setdefault(hash(key), rounds)) != rounds:
                raise _diverges(f"round {rounds} gave the function of round {earlier} again")
            latest = key
        if visit.size > most_bindings and max_rounds is None:
            raise _diverges(f"the function grew from {size} to {visit.size} bindings")
        if rounds > limit:
            raise _diverges(f"it still changes the function after {limit} rounds")
