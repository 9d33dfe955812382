"""Keeps AOTAutograd from dropping random draws that nothing uses, which would change all later ones."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule


def keeping_draws(keeps: bool) -> Any:
    """A context. Under Dynamo, FX asks this setting of Inductor's whether a draw is an effect."""
    from torch._inductor import config

    return config.patch(fallback_random=keeps)


def _has_unused_draws(module: GraphModule) -> bool:
    used = {module.graph.output_node()}
    for node in reversed(module.graph.nodes):
        if node not in used:
            if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                return True
        elif not isinstance(node.meta.get("val"), torch.SymInt):  # A size is known without the draw.
            used.update(node.all_input_nodes)
    return False


def split_keeping_draws(joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
    """The forward and backward graphs. Keeping draws may save more tensors, so it is done only if needed."""
    from torch._functorch.partitioners import default_partition

    with keeping_draws(_has_unused_draws(joint)):
        forward, backward = default_partition(joint, *args, **kwargs)
    with keeping_draws(False):
        backward.graph.eliminate_dead_code()  # It would repeat the forward graph's draws.
    backward.recompile()
    return forward, backward
