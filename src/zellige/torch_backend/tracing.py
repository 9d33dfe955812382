"""Where torch traces a function otherwise than it runs it, and what is done about that in Dynamo's graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from zellige.errors import DTypeError
from zellige.graph.aten.program import UNDECLARED_WRITERS, dense_order
from zellige.graph.lowering.arguments import Writable
from zellige.torch_backend import attention, flex, untraced  # noqa: F401
from zellige.torch_backend.unused import differentiated_results

_MISTRACED = frozenset({"multilabel_margin_loss", "istft"})
"""The tracers put other code in their place, which gives other values or lacks their checks."""
_NORMS = {"batch_norm", "native_batch_norm", "cudnn_batch_norm", "instance_norm"}
_HIDDEN_WRITERS = UNDECLARED_WRITERS - _NORMS
"""AOTAutograd does not know that these write."""
_UPDATES = (
    *("add_", "sub_", "mul_", "div_", "pow_", "floor_divide_", "remainder_", "fmod_", "clamp_"),
    *(operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow, operator.imod),
    operator.ifloordiv,
)
_SPLITS = frozenset({"chunk", "split", "split_with_sizes", "unbind"})


def _one_hot(function: Callable[..., Any], tensor: torch.Tensor, num_classes: Any = -1) -> Any:
    """Traced, it does not check its classes."""
    if num_classes != -1 and tensor.dtype == torch.int64:
        classes = torch.arange(num_classes, device=tensor.device)
        tensor = classes.index_select(0, tensor.flatten()).view(tensor.shape)
    else:
        torch._assert_async((tensor >= 0).all(), "Class values must be non-negative.")
    return function(tensor, num_classes)


def _quantile(function: Callable[..., Any], input: torch.Tensor, q: Any, *args: Any, **kwargs: Any) -> Any:
    """Traced, it does not check a tensor of quantiles."""
    if isinstance(q, torch.Tensor):
        torch._assert_async(((q >= 0) & (q <= 1)).all(), "quantile() q values must be in the range [0, 1]")
    return function(input, q, *args, **kwargs)


def _dropout(
    function: Callable[..., Any], input: torch.Tensor, p: Any = 0.5, *args: Any, **kwargs: Any
) -> Any:
    """Traced, it returns a copy where it has nothing to drop, and a write to that would miss the input."""
    is_training = args[0] if args else kwargs.get("training", kwargs.get("train", True))
    if is_training and type(p) in (int, float) and p == 1:  # Eager mode draws nothing for this.
        return input.mul_(0) if any(args[1:]) or kwargs.get("inplace") else input * 0
    result = function(input, p, *args, **kwargs)
    return result if is_training and (isinstance(p, torch.SymFloat) or p != 0) else input


def _on_floats(function: Callable[..., Any], input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Traced, it takes integers too."""
    if not input.is_floating_point():
        raise DTypeError(f"{function.__name__} takes floats, got {input.dtype}", hint="convert with .float()")
    return function(input, *args, **kwargs)


