"""`tvm.relax.frontend`."""

from zellige.compat.aliases import missing_names
from zellige.graph import nn
from zellige.graph.arrays import NDArray
from zellige.graph.module import IRModule


def detach_params(mod: IRModule) -> tuple[IRModule, dict[str, list[NDArray]]]:
    """The module without the weights that an importer left in the attribute `params`, and those weights."""
    held = {name: getattr(function, "attrs", {}).get("params") for name, function in mod.items()}
    weights = {name: [each.data for each in params] for name, params in held.items() if params is not None}
    return mod.map_functions(lambda function: function.without_attr("params")), weights


__getattr__ = missing_names("tvm.relax.frontend")
