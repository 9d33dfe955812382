"""Divides a step of training into a forward and a backward graph, and so decides what is saved between them.

Torch's min-cut partitioner saves the fewest bytes from which cheap operators can compute the rest again.
It is kept from two things that would set it apart from eager mode: dropping or moving a random draw,
which would change the others, and saving a tensor that the caller is free to write.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Container
from typing import Any
from unittest import mock

import torch
from torch._prims import rng_prims
from torch.fx import GraphModule, Node, map_arg
from torch.utils.checkpoint import CheckpointPolicy

from zellige.graph.aten.program import SYMBOLIC, aten, usual_bytes

_SPLITS = aten.split.Tensor, aten.split_with_sizes.default
LARGE_BYTES = 2**26
"""From here on, a tensor's memory counts for more than a rare write to it."""


def keeping_draws(keeps: bool) -> Any:
    """A context. Under Dynamo, FX asks this setting of Inductor's whether a draw is an effect."""
    from torch._inductor import config

    return config.patch(fallback_random=keeps)


def _is_draw(node: Node) -> bool:
    is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return is_seeded and "_backward" not in str(node.target)  # Those repeat a draw from its seed.


def _has_unused_draws(module: GraphModule) -> bool:
    used = {module.graph.output_node()}
    for node in reversed(module.graph.nodes):
        if node not in used:
            if _is_draw(node):
                return True
        elif not isinstance(node.meta.get("val"), torch.SymInt):  # A size is known without the draw.
            used.update(node.all_input_nodes)
    return False


def _memory(node: Any) -> int | None:
    example: Any = node.meta.get("val") if isinstance(node, Node) else None
    return example.untyped_storage()._cdata if getattr(example, "layout", None) == torch.strided else None


def _respell_views(joint: GraphModule) -> None:
    """The partitioner sees through only some views. Autograd detaches each result that it saves."""
    for node in joint.graph.nodes:
        if node.target is aten.detach.default and joint.graph.output_node() not in node.users:
            node.target = aten.alias.default
        elif node.target is aten.transpose.int and (axes := list(range(node.meta["val"].dim()))):
            x, first, second = node.args
            axes[first], axes[second] = axes[second], axes[first]
            node.target, node.args = aten.permute.default, (x, axes)
        elif node.target is operator.getitem and (split := node.args[0]).target in _SPLITS:
            x, axis = split.args[0], split.args[2] if len(split.args) > 2 else split.kwargs.get("dim", 0)
            sizes = [part.shape[axis] for part in split.meta["val"][: node.args[1] + 1]]
            if all(type(size) is int for size in sizes):
                node.target, node.args = aten.slice.Tensor, (x, axis, sum(sizes[:-1]), sum(sizes))


def _share_casts(joint: GraphModule) -> None:
    """Autocast converts a tensor anew for each layer that reads it, and each copy would be saved."""
    returned, first = set(map(_memory, joint.graph.output_node().all_input_nodes)), dict[Any, Node]()
    for node in joint.graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if _memory(node) not in returned and "recompute" not in node.meta:
            key = node.args, str(node.kwargs), node.meta.get("partitioner_tag")
            node.replace_all_uses_with(first.setdefault(key, node))


