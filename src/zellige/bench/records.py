"""A measured row, and how rows are summarised and drawn."""

import statistics
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

OURS = "Zellige"
_WIDTH, _LEFT, _FULL, _BAR, _GAP, _TOP = 820, 230, 420, 15, 12, 52


class Record(NamedTuple):
    """Each side's figures, ours first: `ms`, and perhaps `replay_ms`, `first_call_s`, `gib` and `error`."""

    name: str
    sides: dict[str, dict[str, float]]
    floor_ms: float = 0
    setup: Sequence[str] = ()
    """The hardware, then versions."""

    @property
    def speed(self) -> float | None:
        """The fastest peer's time divided by ours."""
        theirs = [figures["ms"] for side, figures in self.sides.items() if not side.startswith(OURS)]
        return min(theirs) / self.sides[OURS]["ms"] if theirs and OURS in self.sides else None


def summary(records: Sequence[Record]) -> str:
    speeds = {record.name: record.speed for record in records if record.speed}
    if not speeds:
        return "No row has a peer."
    worst, values = min(speeds, key=speeds.__getitem__), speeds.values()
    middle = f"Median {statistics.median(values):.2f}, geometric mean {statistics.geometric_mean(values):.2f}"
    return f"{middle}, worst {speeds[worst]:.2f} ({worst})."


def duration(ms: float) -> str:
    return f"{ms * 1e3:.3g} us" if ms < 0.9995 else f"{ms:.2f} ms"


def as_svg(title: str, legend: str, records: Sequence[Record]) -> str:
    """Bars for the share of the floor's speed that each side reaches."""
    parts, y = [], _TOP
    unit = _FULL / max([1.0, *(r.floor_ms / side["ms"] for r in records for side in r.sides.values())])
    for record in records:
        parts.append(f'<text x="12" y="{y + 11}" font-weight="bold">{escape(record.name)}</text>')
        for side, figures in record.sides.items():
            width, colour = unit * record.floor_ms / figures["ms"], "#0f7b8a" if side == OURS else "#b4bcc4"
            parts += [
                f'<path d="M{_LEFT} {y}h{width:.1f}v{_BAR - 2}H{_LEFT}" fill="{colour}"/>',
                f'<text x="{_LEFT + _FULL + 10}" y="{y + 11}">{escape(side)}</text>',
                f'<text x="{_WIDTH - 12}" y="{y + 11}" text-anchor="end">{duration(figures["ms"])}</text>',
            ]
            y += _BAR
        y += _GAP
    size, limit = f'width="{_WIDTH}" height="{y + 18}"', _LEFT + unit
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="font: 11px sans-serif; fill: #222">',
        f'<rect {size} fill="#fff"/>',
        f'<text x="12" y="22" font-size="14" font-weight="bold">{escape(title)}</text>',
        f'<path d="M{limit:.1f} {_TOP - 4}V{y - _GAP + 2}" stroke="#1c2428" stroke-dasharray="3"/>',
        f'<text x="{limit:.1f}" y="{_TOP - 9}" text-anchor="middle">limit</text>',
        f'<text x="12" y="{y + 8}">{escape(legend)}</text>',
    ]
    return "\n".join([*frame, *parts, "</svg>\n"])
