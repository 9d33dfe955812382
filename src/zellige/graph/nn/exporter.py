"""Records a model's methods as the functions of a module, and calls those with its weights and state.

A function takes the method's arguments, then the state of each effect, then the weights. If there is state,
it returns the pair of its result and the next state, and `_initialize_effect` gives the first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from zellige.errors import ArgumentError
from zellige.graph import dims, nodes, types
from zellige.graph.builder import BlockBuilder
from zellige.graph.errors import GraphTypeError
from zellige.graph.module import IRModule
from zellige.graph.nn import spec as specs
from zellige.graph.nn.effects import Effect, IOEffect
from zellige.graph.nn.tensors import Parameter, Recording, Tensor, recording, tensor_type, unwrap

INITIALISE = "_initialize_effect"

Weights = Sequence[tuple[str, Parameter]]
Effects = Sequence[tuple[str, Effect]]


def _declared(name: str, spec: Any, symbols: dims.Symbols) -> types.StructInfo:
    if specs.is_int(spec):
        return types.ShapeStructInfo([symbols[name]])
    match spec:
        case specs.Tensor():
            return tensor_type(spec.shape, spec.dtype, symbols)
        case specs.Object():
            return types.OBJECT
        case tuple() | list():
            return types.TupleStructInfo([_declared(f"{name}_{n}", s, symbols) for n, s in enumerate(spec)])
    raise ArgumentError(f"the spec of {name!r} must be a spec.Tensor, int or a tuple of those, not {spec!r}")


def _argument(builder: BlockBuilder, var: nodes.Var, spec: Any) -> Any:
    """What the method gets for a parameter of its function."""
    if specs.is_int(spec):
        return var.struct_info.dims[0]
    if isinstance(spec, specs.Object):
        return spec.object_type(_expr=var, _name=var.name)
    if isinstance(spec, specs.Tensor):
        return Tensor(_expr=var)
    fields = (builder.emit(field, f"{var.name}_{position}") for position, field in enumerate(var))
    return type(spec)([_argument(builder, field, each) for field, each in zip(fields, spec, strict=True)])


def _passed(builder: BlockBuilder, each: list[nodes.Var], mode: str, name: str) -> tuple[Any, Any]:
    """The parameters that pass `each` in a mode, and the variables that then hold them."""
    if mode != "packed":
        return (each, each) if mode == "plain" else ([], [])
    packed = nodes.Var(name, types.TupleStructInfo([var.struct_info for var in each]))
    return [packed], [builder.emit(field, var.name) for field, var in zip(packed, each, strict=True)]


def _record(
    builder: BlockBuilder, name: str, spec: specs.MethodSpec, weights: Weights, effects: Effects
) -> None:
    sizes, weight_sizes = dims.Symbols(), dims.Symbols()
    pairs = zip(spec.arg_names, spec.arg_specs, strict=True)
    inputs = [nodes.Var(label, _declared(label, each, sizes)) for label, each in pairs]
    weight_vars = [
        nodes.Var(label.replace(".", "_"), tensor_type(weight.declared_shape, weight.dtype, weight_sizes))
        for label, weight in weights
    ]
    effects = () if spec.effect_mode == "none" else effects
    states = [effect.create(label) for label, effect in effects]
    count = len(inputs) + (1 if spec.effect_mode == "packed" else sum(map(len, states)))
    with builder.function(name, attrs={"num_input": count}):
        with builder.dataflow():
            flat = [var for state in states for var in state]
            state_params, held = _passed(builder, flat, spec.effect_mode, "packed_effects")
            remaining = iter(held)
            for (_, effect), state in zip(effects, states, strict=True):
                effect.set_state([next(remaining) for _ in state])
            weight_params, found = _passed(builder, weight_vars, spec.param_mode, "packed_params")
            io = next((effect for _, effect in effects if isinstance(effect, IOEffect)), None)
            by_weight = {id(weight): var for (_, weight), var in zip(weights, found, strict=False)}
            token = recording.set(Recording(builder, by_weight, io))
            try:
                given = zip(inputs, spec.arg_specs, strict=True)
                args = {var.name: _argument(builder, var, each) for var, each in given}
                if (result := unwrap(spec.method(**args))) is None:
                    raise GraphTypeError(f"{name} returns nothing", hint="return a tensor, or () for none")
            finally:
                recording.reset(token)
            following = [var for _, effect in effects for var in effect.finalize()]
            output = builder.emit_output((result, following) if following else result)
        builder.emit_func_output(output, [*inputs, *state_params, *weight_params])


def export(spec: specs.ModuleSpec, weights: Weights, effects: Effects) -> IRModule:
    builder = BlockBuilder()
    if effects:
        with builder.function(INITIALISE, []):
            with builder.dataflow():
                states = [var for name, effect in effects for var in effect.emit_init(name, builder)]
                output = builder.emit_output(builder.emit(states))
            builder.emit_func_output(output)
    for name, method in zip(spec.method_names, spec.method_specs, strict=True):
        _record(builder, name, method, weights, effects)
        for _, effect in effects:
            effect.state = None
    return builder.get()


def _as_declared(arg: Any, spec: Any) -> Any:
    if isinstance(spec, tuple | list):
        return (*map(_as_declared, arg, spec), *arg[len(spec) :])
    return (arg,) if specs.is_int(spec) else arg


class Compiled:
    """What `Module.jit` returns: `compiled["forward"](x)` takes and gives torch tensors."""

    def __init__(
        self, built: Any, spec: specs.ModuleSpec, weights: Weights, device: str, check: Callable[[], None]
    ) -> None:
        if missing := ", ".join(name for name, weight in weights if weight.data is None):
            raise ArgumentError(f"these parameters have no data: {missing}", hint="set their .data")

        self._built, self._methods = built, dict(zip(spec.method_names, spec.method_specs, strict=True))
        self._weights, self._device, self._check_model = weights, device, check
        self.effects = built[INITIALISE]() if INITIALISE in built.module else ()

    @property
    def params(self) -> tuple[Any, ...]:
        self._check_model()
        return tuple(weight._moved_to(self._device) for _, weight in self._weights)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        function, spec = self._built[name], self._methods[name]

        def call(*args: Any) -> Any:
            if len(args) != len(spec.arg_names):
                names = ", ".join(spec.arg_names)
                raise ArgumentError(f"{name} takes ({names}), and got {len(args)} arguments")
            given = [*_as_declared(args, spec.arg_specs)]
            for values, mode in ((self.effects, spec.effect_mode), (self.params, spec.param_mode)):
                given += {"plain": values, "packed": [values], "none": ()}[mode]
            result = function(*given)
            if self.effects and spec.effect_mode != "none":
                result, self.effects = result
            return result

        return call
