import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/tile-language.md", "docs/tuning.md"])
def test_the_complete_examples_run(page, tmp_path):
    examples = re.findall(r"```python\n(import torch\n.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for number, example in enumerate(examples):
        (script := tmp_path / f"example{number}.py").write_text(example)
        runpy.run_path(str(script))


def test_links_lead_to_files():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([\w./-]+\.\w+|[\w./-]+/)[#)]", page.read_text())
    ]
    assert (
        links and [f"{page.name}: {link}" for page, link in links if not (page.parent / link).exists()] == []
    )
