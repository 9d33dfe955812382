"""Printing, run-time checks and promises."""

from dataclasses import replace
from typing import Any

from zellige.ir import Call, build
from zellige.language import boxes, tracer, values
from zellige.language.arrays import Array, Slice


def print(obj: Any = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Print at run time: a shared tile or a fragment once per block, anything else on every thread."""
    now = tracer.in_kernel("T.print")
    if obj is None or isinstance(obj, str):
        now.emit_call("print", texts=(" ".join(part for part in (msg, obj) if part),))
        return
    prefix = f"{msg} " if msg else ""
    if not isinstance(obj, Array | Slice):
        now.emit_call("print", values.scalar(obj).expr, texts=(prefix, ""))
        return
    box = boxes.box_of(obj, "the operand of T.print")

    def show(at: Any) -> Call:
        indices = [build.cast(index, values.dtypes.int64) for index in box.at(at)]
        texts = (f"{prefix}{box.buffer.name}[", *[", "] * (len(indices) - 1), "] = ", "")
        texts = texts if indices else (f"{prefix}{box.buffer.name} = ", "")
        return Call("print", (*indices, box.load(at)), {"texts": texts}, span=now.span())

    def emit(alone: bool) -> None:
        if alone or box.buffer.scope == "global":
            boxes.for_each(box.tile_shape, show, per_thread=True)
        else:
            now.emit_call("print_tile", box.region("T.print"), message=msg)

    boxes.operate("T.print", box, [], emit)


def device_assert(condition: Any, msg: str = "", no_stack_info: bool = False) -> None:
    """Stop the program with `msg` unless `condition` holds."""
    tracer.current("T.device_assert").emit_check(values.to_condition(condition), str(msg))


def assume(condition: Any) -> None:
    """Promise that `condition` holds, so that the compiler can drop checks.

    A promise about sizes and scalar parameters is tested at each call, and any other by the interpreter.
    """
    now, holds = tracer.current("T.assume"), values.to_condition(condition)
    if holds == build.TRUE:
        return
    promise, launch = Call("assume", (holds,), span=now.span()), now.launch
    check = replace(promise, op="assert", attrs={"message": f"T.assume({holds})"})
    if launch is None:
        now.assumed.append((now.scope, promise))
        now.emit(check)
        return
    now.emit(promise)
    if now.scope.kind == "kernel":
        launch.promises.append(check)


def evaluate(value: Any) -> None:
    """Do nothing: an operation with effects has had them by the time its result is passed here."""
