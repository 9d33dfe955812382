"""State that outlives a call. Each exported method takes it after its arguments, and returns the next."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from zellige import dtypes
from zellige.errors import ArgumentError
from zellige.graph import arrays, nodes, ops, types
from zellige.graph.builder import BlockBuilder
from zellige.graph.errors import GraphError, GraphTypeError, user_span
from zellige.graph.nn.tensors import Tensor, current, get_default_dtype, unwrap, wrap_nested
from zellige.graph.ops.calls import EXTERNAL_FUNCTIONS


class Effect:
    """A subclass gives `emit_init`. By default its state is one object."""

    state: Any = None

    def emit_init(self, name_hint: str, builder: BlockBuilder) -> list[nodes.Var]:
        """The first state."""
        raise NotImplementedError

    def create(self, name_hint: str) -> list[nodes.Var]:
        """A method's parameters for the state."""
        return [nodes.Var(name_hint, types.OBJECT)]

    def set_state(self, state_vars: Sequence[nodes.Var]) -> None:
        (self.state,) = state_vars

    def finalize(self) -> list[nodes.Var]:
        """The state that a method returns."""
        return [self.state]

    def to(self, dtype: str | None = None) -> None:
        pass

    def _advance(self, function: str, *args: Any) -> None:
        call = ops.call_pure_packed(function, self.state, *unwrap(args), sinfo_args=types.OBJECT)
        self.state = current().builder.emit(call)


class IOEffect(Effect):
    """Keeps the calls of `debug_func` in their order."""

    def emit_init(self, name_hint: str, builder: BlockBuilder) -> list[nodes.Var]:
        return [builder.emit(ops.null_value(), name_hint)]


def debug_func(name: str, *args: Any) -> None:
    """Call the registered function `name` with the caller's file and line, and then `args`."""
    if current().io is None:
        raise GraphError("this model is not being debugged", hint="export it with debug=True")
    current().io._advance("nn.debug", nodes.ExternFunc(name), str(user_span() or ""), *args)


def print_(tensor: Tensor) -> None:
    debug_func("nn.print", tensor)


class KVCache(Effect):
    """Rows of `unit_shape` that pile up from call to call, at first in room for `init_seq_len`."""

    def __init__(self, init_seq_len: int, unit_shape: Sequence[int], dtype: str | None = None) -> None:
        self.init_seq_len, self.unit_shape = init_seq_len, [*map(int, unit_shape)]
        self.dtype = dtype or get_default_dtype()

    def emit_init(self, name_hint: str, builder: BlockBuilder) -> list[nodes.Var]:
        room = ops.zeros([self.init_seq_len, *self.unit_shape], self.dtype)
        # The name tells equal caches apart, so that no pass merges them.
        return [builder.emit(ops.call_pure_packed("nn.cache", room, name_hint, sinfo_args=types.OBJECT))]

    def to(self, dtype: str | None = None) -> None:
        self.dtype = dtype or self.dtype

    def append(self, new_element: Tensor) -> None:
        if (new_element.dtype, new_element.shape[1:]) != (self.dtype, self.unit_shape):
            problem = f"the cache holds rows of {self.dtype}{self.unit_shape}, and got {new_element}"
            raise GraphTypeError(problem)
        self._advance("nn.cache.append", new_element)

    def view(self, seq_len: Any) -> Tensor:
        """The first `seq_len` rows."""
        rows = types.TensorStructInfo([seq_len, *self.unit_shape], self.dtype)
        call = ops.call_pure_packed("nn.cache.view", self.state, seq_len, sinfo_args=rows)
        return wrap_nested(call, "rows")


class _Rows:
    """A `KVCache` at run time. It grows in place, so a caller may keep passing the same object."""

    def __init__(self, room: arrays.NDArray, name: str) -> None:
        import torch

        self._name, self._count = name, 0
        self._room = torch.empty(room.shape, dtype=dtypes.parse(room.dtype).as_torch())

    def append(self, rows: arrays.NDArray) -> _Rows:
        new, end = arrays.as_torch(rows), self._count + rows.shape[0]
        if end > len(self._room) or new.device != self._room.device:
            kept, self._room = self._room, new.new_empty((max(2 * end, len(self._room)), *new.shape[1:]))
            self._room[: self._count] = kept[: self._count]
        self._room[self._count : end], self._count = new, end
        return self

    def view(self, count: int) -> Any:
        if count > self._count:
            holding = f"the cache {self._name!r} holds {self._count} rows"
            raise ArgumentError(f"{holding}, and was asked for {count}")
        return self._room[:count]


EXTERNAL_FUNCTIONS.update({
    "nn.cache": _Rows,
    "nn.cache.append": _Rows.append,
    "nn.cache.view": _Rows.view,
    "nn.debug": lambda state, function, *args: (function(*args), state)[1],
    "nn.print": lambda place, array: print(f"{place}: {array!r}"),
})  # fmt: skip
