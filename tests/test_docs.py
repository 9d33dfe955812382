"""The manual's samples run, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from zellige import compat

ROOT = Path(__file__).parent.parent
PAGES = {
    page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
}


def python_of(text):
    """The page's Python blocks as one script, each line under its number in the page."""
    lines, is_inside = [], False
    for line in text.splitlines():
        is_fence = line.startswith("```")
        lines.append(line if is_inside and not is_fence else "")
        is_inside = line == "```python" if is_fence else is_inside
    return "\n".join(lines)


@pytest.mark.parametrize("page", [page for page, text in PAGES.items() if python_of(text).strip()])
def test_the_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / f"{Path(page).stem}.py").write_text(python_of(PAGES[page]), encoding="utf-8")
    try:
        assert runpy.run_path(str(script), run_name="__main__").keys() > {"__name__"}
    finally:
        compat.uninstall()


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
