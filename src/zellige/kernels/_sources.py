"""The Python that a call of a library function runs. It is generated, since loops would outlast the launch.

For `scale(x, factor)`, whose program has the width of `x` compiled in, there are in essence two functions:

    def scale(x, factor):
        if len(shape := x.shape) == 2 and (callers := known.get((shape[1], tiler_of(x)))):
            return callers[is_rehearsed](x, factor)
        return trace_and_call(x, factor)

    def caller(x, factor):
        return kernel(x, factor)
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from zellige.ir import Buffer, Expr, Var
from zellige.kernels._dispatch import rehearsal
from zellige.runtime.host_code import HostCode, as_tuple


class Source(NamedTuple):
    """An expression of a call's arguments: a parameter's name, or a template with a `{}` for each operand."""

    template: str
    operands: tuple[Any, ...] = ()


class Condition(Source):
    """A fact that was true, and without which the later ones mean something else."""


def applied(function: Callable[..., Any], *operands: Any) -> Source:
    return Source(f"{{}}({', '.join(['{}'] * len(operands))})", (function, *operands))


class HostFunction(HostCode):
    """A function with the parameters of `body`. `sizes` tells where it finds each dynamic size."""

    def __init__(self, body: Callable[..., Any], sizes: Mapping[Var, Source] = {}) -> None:
        super().__init__()
        self._body, self._sizes = body, sizes
        self.computed: set[Source] = set()

    def text(self, item: Any) -> str:
        """An expression for `item`, after the lines that compute it. A buffer stands for its tensor."""
        if isinstance(item, Source):
            if item.operands and item not in self.computed:
                self.line(f"{self.name(item)} = {item.template.format(*map(self.text, item.operands))}")
                self.computed.add(item)
            return self.name(item) if item.operands else item.template
        if isinstance(item, Expr):
            for var in item.vars:
                self.line(f"{self.name(var)} = {self.text(self._sizes[var])}")
            return self.expr(item)
        if type(item) is tuple:
            return as_tuple([*map(self.text, item)])
        return self.name(item) if isinstance(item, Buffer) else self.refer(item)

    def returning(self, text: str) -> Callable[..., Any]:
        self.line(f"return {text}")
        function = self.finish(_parameters(self._body))
        function.__defaults__, function.__kwdefaults__ = self._body.__defaults__, self._body.__kwdefaults__
        function.__qualname__ = self._body.__qualname__
        return function


@functools.cache
def _parameters(body: Callable[..., Any]) -> str:
    names = inspect.getfullargspec(body)
    return ", ".join([*names.args, *["*"] * bool(names.kwonlyargs), *names.kwonlyargs])


Known = dict[tuple[Source, ...], dict[tuple[Any, ...], Any]]
"""By the facts that traces asked for, and then by their values: what an eager call and a rehearsal run."""


def finder(body: Callable[..., Any], known: Known, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    """A function that passes its arguments to the caller whose facts they have."""
    code, names = HostFunction(body), inspect.getfullargspec(body)
    arguments = ", ".join([*names.args, *(f"{name}={name}" for name in names.kwonlyargs)])
    code.line("callers = None")
    for facts, table in list(known.items()):
        code.computed.clear()
        with code.block("try:"), contextlib.ExitStack() as conditions:
            key = []
            for fact in facts:
                if isinstance(fact, Condition):
                    conditions.enter_context(code.block(f"if {code.text(fact)}:"))
                else:
                    key.append(code.text(fact))
            code.line(f"callers = {code.refer(table.get)}({as_tuple(key)})")
        code.line("except Exception: pass")  # If an argument is to blame, a trace will say which.
        code.line(f"if callers: return callers[{code.refer(rehearsal.get)}() is not None]({arguments})")
    return code.returning(f"{code.refer(otherwise)}({arguments})")
