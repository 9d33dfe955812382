"""`tvm.relax.build`, and what it returns."""

import os
from typing import Any, Self

from zellige import export
from zellige.compat.tvm.runtime import TargetName
from zellige.entry import targets
from zellige.errors import UnsupportedError
from zellige.graph import stock
from zellige.graph.lowering.executable import Executable
from zellige.graph.module import as_module, entry_of
from zellige.graph.pipelines import get_pipeline


class Library(Executable):
    def export_library(self, file_name: str | os.PathLike[str], *, workspace_dir: Any = None) -> None:
        """`zellige.export.save` of every public function. The file is no shared library."""
        public = list(filter(self.module.is_public, self.module.graph_functions()))
        export.save(self, file_name, functions=public or [entry_of(self.module)])

    def jit(self) -> Self:
        return self


def build(
    mod: Any,
    target: Any = None,
    params: Any = None,
    relax_pipeline: Any = None,
    tir_pipeline: Any = None,
    exec_mode: str = "bytecode",
    *,
    pipeline: Any = None,
    system_lib: bool | None = None,
) -> Any:
    """`zellige.graph.build`, after the user's pipeline."""
    if params:
        raise UnsupportedError("relax.build takes no `params`", hint="put them in the graph with relax.const")
    if tir_pipeline not in (None, "default"):
        raise UnsupportedError("there is no TIR to run `tir_pipeline` on", hint="leave it out")
    for passes in (pipeline, relax_pipeline):
        if passes is not None:
            mod = (passes if callable(passes) else get_pipeline(passes))(as_module(mod))
    named = targets.parse(target and str(TargetName(target)))
    is_mapped = named and named.device_type == "cuda" and targets.cuda_means_cpu
    return Library(as_module(mod), None if is_mapped else named, stock.RULES, cuda_graphs=True)
