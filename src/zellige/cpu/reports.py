"""What a running kernel tells Python: prints, failed checks, and that a loop is still waiting.

Generated code calls a function with the number of a `Site` and the address of some values, eight bytes
each. The function returns whether the launch has failed.
"""

import ctypes
import functools
import struct
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from zellige.cpu import toolchain
from zellige.cpu.emit.function import I32, I64, NULL, PTR, VOID, Function, Value
from zellige.dtypes import int64
from zellige.errors import DeadlockError, ExecutionError
from zellige.ir import Call, Kernel, walk
from zellige.runtime.backend import Launch

MOST_SECONDS_WAITING = 10.0
WORKER_STARTS, WORKER_STOPS = -1, -3
"""In place of a site's number. Adding 2 gives the change in the number of workers."""


@functools.cache
def _report_source() -> str:
    """A function that calls `receive(site, values)`, and appends whatever that raises to `errors`."""
    f = Function({"declare ptr @PyObject_CallFunction(ptr, ptr, ...)": None})
    f.declarations['@format = private constant [3 x i8] c"LN\\00"'] = None
    site, errors = Value(I64, "%site"), Value(PTR, "@errors")
    with f.when(f.compare("slt", site, 0)):
        f.compute(I64, f"atomicrmw add ptr @workers, {f.binary('add', site, 2)} seq_cst")
        f.end_with("ret i64 0")
    state, at = f.call("PyGILState_Ensure", I32), f.call("PyLong_FromVoidPtr", PTR, Value(PTR, "%values"))
    operands = f"ptr @receive, ptr @format, {site}, {at}"
    result = f.compute(PTR, f"call ptr (ptr, ptr, ...) @PyObject_CallFunction({operands})")
    with f.when(f.compare("eq", result, NULL)):
        slots = [f.slot(8) for _ in ("type", "error", "traceback")]
        f.call("PyErr_Fetch", VOID, *slots)
        f.call("PyErr_NormalizeException", VOID, *slots)
        f.call("PyList_Append", I32, errors, f.load(PTR, slots[1]))
        for slot in slots:
            f.call("Py_DecRef", VOID, f.load(PTR, slot))
    f.call("Py_DecRef", VOID, result)
    failures = f.call("PyList_Size", I64, errors)
    f.call("PyGILState_Release", VOID, state)
    f.do(f"ret {failures}")
    return f.define("i64 @report(i64 %site, ptr %values)") + "\n".join(f.declarations)


class Site(NamedTuple):
    """Stored with a binary, which knows no source positions, so it names a statement by its number.

    `kind` is "print", "assert", "range", "endless" or "waiting". All but a print report the block's indices
    first. "range" adds the indices that it tried in the buffer `subject`, and "waiting" its count of reports.
    """

    kind: str
    statement: int
    subject: int = 0


def with_reports(launch: Launch, kernel: Kernel, sites: Sequence[Site]) -> Launch:
    idle: list[_Receiver] = []

    def launch_and_raise(stream: int, *arguments: Any) -> None:
        try:
            receiver = idle.pop()
        except IndexError:
            receiver = _Receiver(kernel, sites)
        launch(receiver.address, *arguments)
        if receiver.errors:
            raise receiver.errors[0]
        idle.append(receiver)

    return launch_and_raise


class _Receiver:
    """Serves one launch at a time, from all its workers."""

    def __init__(self, kernel: Kernel, sites: Sequence[Site]) -> None:
        self.kernel, self.sites = kernel, sites
        self.statements = list(walk.statements(kernel.body))
        self.errors: list[BaseException] = []
        self._workers = ctypes.c_int64()
        self._latest_progress: tuple[float, int, set[int]] = time.monotonic(), 0, set()
        """When it was, how many workers there were, and which of them have since waited too long."""
        self._callback = self._receive
        objects = {"receive": id(self._callback), "errors": id(self.errors)}
        self._code = toolchain.load_glue(_report_source(), **objects, workers=ctypes.addressof(self._workers))
        self.address = self._code["report"]

    def _is_stuck(self, is_new_wait: bool) -> bool:
        """Whether every worker has only waited, for long. One that still works may yet end the waits."""
        now, workers = time.monotonic(), self._workers.value
        if is_new_wait or workers != self._latest_progress[1]:
            self._latest_progress = now, workers, set()
        since, _, overdue = self._latest_progress
        if now - since > MOST_SECONDS_WAITING:
            overdue.add(threading.get_ident())
        return len(overdue) >= max(workers, 1)

    def _receive(self, number: int, address: int) -> None:
        site = self.sites[number]
        stmt = self.statements[site.statement]
        if site.kind == "print" and isinstance(stmt, Call):
            return _print(stmt, address)
        block = _read(address, "q" * len(self.kernel.blocks))
        rest, notes = address + 8 * len(block), [f"in block ({', '.join(block)})"]
        if site.kind == "range":
            buffer = walk.buffers(self.kernel.body)[site.subject]
            raise ExecutionError(
                f"{buffer.name}[{', '.join(_read(rest, 'q' * len(buffer.shape)))}] is out of range: "
                f"the {buffer.scope} buffer has shape {buffer.static_shape}",
                stmt.span,
                notes=notes,
                hint="only the bounds of global tensors are guarded; put this access under a condition",
            )
        if site.kind == "assert" and isinstance(stmt, Call):
            detail = f": {message}" if (message := stmt.attrs.get("message")) else ""
            raise ExecutionError(f"an assertion failed{detail}", stmt.span, notes=notes)
        cause = "this loop never ends: nothing in it changes its condition"
        if site.kind == "waiting":
            if not self._is_stuck(is_new_wait=_read(rest, "q") == ("1",)):
                return
            cause = f"this loop has waited {MOST_SECONDS_WAITING:g} seconds for a tensor to change"
        raise DeadlockError(
            cause,
            stmt.span,
            notes=notes,
            hint="the CPU runs threads in lockstep and starts blocks in order, so none can wait for a later "
            "one; use T.sync_threads, or a second T.Kernel",
        )


def _read(address: int, codes: str) -> tuple[str, ...]:
    numbers = struct.unpack(codes, ctypes.string_at(address, 8 * len(codes)))
    return tuple(f"{number:g}" if isinstance(number, float) else str(number) for number in numbers)


def _print(call: Call, address: int) -> None:
    tile = call.region(0).buffer if call.op == "print_tile" else None
    kinds = [*[int64] * len(tile.shape), tile.dtype] if tile else [arg.dtype for arg in call.args]
    values = _read(address, "".join("d" if t.is_float else "q" if t.is_signed else "Q" for t in kinds))
    if tile:
        prefix = f"{message} " if (message := call.attrs.get("message")) else ""
        return print(f"{prefix}{tile.name}[{', '.join(values[:-1])}] = {values[-1]}")
    pieces = zip(call.attrs["texts"], (*values, ""), strict=False)
    print("".join(text + value for text, value in pieces).removesuffix("\n"))
