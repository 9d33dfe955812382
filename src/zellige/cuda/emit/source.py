"""A CUDA source file under construction: its lines, its names and the helpers that it needs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from zellige.errors import Located, Span
from zellige.ir import Buffer, Var, ops
from zellige.ir.printer import Names

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t
    class compl concept const const_cast consteval constexpr constinit continue co_await co_return co_yield
    decltype default delete do double dynamic_cast else enum explicit export extern false float for friend
    goto if inline int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true try typedef typeid typename
    typeof union unsigned using virtual void volatile wchar_t while xor xor_eq linux unix
"""
_BUILT_IN = "threadIdx blockIdx gridDim min max printf uint2 uint4 make_uint2 make_uint4"
_LIBRARY = "fma fmod fabs fmin fmax copysign sqrt floor ceil trunc rint"
_FUNCTIONS = [name + suffix for name in (*ops.MATH, *_LIBRARY.split()) for suffix in ("", "f")]
_RESERVED = frozenset((*_KEYWORDS.split(), *_BUILT_IN.split(), *_FUNCTIONS))
_MAY_BE_TAKEN = re.compile(r"zl_|cuda|atomic|[A-Z][A-Z0-9_]{3}")
"""Our own helpers, CUDA's functions, and whatever looks like a macro."""


class Enclosed(str):
    """An expression in parentheses of its own. All others that we print bind as tightly as a cast."""


def enclose(text: str) -> str:
    return Enclosed(f"({text})")


def bare(text: str) -> str:
    """The expression without the parentheses that only an operand needs."""
    return text[1:-1] if isinstance(text, Enclosed) else text


def call(function: str, *operands: str) -> str:
    return f"{function}({', '.join(map(bare, operands))})"


def string_literal(text: str) -> str:
    plain = re.compile(rb'[^\\"?\x00-\x1f\x7f-\xff]')
    encoded = (bytes([code]) for code in text.encode(errors="replace"))
    return '"' + "".join(c.decode() if plain.match(c) else f"\\{c[0]:03o}" for c in encoded) + '"'


class Source:
    def __init__(self, macros: Iterable[str] = ()) -> None:
        self.lines: list[str] = []
        self.span: Span | None = None
        """Where the statement that is being printed came from."""
        self.helpers: dict[str, str] = {}
        self._names = Names(_RESERVED.union(macros))
        self._given: dict[Var | Buffer, str] = {}
        self._indent = "  "

    def fresh(self, hint: str) -> str:
        # `Names` never ends a name with an underscore, so adding one keeps it distinct.
        name = self._names.fresh(hint)
        return f"{name}_" if _MAY_BE_TAKEN.match(name) else name

    def name(self, node: Var | Buffer) -> str:
        if node not in self._given:
            self._given[node] = self.fresh(node.name)
        return self._given[node]

    def line(self, text: str) -> None:
        self.lines.append(Located(self._indent + text, self.span))

    def constant(self, c_type: str, text: str, hint: str = "t") -> str:
        name = self.fresh(hint)
        self.line(f"{c_type} const {name} = {bare(text)};")
        return name

    @contextmanager
    def indented(self) -> Iterator[None]:
        outer = self._indent
        self._indent += "  "
        yield
        self._indent = outer

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        with self.indented():
            yield
        self.line("}")

    @contextmanager
    def set_aside(self) -> Iterator[list[str]]:
        """Collect lines, one level deeper, for a block whose header is not known yet."""
        outer, self.lines = self.lines, []
        with self.indented():
            yield self.lines
        self.lines = outer

    def helper(self, name: str, result: str, parameters: str, body: str) -> str:
        """Define a device function once, and return its name."""
        name = f"zl_{name}"
        if name not in self.helpers:
            lines = "".join(f"  {line}\n" for line in body.splitlines())
            self.helpers[name] = f"__device__ __forceinline__ {result} {name}({parameters}) {{\n{lines}}}"
        return name

    def asm(
        self, template: str, outputs: Sequence[str] = (), inputs: Sequence[str] = (), memory: bool = True
    ) -> None:
        """Inline PTX that keeps its order with other such PTX and, if `memory`, with loads and stores."""
        sections = [", ".join(outputs), ", ".join(inputs), '"memory"' * memory]
        while sections and not sections[-1]:
            sections.pop()
        self.line(f'asm volatile("{template}"{"".join(f" : {s}".rstrip() for s in sections)});')
