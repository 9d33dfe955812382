"""The entry point, which Python calls as a built-in function: ctypes would take ten times as long.

    launch(report, grid_x, grid_y, grid_z, *arguments)

It puts its arguments in a job, eight bytes each, and releases the interpreter's lock while workers
run that job. `report` is the address of the function that receives prints and failed assertions.
Only the stable ABI of CPython is used.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from zellige.cpu.emit.function import I32, I64, NULL, PTR, VOID, Function, Type, Value, constant, zero

ENTRY_POINT = "launch"
_CALLED = """
    PyErr_Occurred PyEval_RestoreThread PyEval_SaveThread PyFloat_AsDouble Py_DecRef Py_IncRef
    PyLong_AsUnsignedLongLongMask PyObject_CallNoArgs PyTuple_GetItem
"""
PYTHON_FUNCTIONS = _CALLED.split()

REPORT, GRID, ARGUMENTS = 0, 1, 4
"""Positions in a job."""
_WORDS_PER_LINE = 8


class Context(NamedTuple):
    """The `self` of the built-in function."""

    team: Callable[[], tuple[int, int]]
    """As `zellige.cpu.workers.team`."""
    out_of_memory: Callable[[], None]
    """Raises."""
    result: None
    keep_alive: object


class Job(NamedTuple):
    """The addresses of a job's fields."""

    start: Value
    workers: Value
    next_block: Value
    """On a cache line of its own, since all workers write it."""
    is_out_of_memory: Value

    @staticmethod
    def at(f: Function, start: Value, parameters: int) -> Job:
        words = (parameters, parameters + _WORDS_PER_LINE, parameters + _WORDS_PER_LINE + 1)
        return Job(start, *(f.advance(start, "i64", word) for word in words))

    def parameter(self, f: Function, position: int, kind: Type) -> Value:
        return f.load(kind, f.advance(self.start, "i64", position))

    def blocks(self, f: Function) -> Value:
        x, y, z = (self.parameter(f, GRID + axis, I64) for axis in range(3))
        return f.binary("mul", f.binary("mul", x, y), z)


def define_entry_point(f: Function, types: Sequence[Type], most_inline_blocks: int) -> str:
    """A grid of up to `most_inline_blocks` runs on the calling thread alone."""
    job = Job.at(f, f.slot(8 * (len(types) + 2 * _WORDS_PER_LINE)), len(types))

    def item(sequence: Value, position: int) -> Value:
        return f.call("PyTuple_GetItem", PTR, sequence, constant(I64, position))

    def from_context(name: str) -> Value:
        return item(Value(PTR, "%context"), Context._fields.index(name))

    def integer(number: Value) -> Value:
        return f.call("PyLong_AsUnsignedLongLongMask", I64, number)

    def return_if(condition: Value, result: Callable[[], Value]) -> None:
        with f.when(condition):
            f.end_with(f"ret {result()}")

    # Returning null without an exception makes Python raise SystemError.
    return_if(f.compare("ne", Value(I64, "%count"), len(types)), lambda: NULL)
    for position, kind in enumerate(types):
        number = f.load(PTR, f.advance(Value(PTR, "%arguments"), "ptr", position))
        value = f.call("PyFloat_AsDouble", kind, number) if kind.element == "double" else integer(number)
        f.store(value, f.advance(job.start, "i64", position))
    return_if(f.compare("ne", f.call("PyErr_Occurred", PTR), NULL), lambda: NULL)
    for field, first in ((job.workers, 1), (job.next_block, 0), (job.is_out_of_memory, 0)):
        f.store(constant(I64, first), field)

    def ask_for_team() -> Value:
        team = f.call("PyObject_CallNoArgs", PTR, from_context("team"))
        return_if(f.compare("eq", team, NULL), lambda: NULL)
        starter, workers = (integer(item(team, position)) for position in range(2))
        f.call("Py_DecRef", VOID, team)
        f.store(workers, job.workers)
        return starter

    is_large = f.compare("sgt", job.blocks(f), min(most_inline_blocks, 1 << 62))
    starter = f.convert("inttoptr", f.choose(is_large, ask_for_team, lambda: zero(I64)), "ptr")
    workers = f.resize(f.load(I64, job.workers), I32.element, False)
    thread_state = f.call("PyEval_SaveThread", PTR)
    f.choose(
        f.compare("sgt", workers, 1),
        lambda: f.do(f"call void {starter.text}(ptr @work, {job.start}, {workers}, i32 0)"),
        lambda: f.do(f"call void @work({job.start})"),
    )
    f.call("PyEval_RestoreThread", VOID, thread_state)
    failed = f.compare("ne", f.load(I64, job.is_out_of_memory), 0)
    return_if(failed, lambda: f.call("PyObject_CallNoArgs", PTR, from_context("out_of_memory")))
    result = from_context("result")
    f.call("Py_IncRef", VOID, result)
    f.do(f"ret {result}")
    return f.define(f"ptr @{ENTRY_POINT}(ptr %context, ptr %arguments, i64 %count) noinline optnone nounwind")
