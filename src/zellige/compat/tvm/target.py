"""`tvm.target`."""

from typing import Any

from zellige.compat.aliases import missing_names


class TargetName(str):
    """A target's name. Options for the host compiler are dropped: the CPU at hand decides those."""

    def __new__(cls, target: Any, host: Any = None) -> "TargetName":
        name = str(target["kind"] if isinstance(target, dict) else target).strip()
        kind = name.partition(" ")[0]
        plain = "cuda" if kind.startswith("nvidia/") else kind if kind == "llvm" else name
        return super().__new__(cls, plain)

    def __enter__(self) -> "TargetName":
        return self

    def __exit__(self, *error: object) -> None:
        pass


Target = TargetName
__getattr__ = missing_names("tvm.target")
