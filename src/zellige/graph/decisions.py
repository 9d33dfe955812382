"""When Python asks a graph value or a dimension for its truth, its equality or its hash.

The compiler means the node, and so does a user who inspects a graph. A user who writes one means the
value, which is known only at run time. So the answer depends on who asks, and on whether a function is open.
"""

import dis
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from zellige.graph.errors import GraphError, GraphTypeError, ScriptError, script_line

in_builder: ContextVar[Any] = ContextVar("zellige.graph.in_builder", default=None)
"""The `BlockBuilder` that has a function open."""

_RUN_THE_USERS_EXPRESSIONS = frozenset({"zellige.graph.script.evaluator", "zellige.graph.script.tir"})
_writers, _writers_lock = 0, threading.Lock()


def is_writing() -> bool:
    """Whether a script is being read, or a `BlockBuilder` has a function open."""
    return in_builder.get() is not None or script_line.get() is not None


def user_asks() -> bool:
    """Whether it is the user's code that led Python to the special method that calls this."""
    module = sys._getframe(2).f_globals.get("__name__", "")
    return not module.startswith("zellige.") or module in _RUN_THE_USERS_EXPRESSIONS


def _fills_a_dict() -> bool:
    """Whether that code only stores under a key, as in the `{var: value}` that `bind_params` takes."""
    frame = sys._getframe(2)
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("BUILD_MAP", "MAP_ADD", "STORE_SUBSCR")


def undecidable(what: object, hint: str) -> GraphError:
    kind = GraphTypeError if script_line.get() is None else ScriptError
    return kind(f"{what} is known only at run time, so Python cannot decide on it", hint=hint)


def _hash_unless_a_number(value: Any) -> int:
    if is_writing() and user_asks() and value.ty and value.ty.may_be_a_condition and not _fills_a_dict():
        raise undecidable(value, "compare it by R.equal; to keep the node in a dict or a set, use id(x)")
    return object.__hash__(value)


@contextmanager
def writing(state: ContextVar[Any], value: Any, values: Any) -> Iterator[None]:
    """Sets `in_builder` or `script_line`, and meanwhile refuses `x in {0, 1}` for the class `values`.

    At other times this hash would only slow the passes.
    """
    global _writers
    token = state.set(value)
    with _writers_lock:
        _writers += 1
        values.__hash__ = _hash_unless_a_number
    try:
        yield
    finally:
        state.reset(token)
        with _writers_lock:
            _writers -= 1
            values.__hash__ = _hash_unless_a_number if _writers else object.__hash__
