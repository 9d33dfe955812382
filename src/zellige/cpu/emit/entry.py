"""The entry point, which Python calls as a built-in function: ctypes would take ten times as long.

    launch(report, grid_x, grid_y, grid_z, *arguments)

It puts its arguments in a job, and releases the interpreter's lock while workers run that job. `report` is
the address of the function that receives prints and failed assertions. It uses only CPython's stable ABI.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from zellige.cpu.emit.function import I64, NULL, PTR, VOID, Function, Type, Value, constant

ENTRY_POINT = "launch"
_CALLED = """
    PyErr_Occurred PyEval_RestoreThread PyEval_SaveThread PyFloat_AsDouble Py_DecRef Py_IncRef
    PyLong_AsUnsignedLongLongMask PyObject_CallNoArgs PyTuple_GetItem
"""
PYTHON_FUNCTIONS = _CALLED.split()

NEXT_BLOCK, WORKERS, IS_OUT_OF_MEMORY, BLOCKS, GIVEN = 0, 8, 9, 10, 11
"""The words of a job, which end with those given to `launch`. All workers write the first, so it has a
cache line of its own."""


class Context(NamedTuple):
    """The `self` of the built-in function."""

    team: Callable[[], tuple[int, int]]
    """As `zellige.cpu.workers.team`."""
    out_of_memory: Callable[[], None]
    """Raises."""
    result: None
    keep_alive: object


def define_entry_point(f: Function, types: Sequence[Type], most_inline_blocks: int) -> str:
    """A grid of up to `most_inline_blocks` runs on the calling thread alone."""
    job = f.slot(8 * (GIVEN + len(types)))

    def item(sequence: Value, position: int) -> Value:
        return f.call("PyTuple_GetItem", PTR, sequence, constant(I64, position))

    def from_context(name: str) -> Value:
        return item(Value(PTR, "%context"), Context._fields.index(name))

    def integer(number: Value) -> Value:
        return f.call("PyLong_AsUnsignedLongLongMask", I64, number)

    with f.scope("failure"):
        # Returning null without an exception makes Python raise SystemError.
        f.jump_unless(f.compare("eq", Value(I64, "%count"), len(types)), "failure")
        for position, kind in enumerate(types):
            number = f.load(PTR, f.word(Value(PTR, "%arguments"), position))
            value = f.call("PyFloat_AsDouble", kind, number) if kind.element == "double" else integer(number)
            f.store(value, f.word(job, GIVEN + position))
        f.jump_unless(f.compare("eq", f.call("PyErr_Occurred", PTR), NULL), "failure")
        x, y, z = (f.load(I64, f.word(job, GIVEN + position)) for position in (1, 2, 3))
        blocks, starter = f.binary("mul", f.binary("mul", x, y), z), f.slot(8)
        for word, first in ((WORKERS, 1), (NEXT_BLOCK, 0), (IS_OUT_OF_MEMORY, 0)):
            f.store(constant(I64, first), f.word(job, word))
        f.store(blocks, f.word(job, BLOCKS))
        with f.when(f.compare("sgt", blocks, min(most_inline_blocks, 1 << 62))):
            team = f.call("PyObject_CallNoArgs", PTR, from_context("team"))
            f.jump_unless(f.compare("ne", team, NULL), "failure")
            f.store(integer(item(team, 0)), starter)
            f.store(integer(item(team, 1)), f.word(job, WORKERS))
            f.call("Py_DecRef", VOID, team)
        workers = f.resize(f.load(I64, f.word(job, WORKERS)), "i32", False)
        thread_state = f.call("PyEval_SaveThread", PTR)
        f.choose(
            f.compare("sgt", workers, 1),
            lambda: f.do(f"call void {f.load(PTR, starter).text}(ptr @work, {job}, {workers}, i32 0)"),
            lambda: f.do(f"call void @work({job})"),
        )
        f.call("PyEval_RestoreThread", VOID, thread_state)
        with f.when(f.compare("ne", f.load(I64, f.word(job, IS_OUT_OF_MEMORY)), 0)):
            f.end_with(f"ret {f.call('PyObject_CallNoArgs', PTR, from_context('out_of_memory'))}")
        f.call("Py_IncRef", VOID, result := from_context("result"))
        f.end_with(f"ret {result}")
    f.do(f"ret {NULL}")
    return f.define(f"ptr @{ENTRY_POINT}(ptr %context, ptr %arguments, i64 %count) noinline optnone nounwind")
