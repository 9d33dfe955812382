"""A graph as SVG: one box for each value, in layers from top to bottom, with groups in colour."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

from zellige.graph import dims, types, walk
from zellige.graph.dpl import DFPattern, PatternContext, scattered
from zellige.graph.dpl.matcher import Matcher
from zellige.graph.dpl.search import Search, all_regions
from zellige.graph.errors import GraphTypeError
from zellige.graph.module import IRModule, as_module
from zellige.graph.nodes import Binding, Call, Function, GlobalVar, If, MatchCast, TupleGetItem, Var
from zellige.graph.ops.registry import op_name
from zellige.graph.rewrite.composites import FusionPattern, matched_variables

_MOST_NOTEBOOK_VALUES = 400
_LONGEST_LABEL = 48
_CHARACTER_PX, _BOX_HEIGHT_PX, _GAP_PX, _LAYER_PX, _LINE_PX = 7.3, 38, 16, 68, 20
_COLOURS = ("#ffd9a8", "#bfe3c0", "#bcd8f5", "#f5c2d7", "#dccdf3", "#f3eea6", "#b5e6e3", "#e2cdbb")

Group = tuple[str, Sequence[Var]]


class Drawing(NamedTuple):
    """SVG text, which a notebook shows as a picture."""

    svg: str

    def _repr_svg_(self) -> str:
        return self.svg

    def save(self, path: Any) -> None:
        Path(path).write_text(self.svg, encoding="utf-8")


def _text(x: float, y: float, label: str, style: str = 'text-anchor="middle"') -> str:
    printable = re.sub("[\x00-\x1f\ud800-\udfff\ufffe\uffff]", "?", label)
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(printable)}</text>'


def _clipped(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else label[: _LONGEST_LABEL - 3] + "..."


def _type_label(type_: Any) -> str:
    if isinstance(type_, types.TensorStructInfo):
        return f"{type_.dtype}[{'?' if type_.dims is None else ', '.join(map(dims.show, type_.dims))}]"
    return f"tuple of {len(type_.fields)}" if isinstance(type_, types.TupleStructInfo) else str(type_)


def _value_label(binding: Binding) -> str:
    value = binding.value
    if isinstance(binding, MatchCast):
        return "match_cast"
    if isinstance(value, Call):
        callee = value.args[0] if "call_" in (op_name(value) or "") else value.op
        return str(getattr(callee, "name", getattr(callee, "global_symbol", "call"))).removeprefix("relax.")
    return f"item {value.index}" if isinstance(value, TupleGetItem) else type(value).__name__.lower()


def _all_bindings(bindings: Sequence[Binding]) -> Iterator[Binding]:
    """Every binding, with those of a branch ahead of their `if`."""
    for binding in bindings:
        if isinstance(binding.value, If):
            yield from _all_bindings(binding.value.true_branch.bindings + binding.value.false_branch.bindings)
        yield binding


def _sources(value: Any) -> list[Var]:
    parts = (value.cond, value.true_branch.body, value.false_branch.body) if type(value) is If else [value]
    return list(dict.fromkeys(var for part in parts for var in walk.reads(part)))


def _layers(function: Function, sources: dict[Var, list[Var]]) -> list[list[Var]]:
    depth = dict.fromkeys(function.params, 0)
    for var, read in sources.items():
        depth[var] = 1 + max((depth[each] for each in read if each in depth), default=0)
    # A weight belongs just above its first use, not at the top of the page.
    latest: dict[Var, int] = {}
    for var in reversed(depth):
        depth[var] = latest.get(var, depth[var])
        for each in sources.get(var, ()):
            latest[each] = min(latest.get(each, depth[var]), depth[var] - 1)
    layers: dict[int, list[Var]] = defaultdict(list)
    for var, level in depth.items():
        layers[level].append(var)
    return [layers[level] for level in sorted(layers)]


def _panel(title: str, function: Function, groups: list[Group], top: float) -> tuple[list[str], float, float]:
    """The elements for one function, their width, and the height at which they end."""
    bindings = list(_all_bindings(function.body.bindings))
    sources = {binding.var: _sources(binding.value) for binding in bindings}
    read = {var for each in sources.values() for var in each}
    labels = {p: p.name for p in function.params if p in read or isinstance(p.ty, types.TensorStructInfo)}
    labels.update({binding.var: f"{binding.var.name} = {_value_label(binding)}" for binding in bindings})
    lines = {var: (_clipped(label), _clipped(_type_label(var.struct_info))) for var, label in labels.items()}
    fills = {var: _COLOURS[n % len(_COLOURS)] for n, (_, members) in enumerate(groups) for var in members}
    elements = [_text(_GAP_PX, top + _LINE_PX, title, 'font-weight="bold"')]
    for number, (name, _) in enumerate(groups):
        y, colour = top + _LINE_PX * (number + 2), _COLOURS[number % len(_COLOURS)]
        swatch = f'x="{_GAP_PX}" y="{y - 11:.0f}" width="12" height="12" fill="{colour}"'
        elements.append(f'<rect class="group" {swatch} stroke="#555"/>')
        elements.append(_text(2 * _GAP_PX + 4, y, _clipped(name), ""))
    y, width = top + _LINE_PX * (len(groups) + 2), _LONGEST_LABEL * _CHARACTER_PX + 3 * _GAP_PX
    places: dict[Var, tuple[float, float]] = {}
    edges, returned = [], walk.reads(function.body.body)
    for layer in _layers(function, sources):
        above = {v: [places[s][0] for s in sources.get(v, ()) if s in places] for v in layer if v in lines}
        wishes = {var: sum(xs) / len(xs) if xs else float("inf") for var, xs in above.items()}
        right = 0.0
        for var in sorted(wishes, key=wishes.__getitem__):
            half = max(map(len, lines[var])) * _CHARACTER_PX / 2 + 8
            x = max(right + _GAP_PX + half, wishes[var] if above[var] else 0)
            places[var], right = (x, y), x + half
            box = f'x="{x - half:.0f}" y="{y:.0f}" width="{2 * half:.0f}" height="{_BOX_HEIGHT_PX}"'
            look = f'rx="{6 if var in sources else 18}" fill="{fills.get(var, "#f6f6f6")}" stroke="#444"'
            elements.append(f'<rect class="value" {box} {look} stroke-width="{1 + (var in returned)}"/>')
            elements.append(_text(x, y + 15, lines[var][0]))
            elements.append(_text(x, y + 31, lines[var][1], 'text-anchor="middle" fill="#555"'))
            for start_x, start_y in (places[source] for source in sources.get(var, ()) if source in places):
                start_y += _BOX_HEIGHT_PX
                middle = (start_y + y) / 2
                points = (start_x, start_y, start_x, middle, x, middle, x, y)
                curve = "M{} {}C{} {} {} {} {} {}".format(*map(round, points))
                edges.append(f'<path d="{curve}" fill="none" stroke="#888"/>')
        y, width = y + _LAYER_PX, max(width, right + _GAP_PX)
    return edges + elements, width, y


def _matches(pattern: Any, function: Function) -> Iterator[Group]:
    if isinstance(pattern, list | tuple) or hasattr(pattern, "patterns"):
        for each in getattr(pattern, "patterns", pattern):
            yield from _matches(each, function)
        return
    is_named = isinstance(pattern, FusionPattern)
    name, pattern = (pattern.name, pattern.pattern) if is_named else ("match", pattern)
    if not isinstance(pattern, PatternContext | DFPattern):
        raise GraphTypeError(f"expected patterns to mark, got {type(pattern).__name__}")
    for region in all_regions(function):
        if isinstance(pattern, PatternContext):
            search, users = Search(pattern, region), {edge.user for edge in pattern.edges}
            for match in search.matches():
                search.retire(var for each, var in match.items() if each in users)
                yield name, list(match.values())
        else:
            matcher = Matcher(region.values)
            for var in reversed(region.values):
                if scattered.is_root(pattern, var, region, matcher):
                    yield name, list(matched_variables(matcher) or [var])


def _marked(function: Function, module: IRModule, pattern: Any) -> list[Group]:
    groups: list[Group] = []
    for binding in _all_bindings(function.body.bindings):
        callee = getattr(binding.value, "op", None)
        attrs = getattr(module[callee], "attrs", {}) if type(callee) is GlobalVar and callee in module else {}
        if name := attrs.get("Composite") or attrs.get("Codegen"):
            groups.append((f"fused: {name}", [binding.var]))
    for name, members in _matches(pattern, function) if pattern is not None else ():
        if not any(set(members) <= set(others) for _, others in groups):
            groups.append((name, members))
    return groups


def _panels(graph: Any, matches: Any = None) -> list[tuple[str, Function, list[Group]]]:
    if hasattr(graph, "fused_groups"):
        return [("kernels", function, groups) for function, groups in graph.fused_groups()]
    module = as_module(graph)
    return [(name, each, _marked(each, module, matches)) for name, each in module.graph_functions().items()]


def draw(graph: Any, matches: Any = None) -> Drawing:
    """Draw a function, a module or a build.

    `matches` is a pattern, a `PatternContext`, a rewriter, a `FusionPattern` or a list of them, whose
    matches are coloured. In a build, each kernel's values have a colour.
    """
    elements, width, height = [], 0.0, 0.0
    for panel in _panels(graph, matches):
        more, panel_width, height = _panel(*panel, height)
        elements += more
        width = max(width, panel_width)
    size = f'width="{width:.0f}" height="{height:.0f}"'
    header = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="monospace" font-size="12">'
    return Drawing("\n".join([header, f'<rect {size} fill="white"/>', *elements, "</svg>"]))


def notebook_svg(graph: Any) -> str | None:
    """The picture that a notebook shows by itself, unless it would be too large to read."""
    counts = [len(function.body.bindings) for _, function, _ in _panels(graph)]
    return draw(graph).svg if counts and sum(counts) <= _MOST_NOTEBOOK_VALUES else None
