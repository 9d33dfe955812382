"""The fallback for grid barriers, which cuts a kernel into several launches.

A loop or a branch around one moves to the host. Index arithmetic is repeated in each launch, and whatever
else a block keeps on chip waits in a scratch tensor from one launch to the next.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from zellige.errors import UnsupportedError
from zellige.ir import Block, Buffer, Call, For, If, Kernel, Let, Load, Stmt, Store, blocks, build, walk
from zellige.ir.sampling import launch_path
from zellige.passes.coroutines import Memo
from zellige.passes.expand import on_each_element
from zellige.passes.groups import private_state


def launches(kernel: Kernel, is_in_a_loop: bool) -> tuple[Block, tuple[Buffer, ...]]:
    """The host's statements for `kernel`, and the scratch tensors that they need."""
    cutter = _Cutter(kernel)
    host = cutter.cut(kernel.body, ())
    dead = cutter.cells - {access.buffer for access in walk.reads(host)}
    host = walk.rewrite_statements(host, lambda s: () if isinstance(s, Store) and s.buffer in dead else None)
    return _with_state_carried(host, kernel, is_in_a_loop)


class _Cutter:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.device_vars = kernel, walk.all_bound_vars((kernel,))
        self.cells: set[Buffer] = set()

    def cut(self, block: Block, bindings: tuple[Let, ...]) -> Block:
        """`bindings` give the variables of earlier launches their values again."""
        host: list[Stmt] = []
        part: list[Stmt] = []
        inherited = bindings
        for stmt in block:
            barrier = next(iter(walk.calls((stmt,), "grid_barrier")), None)
            if barrier is None:
                part.append(stmt)
                if isinstance(stmt, Let) and not stmt.value.buffers:
                    bindings += (stmt,)
                elif isinstance(stmt, Let | Call):
                    for var in walk.bound_vars(stmt):
                        memo = Memo(var)
                        self.cells.add(memo.cell.buffer)
                        part.append(memo.store(var))
                        bindings += (Let(var, memo.value, span=stmt.span),)
                continue
            initial = _unused_initial_values(part) if stmt is barrier else []
            postponed: list[Stmt] = [store for store in initial if store.buffer not in self.cells]
            done = [earlier for earlier in part if earlier not in postponed]
            if any("exit" in walk.escaping_jumps(earlier) for earlier in done):
                raise UnsupportedError("a thread may return before it gets to T.sync_grid", barrier.span)
            host.append(self.launch(inherited, done))
            part, inherited = postponed, bindings
            if stmt is not barrier:
                host.append(self.on_host(stmt, barrier, bindings))
        return (*host, self.launch(inherited, part))

    def launch(self, bindings: tuple[Let, ...], part: list[Stmt]) -> Kernel:
        return replace(self.kernel, body=walk.remove_dead_lets((*bindings, *part)))

    def on_host(self, stmt: Stmt, barrier: Stmt, bindings: tuple[Let, ...]) -> Stmt:
        is_known = all(not e.buffers and self.device_vars.isdisjoint(e.vars) for e in walk.exprs_of(stmt))
        leaves = any(walk.escaping_jumps(inner) for block in walk.blocks_of(stmt) for inner in block)
        if not isinstance(stmt, If | For) or not is_known or leaves:
            message = "T.sync_grid is inside a loop or a branch whose course the host cannot know"
            hint = "use T.serial or if on sizes and scalar parameters, with no break, continue or return"
            raise UnsupportedError(message, barrier.span, hint=hint)
        self.device_vars.difference_update(walk.bound_vars(stmt))
        moved = walk.map_blocks(stmt, lambda inner: self.cut(inner, bindings))
        return replace(moved, kind="serial", stages=0) if isinstance(moved, For) else moved


