"""Random expressions: small exact ones over tiles, and ones on the edge values of every dtype."""

import math
from typing import NamedTuple

from fuzz.writer import EXACT_BOUND, INPUT_BOUND, converted_bound

from zellige import dtypes


class Value(NamedTuple):
    text: str
    bound: int
    dtype: str

    def to(self, dtype):
        if dtype == self.dtype:
            return self
        return Value(f"T.cast({self.text}, '{dtype}')", converted_bound(self.bound, self.dtype, dtype), dtype)

    def within(self, limit):
        """Something that depends on every bit of this value, and is at most `limit`."""
        if self.bound <= limit:
            return self
        half = 2 ** int(math.log2(min(limit, 8))) if limit else 0
        return Value(f"({self.to('int32').text} % {2 * half + 1} - {half})", half, "int32")

    def stored_in(self, dtype, limit):
        value = self
        if dtypes.parse(dtype).kind == "uint":
            value = value.within(limit).to("int32")
            return Value(f"T.abs({value.text})", value.bound, dtype).within(limit)
        return (
            value
            if converted_bound(value.bound, value.dtype, dtype) <= limit
            else value.within(min(limit, 8))
        )


def _index(w, size, axes, position):
    """An index below `size`. `axes` pairs the loop's variables with their extents."""
    same = [var for var, extent in axes if extent == size]
    if position < len(axes) and axes[position][1] == size and w.chance(0.8):
        return axes[position][0]
    if same and w.chance(0.8):
        return w.choice(same)
    if not axes or w.chance(0.15):
        return w.choice([w.randrange(size), f"{w.choice(w.indices)} % {size}"])
    var, extent = w.choice(axes)
    forms = [
        f"{var} // {-(-extent // size)}",
        f"{var} % {size}",
        f"({var} + {w.choice([1, -1, 4, *w.indices])}) % {size}",
        f"T.min({var} + 1, {size - 1})",
        f"({extent - 1} - {var}) % {size}",
        f"({var} ^ {w.choice([1, 2, 16])}) % {size}",
        f"({var} * 2 + {w.randrange(2)}) % {size}",
    ]
    if w.chance(0.1):
        return f"{w.tensor('Gather', 'int32', (extent,), (0, size - 1))}[{var}]"
    return w.choice(forms)


def _global_element(w, axes):
    used = [axis for axis in axes if w.chance(0.8)] or [(w.choice(w.indices), 4)]
    if w.chance(0.15):
        used.reverse()
    dtype, shape, indices = w.dtype(), [], []
    for var, extent in used:
        form = w.choice([0, 0, 0, 1, 1, 2, 3, 4])
        shape.append(max(extent * (2 if form in (1, 3) else 1) - w.choice([0, 0, 0, 1, 3]), 1))
        if form == 4:
            indices.append(f"{w.tensor('Gather', 'int32', (extent,), (-1, extent))}[{var}]")
        else:
            forms = var, f"{w.choice(w.indices)} * {extent} + {var}", f"{var} - 1", f"{var} * 2 + 1"
            indices.append(forms[form])
    return Value(f"{w.tensor('In', dtype, shape)}[{', '.join(indices)}]", INPUT_BOUND, dtype)


def _leaf(w, axes, avoid):
    extents = {extent for _, extent in axes}
    tiles = [tile for tile in w.tiles if tile.storage is not avoid]
    fitting = [tile for tile in tiles if extents.issuperset(tile.shape)]
    if fitting and w.chance(0.75):
        tile = w.choice(fitting[-3:])
    elif tiles and w.chance(0.3):
        tile = w.choice(tiles)
    elif w.chance(0.7):
        return _global_element(w, axes)
    else:
        var = w.choice([*w.indices, *(var for var, _ in axes * 3)])
        return Value(f"({var} % 7 - 3)", 3, "int32")
    indices = [_index(w, size, axes, position) for position, size in enumerate(tile.shape)]
    return Value(w.read(tile).at(indices), tile.bound, tile.dtype)


def condition(w, axes, avoid=None):
    if axes and w.chance(0.6):
        var, extent = w.choice(axes)
        other = w.choice([*w.indices, *(var for var, _ in axes * 2)])
        text = w.choice([f"{var} < {w.randint(0, extent)}", f"{var} % 3 == 1", f"{var} <= {other} + 2"])
    else:
        text = f"{_leaf(w, axes, avoid).to('float32').text} {w.choice(['<', '>=', '!='])} {w.randint(-1, 2)}"
    return f"({text} {w.choice(['and', 'or'])} {condition(w, axes, avoid)})" if w.chance(0.2) else text


