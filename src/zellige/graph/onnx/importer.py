"""`from_onnx`: a model as a module."""

import functools
import inspect
import os
import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx.checker import ValidationError

from zellige import dtypes
from zellige.errors import UnsupportedError, ZelligeError
from zellige.graph import dims, types
from zellige.graph.builder import Blocks
from zellige.graph.errors import GraphError, GraphTypeError, user_span
from zellige.graph.module import IRModule
from zellige.graph.nodes import Constant, Expr, Function, If, Tuple, Var
from zellige.graph.onnx import folding
from zellige.graph.onnx.converters import CONVERTERS, dtype_name
from zellige.graph.ops import composing as c
from zellige.graph.ops.checks import assert_le
from zellige.graph.ops.rules import Mismatch, demand, shaped
from zellige.graph.rewrite.cleanup import tidy

NEWEST_OPSET = 29
"""A later one may give an operator another meaning."""
_DEFINED_LATER = ("DepthToSpace", "SpaceToDepth")
"""Their function bodies came after their meaning was fixed."""
_LISTS = ("Numbers", "Sizes")
_FAULTS = Mismatch, ZelligeError, ValidationError, ArithmeticError, LookupError, TypeError, ValueError

Values = MutableMapping[str, Any]
_parameters = functools.cache(lambda converter: inspect.signature(converter).parameters)


class Node(NamedTuple):
    """`version` is the opset in which the operator last changed. `sources` has what each variable is."""

    version: int
    inputs: Sequence[Any]
    outputs: int
    sources: Mapping[Expr, Expr]
    scope: Blocks

    def require(self, slack: Any, text: str) -> None:
        """`slack` must not be negative: now, or else at each call."""
        least, most = dims.bounds(slack)
        demand(most >= 0, f"it requires {text}")
        if least < 0:
            self.scope.bind(assert_le(0, slack, text))


def _tensor(proto: Any) -> Constant:
    try:
        demand(proto.data_location != proto.EXTERNAL, "its data is external, so pass the model's path")
        dtype_name(proto.data_type)
        return Constant(onnx.numpy_helper.to_array(proto), copy=False)
    except _FAULTS as error:
        raise GraphError(f"the ONNX tensor {proto.name!r} cannot be read: {error}") from None


def _attribute(proto: Any) -> Any:
    value = _tensor(proto.t) if proto.type == proto.TENSOR else onnx.helper.get_attribute_value(proto)
    return value.decode() if isinstance(value, bytes) else value


def _opsets(proto: Any) -> dict[str, int]:
    return {"" if each.domain == "ai.onnx" else each.domain: each.version for each in proto.opset_import}


def _body_of(schema: Any, node: Any, inputs: Sequence[Any], opset: int) -> bytes:
    """The function by which the standard defines an operator."""
    versions = schema.all_function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if version in schema.function_opset_versions:
        return schema.get_function_with_opset_version(version)

    def described(x: Expr) -> bytes:
        code = onnx.helper.np_dtype_to_tensor_dtype(dtypes.parse(c.dtype_of(x)).as_numpy())
        shape = [int(n) if isinstance(n, int) else None for n in c.shape_of(x)]
        return onnx.helper.make_tensor_type_proto(code, shape).SerializeToString()

    given = [b"" if x is None else described(x) for x in inputs]
    return schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), given)


def _listed(x: Expr, name: str, kind: str) -> list[Any]:
    array: Any = folding.known(x)
    is_usable = array is not None and (kind == "Sizes" or array.dtype != object)
    demand(is_usable, f"its input {name!r} is known only at run time")
    return [int(n) if isinstance(n, float) and n.is_integer() else n for n in array.reshape(-1).tolist()]


def _convert(converter: Any, node: Any, defaults: Mapping[str, Any], about: Node) -> Any:
    parameters = _parameters(converter)
    given = {key: _attribute(each) for key, each in defaults.items() if key in parameters}
    for each in node.attribute:
        if each.name in parameters:
            given[each.name] = _attribute(each)
        elif each.name not in defaults or _attribute(each) != _attribute(defaults[each.name]):
            raise Mismatch(f"its attribute {each.name} is not supported")
    given |= {"node": about} if "node" in parameters else {}
    if any(each.kind is each.VAR_POSITIONAL for each in parameters.values()):
        demand(all(node.input), "an input has no name")
        return converter(*about.inputs, **given)
    for (key, parameter), x in zip(parameters.items(), about.inputs, strict=False):
        if x is not None:
            given[key] = _listed(x, key, kind) if (kind := parameter.annotation) in _LISTS else x
    return converter(**given)


