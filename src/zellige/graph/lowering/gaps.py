"""Closes the gaps between the kernels of a GPU's plan that streams weights past a few rows.

Each launch costs over a microsecond, in which no weight moves. So short kernels that do not depend on each
other share a launch, as do products of the same rows, the norm of their one row, and a product with its gate.
And each product starts while the kernels before it still run, and reads what the plan never writes before it
waits for them.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from zellige.graph.lowering import tensors as t
from zellige.graph.lowering.formulas import Formula, Step
from zellige.graph.lowering.overwrites import home

_FEW_ROWS, _FEW_ELEMENTS, _MOST_MEMBERS = 64, 2**17, 16
_LEAST_STREAMED_ELEMS = 2**12
_MOST_REPEATED = 2**15
"""Of a product's columns, and four times a row's elements: beyond it a prologue costs more than a launch."""


def _streams_weights(step: Step) -> bool:
    if not step.formula or step.formula.symbols or step.formula.kind != "matmul":
        return False
    rows, w = math.prod(step.operands[-1].shape[:-1]), step.operands[1].base
    return rows <= _FEW_ROWS and isinstance(w, t.Input | t.Data) and w.size >= _LEAST_STREAMED_ELEMS


def _company(step: Step) -> Hashable:
    """What the steps that may share a launch have in common, or None."""
    if not (formula := step.formula) or formula.symbols or formula.kind == "attention":
        return None
    if formula.kind != "matmul":
        return "short" if math.prod(formula.extents) <= _FEW_ELEMENTS else None
    out = formula.arrays[-1]
    return (step.operands[0], formula.anchor, out.shape[:-1], out.dtype) if _streams_weights(step) else None


def _joined(members: Sequence[Step]) -> Step:
    if len(members) == 1:
        return members[0]
    operands = [operand for step in members for operand in step.operands]
    formulas = tuple(step.formula for step in members if step.formula)
    arrays = tuple(array for formula in formulas for array in formula.arrays)
    name = "_and_".join(list(dict.fromkeys(step.name for step in members))[:3])
    formula = Formula("together", (), arrays, (), (), (), (), formulas)
    return Step(name, formula, operands, [var for step in members for var in step.variables], members[0].root)


def _share_launches(steps: Sequence[Step]) -> list[list[Step]]:
    """Each step joins the first launch that it can, after those whose memory it reads or writes."""
    launches: list[list[Step]] = []
    open_to: dict[Hashable, list[int]] = defaultdict(list)
    last_use, last_write = (defaultdict[t.Tensor, int](lambda: -1) for _ in range(2))
    made: set[t.Tensor] = set()
    for step in steps:
        versions = {*(operand.base for operand in step.operands), *step.root.overwrites.values()}
        used = set(map(home, versions))
        written = {home(x) for x in versions - made if not isinstance(x, t.Input | t.Data)}
        made |= versions
        after = max([*(last_write[x] for x in used), *(last_use[x] for x in written)])
        company = _company(step)
        fitting = (n for n in open_to[company] if n > after and len(launches[n]) < _MOST_MEMBERS)
        if (number := next(fitting, len(launches))) == len(launches):
            launches.append([])
            open_to[company] += [number] * (company is not None)
        launches[number].append(step)
        last_use.update((x, max(last_use[x], number)) for x in used)
        last_write.update(dict.fromkeys(written, number))
    return launches


def _is_prologue(before: Sequence[Step], products: Sequence[Step]) -> bool:
    """Whether `before` is a norm of the one row that `products` multiply, which each block can repeat."""
    row, norm, product = before[0].operands[-1], before[0].formula, products[0].formula
    if not (norm and product and len(before) == 1 and _company(before[0]) and _streams_weights(products[0])):
        return False
    stored = {operand.base for operand in before[0].operands[-len(norm.stores) :]}
    return (
        (norm.kind, row.shape) == ("rows", (1, *norm.extents))
        and (row, product.anchor.routing) == (products[0].operands[0], "")
        and max(row.shape[1] * 4, *(step.operands[-1].shape[-1] for step in products)) <= _MOST_REPEATED
        and all(operand.base not in stored for step in products for operand in step.operands[1:])
    )


def _gated(gate: Step, step: Step) -> Step | None:
    """`step` for the blocks of `gate`, if both multiply one row, and it reads only its column of that."""
    if not (step.formula and _streams_weights(step) and _company(step) == _company(gate)):
        return None
    formula, out = step.formula, gate.operands[-1]
    n, *others = [n for n, operand in enumerate(step.operands) if operand.base is out.base] or [0]
    places = [(term.kind, term.place) for term in formula.terms if term.array == n]
    is_alike = step.operands[n] == out and out.shape == step.operands[-1].shape
    if others or not is_alike or places != [("load", (0, *formula.counters))]:
        return None
    arrays, operands = ((*each[:n], *each[n + 1 :]) for each in (formula.arrays, step.operands))
    return step._replace(formula=formula._replace(arrays=arrays, borrowed=n), operands=operands)


def close_gaps(steps: list[Step], written_inputs: Collection[int]) -> list[Step]:
    def is_settled(x: t.Tensor) -> bool:
        return isinstance(x, t.Data) or (isinstance(x, t.Input) and x.position not in written_inputs)

    if not any(map(_streams_weights, steps)):
        return steps
    launches = _share_launches(steps)
    for n in reversed(range(1, len(launches))):
        if len(pair := launches[n - 1] + launches[n]) == 2 and (gated := _gated(*pair)):
            launches[n - 1 : n + 1] = [[pair[0], gated]]
        elif _is_prologue(launches[n - 1], launches[n]):
            launches[n - 1] += launches.pop(n)
    steps = list(map(_joined, launches))
    # These always run. The first and the last wait at once, which keeps other work out of the overlap.
    static = [(n, step.formula) for n, step in enumerate(steps) if step.formula and not step.formula.symbols]
    for n, formula in static[1:-1]:
        if _streams_weights(launches[n][-1]):
            homes = (home(operand.base) for operand in steps[n].operands)
            settled = tuple(number for number, x in enumerate(homes) if is_settled(x))
            steps[n] = steps[n]._replace(formula=formula._replace(settled=settled))
    return steps
