"""Which template computes a formula's product: for one row, packed weights or experts, or the plain one."""

from collections.abc import Hashable, Sequence
from typing import Any

from zellige.graph import dims
from zellige.graph.lowering.formulas import Formula, Product
from zellige.templates import grouped, matvec, quantized
from zellige.templates.grids import Grid
from zellige.templates.machines import Machine
from zellige.templates.matmul import Band, Bands, Epilogue, Factor, multiply_factors
from zellige.templates.matmul_schedules import Problem, cpu_tiles
from zellige.templates.sequences import natural


class _Stacked(quantized._Unpacked):
    """Packed matrices of `panel` columns each, one after the other."""

    def loader(self, batch: tuple[Any, ...], outer: Any, tile: Any) -> Any:
        return super().loader((), batch[0] * self.panel + outer, tile)


def choose(formula: Formula, machine: Machine, m: int, in_bytes: int, out_bytes: int) -> Hashable:
    """The schedule for about `m` rows, or None if the plain template's own choice will do."""
    arrays: Any = formula.arrays
    _, flip_b, _, _, bits, routing = formula.anchor
    n, k = arrays[-1].shape[-1], formula.depth
    experts = arrays[3 if bits else 2].shape[0] if routing == "ends" else m if routing else 1
    # So few rows seldom share an expert.
    is_by_row = m == 1 or routing == "picks" or (routing and m <= max(experts // 4, 2))
    may_hold = machine.is_gpu and is_by_row and flip_b and isinstance(k, int)
    if may_hold and (held := matvec.choose_held(k, in_bytes, bits)):
        most = dims.bounds(n)[1]
        return held if bits or routing else matvec.widened(held, most, k, in_bytes, machine.workers)
    problem = Problem(m, n, k, in_bytes, out_bytes, flip_b and not bits, experts)
    if not bits:
        return grouped.choose_grouped(machine, problem, 1) if routing else None
    rows, busy = grouped.typical_share(m, experts, 1) if routing else (m, 1)
    if routing and not machine.is_gpu:
        return cpu_tiles(machine, problem._replace(m=rows, batches=busy))
    return quantized.choose_quantized(machine, rows, n * busy, k, in_bytes, bits, k // arrays[2].shape[1])


def multiply(
    how: Product, arrays: Sequence[Any], schedule: Any, epilogue: Epilogue, ahead: Any
) -> list[Grid]:
    (a, b, *rest), out, (flip_a, flip_b, panel, row_axes, bits, routing) = arrays, arrays[-1], how
    left, m, route = Factor(a, not flip_a, 0, row_axes), out.shape[-2], rest[bool(bits)]
    right: Any = Factor(b, flip_b, panel)
    if bits:
        right = quantized.Weights(b, rest[0], bits, left.depth // rest[0].shape[1], a.dtype)

    def find(row: Any, batch: tuple[Any, ...]) -> Band:
        if routing == "ends":
            return matvec.expert_of(grouped.Routing(route, 1, m), row)
        return Band(row, left.depth, (natural(route[row], "pick"),) if routing else batch, None, 1)

    if isinstance(schedule, matvec.Held):
        return [matvec.multiply_held(left, right, out, schedule, epilogue, find, ahead)]
    if bits and not routing:
        return quantized.multiply_quantized(a, right, out, schedule, epilogue)
    right = _Stacked(right, schedule.swapped, panel=out.shape[-1]) if bits else right
    if routing == "ends":
        return grouped.multiply_grouped(left, right, grouped.Routing(route, 1, m), out, schedule, epilogue)
    return multiply_factors(left, right, out, schedule, epilogue, Bands(m, find) if routing else None)
