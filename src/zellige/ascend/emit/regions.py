"""Loops and branches. An on-chip buffer is a tensor value, which a store replaces and which these carry."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from zellige.ascend import numbers
from zellige.ascend.emit.expressions import Expressions
from zellige.ascend.emit.text import Value
from zellige.ascend.target import Chip
from zellige.ir import Buffer, Expr, Var, build
from zellige.ir.facts import Facts

Tiles = dict[Buffer, Value]


class Regions(Expressions):
    def __init__(self, chip: Chip, written: set[Buffer]) -> None:
        super().__init__(chip)
        self.written, self.facts = written, Facts()
        self.tiles: Tiles = {}

    def tile(self, buffer: Buffer) -> Value:
        if buffer in self.tiles:
            return self.tiles[buffer]
        # Huawei's compiler refuses to carry a tile that was never written, and drops an unused fill.
        zero = self.constant("0x0", numbers.element_type(buffer.dtype, self.chip))
        return self.into_new("fill -> $", zero, buffer.static_shape) if buffer.size != 1 else zero

    def forget(self, changed: Iterable[Buffer]) -> None:
        """Drop the values that were read from these buffers. Any two tensors may overlap."""
        places = {buffer.scope if buffer.scope == "global" else buffer for buffer in changed}
        for key in [key for key in self.known if isinstance(key, Expr) and key.buffers]:
            if any(b in places or ("global" in places and b.root in self.written) for b in key.buffers):
                del self.known[key]

    def _renamed(self, tiles: Tiles) -> Tiles:
        return {buffer: Value(next(self.names), tile.element, tile.shape) for buffer, tile in tiles.items()}

    def _carry(self, changed: list[Buffer]) -> tuple[Tiles, str]:
        """The tiles that enter an operation which writes `changed`, and what names those that leave it."""
        self.forget(changed)
        first = {buffer: self.tile(buffer) for buffer in changed if buffer.scope != "global"}
        self.tiles |= (results := self._renamed(first))
        return first, f"{', '.join(tile.name for tile in results.values())} = " * bool(results)

    @contextmanager
    def _region(self, header: str, carried: Tiles, yields: bool = True) -> Iterator[None]:
        """It yields the `carried` tiles as it leaves them."""
        self.line(header)
        outside = self.known, self.tiles, self.facts, self.lanes, self.span, self.depth
        self.known, self.tiles, self.depth = dict(self.known), self.tiles | carried, self.depth + 1
        yield
        if yields:
            self.line(f"scf.yield{_operands({buffer: self.tiles[buffer] for buffer in carried})}")
        self.known, self.tiles, self.facts, self.lanes, self.span, self.depth = outside
        self.line("}")

    @contextmanager
    def count(self, var: Var, extent: Expr, changed: list[Buffer]) -> Iterator[None]:
        """A loop, in which `var` is a scalar."""
        trips, (first, results) = self.index(extent), self._carry(changed)
        counter, carried = Value(next(self.names), "index"), self._renamed(first)
        zero, one = (self.constant(number, "index").name for number in (0, 1))
        header = f"{results}scf.for {counter.name} = {zero} to {trips} step {one}"
        header += f" iter_args({_pairs(carried, first)}) -> ({_types(first)})" * bool(first)
        with self._region(f"{header} {{", carried):
            self.lanes = tuple(axis for axis in self.lanes if axis is not var)
            self.facts, integers = self.facts.inside_loop(var, extent), self.type_of(numbers.index_type(var))
            self.known[var] = self.pure(f"arith.index_cast {counter} to $", integers)
            yield

    @contextmanager
    def repeat(self, goes_on: Callable[[], Expr], changed: list[Buffer]) -> Iterator[None]:
        first, results = self._carry(changed)
        tested, carried, types = self._renamed(first), self._renamed(first), _types(first)
        header = f"{results}scf.while ({_pairs(tested, first)}) : ({types}) -> ({types}) {{"
        with self._region(header, tested, yields=False):
            self.line(f"scf.condition({self.value(goes_on()).name}){_operands(tested)}")
        with self._region(f"do {{ ^body({', '.join(map(str, carried.values()))}):", carried):
            yield

    def arms(self, condition: Expr, changed: list[Buffer]) -> Iterator[bool]:
        """A branch. Yields True inside the arm for which the condition holds, then False in the other."""
        test, (first, results) = self.value(condition), self._carry(changed)
        for holds, header in ((True, f"{results}scf.if {test.name} -> ({_types(first)})"), (False, "else")):
            with self._region(f"{header} {{", first):
                self.facts = self.facts.given(condition if holds else build.not_(condition))
                yield holds


def _operands(tiles: Tiles) -> str:
    return f" {', '.join(tile.name for tile in tiles.values())} : {_types(tiles)}" * bool(tiles)


def _types(tiles: Tiles) -> str:
    return ", ".join(tile.type for tile in tiles.values())


def _pairs(inner: Tiles, outer: Tiles) -> str:
    return ", ".join(f"{inner[buffer].name} = {tile.name}" for buffer, tile in outer.items())
