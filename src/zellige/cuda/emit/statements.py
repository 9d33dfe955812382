"""Statements as C++."""

from zellige.cuda.emit.expressions import atoms
from zellige.cuda.emit.formats import c_type
from zellige.cuda.emit.instructions import TEMPLATES, Instructions
from zellige.cuda.emit.source import bare
from zellige.cuda.emit.unrolling import pragma_for
from zellige.errors import Span
from zellige.ir import Block, Call, Const, Expr, For, If, Jump, Let, Region, Stmt, Store, While
from zellige.ir.build import stored_dtype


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
        if pragma := pragma_for(loop):
            self.line(pragma)
            self.has_streaming_loop |= loop.kind == "serial"  # No other serial loop gets a pragma.
        self.loops.append(loop.var)
        name = self.bind(loop.var)
        if loop.kind in ("unroll", "vectorized") and isinstance(loop.extent, Const):
            self.unrolled.add(loop.var)
        with self.block(f"for ({c_type(stored_dtype(loop.var))} {name} = 0; {name} < {extent}; ++{name})"):
            self.run(loop.body)
        self.loops.pop()
