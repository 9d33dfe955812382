"""Statements as C++."""

import math

from zellige.cuda.emit.expressions import atoms
from zellige.cuda.emit.formats import c_type
from zellige.cuda.emit.instructions import TEMPLATES, Instructions
from zellige.cuda.emit.source import bare
from zellige.errors import Span
from zellige.ir import Block, Call, Const, Expr, For, If, Jump, Let, Region, Stmt, Store, While, walk
from zellige.ir.build import stored_dtype

_PRAGMAS = {"unroll": "#pragma unroll", "vectorized": "#pragma unroll", "pipelined": "#pragma unroll 1"}
_TRIPS_IN_FLIGHT, _MOST_STREAMING_STATEMENTS = 8, 32


class Statements(Instructions):
    """A call is printed from its entry in `TEMPLATES`, or by the method `print_<its name>`."""

    has_streaming_loop = False

    def run(self, block: Block) -> None:
        enclosing: Span | None = self.span
        for stmt in block:
            self.span = stmt.span or enclosing
            self._statement(stmt)
        self.span = enclosing

    def _alone(self, expr: Expr) -> str:
        self.begin(expr)
        return self.value(expr)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case Let(var, value):
                self.begin(value)
                held = stored_dtype(var)
                text = self.as_type(value, held) if var.dtype.kind == "index" else self.value(value)
                self.line(f"{c_type(held)} const {self.bind(var, value)} = {bare(text)};")
            case Store(buffer, (position,), value):
                self.begin(*atoms(position), value)
                self.store(buffer, position, self.value(value))
            case If(guard, (Call("move") as move,), ()) if self.predicates(guard, move.region(1)):
                self.move_if(guard, move.region(0), move.region(1))
            case If(condition, then, otherwise):
                with self.block(f"if ({bare(self._alone(condition))})"):
                    self.run(then)
                if otherwise:
                    with self.block("else"):
                        self.run(otherwise)
            case For():
                self._for(stmt)
            case While(condition, body):
                with self.set_aside() as preparation:
                    test = self._alone(condition)
                with self.block("while (true)" if preparation else f"while ({bare(test)})"):
                    if preparation:
                        self.lines += preparation
                        self.line(f"if (!{test}) break;")
                    self.run(body)
            case Jump(kind):
                self.line("return;" if kind == "exit" else f"{kind};")
            case Call(op, args):
                self.begin(*(e for a in args for e in (atoms(*a.starts) if isinstance(a, Region) else (a,))))
                (self.from_template if op in TEMPLATES else getattr(self, f"print_{op}"))(stmt)
            case _:
                raise AssertionError(f"this is not thread IR: {stmt}")

    def _for(self, loop: For) -> None:
        extent = self._alone(loop.extent)
        if loop.extent.args:
            extent = self.constant(c_type(stored_dtype(loop.extent)), extent, f"{loop.var.name}_end")
        if pragma := _pragma_for(loop):
            self.line(pragma)
            self.has_streaming_loop |= loop.kind == "serial"  # No other serial loop gets a pragma.
        self.loops.append(loop.var)
        name = self.bind(loop.var)
        if loop.kind in ("unroll", "vectorized") and isinstance(loop.extent, Const):
            self.unrolled.add(loop.var)
        with self.block(f"for ({c_type(stored_dtype(loop.var))} {name} = 0; {name} < {extent}; ++{name})"):
            self.run(loop.body)
        self.loops.pop()


def _pragma_for(loop: For) -> str | None:
    """How far NVRTC is told to unroll a loop."""
    trips = loop.extent.hi
    if loop.kind == "pipelined" and trips == 1:
        return None  # NVRTC would drop the loop, and apply its pragma to the one inside.
    if loop.kind != "serial" or not isinstance(loop.extent, Const):
        return _PRAGMAS.get(loop.kind)
    # Of short trips that read tensors and write none, NVRTC would unroll too few to hide the latency.
    size = _size(loop.body)
    all_fit = trips <= 4 * _TRIPS_IN_FLIGHT and trips * size <= _TRIPS_IN_FLIGHT * _MOST_STREAMING_STATEMENTS
    if size > _MOST_STREAMING_STATEMENTS and not (all_fit and trips > 2):
        return None
    if {each.is_write for each in walk.accesses(loop.body) if each.buffer.scope == "global"} != {False}:
        return None
    return f"#pragma unroll {max(trips * all_fit, _TRIPS_IN_FLIGHT)}"


def _size(block: Block) -> float:
    """The statements that unrolling leaves; infinite if a load cannot pass one of them."""
    total = 0.0
    for stmt in block:
        if isinstance(stmt, For) and stmt.kind in ("unroll", "vectorized"):
            total += stmt.extent.hi * _size(stmt.body)
        elif isinstance(stmt, If) and not stmt.condition.buffers:
            total += _size(stmt.then + stmt.otherwise)
        else:
            total += 1 if isinstance(stmt, Let | Store) or walk.is_call(stmt, "move", "extern") else math.inf
    return total