def _unused_initial_values(part: list[Stmt]) -> list[Store]:
    uses = walk.root_uses(part)
    stores = (stmt for stmt in part if isinstance(stmt, Store) and stmt.buffer.scope == "local")
    return [s for s in stores if uses[s.buffer.root] == 1 and not walk.loads(*walk.exprs_of(s))]


class _Stash:
    """The place in a scratch tensor of each block's copy of an on-chip buffer."""

    def __init__(self, buffer: Buffer, kernel: Kernel, differs_by_thread: bool) -> None:
        self.owner, extents = zip(*launch_path(kernel)[: None if differs_by_thread else -1], strict=True)
        self.buffer, self.kernel, self.is_per_thread = buffer, kernel, differs_by_thread
        self.tensor = build.buffer(f"{buffer.name}_kept", buffer.dtype, (*extents, *buffer.shape), "global")

    def restore(self, is_first: bool) -> Block:
        """The first launch has nothing to restore, but defines all of the buffer, since all is saved."""
        at, zero = blocks.counters(self.buffer.shape, "i"), build.const(0, self.buffer.dtype)
        value = zero if is_first else Load(self.tensor, (*self.owner, *at))
        return on_each_element(Store(self.buffer, at, value, span=self.kernel.span), at, self.buffer)

    def save(self) -> Block:
        at = blocks.counters(self.buffer.shape, "i")
        store = Store(self.tensor, (*self.owner, *at), Load(self.buffer, at), span=self.kernel.span)
        block = on_each_element(store, at, self.buffer)
        is_repeated = self.buffer.scope == "local" and not self.is_per_thread
        return (If(build.compare("eq", self.kernel.thread, 0), block),) if is_repeated else block


def runs_of(host: Block, is_repeated: bool = False) -> Iterator[Kernel]:
    """Each launch in order, and twice if a loop repeats it."""
    for stmt in host:
        if isinstance(stmt, Kernel):
            yield from (stmt,) * (1 + is_repeated)
        else:
            yield from runs_of(sum(walk.blocks_of(stmt), ()), is_repeated or isinstance(stmt, For))


def _with_state_carried(host: Block, whole: Kernel, is_in_a_loop: bool) -> tuple[Block, tuple[Buffer, ...]]:
    def on_chip(kernel: Kernel) -> list[Buffer]:
        return [root for root in walk.roots(walk.accesses(kernel.body)) if root.scope != "global"]

    runs = list(runs_of(host))
    everything = tuple(stmt for kernel in runs for stmt in kernel.body)
    private = private_state(everything, whole.thread)
    uses = Counter(root for kernel in runs for root in on_chip(kernel))
    stashes = {root: _Stash(root, whole, root in private) for root, count in uses.items() if count > 1}
    if stashes and is_in_a_loop and any(extent.vars for extent in whole.grid):
        name = next(iter(stashes)).name
        message = f"{name} lasts across T.sync_grid in a kernel that a loop launches on dynamic grids"
        raise UnsupportedError(message, whole.span, hint="keep it in a tensor")

    def carrying(stmt: Kernel) -> Block:
        is_first = stmt is runs[0]
        used = list(stashes) if is_first else [root for root in on_chip(stmt) if root in stashes]
        if not used:
            return (stmt,) if stmt.body or is_first else ()
        written = walk.written_roots(stmt.body)
        before = [s for root in used for s in stashes[root].restore(is_first)]
        kept = [root for root in used if (is_first or root in written) and stmt is not runs[-1]]
        after = [s for root in kept for s in stashes[root].save()]
        fence = Call("barrier", span=stmt.span)
        body = *before, fence, *stmt.body, *((fence, *after) if after else ())
        own = walk.with_buffers(body, walk.twins(body))  # An on-chip buffer belongs to one kernel.
        return (replace(stmt, body=own).with_automatic_barriers(),)

    carried = walk.replaced(host, {kernel: carrying(kernel) for kernel in dict.fromkeys(runs)})
    return carried, tuple(stash.tensor for stash in stashes.values())
