"""IR as text that reads like Python.

The text is deterministic and holds everything that gives a program its meaning, and no source
position, so it also serves as a cache key.
"""

import re

from zellige.dtypes import bool_, index
from zellige.ir import walk
from zellige.ir.expr import Buffer, Const, Expr, Load, Op, Region, Sum, Var
from zellige.ir.stmt import Block, Call, For, Func, If, Jump, Kernel, Let, Parallel, Role, Stmt, Store, While

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "floormod": "%"},
    **{"bit_and": "&", "bit_or": "|", "bit_xor": "^", "shl": "<<", "shr": ">>"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "and", "or": "or"},
}


class Names:
    """Gives variables and buffers distinct ASCII identifiers, close to the user's own."""

    def __init__(self, reserved: frozenset[str] = frozenset()) -> None:
        self._given: dict[object, str] = {}
        self._taken = set(reserved)
        self._last_suffix: dict[str, int] = {}

    def fresh(self, hint: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_")
        if not stem or stem[0].isdigit():
            stem = f"v{stem}"
        name = stem
        while name in self._taken:
            self._last_suffix[stem] = self._last_suffix.get(stem, 0) + 1
            name = f"{stem}_{self._last_suffix[stem]}"
        self._taken.add(name)
        return name

    def __getitem__(self, node: Var | Buffer) -> str:
        if node not in self._given:
            self._given[node] = self.fresh(node.name)
        return self._given[node]


class _Printer:
    def __init__(self) -> None:
        self.names = Names()
        self.lines: list[str] = []
        self.declared: set[Buffer | Var] = set()

    def expr(self, expr: Expr, nested: bool = False) -> str:
        match expr:
            case Const(value):
                return repr(value) if expr.dtype in (index, bool_) else f"{expr.dtype}({value!r})"
            case Var():
                return self.names[expr]
            case Load(buffer, indices):
                return f"{self.names[buffer]}[{self.exprs(indices)}]"
            case Sum(terms, offset):
                parts = [(f"{c} * " if c != 1 else "") + self.expr(atom, True) for atom, c in terms]
                text = " + ".join([*parts, str(offset)] if offset else parts).replace("+ -", "- ")
            case Op(name, (a, b)) if name in _INFIX:
                text = f"{self.expr(a, True)} {_INFIX[name]} {self.expr(b, True)}"
            case Op("cast", args):
                return f"{expr.dtype}({self.exprs(args)})"
            case Op(name, args):
                detail = expr.dtype if name == "reinterpret" else expr.attr
                return f"{name}({self.exprs(args)}{f', {detail}' if detail else ''})"
        return f"({text})" if nested else text

    def exprs(self, exprs: tuple[Expr, ...]) -> str:
        return ", ".join(map(self.expr, exprs))

    def operand(self, arg: Expr | Region) -> str:
        if isinstance(arg, Expr):
            return self.expr(arg)
        axes = [
            self.expr(start) + (f" :+ {extent}" if extent != 1 else "") + (f" : {step}" if step != 1 else "")
            for start, extent, step in zip(arg.starts, arg.extents, arg.steps, strict=True)
        ]
        return f"{self.names[arg.buffer]}[{', '.join(axes)}]"

    def declare(self, node: Buffer | Var, indent: str) -> None:
        if node in self.declared:
            return
        self.declared.add(node)
        if isinstance(node, Var):
            bounds = f" in [{node.lo}, {node.hi}]" if node.dtype == index else ""
            self.lines.append(f"{indent}{self.names[node]}: {node.dtype}{bounds}")
            return
        text = f"{node.scope} {node.dtype}[{self.exprs(node.shape)}]"
        if node.scope == "global":
            text += f" strides [{self.exprs(node.strides)}]"
        if counts := getattr(node, "counts", None):
            text += f" mbarriers for {counts}"
        if node.base is not None:
            self.declare(node.base, indent)
            text += f" view of {self.names[node.base]}"
        self.lines.append(f"{indent}{self.names[node]}: {text}{self.kind(node)}")

    def kind(self, node: Stmt | Buffer) -> str:
        """A backend's own subclass, with the fields that it adds."""
        if not hasattr(node, "admitted_in"):
            return ""
        fields = (f"{name}={self.field(getattr(node, name))}" for name in type(node).__annotations__)
        return f"  # {type(node).__name__}({', '.join(fields)})"

    def field(self, value: object) -> str:
        if isinstance(value, tuple):
            return f"({', '.join(map(self.field, value))})"
        if isinstance(value, Buffer):
            return self.names[value]
        return self.operand(value) if isinstance(value, Region) else repr(value)

    def header(self, stmt: Stmt) -> str:
        match stmt:
            case Let(var, value):
                return f"{self.names[var]} = {self.expr(value)}"
            case Store(buffer, indices, value):
                return f"{self.names[buffer]}[{self.exprs(indices)}] = {self.expr(value)}"
            case If(condition):
                return f"{'role' if isinstance(stmt, Role) else 'if'} {self.expr(condition)}:"
            case While(condition):
                return f"while {self.expr(condition)}:"
            case For(var, extent, _, kind, stages):
                return f"for {self.names[var]} in {kind}({self.expr(extent)}{f', {stages=}' * bool(stages)}):"
            case Parallel(variables, extents, _, width, is_async):
                hint = f", {width=}" * bool(width) + ", async" * is_async
                return f"for {self.exprs(variables)} in parallel({self.exprs(extents)}{hint}):"
            case Jump(kind):
                return kind
            case Call(op, args, attrs, results):
                operands = [*map(self.operand, args), *(f"{key}={attrs[key]!r}" for key in sorted(attrs))]
                targets = ", ".join(f"{self.names[var]}: {var.dtype}" for var in results)
                return f"{targets}{' = ' * bool(results)}{op}({', '.join(operands)})"
            case Kernel(name, blocks, grid, thread, threads, _, hints, cluster):
                launch = f"({self.exprs(blocks)}) in ({self.exprs(grid)}), {self.names[thread]} in {threads}"
                launch += f", {cluster=}" * bool(cluster)
                return f"kernel {name!r} for {launch}{f', {sorted(hints.items())}' * bool(hints)}:"
            case Func(name, params):
                return f"func {name!r}({', '.join(self.names[param] for param in params)}):"
        raise AssertionError(f"cannot print a {type(stmt).__name__}")

    def block(self, block: Block, indent: str) -> None:
        for stmt in block:
            self.lines.append(indent + self.header(stmt) + self.kind(stmt))
            inner = indent + "    "
            if isinstance(stmt, Func):
                for node in (*stmt.params, *stmt.scratch, *walk.free_vars(stmt.body)):
                    self.declare(node, inner)
            elif isinstance(stmt, Kernel):
                for node in walk.free_vars((stmt,)):
                    self.declare(node, inner)
                for node in walk.buffers(stmt.body):
                    self.declare(node, inner)
            for position, nested in enumerate(walk.blocks_of(stmt)):
                if position and nested:
                    self.lines.append(f"{indent}else:")
                self.block(nested, inner)


def show(node: Expr | Stmt | Block) -> str:
    printer = _Printer()
    if isinstance(node, Expr):
        return printer.expr(node)
    printer.block(node if isinstance(node, tuple) else (node,), "")
    return "\n".join(printer.lines)
