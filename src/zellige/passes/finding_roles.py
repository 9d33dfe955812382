"""Settles which branches of a kernel are roles, and the one order between them that a program may omit."""

from collections import defaultdict
from collections.abc import Iterator

from zellige.ir import Block, Call, Parallel, Role, Stmt, arith, build, walk
from zellige.ir.synchronisation import Mbarriers
from zellige.passes.declarations import Declarations, warn
from zellige.passes.groups import Group, Groups, Threads, is_on_thread_index, mentions, private_state


def find_roles(body: Block, launch: Declarations) -> Block:
    """Each arm of a branch on the thread index becomes a `Role`, unless threads may get there apart."""
    private = private_state(body, launch.thread)

    def visit(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            if is_on_thread_index(stmt, launch.thread):
                arms = (stmt.condition, stmt.then), (build.not_(stmt.condition), stmt.otherwise)
                yield from (Role(threads, tuple(visit(arm)), span=stmt.span) for threads, arm in arms if arm)
            elif isinstance(stmt, Parallel) or mentions(walk.exprs_of(stmt), private):
                yield stmt
            else:
                yield walk.map_blocks(stmt, visit)

    return tuple(visit(body))


def order_last_writes(body: Block, launch: Declarations) -> Block:
    """Order a tile that one role writes after its last signal, and another reads.

    No wait could order the two, and a read that came first would find nothing, so one order alone has a
    meaning. Programs for TileLang get away with it when the reader has more work left than the writer.
    """
    groups = Groups(launch.thread)

    def outside_loops(block: Block, group: Group) -> Iterator[tuple[Stmt, Threads]]:
        for stmt in block:
            if not isinstance(stmt, Role):
                yield stmt, group.threads
            for some, arm in (isinstance(stmt, Role) and groups.arms(stmt, group)) or ():
                yield from outside_loops(arm, some)

    steps = list(outside_loops(body, groups.everyone))
    written = [walk.written_roots((stmt,)) for stmt, _ in steps]
    before, after = defaultdict[Stmt, list[Stmt]](list), defaultdict[Stmt, list[Stmt]](list)
    for tile in walk.roots(walk.writes(body)):
        places = [place for place, roots in enumerate(written) if tile in roots]
        if tile.scope != "shared" or isinstance(tile, Mbarriers) or len({steps[p][1] for p in places}) != 1:
            continue
        last, writers = steps[places[-1]]
        if any(map(_signals, walk.statements(stmt for stmt, who in steps[places[0] :] if who & writers))):
            continue
        reads = ((who, stmt) for stmt, who in reversed(steps) if tile in walk.roots(walk.reads((stmt,))))
        done = build.whole(Mbarriers(f"{tile.name}_written", (len(writers),), last.span))
        firsts = [stmt for who, stmt in dict(reads).items() if who.isdisjoint(writers)]
        after[last] += [Call("arrive", (done,), span=last.span)] * bool(firsts)
        for read in firsts:
            warn(f"no barrier orders this after another role's write of {tile.name}; one is added", read.span)
            before[read].append(Call("await_phase", (done, arith.ZERO), span=read.span))
    return walk.replaced(body, {stmt: (*before[stmt], stmt, *after[stmt]) for stmt in (*before, *after)})


def _signals(stmt: Stmt) -> bool:
    orders = walk.spec(stmt).orders is not None and not walk.is_call(stmt, "await_phase")
    return orders or walk.is_call(stmt, "bulk_copy", "multicast")
