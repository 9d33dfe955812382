"""`from_exported_program`: what `torch.export` gives, as a module."""

import warnings
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from zellige.errors import UnsupportedError
from zellige.graph import arrays, builder, dims, types
from zellige.graph.aten import complexes, recording
from zellige.graph.aten.conversions import Unsupported, conformed, require
from zellige.graph.aten.guards import checks_of, guards_of, take_guards
from zellige.graph.aten.importer import Importer, Sizes
from zellige.graph.aten.program import Program, Value, aten, from_fx
from zellige.graph.errors import GraphError, GraphTypeError
from zellige.graph.module import IRModule
from zellige.graph.nodes import Constant, Expr, Function, PrimValue, Tuple, Var

_KEPT_IN_TYPES_AND_RANGES = (
    "aten::_assert_tensor_metadata", "aten::sym_constrain_range", "aten::sym_constrain_range_for_size",
)  # fmt: skip


def _functional(exported: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Torch warns about its own calls.
        # Torch drops an assertion as dead code unless it has a message.
        check = aten._assert_async
        result = exported.run_decompositions({check.default: lambda x: check.msg(x, "torch._assert_async")})
    for spec in result.graph_signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION):
            message = f"the program writes to {spec.target!r}, and a graph writes only to its arguments"
            hint = 'pass it to forward, or use torch.compile(model, backend="zellige")'
            raise GraphError(message, hint=hint)
    return result


def _bind_inputs(
    exported: torch.export.ExportedProgram, program: Program, sizes: Sizes, keeps_weights: bool
) -> tuple[dict[Value, Expr], list[Var]]:
    stored = {**exported.state_dict, **exported.constants}
    bound: dict[Value, Expr] = {}
    params, weights = list[Var](), list[Var]()
    for value, spec in zip(program.inputs, exported.graph_signature.input_specs, strict=True):
        is_given = spec.kind == InputKind.USER_INPUT
        if isinstance(value.example, torch.SymInt):
            params.append(Var(value.name, types.PrimStructInfo(value=sizes.dim(value.example))))
        elif is_given and not isinstance(value.example, torch.Tensor):
            continue
        elif is_given or (keeps_weights and spec.kind == InputKind.PARAMETER):
            bound[value] = param = Var(value.name, sizes.type_of(value.example))
            (params if is_given else weights).append(param)
        else:
            sizes.type_of(value.example)
            bound[value] = Constant(arrays.to_numpy(stored[spec.target].detach().cpu().contiguous()))
    return bound, params + weights


def from_exported_program(exported: Any, *, keep_params_as_input: bool = False) -> IRModule:
    """A module whose `main` takes the program's tensors and returns the tuple of its results.

    Dynamic dimensions become symbols, and their guards assertions. Weights become constants, or with
    `keep_params_as_input` the last parameters, in the order of `exported.graph_signature.parameters`.
    Arguments that the program writes are written in place, and returned after its own results.
    """
    if not isinstance(exported, torch.export.ExportedProgram):
        hint = "pass torch.export.export(model, example_inputs)"
        raise GraphTypeError(f"expected an ExportedProgram, got {type(exported).__name__}", hint=hint)
    guards, exported = guards_of(exported), _functional(exported)
    program = from_fx(exported.graph_module)
    program.nodes = [node for node in program.nodes if node.name not in _KEPT_IN_TYPES_AND_RANGES]
    sizes = Sizes(program)

    def fetch(value: Value) -> Expr:
        require(isinstance(value.data, torch.Tensor), "it takes something other than tensors")
        return Constant(arrays.to_numpy(value.data.cpu().contiguous()))

    complexes.split_complex(program, recordings := recording.Recordings.of(program))
    scope = builder.Blocks(is_dataflow=True)
    what, span = "the program's inputs", None
    try:
        bound, params = _bind_inputs(exported, program, sizes, keep_params_as_input)
        for assertion in take_guards(exported, guards, program, sizes):
            scope.bind(assertion, "guard")
        importer = Importer(sizes, recordings, program.remove_dead_nodes(), fetch)
        importer.expressions.update(bound)
        for node in program.nodes:
            what, span = node.name, node.span
            for check in checks_of(node, importer):
                scope.bind(check, "guard")
            if node.op is aten._assert_async.msg:
                continue
            gives_values = any(value.example is not None for value in node.results)
            require(gives_values or not node.has_effects, "it has effects")
            known = len(recordings.guards)
            importer.add(node)
            for guard in recordings.guards[known:]:
                raise Unsupported(f"its lowering is right only where {guard.expr}")
        what, span = "the program's results", None
        results, written = list[Expr](), dict[int, Expr]()
        for each, spec in zip(program.outputs, exported.graph_signature.output_specs, strict=True):
            if spec.kind == OutputKind.USER_INPUT_MUTATION:
                at = [param.name for param in params].index(spec.target)
                written[at] = conformed(importer.expression(each), params[at].struct_info)
            elif type(each) is Value:
                results.append(importer.expression(each))
            elif each is not None:
                results.append(PrimValue(dims.public(sizes.dim(each))))
    except Unsupported as obstacle:
        hint = 'torch.compile(model, backend="zellige") leaves such operators to torch'
        raise UnsupportedError(f"{what} cannot be imported: {obstacle}", span, hint=hint) from None
    body = scope.finish(scope.bind(Tuple([*results, *written.values()]), is_output=True))
    writes = {"inplace_indices": [*[-1] * len(results), *written]} if written else {}
    return IRModule({"main": Function(params, body, attrs={"global_symbol": "main", **writes})})