def _multi_margin_loss(function: Callable[..., Any], input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Traced, it also takes the narrow floats for which the CPU has no kernel."""
    if input.is_cpu and input.dtype in (torch.float16, torch.bfloat16):
        raise DTypeError(f"multi_margin_loss takes no {input.dtype} on the CPU", hint="convert with .float()")
    return _on_floats(function, input, *args, **kwargs)


def _loss(function: Callable[..., Any], input: torch.Tensor, target: Any, *args: Any, **kwargs: Any) -> Any:
    """Traced, it takes the wider dtype of the two, and not that of one."""
    like = target if function.__name__.endswith("logits") else input
    result = function(input, target, *args, **kwargs)
    return result.to(like.dtype) if like.is_floating_point() else result


def _batch_norm(function: Callable[..., Any], input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Traced, its result has the input's order in memory, which the CPU's keeps only for channels last."""
    layout = suggest_memory_format(input)
    return function(input.contiguous(memory_format=layout) if input.is_cpu else input, *args, **kwargs)


def _in_turn(function: Callable[..., Any], written: Any, *args: Any, **kwargs: Any) -> Any:
    """Traced, a `_foreach` operator reads all items before it writes any, also where they share memory."""
    given: Any = written, *args, *kwargs.values()
    turns = {_storage_of(x): n for n, x in enumerate(written)}
    lists = (x if isinstance(x, list | tuple) else [x] * len(written) for x in given)
    if all(turns.get(_storage_of(x), n) == n for each in lists for n, x in enumerate(each)):
        return function(written, *args, **kwargs)
    for n in range(len(written)):
        own = [x[n : n + 1] if isinstance(x, list | tuple) or getattr(x, "ndim", False) else x for x in given]
        function(*own[: 1 + len(args)], **dict(zip(kwargs, own[1 + len(args) :], strict=True)))
    return written


_MENDS: dict[str, Callable[..., Any]] = {
    **{name: _in_turn for name in dir(torch) if name.startswith("_foreach_") and name.endswith("_")},
    "fma": lambda _, a, b, c: a * b + c,  # Dynamo writes `addcmul_` with this operator of Inductor's.
    "one_hot": _one_hot,
    "quantile": _quantile,
    "nanquantile": _quantile,
    "dropout": _dropout,
    **dict.fromkeys(("huber_loss", "soft_margin_loss", "binary_cross_entropy_with_logits"), _loss),
    **dict.fromkeys(("batch_norm", "native_batch_norm"), _batch_norm),
    "multi_margin_loss": _multi_margin_loss,
    **dict.fromkeys(("hardshrink", "softshrink"), _on_floats),
}


def _name_of(node: Node) -> str:
    """The name of the torch function, method or ATen operator that a node calls, if any."""
    if node.op == "call_method":
        return str(node.target)
    is_torchs = node.op == "call_function" and str(getattr(node.target, "__module__", "")).startswith("torch")
    if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        is_torchs = str(node.target).startswith(("aten.", "prims."))
    return getattr(node.target, "__name__", "").partition(".")[0] if is_torchs else ""


def _graphs_in(module: GraphModule) -> list[GraphModule]:
    """It, and the bodies of its branches and checkpoints."""
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def names_called(module: GraphModule) -> set[str]:
    return {name for each in _graphs_in(module) for node in each.graph.nodes if (name := _name_of(node))}


def _storage_of(example: Any) -> int | None:
    return example.untyped_storage()._cdata if getattr(example, "layout", None) == torch.strided else None


def returned_inputs(module: GraphModule) -> list[torch.Tensor]:
    """The examples of the inputs that are returned, whole or as views."""

    def by_storage(nodes: Iterable[Node]) -> dict[int, torch.Tensor]:
        examples: Iterable[Any] = (node.meta.get("example_value") for node in nodes)
        return {storage: x for x in examples if (storage := _storage_of(x))}

    inputs = (node for node in module.graph.nodes if node.op == "placeholder" or _name_of(node) == "dropout")
    results = by_storage(module.graph.output_node().all_input_nodes)
    return [x for storage, x in by_storage(inputs).items() if storage in results]


def _examples_of(node: Node) -> Any:
    return torch.fx.map_arg(node.args, lambda each: each.meta.get("example_value"))


def _writes_through_a_misfit_mask(node: Node) -> bool:
    """Fake tensors let that pass, and the write may never run. Comparing the sizes also guards them."""
    is_store = node.target is operator.setitem or _name_of(node) in ("index_put", "index_put_")
    target, index, *_ = (*_examples_of(node), None, None) if is_store else (None, None)
    items: Any = index if isinstance(index, tuple | list) else [index]
    masks = [x for x in items if getattr(x, "dtype", None) in (torch.bool, torch.uint8)]
    if not masks or not isinstance(target, torch.Tensor):
        return False
    wanted: list[Any] = []
    for item in items:
        if any(item is mask for mask in masks):
            wanted += item.shape
        elif item is not None and not isinstance(item, bool):
            wanted.append(item if item is ... else None)
    if gaps := [axis for axis, size in enumerate(wanted) if size is ...]:
        wanted[gaps[0] : gaps[0] + 1] = [None] * (target.dim() - len(wanted) + 1)
    return any(a is not None and guard_or_false(a != b) for a, b in zip(wanted, target.shape, strict=False))


def why_not_traced(module: GraphModule, names: set[str]) -> str | None:
    """What any trace would get wrong in a graph that calls `names`."""
    if mistraced := _MISTRACED & names:
        return f"torch traces {min(mistraced)} inexactly"
    if any(_writes_through_a_misfit_mask(node) for each in _graphs_in(module) for node in each.graph.nodes):
        return "a mask does not fit its tensor"
    return None


def _narrows_in_place(node: Node) -> bool:
    """Eager mode rejects `integers *= 0.5`, and AOTAutograd truncates the product."""
    if node.target not in _UPDATES or not node.args:
        return False
    target, *others = _examples_of(node)
    return isinstance(target, torch.Tensor) and any(
        not torch.can_cast(torch.result_type(target, other), target.dtype)
        for other in others
        if isinstance(other, torch.Tensor | int | float)
    )


def _is_viewed_through_a_function(x: Any) -> bool:
    """Whether an `autograd.Function` that returns its input lies between a view and its base."""
    try:
        step = x.grad_fn if x._base is not None and x._base.requires_grad else None
    except RuntimeError:  # A write to its base has left it no derivative.
        return False
    while step is not None and step is not x._base.grad_fn:
        if isinstance(step, torch.autograd.function.BackwardCFunction):
            return True
        step = step.next_functions[0][0] if step.next_functions else None
    return False


def _returns_a_view_with_its_own_derivative(module: GraphModule, returned: list[torch.Tensor]) -> bool:
    """AOTAutograd makes a result that shares memory anew from its base, without what lay between them."""
    nodes = (node for each in _graphs_in(module) for node in each.graph.nodes)
    hooked = {_storage_of(_examples_of(node)[0]) for node in nodes if _name_of(node) == "register_hook"}
    results = [node.meta["example_value"] for node in differentiated_results(module)]
    storages = [_storage_of(x) for x in (*results, *returned)]
    shared = (x for x in results if storages.count(_storage_of(x)) > 1)
    return any(_storage_of(x) in hooked or _is_viewed_through_a_function(x) for x in shared)


def _is_written(example: torch.Tensor) -> bool:
    return example._version > 0


def sees_missing_gradients(names: set[str]) -> bool:
    """Whether an `autograd.Function` may have asked for None as a gradient. Dynamo traces it with tensors."""
    traced = getattr(torch._guards.TracingContext.try_get(), "traced_code", ())
    return "autograd_function_apply" in names and any("materialize_grads" in code.co_names for code in traced)


def _refuse_repeats(apply: Callable[..., Any], variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    """An older Dynamo keeps only the last gradient of a tensor that an `autograd.Function` gets twice."""
    examples = [x.as_proxy().node.meta["example_value"] for x in args if x.is_tensor()]
    if len({*map(id, examples)}) < len(examples):
        cause = "an autograd.Function gets one tensor twice"
        torch._dynamo.exc.unimplemented(gb_type=cause, context="", explanation=cause, hints=["pass a view"])
    return apply(variable, tracer, args, kwargs)


def writes_apart(module: GraphModule) -> Callable[[Sequence[Any]], bool]:
    """A test that no written argument overlaps another. AOTAutograd looks only at those of the first call."""
    inputs: Any = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    sizes = [n for n, x in enumerate(inputs) if isinstance(x, torch.SymInt)]
    plain = (n for n, x in enumerate(inputs) if type(x) is FakeTensor and x.layout == torch.strided)
    tensors = [n for n in plain if not torch._C._functorch.is_functorch_wrapped_tensor(inputs[n])]
    if not (written := {place for place, n in enumerate(tensors) if _is_written(inputs[n])}):
        return lambda _: True
    writable = Writable(written)
    return lambda args: writable([args[n] for n in tensors], str([args[n] for n in sizes]))


def why_not_autograd(module: GraphModule, names: set[str], returned: list[torch.Tensor]) -> str | None:
    """What AOTAutograd would get wrong in a graph that calls `names`, and returns these inputs."""
    if writers := _HIDDEN_WRITERS & names:
        return f"{min(writers)} writes in place"
    if any(map(_narrows_in_place, module.graph.nodes)):
        return "it writes a result in place that its tensor's dtype cannot hold"
    detached = (node for node in module.graph.nodes if _name_of(node) in ("detach", "_get_data_attr"))
    if any(getattr(node.meta.get("example_value"), "grad_fn", None) for node in detached):
        return "it writes what needs gradients into a detached tensor"  # They would reach its source too.
    hidden = (node.meta["example_value"] for node in module.graph.nodes if _name_of(node) == "_get_data_attr")
    unseen = {_storage_of(x) for x in hidden if _is_written(x)}  # `.data` has a version of its own.

    def is_written(x: Any) -> bool:
        return _is_written(x) or _storage_of(x) in unseen

    if differentiated_results(module) and unseen:
        return "it writes through .data"  # Eager mode's backward pass would read the new values.
    if _SPLITS & names and any(x.requires_grad and is_written(x) for x in returned):
        return "it returns a part of an input that it wrote"  # It would come back as a copy.
    if _returns_a_view_with_its_own_derivative(module, returned):
        return "it returns a view whose gradient a hook or an autograd.Function changes"
    inputs: Any = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    if len(differentiated_results(module)) > 1:  # In these two cases an unused one would get zeros.
        if any(is_traceable_wrapper_subclass(node.meta.get("example_value")) for node in module.graph.nodes):
            return "it differentiates several results through a tensor subclass"
        if torch._dynamo.config.compiled_autograd:
            return "it differentiates several results under compiled autograd"
    orders: Any = [dense_order(x) for x in inputs if _storage_of(x) and is_written(x)]
    if None in orders:
        return "it writes an input that has gaps"  # Later calls would take it for contiguous.
    if any(map(is_written, returned)) and any(axes != sorted(axes) for axes in orders):
        return "it returns an input that it wrote, and one is not contiguous"  # It would view them as such.
    storages = [_storage_of(x) for x in inputs]
    if any(is_written(x) and storages.count(_storage_of(x)) > 1 for x in returned):
        return "it returns one of several inputs that share written memory"  # It would view the wrong one.
    return None


@functools.cache
def _mended(mend: Callable[..., Any], function: Any) -> Callable[..., Any]:
    def mended(*args: Any, **kwargs: Any) -> Any:
        return mend(function, *args, **kwargs)

    return mended


def _mend_calls(module: GraphModule, mend_of: Callable[[Node], Callable[..., Any] | None]) -> None:
    for each in _graphs_in(module):
        mends = {node: found for node in each.graph.nodes if (found := mend_of(node))}
        for node, found in mends.items():
            function = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
            node.op, node.target = "call_function", _mended(found, function)
        if mends:
            each.recompile()


def _count_writes(node: Node) -> None:
    """Fake tensors miss those of list operators, to running statistics, and through an idle dropout."""
    if _MENDS.get(name := _name_of(node)) is _in_turn:
        torch.autograd.graph.increment_version(_examples_of(node)[0])
    elif name == "dropout" and _is_written(node.meta["example_value"]):
        torch.autograd.graph.increment_version(_examples_of(node)[:1])
    elif name in _NORMS:
        operands: Any = (x.meta.get("example_value") for x in node.all_input_nodes)
        vectors = (x for x in operands if getattr(x, "ndim", 0) == 1)
        torch.autograd.graph.increment_version([x for x in vectors if not x.requires_grad])


def mend(module: GraphModule) -> None:
    for each in _graphs_in(module):
        for node in reversed(each.graph.nodes):
            _count_writes(node)
        if attention.keep_whole(each.graph):
            each.recompile()
    _mend_calls(module, lambda node: _MENDS.get(_name_of(node)))


def mend_higher_operators(module: GraphModule) -> None:
    _mend_calls(module, lambda node: untraced.MENDS.get(node.target))


def _through_a_copy(function: Callable[..., Any], *args: Any, out: torch.Tensor, **kwargs: Any) -> Any:
    return out.copy_(function(*args, out=torch.empty_like(out), **kwargs))


def keep_strides(module: GraphModule) -> None:
    """AOTAutograd gives the tensor that is passed as `out=` the strides of the operands."""
    _mend_calls(
        module, lambda x: _through_a_copy if _name_of(x) and type(x.kwargs.get("out")) is Node else None
    )


if torch.__version__ < "2.13":  # It compares as a version.
    _apply = _mended(_refuse_repeats, AutogradFunctionApplyVariable.call_function)
    AutogradFunctionApplyVariable.call_function = _apply  # type: ignore[method-assign]