def _spare_writable_tensors(joint: GraphModule, results: int, parameters: Container[int]) -> None:
    """Nothing is computed again from an input or a result, unless eager mode saves that too."""
    inputs = joint.graph.find_nodes(op="placeholder")
    outputs: Any = joint.graph.output_node().args[0]
    written = [node.args[0] for node in joint.graph.find_nodes(op="call_function", target=aten.copy_.default)]
    tensors = [(n, node) for n, node in enumerate((*inputs, *outputs[:results])) if _memory(node)]
    exposed = {_memory(x) for n, x in tensors if n in parameters or usual_bytes(x.meta["val"]) < LARGE_BYTES}
    readers = [node for node in joint.graph.nodes if node.op == "call_function" and not _is_view(node)]
    for node in readers:
        if node.meta.get("partitioner_tag") == "is_backward":
            exposed.difference_update(map(_memory, node.all_input_nodes))
    exposed.update(filter(None, map(_memory, written)))
    for node in joint.graph.find_nodes(op="call_function", target=aten._unsafe_view.default):
        # Autograd would not see a write to this in its source.
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    for node in readers:
        is_size = isinstance(node.meta.get("val"), SYMBOLIC)
        if not is_size and not exposed.isdisjoint(map(_memory, node.all_input_nodes)):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _recompute_masks(joint: GraphModule) -> None:
    """Attention's gradient then sees what its mask is made of, such as a causal part."""
    calls = joint.graph.find_nodes(
        op="call_function", target=torch.ops.zellige_graphs.attention_backward.default
    )
    nodes: Any = [call.args[3] for call in calls if call.args[3] is not None]
    for node in nodes:
        is_simple = torch.Tag.pointwise in getattr(node.target, "tags", ()) or _is_view(node)
        is_simple |= getattr(node.target, "overloadpacket", None) in (aten.arange, aten.new_ones)
        if is_simple and "recompute" not in node.meta and not node.meta["val"].is_floating_point():
            node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
            nodes += node.all_input_nodes


def _save_draws(joint: GraphModule) -> None:
    """Under a memory budget most would be drawn anew. Another library's operator may draw too."""
    for node in joint.graph.nodes:
        is_foreign = not getattr(node.target, "namespace", "aten").startswith(("aten", "prims", "zellige"))
        if is_foreign or _is_draw(node):
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _choose_saved(choose: Any, graph: Any, nodes: Any, memory_budget: float = 1) -> list[Node]:
    """Torch would compute again even what must be saved at a budget of 0, and near 0 would save tuples."""
    saved = choose(graph, nodes, max(memory_budget, 1e-9))
    return [
        x for node in saved for x in (node.users if type(node.meta.get("val")) in (tuple, list) else [node])
    ]


def _describe_repeated_draws(backward: GraphModule) -> None:
    """Torch leaves out the example of a draw that a checkpoint repeats."""
    for node in backward.graph.find_nodes(op="call_function", target=rng_prims.run_with_rng_state):
        (_, draw, *args), named = map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
        with torch._guards.detect_fake_mode():  # type: ignore[union-attr]
            node.meta["val"] = draw(*args, **named)


def _is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def split(joint: GraphModule, *args: Any, **named: Any) -> tuple[GraphModule, GraphModule]:
    """The forward and backward graphs."""
    from torch._functorch import config, partitioners

    if any(_is_draw(x) and x.meta.get("partitioner_tag") != "is_forward" for x in joint.graph.nodes):
        raise RuntimeError("a derivative draws random numbers")  # Both partitioners move such draws.
    if keeps := _has_unused_draws(joint):
        divide: Any = partitioners.default_partition
    else:
        divide = partitioners.min_cut_rematerialization_partition
        _respell_views(joint)
        _share_casts(joint)
        _spare_writable_tensors(joint, named["num_fwd_outputs"], named["static_lifetime_input_indices"] or ())
        _recompute_masks(joint)
        _save_draws(joint)
    choose = functools.partial(_choose_saved, partitioners.choose_saved_values_set)
    # Its search for equal calls would also merge some draws, and operators of other libraries.
    # A saved view may have gaps, and graphs take dense tensors. Nor do they take generators.
    settings = config.patch(cse=False, recompute_views=True, graphsafe_rng_functionalization=False)
    with keeping_draws(keeps), settings, mock.patch.object(partitioners, "choose_saved_values_set", choose):
        forward, backward = divide(joint, *args, **named)
    with keeping_draws(False):
        backward.graph.eliminate_dead_code()  # It would repeat the forward graph's draws.
    _describe_repeated_draws(backward)
    backward.recompile()
    return forward, backward
