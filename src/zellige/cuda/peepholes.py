"""Arithmetic in fewer instructions, where NVRTC would not find them in the code that we print."""

from zellige import dtypes
from zellige.ir import Block, Expr, Op, build, walk


def shorten_arithmetic(block: Block, fuses_products: bool) -> Block:
    def rule(expr: Expr) -> Expr | None:
        match expr:
            case Op("add", (Op("mul", factors), term) | (term, Op("mul", factors))) if fuses_products:
                # After `compute_in_float32` this would look like a rounding that the program asks for.
                if expr.dtype in (dtypes.float16, dtypes.bfloat16):
                    return Op("fma", (*factors, term), expr.dtype, attr="halves")
            case Op("select", (test, Op("add", terms), Op("sub", (a, b)))) if terms in ((a, b), (b, a)):
                if expr.dtype in (dtypes.float32, dtypes.float64):
                    return build.op("add", a, build.select(test, b, build.op("neg", b)))
        return None

    return walk.map_all_exprs(block, walk.rewriter(rule))
