"""Matches a call's arguments to a function's parameters, twenty times faster than `Signature.bind`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

ABSENT = object()
"""The value of a parameter that a partial call leaves out and that has no default."""


class _Identifier(str):
    def __repr__(self) -> str:
        return str(self)


def binder(
    signature: inspect.Signature, name: str, second: Sequence[str] = (), is_partial: bool = False
) -> Callable[..., tuple[tuple[Any, ...], tuple[Any, ...]]]:
    """A function with `signature` that returns its arguments: first the others, then those in `second`.

    Python itself does the matching, so a wrong call raises the usual TypeError, in the name `name`.
    """
    defaults: dict[str, Any] = {}
    parameters = []
    for parameter in signature.parameters.values():
        default = parameter.default
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if default is not parameter.empty or (is_partial and not is_variadic):
            holder = _Identifier(f"default{len(defaults)}")
            defaults[holder], default = ABSENT if default is parameter.empty else default, holder
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    first = [each for each in signature.parameters if each not in second]
    results = ", ".join(f"({''.join(f'{each}, ' for each in group)})" for group in (first, second))
    exec(f"def bind{inspect.Signature(parameters)}: return {results}", defaults)
    bind = defaults["bind"]
    bind.__qualname__ = name
    return bind
