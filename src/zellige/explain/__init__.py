"""What the compiler made of a kernel, by source line: as text, and as a page with drawings."""

from collections.abc import Iterable, Sequence
from typing import Any

from zellige.explain import page
from zellige.explain.reports import Report, add_traffic, report
from zellige.runtime.signature import Signature
from zellige.runtime.variants import Binaries

__all__ = ["Explanation"]


def _text(report: Report) -> str:
    lines = [report.title, *(f"  {note}" for note in report.notes.get(None, ()))]
    for span in sorted(filter(None, report.notes), key=lambda span: (span.file, span.line)):
        lines.append(f"  {span.file.rpartition('/')[2]}:{span.line}  {span.text}")
        lines += [f"      {note}" for note in report.notes[span]]
    return "\n".join(lines)


class Explanation(str):
    """The text that `kernel.explain()` returns. A notebook shows it as a page."""

    _reports: Sequence[Report] = ()

    def html(self) -> str:
        """A page that needs no other file: the source beside the generated code, layouts and pipelines."""
        return page.render(self._reports)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return page.framed(self.html())


def _from_reports(reports: Sequence[Report]) -> Explanation:
    explanation = Explanation("\n".join(map(_text, reports)))
    explanation._reports = reports
    return explanation


def explain(
    compiled: Sequence[Binaries], target_name: str, signature: Signature, args: tuple[Any, ...] | None
) -> Explanation:
    reports = [report(each, caveats, target_name) for each in compiled for caveats in list(each.compiled)]
    if args is not None:
        add_traffic(reports, compiled, signature, args)
    return _from_reports(reports)


def joined(explanations: Iterable[Explanation]) -> Explanation:
    return _from_reports([each for explanation in explanations for each in explanation._reports])