def value(w, axes, avoid=None, depth=None, dtype=None):
    """An expression that does not read the storage `avoid`."""
    depth = w.choice([0, 1, 1, 2]) if depth is None else depth
    if depth == 0:
        return _leaf(w, axes, avoid).to(dtype) if dtype else _leaf(w, axes, avoid)
    dtype = dtype or w.choice(["float32", "float32", "int32"])
    a = value(w, axes, avoid, depth - 1, dtype)
    return combine(w, a, value(w, axes, avoid, w.randrange(depth), dtype), axes, avoid)


def combine(w, a, b, axes, avoid):
    dtype = a.dtype
    form = w.choice(["+", "+", "-", "*", "*", "T.max", "T.min", "T.if_then_else"])
    if form == "*":
        a, b = (side.within(256).to(dtype) for side in (a, b))
        return Value(f"({a.text} * {b.text})", a.bound * b.bound, dtype)
    a, b = (side.within(EXACT_BOUND // 2).to(dtype) for side in (a, b))
    if form in "+-":
        return Value(f"({a.text} {form} {b.text})", a.bound + b.bound, dtype)
    test = f"{condition(w, axes, avoid)}, " if form == "T.if_then_else" else ""
    return Value(f"{form}({test}{a.text}, {b.text})", max(a.bound, b.bound), dtype)


EDGE_DTYPES = [name for name in dtypes.ALL if name not in ("tfloat32", "float4_e2m1fn")]


def edge_value(w, dtype, leaf, depth):
    """An expression whose every operation has one right result. `leaf(dtype)` loads edge values."""
    kind = dtypes.parse(dtype)

    def operand(of=dtype):
        return edge_value(w, of, leaf, w.randrange(depth))

    def typed(text):
        return f"T.cast({text}, '{dtype}')"

    if depth == 0:
        return leaf(dtype) if dtype in EDGE_DTYPES else typed(leaf("float32"))
    if w.chance(0.35) or dtype == "float8_e8m0fnu":
        return typed(operand(w.choice([*EDGE_DTYPES, "float32", "float32", "float4_e2m1fn"])))
    if dtype == "bool":
        compared = w.choice([name for name in EDGE_DTYPES if name != "bool"])
        return f"({operand(compared)} {w.choice(['<', '<=', '==', '!=', '>'])} {operand(compared)})"
    if w.chance(0.1):
        return f"T.if_then_else({operand('bool')}, {operand()}, {operand()})"
    if w.chance(0.1) and dtype in EDGE_DTYPES:
        return f"T.reinterpret({leaf(f'uint{kind.bits}')}, '{dtype}')"
    if w.chance(0.2):
        return typed(f"{w.choice(['T.min', 'T.max'])}({operand()}, {operand()})")
    if kind.is_float:
        # A product is made absolute so that no sum can fuse with it, and a divisor's zero keeps its sign.
        forms = [
            "({} + {})",
            "({} - {})",
            "T.abs({} * {})",
            "({} / {leaf})",
            "(-{})",
            "T.copysign({}, {sign})",
        ]
        forms += [f"T.{name}({{}})" for name in ("abs", "sqrt", "floor", "ceil", "round")]
    else:
        # Signed 32- and 64-bit sums may be index arithmetic, which is exact rather than wrapping.
        forms = ["({} & {})", "({} | {})", "({} ^ {})", "(~{})", "({} >> {count})"]
        forms += [
            "({} // {divisor})",
            "({} % {divisor})",
            "T.truncdiv({}, {divisor})",
            "T.truncmod({}, {divisor})",
        ]
        if kind.kind == "uint" or kind.bits < 32:
            forms += ["({} + {})", "({} - {})", "({} * {})", "({} << {count})"]
    form = w.choice(forms)
    named = {"count": w.randrange(kind.bits)}
    if "{leaf}" in form:
        named["leaf"] = edge_value(w, dtype, leaf, 0)
    if "{sign}" in form:
        named["sign"] = typed(leaf("int8"))
    if "{divisor}" in form:
        constant = w.choice([2, 3, 7, 16, -4, -7] if kind.is_signed else [2, 3, 7, 16])
        named["divisor"] = typed(
            constant
            if w.chance(0.5)
            else f"({leaf(dtype)} & -4 | 2)"
            if kind.is_signed
            else f"{leaf(dtype)} | 2"
        )
    return typed(form.format(*(operand() for _ in range(form.count("{}"))), **named))
