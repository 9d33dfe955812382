"""What the passes of one attempt at lowering record beside the IR."""

from zellige.errors import Located, Span
from zellige.ir import Kernel
from zellige.runtime.backend import Caveats
from zellige.simt.addresses import Addresses
from zellige.simt.assumptions import Assumptions


class Notes(dict[tuple[str, Span | None], None]):
    """The choices that `explain` reports, each once and in order."""

    def add(self, text: str, span: Span | None = None) -> None:
        self[text, span] = None

    def located(self) -> tuple[str, ...]:
        return tuple(Located(*note) for note in self)


class Ledger:
    """A pass that needs one part only takes that part."""

    def __init__(self, kernel: Kernel, caveats: Caveats) -> None:
        self.addresses, self.notes = Addresses(), Notes()
        self.assumptions = Assumptions(kernel, caveats, self.addresses)
