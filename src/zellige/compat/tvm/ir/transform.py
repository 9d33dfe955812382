"""`tvm.ir.transform`."""

from contextlib import nullcontext

from zellige.compat.aliases import missing_names
from zellige.graph.module import Pass, Sequential

__all__ = ["Pass", "PassContext", "Sequential"]


class PassContext(nullcontext[None]):
    """Its options steer passes that Zellige does not have."""

    def __init__(self, opt_level: int = 2, **options: object) -> None:
        super().__init__()


__getattr__ = missing_names("tvm.ir.transform")
