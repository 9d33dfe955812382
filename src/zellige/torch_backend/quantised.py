"""Linear layers that own their weights in fp8, int8 or int4, so that no call has to quantise them."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch._dynamo.comptime import comptime
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from zellige import dtypes, graph
from zellige.errors import ArgumentError, UnsupportedError
from zellige.graph import ops as R
from zellige.graph.aten import conversions
from zellige.graph.aten.conversions import Output, dtype_of, require
from zellige.graph.aten.products import linear
from zellige.graph.nodes import Expr, Function, Var
from zellige.graph.types import TensorStructInfo
from zellige.kernels import PackedWeight, pack_weight, quantized_gemm
from zellige.kernels._checks import MATRIX_FLOATS
from zellige.templates.quantized import LEAST_GROUP, PANEL
from zellige.torch_backend.fp8 import block_side, fp8_linear, quantised_weight
from zellige.torch_backend.operators import refuse_lost_gradients

_FORMATS = ("fp8", "int8", "int4")


@torch.library.custom_op("zellige::packed_linear", mutates_args=())
def packed_linear(
    x: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, n: int, k: int
) -> torch.Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    return quantized_gemm(rows, PackedWeight(words, scales, (n, k)), bias).view(*x.shape[:-1], n)


packed_linear.register_fake(lambda x, words, scales, bias, n, k: x.new_empty((*x.shape[:-1], n)))
refuse_lost_gradients(packed_linear)


def _convert(target: Output, x: Expr, words: Any, scales: Any, bias: Expr | None, n: int, k: int) -> Expr:
    require(bias is None or dtype_of(bias) == target.dtype, "its bias has another dtype")
    return linear(target, x, R.unpack_weight(words, scales, n, k, target.dtype), bias)


conversions.CONVERTERS[torch.ops.zellige.packed_linear.default] = _convert


@functools.cache
def _unpacker(words: torch.Size, scales: torch.Size, dtype: torch.dtype, k: int) -> Any:
    name = dtypes.parse(dtype)
    params = [Var("words", TensorStructInfo(words, "int32")), Var("scales", TensorStructInfo(scales, name))]
    return graph.build(Function(params, R.unpack_weight(*params, words[0] * PANEL, k, name)))


@torch.library.custom_op("zellige::unpacked", mutates_args=())
def unpacked(words: torch.Tensor, scales: torch.Tensor, k: int) -> torch.Tensor:
    return _unpacker(words.shape, scales.shape, scales.dtype, k)(words, scales)


unpacked.register_fake(lambda words, scales, k: scales.new_empty((len(words) * PANEL, k)))
conversions.CONVERTERS[torch.ops.zellige.unpacked.default] = lambda target, words, scales, k: R.unpack_weight(
    words, scales, *target.shape, target.dtype
)


def _refuse(*_: Any, **__: Any) -> Any:
    raise UnsupportedError(
        "quantised experts cannot be written in place, or share their memory",
        hint="read a .clone() of them, or assign the whole weight",
    )


def _written(op: Any, args: Any, kwargs: Any) -> Any:
    schema = op._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in schema if each.is_write]
    return args if op.overloadpacket is torch.ops.aten.set_ else written


class _ReadOnly(torch.Tensor):
    """Unpacked weights, and their views. A write could not reach the packed ones, so it shows no memory."""

    whole: torch.Tensor

    @torch.compiler.disable
    def __new__(cls, x: torch.Tensor) -> Any:
        self = cls._make_wrapper_subclass(cls, x.shape, x.stride(), dtype=x.dtype, device=x.device)
        self.whole = x
        return self

    numpy = __dlpack__ = apply_ = map_ = map2_ = _refuse
    data = property(torch.Tensor.detach, _refuse)

    def tolist(self) -> Any:
        return self.whole.tolist()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        tree_map_only(cls, _refuse, _written(op, args, kwargs := kwargs or {}))
        args, kwargs = tree_map_only(cls, lambda x: x.whole, (args, kwargs))

        def guarded(x: torch.Tensor) -> torch.Tensor:
            return cls(x) if op.is_view and x.untyped_storage() is args[0].untyped_storage() else x

        return tree_map_only(torch.Tensor, guarded, op(*args, **kwargs))


class _Exported(_ReadOnly):
    """`torch.export` records a call before it is dispatched, and must see the tensors that it made."""

    _is_view = _refuse  # It asks this of one that `forward` returns.

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        storages = [x.whole.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, cls)]

        def is_ours(tree: Any) -> bool:
            dense = (x for x in tree_leaves(tree) if getattr(x, "layout", None) == torch.strided)
            return any(x.untyped_storage() is storage for x in dense for storage in storages)

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                return _refuse() if is_ours(_written(op, args, kwargs or {})) else op(*args, **kwargs or {})

        args, kwargs = tree_map_only(cls, lambda x: x.whole, (args, kwargs or {}))
        with Watch():
            result = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda x: cls(x) if is_ours(x) else x, result)


def _keep_within_graph(context: Any) -> None:
    """Dynamo leaves to eager mode a frame that writes to the tensor `whole`, or lets it out of its graph."""
    storage = context.get_local("whole").as_fake().untyped_storage()

    def takes(user: torch.fx.Node, node: torch.fx.Node) -> bool:
        """A writer of lists, such as `_foreach_zero_`, raises no version."""
        writes = re.search(r"[^_]_(\.|$)", getattr(user.target, "__name__", ""))
        return user.op == "output" or bool(writes and node in tree_leaves(user.args[:1] or user.kwargs))

    def check(module: torch.fx.GraphModule) -> None:
        graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
        for node in (node for each in graphs for node in each.nodes):
            x: Any = node.meta.get("example_value")
            is_alias = getattr(x, "layout", None) == torch.strided and x.untyped_storage() is storage
            if is_alias and (x._version or any(takes(user, node) for user in node.users)):
                raise torch._dynamo.exc.SkipFrame("quantised experts are written, or leave the graph")

    context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.add_graph_finalizer(check)


class _PackedExperts(nn.Module):
    """A parametrisation of one matrix for each expert. Compiled products read its parts as they are."""

    def __init__(self, format: str, group_size: int, is_transposed: bool) -> None:
        super().__init__()
        self.format, self.group_size = format, group_size
        self.axes = (0, 2, 1) if is_transposed else (0, 1, 2)

    def right_inverse(self, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self.shape = tuple((weights := weights.permute(self.axes)).shape)
        group_size = math.gcd(self.group_size, self.shape[2])
        words, scales, _ = pack_weight(weights.flatten(0, 1).contiguous(), self.format, group_size)
        return words, scales.to(weights.dtype)

    def forward(self, words: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        whole = unpacked(words, scales, self.shape[2]).view(self.shape).permute(self.axes)
        comptime(_keep_within_graph)
        if torch.compiler.is_dynamo_compiling():
            return whole
        return _Exported(whole) if torch.compiler.is_compiling() else _ReadOnly(whole)


def _quantise_experts(layer: nn.Module, format: str, group_size: int) -> None:
    is_transposed = getattr(layer, "is_transposed", False) is True
    for name, weights in list(layer.named_parameters(recurse=False)):
        is_named = "expert" in f"{type(layer).__name__} {name}".lower()
        is_counted = weights.shape[:1] == (getattr(layer, "num_experts", None),)
        if weights.ndim == 3 and weights.dtype in MATRIX_FLOATS and (is_named or is_counted):
            experts, n, k = (weights.mT if is_transposed else weights).shape
            if experts > 1 and n * k and not (n % PANEL or k % LEAST_GROUP):
                setattr(layer, name, nn.Parameter(weights.detach(), requires_grad=False))
                packing = _PackedExperts(format, group_size, is_transposed)
                parametrize.register_parametrization(layer, name, packing, unsafe=True)


class QuantisedLinear(nn.Module):
    """It has no `weight`, since a write to one could not reach `values` and `scales`."""

    values: torch.Tensor
    scales: torch.Tensor

    def __init__(self, layer: nn.Linear, format: str, side: int) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.format, self.side = format, side
        for name, part in self._parts(layer.weight).items():
            self.register_buffer(name, part)
        self.register_parameter("bias", layer.bias)
        self.train(layer.training)

    def _parts(self, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.format == "fp8":
            parts = quantised_weight(weight, False, self.side)
        else:
            parts = pack_weight(weight.contiguous(), self.format, self.side)
        return {"values": parts[0], "scales": parts[1]}

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.format == "fp8":
            return fp8_linear(input, self.values, self.scales, self.bias, self.side)
        return packed_linear(input, self.values, self.scales, self.bias, self.out_features, self.in_features)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, format={self.format}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise ArgumentError("a quantised layer has no weight to set", hint="use load_state_dict")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        """`half()` and its like convert only floats, so the buffers pass through as bytes."""
        kinds = {name: getattr(self, name).dtype for name in self._buffers}
        self._buffers.update({name: getattr(self, name).view(torch.uint8) for name in kinds})
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers.update({name: getattr(self, name).view(dtype) for name, dtype in kinds.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (weight := state_dict.pop(f"{prefix}weight", None)) is not None:
            parts = self._parts(weight.to(self.values.device))
            state_dict.update({prefix + name: part for name, part in parts.items()})
        super()._load_from_state_dict(state_dict, prefix, *rest)


def quantise(
    model: nn.Module, format: str = "fp8", *, skip: Iterable[str] = (), group_size: int = 128
) -> nn.Module:
    """Replace the `nn.Linear` layers of `model` by ones that hold only quantised weights, and return it.

    `skip` names modules to leave alone, as `model.named_modules()` does. So are layers with hooks, and
    those whose input width is no multiple of 32. If `model` is itself a layer, the result is a new one.
    In "int8" and "int4", `group_size` weights share a scale, or as many as divide that and a layer's width.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if format not in _FORMATS:
        raise ArgumentError(f"expected a format among {_FORMATS}, got {format!r}")
    if type(group_size) is not int or group_size < 1 or group_size % LEAST_GROUP:
        raise ArgumentError(f"group_size: expected a multiple of {LEAST_GROUP}, got {group_size!r}")
    layers = dict(model.named_modules(remove_duplicate=False))
    skipped = [skip] if isinstance(skip, str) else list(skip)
    if unknown := [name for name in skipped if name not in layers]:
        raise ArgumentError(f"skip: the model has no layer {unknown[0]!r}")
    converted: dict[int, nn.Module] = {}
    for name in list(layers):
        layer = layers.pop(name)  # So that each weight is freed as soon as it is converted.
        is_skipped = any(f"{name}.".startswith(f"{each}.") for each in skipped)
        if is_skipped or layer._forward_hooks or layer._forward_pre_hooks:
            continue
        if isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerEncoder):
            # This turns off their fast paths, which read the linear layers' weights.
            vars(layer).update(activation_relu_or_gelu=0, use_nested_tensor=False)
        elif type(layer) is not nn.Linear:
            if format != "fp8" and not isinstance(layer, QuantisedLinear | parametrize.ParametrizationList):
                _quantise_experts(layer, format, group_size)
        elif side := block_side(layer.weight.shape, layer.weight.dtype):
            if id(layer) not in converted:
                side = side if format == "fp8" else math.gcd(group_size, layer.in_features)
                converted[id(layer)] = QuantisedLinear(layer, format, side)
            if not name:
                return converted[id(layer)]
            model.set_submodule(name, converted[id(layer)])
    return model
