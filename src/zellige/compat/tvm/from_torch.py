"""`tvm.relax.frontend.torch`."""

from collections.abc import Sequence
from typing import Any

import torch

from zellige import dtypes, graph
from zellige.errors import UnsupportedError, calling_line
from zellige.graph import nodes


def from_exported_program(
    exported_program: Any,
    *,
    keep_params_as_input: bool = False,
    unwrap_unit_return_tuple: bool = False,
    no_bind_return_tuple: bool = False,
    custom_convert_map: Any = None,
    run_ep_decomposition: bool = True,
) -> graph.IRModule:
    """`zellige.graph.from_exported_program`. Weights kept as inputs wait in `params` for `detach_params`."""
    if custom_convert_map:
        hint = "decompose those operators in torch, with run_decompositions"
        raise UnsupportedError("TVM's converters cannot run here", calling_line(), hint=hint)
    main = graph.from_exported_program(exported_program, keep_params_as_input=keep_params_as_input)["main"]
    attrs = dict(main.attrs)
    if keep_params_as_input:
        names = exported_program.graph_signature.parameters
        attrs["params"] = [nodes.Constant(exported_program.state_dict[name]) for name in names]
        attrs["num_input"] = len(main.params) - len(names)
    body, (*earlier, last) = main.body, main.body.bindings
    if unwrap_unit_return_tuple and len(last.value.fields) == 1:
        (only,) = last.value.fields
        result = nodes.Var(last.var.name, only.struct_info)
        body = nodes.SeqExpr([nodes.DataflowBlock([*earlier, nodes.VarBinding(result, only)])], result)
    return graph.IRModule({"main": nodes.Function(main.params, body, attrs=attrs)})


def from_fx(model: torch.nn.Module, input_info: Sequence[tuple[Sequence[Any], Any]], **options: Any) -> Any:
    """`input_info` has each input's shape and dtype. Unlike an export's, a lone result is not a tuple."""
    zeros = (torch.zeros([*map(int, n)], dtype=dtypes.parse(dtype).as_torch()) for n, dtype in input_info)
    exported = torch.export.export(model, tuple(zeros))
    if exported.call_spec.out_spec.is_leaf():
        options["unwrap_unit_return_tuple"] = True
    return from_exported_program(exported, **options)
