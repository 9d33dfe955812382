"""A CUDA source file under construction: its lines, its names and the helpers that it needs."""

import re
from collections.abc import Iterable, Iterator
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


def vector(operands: Iterable[str]) -> str:
    return f"{{{', '.join(operands)}}}"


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
        self._outputs: list[str] = []
        self._inputs: list[str] = []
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
    def set_aside(self) -> Iterator[list[str]]:
        """Collect lines, one level deeper, for a block whose header may not be known yet."""
        outer, self.lines, self._indent = (self.lines, self._indent), [], f"{self._indent}  "
        yield self.lines
        self.lines, self._indent = outer

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header} {{")
        with self.set_aside() as inner:
            yield
        self.lines += inner
        self.line("}")

    def helper(self, signature: str, body: str, *operands: str) -> str:
        """A call of a device function, which is defined once. Its name gains the prefix `zl_`."""
        head, _, parameters = signature.partition("(")
        result, name = head.rsplit(" ", 1)
        if (name := f"zl_{name}") not in self.helpers:
            lines = "".join(f"  {line}\n" for line in body.splitlines())
            self.helpers[name] = f"__device__ __forceinline__ {result} {name}({parameters} {{\n{lines}}}"
        return call(name, *operands)

    def instruction(self, name: str, ptx: str, held: str, **operands: str) -> str:
        """A helper of one PTX instruction, whose result replaces the first of its operands of one type."""
        first, *others = (f'{"f" if held == "float" else "r"}"({operand})' for operand in operands)
        inputs = " : " * bool(others) + ", ".join(f'"{other}' for other in others)
        body = f'asm("{ptx};" : "+{first}{inputs});\nreturn {next(iter(operands))};'
        parameters = ", ".join(f"{held} {operand}" for operand in operands)
        return self.helper(f"{held} {name}({parameters})", body, *operands.values())

    def operand(self, constraint: str, text: str) -> str:
        """Gives the next `asm` an operand, and returns its name there. Outputs must come first."""
        is_output = constraint[0] in "=+"
        assert not (is_output and self._inputs)
        (self._outputs if is_output else self._inputs).append(f'"{constraint}"({bare(text)})')
        return f"%{len(self._outputs) + len(self._inputs) - 1}"

    def asm(self, template: str, memory: bool = True) -> None:
        """Inline PTX that keeps its order with other such PTX and, if `memory`, with loads and stores."""
        sections = ", ".join(self._outputs), ", ".join(self._inputs), '"memory"' * memory
        operands = "".join(f" : {section}".rstrip() for section in sections).rstrip(" :")
        self.line(f'asm volatile("{template}"{operands});')
        self._outputs, self._inputs = [], []
