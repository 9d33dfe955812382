"""Small rewrites that expose index arithmetic and structure to later passes."""

from dataclasses import replace

from zellige.ir import Block, Const, Expr, If, Jump, Let, Parallel, Stmt, Var, build, walk
from zellige.passes.expand import serially

_MOST_INLINED_NODES = 96


def inline_integer_lets(block: Block) -> Block:
    """Replace the names of integers and conditions that load nothing by their values."""
    values: dict[Var, Expr] = {}
    substitute = walk.substitution(values)

    def visit(stmts: Block) -> Block:
        nonlocal substitute
        result: list[Stmt] = []
        for original in stmts:
            stmt = walk.map_exprs(original, substitute) if values else original
            if isinstance(stmt, Let) and is_worth_inlining(stmt.value):
                values[stmt.var] = stmt.value
                substitute = walk.substitution(values)
            elif isinstance(stmt, If) and isinstance(stmt.condition, Const):
                result += visit(stmt.then if stmt.condition.value else stmt.otherwise)
            else:
                result.append(walk.map_blocks(stmt, visit))
        return tuple(result)

    return visit(block)


def is_worth_inlining(value: Expr) -> bool:
    return not value.dtype.is_float and not value.buffers and value.size <= _MOST_INLINED_NODES


def nest_early_jumps(block: Block, kind: str) -> Block:
    """In a block whose end is as good as a jump of `kind`, turn `if c: jump; rest` into `if not c: rest`."""
    for position, stmt in enumerate(block):
        if isinstance(stmt, Jump) and stmt.kind == kind:
            return block[:position]
        if isinstance(stmt, If) and not stmt.otherwise and stmt.then:
            last = stmt.then[-1]
            if isinstance(last, Jump) and last.kind == kind:
                before, rest = stmt.then[:-1], nest_early_jumps(block[position + 1 :], kind)
                if before:
                    return (*block[:position], replace(stmt, then=before, otherwise=rest))
                return (*block[:position], If(build.not_(stmt.condition), rest, span=stmt.span))
    return block


def flattened(loop: Parallel) -> Parallel:
    """`loop`, merged with a parallel loop directly inside it. Any others inside become serial."""
    if not walk.holds(loop.body, Parallel):
        return loop
    inside = walk.only(Parallel, serially)
    return _merged(loop) or replace(loop, body=walk.rewrite_statements(loop.body, inside))


def _merged(outer: Parallel) -> Parallel | None:
    """One loop over both, if only bindings and conditions that its body cannot change stand between."""
    between: list[Stmt] = []

    def sink(block: Block) -> tuple[Parallel, Block] | None:
        *lets, last = block or (outer,)
        if last is outer or not all(isinstance(stmt, Let) for stmt in lets):
            return None
        between.extend(lets)
        if isinstance(last, Parallel):
            return last, (*lets, *last.body)
        if isinstance(last, If) and not last.otherwise and (found := sink(last.then)):
            between.append(last)
            return found[0], (*lets, replace(last, then=found[1]))
        return None

    if (found := sink(outer.body)) is None:
        return None
    inner, body = found
    read = {buffer.root for stmt in between for expr in walk.exprs_of(stmt) for buffer in expr.buffers}
    varying = {*outer.vars, *(var for stmt in between for var in walk.bound_vars(stmt))}
    if read & walk.written_roots(inner.body) or any(extent.vars & varying for extent in inner.extents):
        return None
    if any(walk.spec(s).level != "thread" for s in walk.statements(inner.body)):
        return None
    width = inner.vector_width or outer.vector_width
    return Parallel(outer.vars + inner.vars, outer.extents + inner.extents, body, width, span=outer.span)
