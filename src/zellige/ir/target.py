"""A machine, described as data. Passes ask what it has, and never which one it is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """`lanes` is how many 32-bit values run in lockstep: a warp's threads, or a vector register's parts.

    `features` has the names of its matrix instructions too, such as "wgmma" or "amx-bf16".
    `multiprocessors` changes speed only. A machine without them has no limit on shared memory either.
    With `assembled_for`, the instructions of `arch` become machine code for that later architecture.
    """

    arch: str
    features: frozenset[str]
    lanes: int
    multiprocessors: int = 0
    shared_bytes_per_multiprocessor: int = 0
    shared_bytes_per_block: int = 0
    assembled_for: str | None = None
