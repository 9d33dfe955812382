"""Arithmetic in fewer instructions, where NVRTC would not find them in the code that we print."""

from zellige import dtypes
from zellige.cuda.attempts import Lowering
from zellige.ir import Block, Expr, Let, Load, Op, Stmt, Var, arith, build, walk


def shorten_arithmetic(s: Lowering) -> Block:
    fuses_products = s.options.fuses_products

    def rule(expr: Expr) -> Expr | None:
        match expr:
            case Op("add") if expr.dtype == dtypes.int32:
                return _as_dot_of_bytes(s, expr)
            case Op("add", (Op("mul", factors), term) | (term, Op("mul", factors))) if fuses_products:
                # After `compute_in_float32` this would look like a rounding that the program asks for.
                if expr.dtype in (dtypes.float16, dtypes.bfloat16):
                    return Op("fma", (*factors, term), expr.dtype, attr="halves")
        return None

    exprs = walk.subexprs(*(expr for stmt in walk.statements(s.body) for expr in walk.exprs_of(stmt)))
    block = _divide_once(s.body) if any(map(_is_slow_division, exprs)) else s.body
    return walk.map_all_exprs(block, walk.rewriter(rule))


def _as_dot_of_bytes(s: Lowering, total: Expr) -> Expr | None:
    """Four products of the bytes of two words on the chip, as from `T.dp4a`. NVRTC would repack them."""
    pairs: list[tuple[Load, Load]] = []
    for _ in range(4):
        match total:
            case Op("add", (total, Op("mul", (Op("cast", (Load() as a,)), Op("cast", (Load() as b,)))))):
                pairs.insert(0, (a, b))
            case _:
                return None
    words = []
    for run in zip(*pairs, strict=True):
        buffer, (start,) = run[0].buffer, run[0].indices
        is_run = run == tuple(Load(buffer, (arith.add(start, n),)) for n in range(4))
        is_aligned = buffer.scope != "global" and arith.known_factor(start) % 4 == 0
        if not (is_run and is_aligned and buffer.dtype in (dtypes.int8, dtypes.uint8)):
            return None
        words.append(Load(s.addresses.flat(buffer, dtypes.uint32), (arith.floordiv(start, 4),)))
    return Op("dot_bytes", (*words, total), dtypes.int32, attr=f"{a.dtype} {b.dtype}")


def _is_slow_division(node: Expr) -> bool:
    is_division = isinstance(node, Op) and node.op in ("floordiv", "floormod") and not node.buffers
    return is_division and bool(node.args[1].vars) and min(arg.lo for arg in node.args) < 0


def _divide_once(block: Block) -> Block:
    """Moves signed divisions by a variable out of loops and branches. NVRTC would keep every copy."""
    result: list[Stmt] = []
    names: dict[Expr, Var] = {}

    def name(node: Expr) -> Expr | None:
        if node not in names and _is_slow_division(node) and inside.isdisjoint(node.vars):
            result.append(Let(names.setdefault(node, build.var_like(node, "quotient")), node))
        return names.get(node)

    for stmt in block:
        inside = walk.all_bound_vars((stmt,))
        (renamed,) = walk.map_all_exprs((stmt,), walk.rewriter(name))
        result.append(walk.map_blocks(renamed, _divide_once))
    return tuple(result)
