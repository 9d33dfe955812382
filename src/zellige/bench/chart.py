"""Draws results as bars: the share of the hardware's limit that each contestant reaches."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_TEXT_BAR_CHARACTERS = 30
_WIDTH, _LEFT, _FULL, _BAR, _GAP, _TOP = 780, 190, 420, 15, 12, 52
_OUR_COLOUR, _PEER_COLOUR = "#0f7b8a", "#b4bcc4"


class Result(NamedTuple):
    """Milliseconds by contestant, ours first."""

    name: str
    limit_ms: float
    times_ms: dict[str, float]


def _duration(ms: float) -> str:
    return f"{ms * 1e3:.0f} us" if ms < 1 else f"{ms:.2f} ms"


def as_text(result: Result) -> str:
    lines = [f"{result.name} (limit {_duration(result.limit_ms)})"]
    for name, ms in result.times_ms.items():
        share = result.limit_ms / ms
        bar = "#" * round(share * _TEXT_BAR_CHARACTERS)
        lines.append(f"  {name:14}{_duration(ms):>10}{share:6.0%} {bar}")
    return "\n".join(lines)


def as_svg(title: str, legend: str, results: Sequence[Result]) -> str:
    longest = max([1.0, *(r.limit_ms / ms for r in results for ms in r.times_ms.values())])
    parts, y, unit = [], _TOP, _FULL / longest
    for result in results:
        parts.append(f'<text x="12" y="{y + 11}" font-weight="bold">{escape(result.name)}</text>')
        for position, (name, ms) in enumerate(result.times_ms.items()):
            width, colour = unit * result.limit_ms / ms, _PEER_COLOUR if position else _OUR_COLOUR
            parts.append(
                f'<rect x="{_LEFT}" y="{y}" width="{width:.1f}" height="{_BAR - 2}" fill="{colour}"/>'
            )
            parts.append(f'<text x="{_LEFT + _FULL + 10}" y="{y + 11}">{escape(name)}</text>')
            parts.append(f'<text x="{_WIDTH - 12}" y="{y + 11}" text-anchor="end">{_duration(ms)}</text>')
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
