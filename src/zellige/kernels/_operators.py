"""Each library function as a `torch.library` operator, `torch.ops.zellige.<name>`.

All have one schema, `(reads, writes, integers, call) -> ()`. `call` is JSON: the arguments, with
tensors and symbolic integers replaced by positions in the lists. The function's new tensors are
allocated in the traced graph and end the list `writes`, so an operator returns nothing, and its
fake form has nothing to do.
"""

import functools
import inspect
import json
from typing import Any

import torch

from zellige.errors import ArgumentError
from zellige.kernels._checks import reject
from zellige.kernels._dispatch import LAYERS, OPERATORS, Rehearsal, as_library_error, rehearsal
from zellige.runtime.autograd import run_unseen

# Integers that a program takes at run time. A compiled graph specialises on all others.
_RUN_TIME_INTEGERS = frozenset({"seqlen_offset", "ep_rank", "seed", "offset"})
_SCHEMA = "(Tensor[] reads, Tensor(a!)[] writes, SymInt[] integers, str call) -> ()"

_library = torch.library.Library("zellige", "FRAGMENT")


def _run(name: str, encoded: dict[str, Any], lists: dict[str, list[Any]], run: Rehearsal) -> Any:
    token = rehearsal.set(run)
    try:
        return OPERATORS[name].function(**{key: _decode(value, lists) for key, value in encoded.items()})
    except ArgumentError as error:
        raise as_library_error(name, error) from None
    finally:
        rehearsal.reset(token)


def _encode(value: Any, name: str, tensor_list: str, lists: dict[str, list[Any]]) -> Any:
    if isinstance(value, tuple | list):
        return [_encode(item, name, tensor_list, lists) for item in value]
    if isinstance(value, torch.SymInt) and name not in _RUN_TIME_INTEGERS:
        return int(value)
    if isinstance(value, torch.SymFloat):
        return float(value)
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    if isinstance(value, torch.Tensor | torch.SymInt):
        kind = tensor_list if isinstance(value, torch.Tensor) else "integers"
        lists[kind].append(value)
        return {kind: len(lists[kind]) - 1}
    if not isinstance(value, str | int | float | None):
        reject(name, "tensors, numbers, strings or dtypes in a traced call", value)
    return value


def _decode(value: Any, lists: dict[str, list[Any]]) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, lists) for item in value)
    if not isinstance(value, dict):
        return value
    ((kind, key),) = value.items()
    return getattr(torch, key) if kind == "dtype" else lists[kind][key]


_parse = functools.lru_cache(maxsize=1024)(json.loads)


def _launch(name: str, reads: list[Any], writes: list[Any], integers: list[int], call: str) -> None:
    encoded, given_writes = _parse(call)
    lists = {"reads": reads, "writes": writes, "integers": integers}
    _run(name, encoded, lists, Rehearsal(True, writes[given_writes:]))


@torch.compiler.allow_in_graph
def call(name: str, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Call the library function `name` through its operator."""
    function, written, only_if = OPERATORS[name]
    arguments = inspect.signature(function).bind(*args, **named).arguments
    kinds = dict.fromkeys(written if not only_if or arguments.get(only_if) else (), "writes")
    lists: dict[str, list[Any]] = {"reads": [], "writes": [], "integers": []}
    encoded = {key: _encode(value, key, kinds.get(key, "reads"), lists) for key, value in arguments.items()}

    def launch() -> Any:
        fresh: list[torch.Tensor] = []
        result = _run(name, encoded, lists, Rehearsal(False, fresh))
        text = json.dumps([encoded, len(lists["writes"])])
        getattr(torch.ops.zellige, name)(lists["reads"], lists["writes"] + fresh, lists["integers"], text)
        return result

    return run_unseen(name, launch, lists["reads"], lists["writes"])


@torch.compiler.allow_in_graph
def apply(name: str, *args: Any) -> Any:
    return LAYERS[name].apply(*args)


for _name in OPERATORS:
    _library.define(f"{_name}{_SCHEMA}", tags=(torch.Tag.needs_exact_strides,))
    _library.impl(_name, functools.partial(_launch, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"zellige::{_name}", lambda *arguments: None, lib=_library)
