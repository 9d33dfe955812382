"""Run-time branches: the one behind a Python `if`, and TVM's spelling of it with `with` statements."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from zellige import ir
from zellige.errors import ProgramError
from zellige.ir import Block, Const, Expr
from zellige.language import tracer, values
from zellige.language.tracer import Tracer


class Branch:
    """Traces an `if` on a run-time condition: call `then`, perhaps `otherwise`, and `close`."""

    def __init__(self, now: Tracer, condition: Expr) -> None:
        self.tracer, self.condition = now, condition
        self.arms: list[Block] = []

    def then(self) -> bool:
        self.scope = self.first = self.tracer.open("branch")
        return True

    def otherwise(self) -> bool:
        self.arms.append(self.tracer.close(self.scope))
        self.scope = self.first.otherwise = self.tracer.open("branch")
        return True

    def close(self) -> None:
        self.arms.append(self.tracer.close(self.scope))
        if isinstance(self.condition, Const):
            self.tracer.emit(*(*self.arms, ())[0 if self.condition.value else 1])
        else:
            self.tracer.emit(ir.If(self.condition, *self.arms, span=self.first.span))


@contextlib.contextmanager
def If(condition: Any) -> Iterator[None]:
    """An `if` that needs no `@T.macro`. It holds `with T.Then():`, and perhaps `with T.Else():`."""
    now = tracer.current("T.If")
    branch = Branch(now, values.to_condition(condition))
    branch.then()
    now.open_ifs.append(branch)
    yield
    now.open_ifs.pop().close()


def _innermost_if(what: str) -> Branch:
    now = tracer.current(what)
    if not now.open_ifs or now.open_ifs[-1].first is not now.scope:
        raise ProgramError(f"{what} must stand directly in a `with T.If(...)`, and T.Else last")
    return now.open_ifs[-1]


@contextlib.contextmanager
def Then() -> Iterator[None]:
    """What the `T.If` around it runs when its condition holds."""
    _innermost_if("T.Then")
    yield


@contextlib.contextmanager
def Else() -> Iterator[None]:
    """What the `T.If` around it runs when its condition does not hold."""
    _innermost_if("T.Else").otherwise()
    yield
