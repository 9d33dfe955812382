"""The instruction that a `gemm` gets, and the patch of C that one microkernel computes."""

from dataclasses import dataclass

from zellige import dtypes
from zellige.cpu import isa
from zellige.cpu.target import Cpu
from zellige.dtypes import DType, int32
from zellige.ir import Call, Expr, build

MATRIX_TILE = 16
"""The rows of an AMX tile, and the words in each."""
_PANEL_BYTES = 32 * 1024
"""About the size of a level 1 data cache."""
_AMX_FEATURES = {("bfloat16", "bfloat16", "float32"): "amx-bf16", ("int8", "int8", "int32"): "amx-int8"}


@dataclass(frozen=True)
class Product:
    """How words are multiplied. `dot` names an `isa.dot`, or is None for a plain multiply and add."""

    total: DType
    part: DType
    dot: str | None = None

    @property
    def parts(self) -> int:
        return self.total.bits // self.part.bits

    @property
    def word(self) -> DType:
        return int32 if self.dot else self.total

    def added_to(self, total: Expr, a: Expr, b: Expr) -> Expr:
        return isa.dot(self.dot, total, a, b) if self.dot else build.op("add", total, build.op("mul", a, b))


def _choose_product(a: DType, b: DType, c: DType, target: Cpu) -> Product:
    features = target.features
    if c.is_float or a.is_float or b.is_float:
        total = dtypes.float64 if c.bits == 64 or not c.is_float else dtypes.float32
        has_dot = "bf16" in features or (target.has_avx512 and "avx512bf16" in features)
        if a == b == dtypes.bfloat16 and total.bits == 32 and has_dot:
            return Product(total, a, "dot_bfloat16")
        return Product(total, total)
    if c.bits == 64:
        return Product(dtypes.int64, dtypes.int64)
    if a == b == dtypes.int8 and "dotprod" in features:
        return Product(int32, a, "dot_int8")
    if a == b == dtypes.int8 and ("avx512vnni" if target.has_avx512 else "avxvnni") in features:
        return Product(int32, a, "dot_uint8_int8")
    fits_int16 = all(dtypes.int16.lowest <= t.lowest and t.highest <= dtypes.int16.highest for t in (a, b))
    if target.is_x86 and fits_int16:
        return Product(int32, dtypes.int16, "dot_int16")
    return Product(int32, int32)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


class GemmPlan:
    """C is `m` by `n`. The `k` terms of a sum fill `words`. A patch is `rows` by `panel` columns."""

    def __init__(self, call: Call, target: Cpu) -> None:
        self.c, self.a, self.b = map(call.region, range(3))
        self.transpose_a, self.transpose_b = (bool(call.attrs.get(f"transpose_{name}")) for name in "ab")
        self.m, self.n = self.c.extents[-2:]
        self.k = self.a.extents[-2 if self.transpose_a else -1]
        self.product = _choose_product(self.a.dtype, self.b.dtype, self.c.dtype, target)
        self.lanes = target.lanes * 32 // self.product.total.bits
        self.uses_matrix_tiles = self._suits_matrix_tiles(target)
        if self.uses_matrix_tiles:
            self.product = Product(self.c.dtype, self.a.dtype, f"dot_{self.a.dtype}")
            self.words = round_up(-(-self.k // self.product.parts), MATRIX_TILE)
            self.rows, self.panel = (min(extent, 2 * MATRIX_TILE) for extent in (self.m, self.n))
            return
        self.words = -(-self.k // self.product.parts)
        # Beside the patch, registers hold a row of B and a value of A, and sometimes a product.
        spare = 2 if self.product.dot in (None, "dot_int16") and not self.product.total.is_float else 1
        vectors = min(-(-self.n // self.lanes), target.registers // 8)
        self.panel = vectors * self.lanes
        self.rows = min((target.registers - vectors - spare) // vectors, 12, self.m)

    @property
    def best_depth(self) -> int:
        """The most terms of a sum for which a panel of B still fits the first-level cache."""
        if not self.uses_matrix_tiles:
            return self.k
        return _PANEL_BYTES * 8 // (max(self.panel, 1) * self.product.part.bits)

    def _suits_matrix_tiles(self, target: Cpu) -> bool:
        feature = _AMX_FEATURES.get((self.a.dtype, self.b.dtype, self.c.dtype))
        is_whole = self.k > 0 and self.m % MATRIX_TILE == self.n % MATRIX_TILE == 0
        is_plain = self.c.steps[-2:] == (1, 1) and self.c.buffer.scope != "global"
        return feature in target.features and target.has_avx512 and is_whole and is_plain

    def __str__(self) -> str:
        instruction = "AMX" if self.uses_matrix_tiles else self.product.dot or self.product.total
        patch = f"{self.rows} rows by {self.panel} columns"
        return f"gemm {self.m} x {self.n} x {self.k}: {instruction} microkernel of {patch}"
