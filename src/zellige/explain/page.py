"""The HTML form of an explanation. Every piece of the user's text goes through `escape`."""

import itertools
import linecache
import textwrap
from collections.abc import Iterator, Sequence
from html import escape

from zellige.cuda.isa import CudaProgram
from zellige.errors import Span
from zellige.explain import drawings
from zellige.explain.reports import Report, line_of
from zellige.ir import walk
from zellige.layout.spread import Layout

_LONGEST_GAP = 4
"""More source lines than this between two statements are left out."""

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --note: light-dark(#0b5cad, #8cc4ff); }
body { font: 14px/1.45 system-ui, sans-serif; margin: 1.5em; }
h1 { font-size: 1.3em; margin-bottom: .3em; }
h2 { font-size: 1.05em; margin: 1.4em 0 .3em; }
p, ul { margin: .3em 0; }
.panes { display: grid; grid-template-columns: repeat(auto-fit, minmax(380px, 1fr)); gap: 1em; }
.panes > div { min-width: 0; }
.pane { font: 12px/1.5 ui-monospace, monospace; border: 1px solid var(--line); padding: .4em; }
.pane { height: 520px; overflow: auto; position: relative; }
.pane > div { white-space: pre; min-height: 1.5em; width: max-content; min-width: 100%; }
.pane > .note { white-space: normal; width: auto; min-width: 0; padding-left: 7em; color: var(--note); }
.note { font-family: system-ui, sans-serif; }
.number { display: inline-block; width: 3.5em; opacity: .55; }
[data-line] { cursor: pointer; }
.chosen { background: #f5c54266; }
svg { max-width: 100%; font: 12px system-ui, sans-serif; fill: currentColor; display: block; }
.inside { font-size: 9px; text-anchor: middle; fill: #111; }
"""

_SCRIPT = """
function choose(origin) {
  const section = origin.closest("section");
  for (const pane of section.querySelectorAll(".pane")) {
    const rows = [...pane.querySelectorAll("[data-line]")];
    for (const row of rows) row.classList.toggle("chosen", row.dataset.line === origin.dataset.line);
    const first = pane.querySelector(".chosen");
    if (first && !pane.contains(origin)) pane.scrollTop = first.offsetTop - 60;
  }
}
for (const row of document.querySelectorAll("[data-line]")) {
  row.addEventListener("click", () => choose(row));
  row.addEventListener("focus", () => choose(row));
}
"""


def _row(text: str, number: int | None) -> str:
    return f"<div>{text}</div>" if number is None else f'<div data-line="{number}">{text}</div>'


def _source_rows(report: Report, numbers: dict[Span | None, int]) -> Iterator[str]:
    for file, group in itertools.groupby(filter(None, numbers), key=lambda span: span.file):
        used = [span.line for span in group]
        between = [range(a, b) for a, b in itertools.pairwise(used) if b - a <= _LONGEST_GAP + 1]
        lines = sorted({*used, *itertools.chain(*between)})
        texts = textwrap.dedent("\n".join(linecache.getline(file, n).rstrip().expandtabs(4) for n in lines))
        yield f'<div class="number">{escape(file.rpartition("/")[2])}</div>'
        for line, text in zip(lines, texts.split("\n"), strict=True):
            span = Span(file, line)
            row = _row(f'<span class="number">{line}</span>{escape(text)}', numbers.get(span))
            yield row.replace("<div data-line", '<div tabindex="0" data-line', 1)
            yield from (f'<div class="note">{escape(note)}</div>' for note in report.notes.get(span, ()))


def _drawings(program: CudaProgram) -> Iterator[str]:
    if overlapped := {tile: count for tile, count in program.stages.items() if count > 1}:
        yield "<h2>Pipeline</h2><p>Time runs to the right; a colour is one stage's memory.</p>"
        yield drawings.pipeline(overlapped)
    if program.shared_bytes:
        yield f"<h2>Shared memory</h2><p>{program.shared_bytes:,} bytes. Bars that overlap take turns.</p>"
        yield drawings.shared_memory(program.shared_offsets, program.shared_bytes)
    names: dict[Layout, list[str]] = {}
    for fragment, layout in program.layouts.items():
        names.setdefault(layout, []).append(fragment.name)
    for layout, sharing in names.items():
        yield (
            f"<h2>Layout of {escape(', '.join(dict.fromkeys(sharing)))}</h2>"
            f"<p>Shape {list(layout.shape)}: {layout.slots} values on each of {layout.distinct_threads} "
            "threads, with copies on any others. A cell of the first corner shows its thread, "
            "and a colour is a warp.</p>"
        )
        yield drawings.layout_grid(layout)


def _section(report: Report) -> Iterator[str]:
    statements = list(walk.statements((report.kernel,)))
    spans = {line_of(stmt.span) for stmt in statements} | report.notes.keys()
    spans |= {line_of(buffer.span) for buffer in walk.buffers(report.kernel.body)}
    ordered = sorted(filter(None, spans), key=lambda span: (span.file, span.line))
    numbers: dict[Span | None, int] = {span: number for number, span in enumerate(ordered)}
    yield f"<section><h1>{escape(report.title)}</h1><ul>"
    yield from (f"<li>{escape(note)}</li>" for note in report.notes.get(None, ()))
    hint = ": click a line to see its code" if report.program else ""
    yield f'</ul><div class="panes"><div><h2>Source{hint}</h2><div class="pane source">'
    yield from _source_rows(report, numbers)
    yield '</div></div><div><h2>Generated code</h2><div class="pane code">'
    yield from (_row(escape(line), numbers.get(line_of(getattr(line, "span", None)))) for line in report.code)
    yield "</div></div></div>"
    yield from _drawings(report.program) if report.program else ()
    yield "</section>"


def render(reports: Sequence[Report]) -> str:
    title = escape(", ".join(dict.fromkeys(report.kernel.name for report in reports)))
    body = "\n".join(part for report in reports for part in _section(report))
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><title>{title}</title>\n'
        f"<style>{_STYLE}</style></head><body>\n{body}\n<script>{_SCRIPT}</script></body></html>\n"
    )


def framed(page: str) -> str:
    """The page in a frame of its own, so that its style and a notebook's leave each other alone."""
    style = "width: 100%; height: 760px; border: 0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{escape(page)}"></iframe>'
