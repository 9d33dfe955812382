"""The grids of an attention formula. Its terms become the functions of a `Scoring`."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import zellige.language as T
from zellige.graph import dims
from zellige.graph.lowering.formulas import ROW, Formula
from zellige.graph.ops.attention import LISTED, PARTIAL, SCORING
from zellige.templates.attention import attend
from zellige.templates.attention_gradient import Forward, differentiate
from zellige.templates.attention_schedules import padded
from zellige.templates.grids import Grid
from zellige.templates.scoring import LEAST_SURVEYED_KEYS, Blocks
from zellige.templates.sequences import Batch, Stretch, natural


class _Filled(Batch):
    """A mask hides each sequence's keys from `lengths[number, 0, 0, 0]` on. One length may serve all."""

    def __init__(self, q: Any, k: Any, lengths: Any) -> None:
        super().__init__(q.shape[0], q.shape[1], k.shape[1])
        self.lengths = lengths

    def width(self, size: int, element_bytes: int) -> int:
        return padded(size)

    def at(self, number: Any) -> Any:
        length = natural(self.lengths[number % self.lengths.shape[0], 0, 0, 0], "length", self.keys)
        return super().at(number)._replace(keys=Stretch(number, 0, length))


def _symbols_under(formula: Formula, numbers: Sequence[int]) -> Iterator[dims.Symbol]:
    needed = set(numbers)
    for number, term in reversed(list(enumerate(formula.terms))):
        if number in needed:
            needed.update(term.args)
            yield from (symbol for dim in term.place for symbol in dims.symbols(dim))


def grids(
    formula: Formula, arrays: Sequence[Any], tiles: Any, size: Callable[[Any], Any], term: Callable[..., Any]
) -> list[Grid]:
    """`size(dim)` gives a dimension's value, and `term(number, score, *place)` a term's."""
    anchor, (q, k, v) = formula.anchor, arrays[:3]
    terms = dict(zip((role for role in anchor.roles if role in SCORING), formula.stores, strict=True))
    given = dict(zip((role for role in anchor.roles if role not in SCORING), arrays[3:], strict=False))
    rules: dict[str, Any] = {"scale": anchor.scale, "positions_first": True}
    rules["diagonal"] = None if anchor.diagonal is None else size(anchor.diagonal)
    for role, number in terms.items():
        no_score = () if role in ("modified", "slope") else (None,)
        rules["modify" if role == "modified" else role] = functools.partial(term, number, *no_score)
    if "filled" in given:
        rules["sequences"] = _Filled(q, k, given["filled"])
    if (blocks := given.get("blocks")) is not None:
        visible, differs = rules["visible"], [not isinstance(n, int) or n > 1 for n in blocks.shape[:2]]

        def state(number: Any, head: Any, query: Any, key: Any) -> Any:
            row, column = query // anchor.block[0], key // anchor.block[1]
            return blocks[number * differs[0], head * differs[1], row, column]

        def is_seen(*at: Any) -> Any:
            """In integers, since `or` and `and` would become a branch for each score."""
            return state(*at) & T.Select(visible(*at), LISTED, LISTED | PARTIAL) == LISTED

        # The forward pass masks only in partial blocks, if each of its tiles lies in one.
        if "result" in given or tiles.packed or anchor.block[0] % tiles.rows or anchor.block[1] % tiles.keys:
            rules["visible"] = is_seen
        rules |= {"blocks": Blocks(state, *anchor.block), "skips": tuple(differs)}
    elif "visible" in terms or ("bias" in terms and anchor.has_statistics):
        used = set(_symbols_under(formula, [terms[role] for role in ("bias", "visible") if role in terms]))
        if dims.bounds(formula.arrays[1].shape[1])[1] >= LEAST_SURVEYED_KEYS:
            rules["skips"] = tuple(i != 0 and (i in used or ROW in used) for i in anchor.place[:2])
    if not anchor.has_statistics:
        return attend(q, k, v, arrays[-1], tiles, masked_is_nan=anchor.masked_is_nan, **rules)
    if "result" not in given:
        return attend(q, k, v, arrays[-3], tiles, lse=arrays[-2], remainder=arrays[-1], **rules)
    tensors = Forward(q, k, v, given["result"], given["lse"], given.get("remainder"))
    gradients = Forward(*(*arrays[-3:], given["result_grad"], given.get("lse_grad")))
    return differentiate(tensors, gradients, tiles, **rules)
