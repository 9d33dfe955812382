"""SVG drawings of a fragment's layout, a pipeline and the shared memory of a block."""

import itertools
import math
from collections.abc import Iterable, Mapping
from html import escape

from zellige.cuda.isa import WARP
from zellige.ir import Buffer
from zellige.layout.spread import Layout

_MOST_ROWS, _MOST_COLUMNS = 24, 32
_CELL_WIDTH, _CELL_HEIGHT = 24, 15
_LABEL_WIDTH, _BAR_HEIGHT, _PLOT_WIDTH = 120, 24, 600


def _colour(number: int, lightness: int = 78) -> str:
    return f"hsl({(210 + number * 137) % 360} 60% {lightness}%)"


def _svg(width: float, height: float, parts: Iterable[str]) -> str:
    return f'<svg viewBox="0 0 {width:g} {height:g}" width="{width:g}" role="img">{"".join(parts)}</svg>'


def _box(x: float, y: float, width: float, height: float, colour: str, label: str, tip: str = "") -> str:
    return (
        f'<g><title>{escape(tip or label)}</title><rect x="{x:g}" y="{y:g}" width="{max(width - 1, 1):g}" '
        f'height="{height - 1:g}" fill="{colour}"/><text class="inside" x="{x + width / 2:g}" '
        f'y="{y + height / 2 + 3:g}">{escape(label)}</text></g>'
    )


def _label(x: float, row: int, text: str) -> str:
    return f'<text x="{x:g}" y="{(row + 0.65) * _BAR_HEIGHT:g}">{escape(text)}</text>'


def owner(layout: Layout, point: tuple[int, ...]) -> tuple[int, int]:
    """The first thread that holds `point`, and the slot in which it does."""
    places = {"thread": 0, "slot": 0}
    for axis, weight, digit in layout.weighted:
        places[digit.place] += point[axis] // weight % digit.extent * digit.stride
    return places["thread"], places["slot"]


def layout_grid(layout: Layout) -> str:
    """The tile's first corner. A cell shows its thread, in the colour of its warp."""
    *outer, columns = layout.shape or (1,)
    rows = list(itertools.islice(itertools.product(*map(range, outer)), _MOST_ROWS))
    cells = []
    for (y, row), x in itertools.product(enumerate(rows), range(min(columns, _MOST_COLUMNS))):
        thread, slot = owner(layout, (*row, x))
        colour = _colour(thread // WARP, 72 + 12 * (thread % 2))
        tip = f"{[*row, x]}: thread {thread}, slot {slot}"
        place = x * _CELL_WIDTH, y * _CELL_HEIGHT, _CELL_WIDTH, _CELL_HEIGHT
        cells.append(_box(*place, colour, str(thread), tip))
    return _svg(min(columns, _MOST_COLUMNS) * _CELL_WIDTH, len(rows) * _CELL_HEIGHT, cells)


def pipeline(stages: Mapping[Buffer, int]) -> str:
    """The earliest that each trip's load may start, beside the trip that is being computed."""
    ahead = max(stages.values()) - 1
    steps = ahead + 5
    width = _PLOT_WIDTH / steps
    parts = []
    rows = [(f"load {tile.name}", count - 1, count) for tile, count in stages.items()]
    for row, (name, lead, count) in enumerate([*rows, ("compute", 0, ahead + 1)]):
        parts.append(_label(0, row, name))
        for trip in range(steps - ahead + lead):
            x, tip = _LABEL_WIDTH + (trip + ahead - lead) * width, f"trip {trip}, stage {trip % count}"
            place = x, row * _BAR_HEIGHT, width, _BAR_HEIGHT
            parts.append(_box(*place, _colour(trip % count), f"trip {trip}", tip))
    return _svg(_LABEL_WIDTH + _PLOT_WIDTH, (len(rows) + 1) * _BAR_HEIGHT, parts)


def shared_memory(offsets: Mapping[Buffer, int], size_bytes: int) -> str:
    """A bar for each buffer at its place in the block's arena."""
    scale, parts = _PLOT_WIDTH / size_bytes, []
    for row, buffer in enumerate(sorted(offsets, key=offsets.__getitem__)):
        x, size = _LABEL_WIDTH + offsets[buffer] * scale, buffer.size_bytes
        amount = f"{size / 1024:g} KiB" if size >= 1024 else f"{size} bytes"
        tip = f"{buffer.dtype}{list(buffer.static_shape)} from byte {offsets[buffer]}"
        parts.append(_label(0, row, buffer.name))
        parts.append(_box(x, row * _BAR_HEIGHT, math.ceil(size * scale), _BAR_HEIGHT, _colour(0), "", tip))
        parts.append(_label(x + size * scale + 6, row, amount))
    return _svg(_LABEL_WIDTH + _PLOT_WIDTH + 80, len(offsets) * _BAR_HEIGHT, parts)
