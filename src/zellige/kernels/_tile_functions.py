"""Library functions that are tile programs themselves, so that one signature serves both.

    @tile_function("out")
    def scale(x: floats(TOKENS, WIDTH), factor: T.float32, out: floats(TOKENS, WIDTH)) -> None:
        write_each(tiler().stream(x.shape[1], 8), out, lambda *at: x[at] * factor)

The body is traced once for each value of what is compiled in:

- The `fixed` sizes. Each is the positive `int` parameter of its name, or else an extent of the first
  tensor that has all such sizes. That tensor's device picks the tiles.
- The other `int` and `bool` parameters, and which of the tensors that default to None are given.

What the body allocates in global memory and returns, each call allocates and returns. A parameter of
type `object` is ignored.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch

import zellige
import zellige.language as T
from zellige import dtypes
from zellige.ir import Buffer, Expr, Var, arith, walk
from zellige.kernels import config
from zellige.kernels._checks import not_empty, positive, shape_of
from zellige.kernels._dispatch import empty, operator, rehearsal, tiler_of
from zellige.kernels._tile_sizes import Tiler
from zellige.language import program, values
from zellige.runtime.host_code import HostCode, evaluator
from zellige.templates.machines import Machine, machine_of

_least: dict[Expr, int] = {}
_traced_for: ContextVar[tuple[Tiler, Any]] = ContextVar("zellige.kernels.traced_for")


def fixed(name: str, least: int = 1) -> Any:
    """A size for annotations, which the body sees as a number."""
    _least[values.to_index(size := T.dynamic(name))] = least
    return size


def count(name: str) -> Any:
    """The annotation of the parameter `name`, a positive integer that is not compiled in."""
    return values.counting(Var(name, dtypes.index, (1, dtypes.int32.highest)))


TOKENS, STREAMS, HIDDEN, WIDTH = T.dynamic("tokens"), fixed("streams"), fixed("hidden"), fixed("width")
TOKEN_MASK: Any = T.Tensor((TOKENS,), T.bool)


def tiler() -> Tiler:
    return _traced_for.get()[0]


def machine() -> Machine:
    """Only for a function that is declared `per_machine`."""
    return _traced_for.get()[1]


def _contiguous(tensor: Any, name: str) -> torch.Tensor:
    shape_of(tensor, name)
    return tensor.contiguous()


class _TileFunction:
    def __init__(self, body: Any) -> None:
        self.body, self.macro, self.parameters = body, T.macro(body), inspect.signature(body).parameters
        given = {name: each.annotation for name, each in self.parameters.items()}
        self.options = {name: kind for name, kind in given.items() if kind is int or kind is bool}
        self.operands = {name: k for name, k in given.items() if name not in self.options and k is not object}
        self.tensors = {name: k.buffer(name, None) for name, k in given.items() if isinstance(k, T.Tensor)}
        self.optional = [name for name in self.tensors if self.parameters[name].default is None]
        symbols = {var for buffer in self.tensors.values() for extent in buffer.shape for var in extent.vars}
        self.symbols = {var.name: var for var in symbols if var in _least}
        self.sizes = {name: var for name, var in self.symbols.items() if name not in self.options}
        self.like = next(b for b in self.tensors.values() if {*self.sizes.values()} <= {*b.shape})

    def host_function(self, copies: Sequence[str], per_machine: bool) -> Callable[..., Any]:
        """It is generated, since loops over the parameters would take as long as the launch."""
        code, like = HostCode(), self.like
        code.line(f"shape = {code.refer(shape_of)}({like.name}, {like.name!r}, {len(like.shape)})")
        for name in (name for name, kind in self.options.items() if kind is int):
            code.line(f"{code.refer(positive)}({name}, {name!r})")
        for name in copies:
            code.line(f"{name} = {code.refer(_contiguous)}({name}, {name!r})")
        key = [
            f"{code.refer(tiler_of)}({like.name})",
            f"{code.refer(machine_of)}({like.name})" if per_machine else "None",
            f"{code.refer(config)}.settings.num_sms",
            *(f"int(shape[{like.shape.index(var)}])" for var in self.sizes.values()),
            *(name if kind is int else f"bool({name})" for name, kind in self.options.items()),
            *(f"{name} is not None" for name in self.optional),
        ]
        callers = f"{code.refer(functools.cache(self.trace))}({', '.join(key)})"
        code.line(f"return {callers}[{code.refer(rehearsal.get)}() is not None]({', '.join(self.operands)})")
        function = code.finish(", ".join(self.parameters))
        function.__defaults__ = self.body.__defaults__
        return functools.wraps(self.body)(function)

    def trace(self, tiles: Tiler, place: Machine | None, num_sms: int | None, *facts: int) -> tuple[Any, Any]:
        known = dict(zip((*self.sizes, *self.options, *self.optional), facts, strict=True))
        not_empty(self.like.name, *(known[name] for name, var in self.sizes.items() if _least[var]))
        sizes = {var: arith.lift(known[name]) for name, var in self.symbols.items()}
        forms, returned = dict(self.operands), list[Any]()
        for name, buffer in self.tensors.items():
            shape, strides = (
                [values.from_index(walk.substitute(expr, sizes)) for expr in exprs]
                for exprs in (buffer.shape, buffer.strides)
            )
            forms[name] = T.StridedTensor(shape, strides, buffer.dtype)

        def body(*operands: Any) -> None:
            present = {name: x for name, x in zip(forms, operands, strict=True) if known.get(name, True)}
            result = self.macro(**present, **{name: known[name] for name in self.options})
            items = result if isinstance(result, tuple) else (result,)
            returned[:] = [None if item is None else item.buffer for item in items]

        token = _traced_for.set((tiles, place))
        try:
            func = program.trace(self.body.__name__, forms, body).func
        finally:
            _traced_for.reset(token)
        new = tuple(buffer for buffer in func.scratch if buffer in returned)
        scratch = tuple(buffer for buffer in func.scratch if buffer not in new)
        whole = program.PrimFunc(replace(func, params=func.params + new, scratch=scratch))
        return _callers(whole, len(new), [*map([None, *whole.params].index, returned)])


def _callers(prim_func: program.PrimFunc, results: int, places: list[int]) -> tuple[Any, Any]:
    """Functions of the operands, for an eager call and for a `Rehearsal`.

    The last parameters are new tensors. What a call returns has `places` among None and the parameters.
    """
    params: Any = prim_func.params
    pick, first = itemgetter(*places), len(params) - results
    # The launcher need not check what it has allocated itself.
    allocating = zellige.compile(prim_func, out_idx=range(-results, 0))
    plain = functools.cache(lambda: zellige.compile(prim_func))

    def eager(*operands: Any) -> Any:
        new = allocating(*operands)
        return pick((None, *operands, *new) if results > 1 else (None, *operands, new))

    def rehearsed(*operands: Any) -> Any:
        if (run := rehearsal.get()) and run.launches:
            return plain()(*operands, *run.allocations)
        given = {p: x for p, x in zip(params, operands, strict=False) if isinstance(x, torch.Tensor)}
        sizes, like = dict[Any, Any](), next(iter(given.values()))
        for param, tensor in reversed(given.items()):
            if isinstance(param, Buffer):
                sizes.update(zip(param.shape, shape_of(tensor, param.name, len(param.shape)), strict=True))
        forms = [(tuple(evaluator(e)(sizes) for e in p.shape), p.dtype.as_torch()) for p in params[first:]]
        return pick((None, *operands, *(empty(like, *form) for form in forms)))

    returns_only_results = places == ([*range(first + 1, len(params) + 1)] or [0])
    return allocating if returns_only_results else eager, rehearsed


def tile_function(
    *writes: str, only_if: str | None = None, copies: Sequence[str] = (), per_machine: bool = False
) -> Callable[[Any], Callable[..., Any]]:
    """As `operator`. The arguments named in `copies` are made contiguous first."""
    declare = operator(*writes, only_if=only_if)
    return lambda body: declare(_TileFunction(body).host_function(copies, per_machine))
