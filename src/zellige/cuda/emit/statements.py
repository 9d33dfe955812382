"""Statements as C++."""

from __future__ import annotations

from zellige.cuda.emit.calls import CALLS
from zellige.cuda.emit.expressions import atoms
from zellige.cuda.emit.formats import c_type, held_as
from zellige.cuda.emit.instructions import INSTRUCTIONS
from zellige.cuda.emit.memory import Accesses
from zellige.cuda.emit.source import bare
from zellige.cuda.emit.unrolling import pragma_for
from zellige.ir import Block, Call, Const, Expr, For, If, Jump, Let, Region, Stmt, Store, While

_PRINTERS = {**CALLS, **INSTRUCTIONS}


def print_block(out: Accesses, block: Block) -> None:
    enclosing = out.source.span
    for stmt in block:
        out.source.span = stmt.span or enclosing
        _statement(out, stmt)
    out.source.span = enclosing


def _alone(out: Accesses, expr: Expr) -> str:
    out.begin(expr)
    return out.value(expr)


def _statement(out: Accesses, stmt: Stmt) -> None:
    source = out.source
    match stmt:
        case Let(var, value):
            out.begin(value)
            held = held_as(var)
            text = out.as_type(value, held) if var.dtype.kind == "index" else out.value(value)
            source.line(f"{c_type(held)} const {out.bind(var, value)} = {bare(text)};")
        case Store(buffer, (position,), value):
            out.begin(*atoms(position), value)
            out.store(buffer, position, out.value(value))
        case If(guard, (Call("move") as move,), ()) if out.predicates(guard, move.region(1)):
            out.move_if(guard, move.region(0), move.region(1))
        case If(condition, then, otherwise):
            with source.block(f"if ({bare(_alone(out, condition))})"):
                print_block(out, then)
            if otherwise:
                with source.block("else"):
                    print_block(out, otherwise)
        case For():
            _for(out, stmt)
        case While():
            _while(out, stmt)
        case Jump(kind):
            source.line("return;" if kind == "exit" else f"{kind};")
        case Call(op, args):
            out.begin(*(e for a in args for e in (atoms(a.starts[0]) if isinstance(a, Region) else (a,))))
            _PRINTERS[op](out, stmt)
        case _:
            raise AssertionError(f"this is not thread IR: {stmt}")


def _for(out: Accesses, loop: For) -> None:
    source, extent = out.source, _alone(out, loop.extent)
    if loop.extent.args:
        extent = source.constant(c_type(held_as(loop.extent)), extent, f"{loop.var.name}_end")
    if pragma := pragma_for(loop):
        source.line(pragma)
        out.has_streaming_loop |= loop.kind == "serial"  # No other serial loop gets a pragma.
    out.loops.append(loop.var)
    name = out.bind(loop.var)
    if loop.kind in ("unroll", "vectorized") and isinstance(loop.extent, Const):
        out.unrolled.add(loop.var)
    with source.block(f"for ({c_type(held_as(loop.var))} {name} = 0; {name} < {extent}; ++{name})"):
        print_block(out, loop.body)
    out.loops.pop()


def _while(out: Accesses, loop: While) -> None:
    source = out.source
    with source.set_aside() as preparation:
        condition = _alone(out, loop.condition)
    with source.block("while (true)" if preparation else f"while ({bare(condition)})"):
        if preparation:
            source.lines += preparation
            source.line(f"if (!{condition}) break;")
        print_block(out, loop.body)
