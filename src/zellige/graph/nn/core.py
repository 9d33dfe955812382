"""`Module`, its containers, and the walks over a model's parts."""

from __future__ import annotations

from collections import UserDict, UserList
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

from zellige.errors import ArgumentError
from zellige.graph.errors import GraphError
from zellige.graph.module import IRModule
from zellige.graph.nn import exporter
from zellige.graph.nn.effects import Effect, IOEffect
from zellige.graph.nn.spec import ModuleSpec
from zellige.graph.nn.tensors import Parameter, Tensor, get_default_dtype, set_default_dtype, wrap_nested
from zellige.graph.pipelines import get_pipeline

__all__ = ["Tensor", "get_default_dtype", "set_default_dtype", "wrap_nested"]


def _parts(module: Module) -> Any:
    """The list or dict in which a module keeps its parts."""
    return module.data if isinstance(module, UserList | UserDict) else vars(module)


def _children(module: Module) -> list[tuple[Any, Any]]:
    parts = _parts(module)
    pairs = enumerate(parts) if isinstance(parts, list) else parts.items()
    return [(key, part) for key, part in pairs if isinstance(part, Module | Parameter | Effect)]


def _find(module: Module, kind: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, part in _children(module):
        if isinstance(part, kind):
            yield f"{prefix}{key}", part
        elif isinstance(part, Module):
            yield from _find(part, kind, f"{prefix}{key}.")


def _outline(part: Any) -> Any:
    """The layers, their numbers, and which parameters they hold. No snapshot looks into our own layers."""
    if not isinstance(part, Module):
        return id(part)
    own = (pair for pair in vars(part).items() if pair[1] is not _parts(part))
    settings = {key: repr(x) for key, x in own if isinstance(x, Number | str | tuple | list)}
    return type(part), settings, {key: _outline(child) for key, child in _children(part)}


def _forwards(module: Module) -> Iterator[Any]:
    yield getattr(getattr(module, "forward", None), "__func__", None)
    yield module
    for _, part in _children(module):
        yield from _forwards(part) if isinstance(part, Module) else ()


class Module:
    """A model, or a layer of one. Its attributes hold its parameters, effects and other modules."""

    forward: Any

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self.forward(*args, **named)

    def named_parameters(self, prefix: str = "") -> Iterator[tuple[str, Parameter]]:
        return _find(self, Parameter, prefix)

    def parameters(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def state_dict(self, *, prefix: str = "") -> dict[str, Parameter]:
        return dict(self.named_parameters(prefix))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> tuple[Any, Any]:
        """Take the data of parameters or arrays, by name. Returns the missing and the unexpected names."""
        own = self.state_dict()
        missing, unexpected = [n for n in own if n not in state_dict], [n for n in state_dict if n not in own]
        if strict and (missing or unexpected):
            raise KeyError(f"missing: {missing}; unexpected: {unexpected}")
        for name in own.keys() & state_dict.keys():
            given = state_dict[name]
            own[name].data = given.data if isinstance(given, Parameter) else given
        return missing, unexpected

    def to(self, dtype: str | None = None) -> None:
        for _, part in _children(self):
            part.to(dtype)
        if dtype is not None and isinstance(getattr(self, "dtype", None), str):
            self.dtype = dtype

    def export_tvm(self, spec: Any, debug: bool = False, allow_extern: bool = False) -> tuple[Any, ...]:
        """The module of the methods that `spec` names, and the named weights in the order they are passed."""
        weights = [*self.named_parameters()]
        effects = [*([("_io", IOEffect())] if debug else []), *_find(self, Effect)]
        module: IRModule = exporter.export(ModuleSpec.from_raw(spec, self), weights, effects)
        return (module, weights, []) if allow_extern else (module, weights)

    def jit(
        self, spec: Any, device: Any = "cpu", pipeline: Any = "default", out_format: str = "torch",
        debug: bool = False,
    ) -> exporter.Compiled:  # fmt: skip
        """Export and build. The result calls each method with the parameters' data and the latest state."""
        from zellige.graph.lowering.executable import build
        from zellige.language.snapshots import Snapshot

        if out_format != "torch":
            raise ArgumentError(f"out_format: expected 'torch', got {out_format!r}")
        module, weights = self.export_tvm(spec := ModuleSpec.from_raw(spec, self), debug)
        passes = pipeline if callable(pipeline) else get_pipeline(pipeline or "default")
        roots = (
            *(getattr(each.method, "__func__", each.method) for each in spec.method_specs),
            *_forwards(self),
        )
        exported, state = _outline(self), Snapshot(("the model", root) for root in roots)

        def check() -> None:
            if _outline(self) != exported or state.changed():
                problem = "the model, or Python state that it reads, has changed since it was built"
                raise GraphError(problem, hint="call jit again; to change only weights, use load_state_dict")

        return exporter.Compiled(build(passes(module)), spec, weights, str(device), check)


class ModuleList(Module, UserList[Any]):
    """Calling it calls each module in turn."""

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class ModuleDict(Module, UserDict[str, Any]):
    pass


ParameterList, ParameterDict = ModuleList, ModuleDict


class Mutator:
    """Replaces the parts of a model in place, each by what its `visit_` method returns."""

    def visit(self, name: str, node: Any) -> Any:
        for key, part in _children(node) if isinstance(node, Module) else ():
            kinds = (cls.__name__.lower() for cls in _VISITED if isinstance(part, cls))
            kind = next(kinds, "param")
            _parts(node)[key] = getattr(self, f"visit_{kind}")(f"{name}.{key}" if name else str(key), part)
        return node

    def visit_module(self, name: str, node: Any) -> Any:
        return self.visit(name, node)

    visit_modulelist = visit_moduledict = visit_effect = visit_param = visit_module


_VISITED = ModuleList, ModuleDict, Module, Effect