class _Importer(NamedTuple):
    """Nodes go into `scope`. Within a function, `given` are the attributes of its call."""

    scope: Blocks
    functions: Mapping[tuple[str, str, str], Any]
    opsets: Mapping[str, int]
    given: Mapping[str, Any]
    sources: dict[Expr, Expr]

    def nodes(self, nodes: Sequence[Any], values: Values, outputs: Sequence[str]) -> list[Any]:
        for node in nodes:
            try:
                self.node(node, values)
            except _FAULTS as error:
                name = f"{node.domain}.{node.op_type}".lstrip(".") + (node.name and f" (at {node.name!r})")
                message = f"the ONNX operator {name} cannot be imported: {getattr(error, 'message', error)}"
                hint, notes = "docs/onnx.md lists the operators and their limits", getattr(error, "notes", ())
                raise UnsupportedError(message, user_span(), hint=hint, notes=notes) from None
        return [_look_up(name, values) for name in outputs]

    def node(self, node: Any, values: Values) -> None:
        if any(each.ref_attr_name for each in node.attribute):
            node = self.with_given_attributes(node)
        found = self.results(node, [_look_up(name, values) for name in node.input], values)
        found = list(found) if isinstance(found, list | tuple) else [found]
        for position, name in ((position, name) for position, name in enumerate(node.output) if name):
            demand(position < len(found), f"its output {position} is not supported")
            demand(c.shape_of(found[position]) is not None, "its rank depends on sizes; set shape_dict")
            # What is known stays out of the graph until an operator on data reads it.
            values[name] = folding.folded(found[position]) or self.scope.leaf(found[position])
            self.sources.setdefault(values[name], found[position])

    def with_given_attributes(self, node: Any) -> Any:
        result = onnx.helper.make_node(node.op_type, node.input, node.output, node.name, domain=node.domain)
        for each in node.attribute:
            if (source := self.given.get(each.ref_attr_name) if each.ref_attr_name else each) is not None:
                result.attribute.append(source)
                result.attribute[-1].name = each.name
        return result

    def results(self, node: Any, inputs: list[Any], values: Values) -> Any:
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return self.inline(function, node, inputs, {each.name: each for each in function.attribute_proto})
        name, opset = node.op_type, self.opsets.get("", 0)
        demand(node.domain in ("", "ai.onnx"), "only the standard domain is supported")
        demand(onnx.defs.has(name, opset), f"opset {opset} has no such operator")
        schema: Any = onnx.defs.get_schema(name, opset)
        demand(schema.since_version <= NEWEST_OPSET, f"it has changed since opset {NEWEST_OPSET}")
        if name == "If":
            return self.choice(inputs[0], values, **{each.name: each.g for each in node.attribute})
        converter = CONVERTERS.get("Upsample" if (name, schema.since_version) == ("Resize", 10) else name)
        schema = onnx.defs.get_schema(name) if name in _DEFINED_LATER else schema
        demand(converter or schema.all_function_opset_versions, "it is not supported")
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {node.domain: opset}
        onnx.checker.check_node(node, context)
        defaults = {key: x.default_value for key, x in schema.attributes.items() if x.default_value.type}
        if converter is None:
            function = onnx.FunctionProto.FromString(_body_of(schema, node, inputs, opset))
            return self.inline(function, node, inputs, defaults)
        about = Node(schema.since_version, inputs, len(node.output), self.sources, self.scope)
        return _convert(converter, node, defaults, about)

    def inline(self, function: Any, node: Any, inputs: list[Any], defaults: dict[str, Any]) -> list[Expr]:
        demand(function.node, "it is not supported for these operands")
        given = {**defaults, **{each.name: each for each in node.attribute}}
        values = dict(zip(function.input, inputs + [None] * len(function.input), strict=False))
        inner = self._replace(opsets={**self.opsets, **_opsets(function)}, given=given)
        wanted = [own if name else "" for own, name in zip(function.output, node.output, strict=False)]
        return inner.nodes(function.node, values, wanted)

    def choice(self, condition: Expr, values: Values, then_branch: Any, else_branch: Any) -> Sequence[Expr]:
        def branch(importer: _Importer, graph: Any) -> list[Expr]:
            own = ChainMap({tensor.name: _tensor(tensor) for tensor in graph.initializer}, values)
            return importer.nodes(graph.node, own, [output.name for output in graph.output])

        if isinstance(condition, Constant):
            return branch(self, then_branch if condition.array.item() else else_branch)
        scopes = [self._replace(scope=Blocks(self.scope.names)) for _ in range(2)]
        sides = [branch(*each) for each in zip(scopes, (then_branch, else_branch), strict=True)]
        bodies = (each.scope.finish(Tuple(side)) for each, side in zip(scopes, sides, strict=True))
        choice, is_dataflow, results = If(self.scope.leaf(condition), *bodies), self.scope.is_dataflow, []
        self.scope.begin_block(False)
        chosen = self.scope.bind(choice)
        self.scope.begin_block(is_dataflow)
        for position, (a, b) in enumerate(zip(*sides, strict=True)):
            demand(len(c.shape_of(a)) == len(c.shape_of(b)), "its branches give tensors of different ranks")
            pairs = zip(c.shape_of(a), c.shape_of(b), strict=True)
            wanted = shaped([n if n == m else dims.Symbol("size") for n, m in pairs], c.dtype_of(a))
            results.append(self.scope.cast(chosen[position], wanted))
        return results


