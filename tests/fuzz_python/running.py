"""Runs a program as a `@jit` kernel and as plain Python, before and after its settings change."""

import contextlib
import linecache
import types
import warnings

import numpy as np
from fuzz_python.programs import HEAD

import zellige
import zellige.language as T
from zellige.errors import ZelligeError

INPUTS = ([3, 1, 4, 1, 5, 9, 2, 6], [0, -2, 7, 1, -8, 2, 8, 1], [1, 0, 2, 0, 1, 3, 0, 2])
CHANGES = (
    "",
    "SCALE = 3; SETTINGS['shift'] = 4",
    "TABLE[1] = 7; Box.bias = 5",
    "option.n = 6",
    "def scaled(n): return n - 1",
)
_WRITES_OUTSIDE = ("tally(", "TABLE.append", "Box.bias +=")


class _One(list):
    """A buffer of one element, which compares as NumPy's would."""

    def __bool__(self):
        return bool(self[0])

    def __eq__(self, other):
        return self[0] == other

    def __ne__(self, other):
        return self[0] != other


PLAIN = types.SimpleNamespace(
    serial=range,
    macro=lambda function: function,
    Kernel=lambda *grid, threads: contextlib.nullcontext(),
    alloc_var=lambda dtype, first: first,
    alloc_local=lambda shape, dtype: _One([0]),
)


def _load(source, language):
    file = f"<program {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    names = {"T": language, "__name__": __name__}
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        exec(compile(source, file, "exec"), names)
    names["option"] = names["Box"](2)
    return names


def outcome(source, target="interpreter"):
    """ "right", "refused", or what went wrong."""
    # A kernel does not repeat what its trace did to the globals, so such a program starts afresh each time.
    is_repeatable = not any(mark in source.removeprefix(HEAD) for mark in _WRITES_OUTSIDE)
    for trip, change in enumerate(CHANGES if is_repeatable else CHANGES[:1] * len(INPUTS)):
        if trip == 0 or not is_repeatable:
            plain, traced = _load(source, PLAIN), _load(source, T)
            kernel = zellige.jit(traced["program"], target=target)
        for names in (plain, traced):
            exec(change, names)
        expected = list(INPUTS[trip % len(INPUTS)])
        got = np.array(expected, np.int32)
        try:
            plain["program"](expected, plain["option"])
        except ZeroDivisionError:
            continue
        try:
            with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
                kernel(got, traced["option"])
        except ZelligeError:
            return "refused"
        except Exception as error:
            return f"raised {error!r}"
        if got.tolist() != expected and max(map(abs, expected)) < 2**20:
            return f"gave {got.tolist()}, not {expected}, in call {trip}"
    return "right"
