"""`tvm.ir.transform`."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext

from zellige.compat.aliases import missing_names
from zellige.errors import UnsupportedError
from zellige.graph.module import Pass, Sequential

_OWN_PASSES = frozenset({"DeadCodeElimination", "FuseOpsByPattern", "Normalize", "PatternMatchingRewriter"})


class PassContext(nullcontext[None]):
    """Its options steer passes that Zellige does not have. Those that would steer the user's are refused."""

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Iterable[str] | None = None,
        disabled_pass: Iterable[str] | None = None,
        instruments: Iterable[object] | None = None,
        config: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__()
        if instruments:
            raise UnsupportedError("passes call no instruments", hint="put such code in a Sequential instead")
        for name in _OWN_PASSES.intersection(disabled_pass or ()):
            raise UnsupportedError(f"{name} cannot be disabled", hint="leave it out of the Sequential")


__getattr__ = missing_names("tvm.ir.transform")
