"""What a running kernel tells Python: prints, failed checks, and that a loop is still waiting.

Generated code calls a function with the number of a `Site` and the address of some values, eight bytes
each. The function returns whether the launch has failed.
"""

from __future__ import annotations

import ctypes
import struct
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from zellige.dtypes import DType
from zellige.errors import DeadlockError, ExecutionError
from zellige.ir import Call, Kernel, Stmt, walk
from zellige.runtime.backend import Launch

MOST_SECONDS_WAITING = 10.0
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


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
        self._waiting_since: dict[tuple[str, ...], float] = {}
        self._callback = _CALLBACK(self._receive)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0

    def _receive(self, number: int, address: int) -> bool:
        try:
            site = self.sites[number]
            if site.kind == "print":
                _print(self.statements[site.statement], address)
            else:
                self._check(site, self.statements[site.statement], address)
        except BaseException as error:  # ctypes would swallow it.
            self.errors.append(error)
        return bool(self.errors)

    def _check(self, site: Site, stmt: Stmt, address: int) -> None:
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
        if site.kind == "assert":
            assert isinstance(stmt, Call)
            detail = f": {message}" if (message := stmt.attrs.get("message")) else ""
            raise ExecutionError(f"an assertion failed{detail}", stmt.span, notes=notes)
        cause = "this loop never ends: nothing in it changes its condition"
        if site.kind == "waiting":
            if _read(rest, "q") == ["1"]:
                self._waiting_since[block] = time.monotonic()
            if (
                time.monotonic() - self._waiting_since.setdefault(block, time.monotonic())
                < MOST_SECONDS_WAITING
            ):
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


def _code(dtype: DType) -> str:
    return "d" if dtype.is_float else "q" if dtype.is_signed else "Q"


def _print(call: Stmt, address: int) -> None:
    assert isinstance(call, Call)
    if call.op == "print_tile":
        tile, message = call.region(0).buffer, call.attrs.get("message")
        *indices, value = _read(address, "q" * len(tile.shape) + _code(tile.dtype))
        print(f"{f'{message} ' if message else ''}{tile.name}[{', '.join(indices)}] = {value}")
        return
    values = _read(address, "".join(_code(arg.dtype) for arg in call.args))
    pieces = zip(call.attrs["texts"], (*values, ""), strict=False)
    print("".join(text + value for text, value in pieces).removesuffix("\n"))
