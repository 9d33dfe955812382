"""Small functions that TileLang programs call on the host."""

import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import zellige
from zellige.entry.jit import JITFunction, compiled_together
from zellige.ir import Buffer, Expr, Var, walk
from zellige.language import Fragment, PrimFunc
from zellige.runtime import cache
from zellige.templates.integers import next_power_of_two

JITImpl = JITFunction
next_power_of_2 = next_power_of_two


def par_compile(
    funcs: Iterable[Any], *args: Any, num_workers: int | None = None, ignore_error: bool = False, **named: Any
) -> list[Any]:
    """`compile` for each program, on several threads."""
    return compiled_together(lambda f: zellige.compile(f, *args, **named), funcs, num_workers, ignore_error)


def make_fully_replicated_layout_fragment(buffer: Any, threads: int) -> Fragment:
    return Fragment(
        buffer.shape, forward_thread_fn=lambda *at: at[-1] if threads > 1 else 0, replicate=threads
    )


def cdiv(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def set_log_level(level: int | str) -> None:
    logging.getLogger("zellige").setLevel(level.upper() if isinstance(level, str) else level)


def clear_cache() -> None:
    cache.clear()


def apply_simplify(stmt: PrimFunc, inline_let: bool = False) -> PrimFunc:
    """The program without the tensor parameters that it never touches. All else is simplified already."""
    func = stmt.func
    needed = {buffer.root for buffer in walk.buffers(func.body)} | {func.params[n] for n in stmt.outputs}
    used = [param for param in func.params if param in needed or not isinstance(param, Buffer)]
    unbound = set(walk.free_vars(func.body)).difference(*map(_sizes, used))
    params = tuple(param for param in func.params if param in used or unbound & _sizes(param))
    return PrimFunc(replace(func, params=params), tuple(params.index(func.params[n]) for n in stmt.outputs))


def _sizes(param: Buffer | Var) -> set[Expr]:
    return {*param.shape, *param.strides} if isinstance(param, Buffer) else {param}


def simplify_prim_func(func: Callable[..., PrimFunc]) -> Callable[..., PrimFunc]:
    """Decorates a function that returns a program with `apply_simplify`."""
    return functools.wraps(func)(lambda *args, **named: apply_simplify(func(*args, **named)))


def make_swizzled_layout(buffer: object, *args: Any, **named: Any) -> None:
    """No layout: the compiler swizzles each shared tile to suit the instructions that read it."""


make_mma_swizzle_layout = make_swizzled_layout
make_full_bank_swizzled_layout = make_half_bank_swizzled_layout = make_swizzled_layout
make_quarter_bank_swizzled_layout = make_wgmma_swizzled_layout = make_linear_layout = make_swizzled_layout
