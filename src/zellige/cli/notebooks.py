"""Runs the code cells of a Jupyter notebook as one script. IPython's syntax is read by IPython."""

import ast
import contextlib
import inspect
import json
import linecache
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import nbformat
from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.inputtransformer2 import TransformerManager
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from traitlets.config import Config

from zellige.errors import ArgumentError, UnsupportedError, calling_line

_WRAPPERS = ("time", "capture")
"""Magics whose operand is Python that the notebook needs."""
_OBEYED = ("cd", "env", "set_env", "writefile", "file")
_REFUSED = ("run", "load", "store", "reset", "reset_selective", "xdel", "prun", "sx", "sc")
"""They change variables, so later cells would be wrong without them."""


def _code_cells(path: Path) -> list[str]:
    try:
        # Programs that write notebooks often leave out what says nothing.
        book = {"nbformat": 4, "metadata": {}, **json.loads(path.read_bytes())}
        for cell in book.get("cells", ()):
            cell.setdefault("metadata", {})
        cells = nbformat.convert(nbformat.reader.reads(json.dumps(book)), 4).cells
        return [cell.source for cell in cells if cell.cell_type == "code"]
    except (AttributeError, KeyError, TypeError, ValueError, nbformat.ValidationError) as error:
        raise ArgumentError(f"{path} is not a Jupyter notebook ({error!r})") from None


class _Shell:
    """What `get_ipython()` gives, on which transformed cells call their magics and shell escapes."""

    def __init__(self) -> None:
        self._main = sys.modules["__main__"] = ModuleType("__main__")
        vars(self._main).update(get_ipython=lambda: self, display=display)

    def run(self, source: str, name: str, names: dict[str, Any] | None = None) -> Any:
        """Returns the value of a last expression."""
        text = TransformerManager().transform_cell(source)
        # Kernels are traced from their source, which `inspect` finds here.
        linecache.cache[name] = len(text), None, text.splitlines(True), name
        # `ast.parse` would add a frame of its own to the report of a syntax error.
        tree: Any = compile(text, name, "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
        last: Any = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        self._evaluate(tree, name, "exec", names)
        return None if last is None else self._evaluate(ast.Expression(last.value), name, "eval", names)

    def _evaluate(self, tree: Any, name: str, mode: str, names: dict[str, Any] | None) -> Any:
        code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        result = eval(code, vars(self._main), names)
        awaits = code.co_flags & inspect.CO_COROUTINE
        return get_asyncio_loop().run_until_complete(result) if awaits else result

    def run_line_magic(self, name: str, line: str, cell: str | None = None) -> Any:
        if name in _WRAPPERS:
            caller = sys._getframe(1)
            place = f"{caller.f_code.co_filename}, %{name} in line {caller.f_lineno}"
            return self.run(line if cell is None else cell, place, caller.f_locals)
        if name in _REFUSED:
            return self.getoutput(f"%{name}")
        if name not in _OBEYED:
            return self.system(f"%{name}")
        config = Config(HistoryManager={"enabled": False})
        shell = InteractiveShell.instance(config=config, user_module=self._main)
        vars(self._main)["get_ipython"] = lambda: self  # The real shell has put its own there.
        with contextlib.redirect_stdout(sys.stderr):
            return (
                shell.run_line_magic(name, line) if cell is None else shell.run_cell_magic(name, line, cell)
            )

    run_cell_magic = run_line_magic

    def system(self, command: str) -> None:
        print(f"zellige: skipped {command}", file=sys.stderr)

    def getoutput(self, command: str) -> None:
        message = f"{command} is not run outside Jupyter, and the notebook needs its outcome"
        raise UnsupportedError(message, calling_line(), hint="write it in Python")


def run_notebook(path: Path) -> None:
    cells, shell = _code_cells(path), _Shell()
    for number, source in enumerate(cells, 1):
        shell.run(source, f"{path.absolute()}, cell {number}")
