"""A notebook's Python runs as in Jupyter, and what is IPython's own is obeyed, skipped aloud or refused."""

import json
import sys

import pytest

from zellige.errors import ArgumentError, UnsupportedError

notebooks = pytest.importorskip("zellige.cli.notebooks", exc_type=ModuleNotFoundError)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(*cells, book=None):
        book = book or {"cells": [{"cell_type": "code", "source": cell.splitlines(True)} for cell in cells]}
        (path := tmp_path / "book.ipynb").write_text(json.dumps(book), "utf-8-sig")
        notebooks.run_notebook(path)
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("cell", "printed"),
    [
        ("print((7\n% 4\n!= 3))", "False"),
        ("print('''\n%d\n!'''.split())", "['%d', '!']"),
        ("for _ in 'a':\n    !echo no\n    %matplotlib inline\nprint(1)\nprint?", "1"),
        ("x = 1\n%time x += 1\ny = %time x * 2\nprint(x, y)", "2 4"),
        ("def f(n):\n    %time print(n)\nf(3)", "3"),
        ("\n%%time\nx = 5\n%time print(x)", "5"),
        ("import asyncio\nx = await asyncio.sleep(0, 2)\ndisplay(await asyncio.sleep(0, x))", "2"),
        ("%%bash\nprint('no')", ""),
    ],
)
def test_python_is_told_from_ipython(run, cell, printed):
    assert run(cell).out.strip() == printed


def test_what_is_skipped_is_named(run):
    assert (
        run("!pip install it", "%%html\n<p>").err
        == "zellige: skipped pip install it\nzellige: skipped %html\n"
    )


@pytest.mark.parametrize("cell", ["files = !ls", "%run other.py"])
def test_what_would_set_variables_is_refused(run, cell):
    with pytest.raises(UnsupportedError, match=r"(?s)not run outside Jupyter.*cell 2"):
        run("files = []", cell)


def test_an_old_format_is_read_and_other_json_is_not(run):
    cell = {"cell_type": "code", "input": ["print(3)"], "outputs": [], "language": "python", "metadata": {}}
    book = {"nbformat": 3, "nbformat_minor": 0, "worksheets": [{"cells": [cell], "metadata": {}}]}
    assert run(book=book).out == "3\n"
    for other in ([1], {"sells": []}, {"cells": [], "nbformat": 9}):
        with pytest.raises(ArgumentError, match="not a Jupyter notebook"):
            run(book=other)
