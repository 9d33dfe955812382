"""The ATen calls that a torch function makes on fake tensors, recorded once for each kind of arguments.

A model repeats few kinds of call many times. Replaying a recording costs microseconds, where running
the function on fake tensors costs milliseconds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from zellige.graph.aten import program
from zellige.graph.aten.program import SYMBOLIC, Node, Program, Value, aten, map_leaves, map_values

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Unrecordable(Exception):
    """The function does more than call operators on its arguments."""


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Value], tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self._values = {id(tensor): value for tensor, value in zip(tensors, inputs, strict=True)}

    def value_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) in self._values:
            return self._values[id(leaf)]
        if isinstance(leaf, FakeTensor):
            raise Unrecordable
        return Value(leaf, data=leaf)

    def note(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        node = Node(op, map_leaves(args, self.value_of), map_leaves(kwargs, self.value_of)).produce(result)
        self.nodes.append(node)
        self._values.update((id(value.example), value) for value in node.results)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return op(*args, **kwargs)
        # `torch.tensor` detaches what it has just made, which changes nothing.
        is_idle = op is aten.detach_.default and self.value_of(args[0]).producer is not None
        if torch.Tag.data_dependent_output in op.tags or (torch.Tag.inplace_view in op.tags and not is_idle):
            raise Unrecordable
        if op.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE):
            with self:
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = op(*args, **kwargs)
        if isinstance(result, (*SYMBOLIC, int, float)):
            if op.namespace not in ("aten", "prim"):  # Only torch's own numbers follow from the shapes.
                raise Unrecordable
        elif not is_idle:
            noted = aten.lift_fresh_copy.default if op is aten.lift_fresh.default else op
            self.note(noted, args, kwargs, result)
        return result


def layout_of(tensor: torch.Tensor) -> Hashable:
    sizes = (*tensor.shape, *tensor.stride(), tensor.storage_offset())
    return tensor.dtype, tensor.device, *map(program.size_key, sizes)


class Recordings:
    """`kept_whole` maps functions to the operators that stand for them, in place of what they call."""

    def __init__(self, fake_mode: Any, kept_whole: dict[Any, Any] | None = None) -> None:
        self._fake_mode, self._kept_whole = fake_mode, kept_whole or {}
        self._recordings: dict[Hashable, Program] = {}
        self._layouts: dict[int, tuple[Hashable, torch.Tensor]] = {}

    @staticmethod
    def of(whole: Program) -> Recordings:
        values = (*whole.inputs, *(value for node in whole.nodes for value in node.results))
        modes = (value.example.fake_mode for value in values if isinstance(value.example, FakeTensor))
        return Recordings(next(modes, None) or FakeTensorMode())

    @property
    def guards(self) -> list[Any]:
        """What torch has assumed about the symbols. Recording a call may add to it."""
        return getattr(self._fake_mode.shape_env, "guards", [])

    def call(
        self, function: Callable[..., Any], args: Any, kwargs: Any, origin: str | None
    ) -> tuple[list[Node], Any]:
        """The nodes of `function(*args, **kwargs)` on values, and its result."""
        inputs = list(dict.fromkeys(program.values_in((args, kwargs))))
        key = function, self._key((args, kwargs), inputs)
        if key not in self._recordings:
            self._recordings[key] = self._record(function, args, kwargs, inputs)
        recording = self._recordings[key]
        renamed = dict(zip(recording.inputs, inputs, strict=True))

        def rename(tree: Any) -> Any:
            return map_values(tree, lambda value: renamed.get(value, value))

        nodes = []
        for old in recording.nodes:
            new = Node(old.op, rename(old.args), rename(old.kwargs), origin=origin)
            renamed.update((value, Value(value.example, new)) for value in old.results)
            new.result = rename(old.result)
            nodes.append(new)
        return nodes, rename(recording.outputs[0])

    def _key(self, tree: Any, inputs: list[Value]) -> Any:
        if type(tree) is Value:
            example = tree.example
            if id(example) not in self._layouts:
                self._layouts[id(example)] = layout_of(example), example
            return inputs.index(tree), self._layouts[id(example)][0]
        if isinstance(tree, tuple | list):
            return type(tree), *[self._key(item, inputs) for item in tree]
        if isinstance(tree, dict):
            return dict, self._key(list(tree.items()), inputs)
        if isinstance(tree, slice):
            return slice, self._key((tree.start, tree.stop, tree.step), inputs)
        kind: Any = type(tree)
        return kind, tree.hex() if isinstance(tree, float) else program.size_key(tree)

    def _record(self, function: Callable[..., Any], args: Any, kwargs: Any, inputs: list[Value]) -> Program:
        is_symbolic = self._fake_mode.shape_env is not None and bool(self._fake_mode.shape_env.var_to_range)
        dispatcher = enable_python_dispatcher() if is_symbolic else contextlib.nullcontext()
        with self._fake_mode, dispatcher, torch.no_grad():
            # Replayed values share their examples, and the recorder tells tensors apart by identity.
            tensors = [aten.alias.default(value.example) for value in inputs]
            args, kwargs = map_values((args, kwargs), lambda value: tensors[inputs.index(value)])
            recorder = _Recorder(inputs, tensors)
            if function in self._kept_whole:
                result = function(*args, **kwargs)
                recorder.note(self._kept_whole[function], args, kwargs, result)
            else:
                with recorder:
                    result = function(*args, **kwargs)
        return Program(inputs, recorder.nodes, [map_leaves(result, recorder.value_of)])
