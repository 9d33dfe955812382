"""The pages of docs/reference are what `python docs/reference/generate.py` writes."""

import dataclasses
import runpy
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent.parent / "docs" / "reference"


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(FOLDER / "generate.py"))


def test_the_pages_are_up_to_date(generator):
    wanted = generator["pages"]()
    found = {page.name: page.read_text("utf-8") for page in FOLDER.glob("*.md")}
    stale = sorted(name for name in wanted | found if wanted.get(name) != found.get(name))
    assert stale == [], "run `python docs/reference/generate.py`"


def test_no_text_comes_from_python_or_torch(generator):
    """Their wording changes between versions, and the pages must be the same on all."""

    def function(a: int | None = None, b=(1, 2), c=torch.float32, d=object):
        pass

    record = dataclasses.make_dataclass("Record", ["field"])
    record.__module__ = "zellige"
    assert generator["signature"](function) == "(a=None, b=(1, 2), c=torch.float32, d=...)"
    assert [generator["docstring"](each) for each in (record, {}.get, torch.nn.Linear, (1, 2))] == [""] * 4
