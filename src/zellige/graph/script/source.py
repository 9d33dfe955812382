"""Where a script comes from, which decides how far it is trusted and how errors quote it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from zellige.errors import Span, ZelligeError
from zellige.graph.decisions import checking_keys
from zellige.graph.errors import ScriptError, script_line
from zellige.graph.nodes import Data, PrimFunc
from zellige.graph.script.evaluator import Evaluator


@dataclass(frozen=True)
class Source:
    """Where syntax trees come from. `lines` is given for text, which is in no file."""

    file: str
    is_trusted: bool
    lines: Sequence[str] | None = None
    kernels: Mapping[str, PrimFunc] = field(default_factory=dict)

    @contextmanager
    def reading(self, node: Any) -> Iterator[None]:
        """Within the block, an error is reported at the line that `script_line` then holds."""
        token = script_line.set(Span(self.file, node.lineno))
        try:
            with checking_keys(Data):
                yield
        except ZelligeError as error:
            raise self._locate(error) from None
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            raise self._locate(ScriptError(f"{type(error).__name__}: {error}")) from error
        finally:
            script_line.reset(token)

    def _locate(self, error: ZelligeError) -> ZelligeError:
        span = error.span = error.span or script_line.get()
        if self.lines and span and span.file == self.file and span.line <= len(self.lines):
            quote = f"  {self.lines[span.line - 1].strip()[:200]}"
            error.notes = (quote, *(note for note in error.notes if note != quote))
        return error

    def evaluator(self, names: MutableMapping[str, Any]) -> Evaluator:
        return Evaluator(names, self.is_trusted, self.kernels)
