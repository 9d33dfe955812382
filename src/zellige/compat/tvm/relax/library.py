"""What `relax.build` returns."""

import os
from typing import Any, Self

from zellige import export
from zellige.graph.lowering.executable import Executable
from zellige.graph.module import entry_of


class Library(Executable):
    def export_library(self, file_name: str | os.PathLike[str], *, workspace_dir: Any = None) -> None:
        """`zellige.export.save` of every public function. The file is no shared library."""
        public = list(filter(self.module.is_public, self.module.graph_functions()))
        export.save(self, file_name, functions=public or [entry_of(self.module)])

    def jit(self) -> Self:
        return self