def _look_up(name: str, values: Values) -> Any:
    """None for an optional value that is left out."""
    if name and name not in values:
        raise GraphError(f"the ONNX model is damaged: {name!r} is used but not defined")
    return values[name] if name else None


def _load(model: Any) -> Any:
    if not isinstance(model, onnx.ModelProto | bytes | str | os.PathLike):
        raise GraphTypeError(f"expected an ONNX model, its bytes or its path, got {type(model).__name__}")
    try:
        if not isinstance(model, onnx.ModelProto):
            # onnx refuses external data that lies outside the model's folder, or behind a link.
            model = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model, "protobuf")
        names = [output.name for output in model.graph.output]
        demand(names and all(names) and model.opset_import, "it is damaged, and lacks outputs or an opset")
    except (DecodeError, *_FAULTS) as error:
        raise GraphError(f"the ONNX model cannot be read: {error}") from None
    return model


def _input_type(value: Any, shape: Any, dtype: Any, symbols: dict[str, dims.Symbol]) -> types.StructInfo:
    declared, name = value.type.tensor_type, value.name
    try:
        demand(value.type.HasField("tensor_type"), "it is not a tensor")
        demand(shape is not None or declared.HasField("shape"), "it has no rank; set shape_dict")
        dtype = dtype or dtype_name(declared.elem_type)
    except _FAULTS as error:
        raise UnsupportedError(f"the ONNX input {name!r} cannot be imported: {error}", user_span()) from None
    if shape is None:
        shape = [n.dim_value if n.HasField("dim_value") else n.dim_param for n in declared.shape.dim]
    named = (f"{name}_{axis}" if n in (None, "", "?", -1) else n for axis, n in enumerate(shape))
    extents = [symbols.setdefault(n, dims.Symbol(_name(n))) if isinstance(n, str) else n for n in named]
    return shaped(extents, dtype)


def _name(text: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", text)


def from_onnx(
    model: Any,
    shape_dict: Mapping[str, Sequence[Any]] | None = None,
    dtype_dict: str | Mapping[str, str] | None = "float32",
    opset: int | None = None,
    keep_params_in_input: bool = False,
    sanitize_input_names: bool = True,
) -> IRModule:
    """A module whose `main` takes the model's inputs, and returns its output or the tuple of several.

    `model` is a `ModelProto`, its bytes or its path. Dynamic axes become symbols. `shape_dict` and
    `dtype_dict` replace what the model declares of some inputs; one dtype serves those that declare none.
    """
    model, symbols, spelt = _load(model), dict[str, dims.Symbol](), _name if sanitize_input_names else str
    graph, shapes, params = model.graph, shape_dict or {}, {}
    given = dtype_dict if isinstance(dtype_dict, Mapping) else {}
    values: dict[str, Any] = {tensor.name: _tensor(tensor) for tensor in graph.initializer}
    inputs = {value.name: value for value in graph.input if value.name not in values}
    for name in {*shapes, *given} - {*inputs, *values}:
        raise GraphError(f"the model has no input {name!r}", hint=f"it has {', '.join(inputs)}")
    for name, value in inputs.items():
        dtype = given.get(name) if given or value.type.tensor_type.elem_type else dtype_dict
        params[name] = Var(spelt(name), _input_type(value, shapes.get(name), dtype, symbols))
    attrs: dict[str, Any] = {"global_symbol": "main", "num_input": len(params)}
    if keep_params_in_input:
        scales = {n for node in graph.node if node.op_type in ("Resize", "Upsample") for n in node.input[1:]}
        kept = [n for n, x in values.items() if x.array.ndim and "float" in c.dtype_of(x) and n not in scales]
        params |= {name: Var(spelt(name), values[name].struct_info) for name in kept}
        attrs["params"] = [values[name] for name in kept]
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    scope = Blocks(is_dataflow=True)
    importer = _Importer(scope, functions, {**_opsets(model), **({"": opset} if opset else {})}, {}, {})
    results = importer.nodes(graph.node, values | params, [output.name for output in graph.output])
    body = scope.finish(scope.bind(Tuple(results) if results[1:] else results[0], is_output=True))
    return IRModule({"main": Function(params.values(), tidy(body)[0], attrs=attrs)})
