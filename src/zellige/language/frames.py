"""What rewritten code calls for control flow. Python values fold; run-time values emit IR."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from zellige import ir
from zellige.dtypes import bool_
from zellige.errors import ProgramError, ShapeError, UnsupportedError
from zellige.ir import Block, Const, Expr, Jump, Let, Store, While, arith, build, walk
from zellige.language import arrays, launch, loops, scalars, tracer, types, values
from zellige.language.names import Names
from zellige.language.scalars import Operand, Scalar
from zellige.language.sources import is_ours
from zellige.language.tracer import Nesting, Tracer
from zellige.language.values import Value

_MOST_PYTHON_TRIPS = 10_000


def _decided(condition: Any) -> bool | Expr:
    """The truth of a condition if it is known now, else its expression."""
    if not isinstance(condition, Value):
        return bool(condition)
    expr = values.to_condition(condition)
    return bool(expr.value) if isinstance(expr, Const) else expr


class Branch:
    """An `if`, which runs in Python if its condition is a bool. Call `then`, perhaps `otherwise`, `close`."""

    def __init__(self, now: Tracer, condition: bool | Expr) -> None:
        self.tracer, self.condition = now, condition
        self.arms: list[Block] = []

    def then(self) -> bool:
        if isinstance(self.condition, Expr):
            self.scope = self.first = self.tracer.open("branch")
        return self.condition is not False

    def otherwise(self) -> bool:
        if isinstance(self.condition, Expr):
            self.arms.append(self.tracer.close(self.scope))
            self.scope = self.first.otherwise = self.tracer.open("branch")
        return self.condition is not True

    def close(self) -> None:
        if isinstance(self.condition, Expr):
            self.arms.append(self.tracer.close(self.scope))
            if isinstance(self.condition, Const):
                self.tracer.emit(*(*self.arms, ())[0 if self.condition.value else 1])
            else:
                self.tracer.emit(ir.If(self.condition, *self.arms, span=self.first.span))


class _Repetition:
    """One `for` or `while` statement, which runs in Python or is traced as a run-time loop."""

    def __init__(self, now: Tracer, items: Any) -> None:
        self.tracer, self.items = now, items
        self.outside = self.body = now.scope

    def __iter__(self) -> Iterator[Any]:
        for item in self.items:
            self.body = self.tracer.scope
            yield item

    def breaks_in_python(self) -> bool:
        return self.body is self.outside and self.jumps("break")

    def jumps(self, kind: str) -> bool:
        """Trace a jump, and say whether Python should skip the rest of the body."""
        is_certain = self.tracer.scope is self.body
        if self.body is self.outside and not is_certain:
            message = f"`{kind}` depends on a run-time condition, but its loop runs in Python while tracing"
            hint = "loop over range(...), or keep the state of a `while` in a T.alloc_var"
            raise UnsupportedError(message, hint=hint)
        if self.body is not self.outside and (kind == "break" or not is_certain):
            if not isinstance(self.items, loops.Loop):
                raise UnsupportedError(
                    f"a run-time `{kind}` would also skip the rest of the generator that this loop runs over",
                    hint="loop over T.serial here, or put the rest of the body under an `if`",
                )
            loops.jump(kind)
        return is_certain

    def otherwise(self) -> None:
        if self.body is not self.outside:
            hint = "set a T.alloc_var as a flag"
            raise UnsupportedError("a run-time loop cannot have an `else`", hint=hint)


class Frame(Names):
    """One call of a `T.prim_func` or a `T.macro`."""

    def unpack(self, value: Any, count: int) -> Any:
        items = (value,) if isinstance(value, Value) else value
        if isinstance(items, tuple) and 0 <= count != len(items) and any(isinstance(i, Value) for i in items):
            hint = "T.Kernel and T.Parallel give one index for each extent"
            raise ShapeError(f"{count} names are given {len(items)} value{'s' * (len(items) > 1)}", hint=hint)
        return items

    def annotated(self, annotation: Callable[[], Any], value: Any) -> Any:
        dtype = None
        if isinstance(value, Value) and not isinstance(value, arrays.Cell):
            with contextlib.suppress(NameError):
                dtype = annotation()
        return dtype(value) if isinstance(dtype, types.dtype) else value

    def declare(self, name: str, annotation: Callable[[], Any], value: Any) -> Any:
        if self.tracer.eager is None:
            return value
        return self._bind(name, self.tracer.eager.declare(name, annotation(), value), False)

    def branch(self, condition: Any) -> Branch:
        return Branch(self.tracer, _decided(condition))

    def counting(self, function: Any) -> Any:
        return loops.serial if function is range else function

    def loop(self, items: Any) -> _Repetition:
        return _Repetition(self.tracer, items)

    def loop_while(self, condition: Callable[[], Any], is_literal: bool) -> _Repetition:
        return _Repetition(self.tracer, loops.Loop(lambda: self._trips(condition, is_literal)))

    def _trips(self, condition: Callable[[], Any], is_literal: bool) -> Iterator[None]:
        now = self.tracer
        for trip in itertools.count():
            scope = now.open("loop")
            holds = _decided(condition())
            if not isinstance(holds, bool) or (holds and is_literal):
                break
            scope.watch = None
            now.emit(*now.close(scope))
            if not holds:
                return
            if trip == _MOST_PYTHON_TRIPS:
                raise ProgramError(
                    f"this `while` depends on Python values only, and was still going after {trip} trips",
                    hint="keep its state in a T.alloc_var to make it a run-time loop",
                )
            yield
        tracer.open_launch("a run-time `while`")
        test = build.TRUE if isinstance(holds, bool) else holds
        if any(getattr(part, "lets", True) for part in scope.parts):
            now.emit(ir.If(build.not_(test), (Jump("break", span=scope.span),), span=scope.span))
            test = build.TRUE
        yield
        now.emit(While(test, now.close(scope), span=scope.span))

    def entered_as_one(self, context: Any) -> Any:
        if isinstance(context, launch.Kernel):
            context.bound_to_one_index()
        return context

    def mark(self) -> int:
        return self.tracer.epoch

    def cleaned_up(self, start: int, what: str) -> None:
        if any(scope.last_jump > start for scope in self.tracer.scope.outwards()):
            message = f"a run-time `break` or `continue` would skip the end of this `{what}`"
            raise UnsupportedError(message, hint="put the rest of its body under an `if` instead")

    def entering(self, context: Any) -> Any:
        code = getattr(getattr(context, "gen", None), "gi_code", None)
        code = code or getattr(getattr(type(context), "__exit__", None), "__code__", None)
        return context if code is None or is_ours(code.co_filename) else self._users_context(context)

    @contextlib.contextmanager
    def _users_context(self, context: Any) -> Iterator[Any]:
        start = self.mark()
        with context as entered:
            yield entered
        self.cleaned_up(start, "with")

    def returning(self, value: Any) -> Any:
        if any(scope.kind != "kernel" for scope in self.tracer.scope.outwards(self.entry)):
            hint = "assign the result to a T.alloc_var and return that; T.thread_return() ends a thread"
            raise UnsupportedError("`return` is inside a run-time loop or branch", hint=hint)
        return value

    def check(self, condition: Any, message: Callable[[], Any]) -> None:
        is_traced = isinstance(condition, Value)
        if is_traced and not condition.is_constant:
            self.tracer.emit_call("assert", values.to_condition(condition), message=str(message()))
        elif not condition:
            if not (is_traced and any(scope.kind == "branch" for scope in self.tracer.scope.outwards())):
                raise AssertionError(message())
            self.tracer.emit_check(build.FALSE, str(message()))

    def negate(self, value: Any) -> Any:
        holds = _decided(value)
        return not holds if isinstance(holds, bool) else values.from_expr(build.not_(holds))

    def connect(self, is_and: bool, first: Any, *rest: Callable[[], Any]) -> Any:
        """`first and rest...`, or `first or rest...`."""
        if not rest:
            return first
        holds = _decided(first)
        if isinstance(holds, bool):
            return self.connect(is_and, rest[0](), *rest[1:]) if holds == is_and else first

        def others() -> Any:
            result = self.connect(is_and, rest[0](), *rest[1:])
            return result if values.is_scalar(result) else bool(result)

        arms = [self._arm(others), self._arm(lambda: first if first.dtype != bool_ else not is_and)]
        return self._merge(holds, *(arms if is_and else arms[::-1]))

    def chain(self, left: Any, test: Callable[[Any, Any], Any], right: Callable[[], Any], *rest: Any) -> Any:
        middle = right()
        holds = test(left, middle)
        return self.connect(True, holds, lambda: self.chain(middle, *rest)) if rest else holds

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        holds = _decided(condition)
        if isinstance(holds, bool):
            return then() if holds else otherwise()
        return self._merge(holds, self._arm(then), self._arm(otherwise))

    def _arm(self, compute: Callable[[], Any]) -> tuple[Block, Operand]:
        """Trace one side of a lazy expression. Unless it has effects, it is all in the operand."""
        scope: Nesting = self.tracer.open("expression")
        result = values.operand(compute())
        block = self.tracer.close(scope)
        lets = [stmt for stmt in block if isinstance(stmt, Let)]
        if len(lets) < len(block):
            return block, result
        for let in reversed(lets):
            if isinstance(result, Scalar):
                result = result.rewritten(walk.substitution({let.var: let.value}))
        return (), result

    def _merge(self, condition: Expr, then: tuple[Block, Operand], otherwise: tuple[Block, Operand]) -> Value:
        chosen = scalars.select(condition, then[1], otherwise[1])
        if then[0] or otherwise[0]:
            cells = [arrays.new_cell("chosen", form.dtype, None) for form in (chosen, chosen.wide) if form]
            span = self.tracer.span()

            def stores(x: Operand) -> Iterator[Store]:
                for buffer in (cell.element.array.buffer for cell in cells):
                    yield Store(buffer, (arith.ZERO,), scalars.convert(x, buffer.dtype).expr, span=span)

            arms = [(*block, *stores(x)) for block, x in (then, otherwise)]
            self.tracer.emit(ir.If(condition, *arms, span=span))
            return Value(cells[0].scalar._replace(wide=cells[1].scalar if chosen.wide else None))
        if chosen.dtype == bool_ and otherwise[1] is False:
            return values.from_expr(build.all_of((condition, scalars.truth(then[1]))))
        if chosen.dtype == bool_ and then[1] is True:
            return values.from_expr(build.any_of((condition, scalars.truth(otherwise[1]))))
        return Value(chosen)


@contextlib.contextmanager
def If(condition: Any) -> Iterator[None]:
    """An `if` that needs no `@T.macro`. It holds `with T.Then():`, and perhaps `with T.Else():`."""
    branch = Branch(tracer.current("T.If"), values.to_condition(condition))
    branch.then()
    branch.first.branch = branch
    yield
    branch.close()


def _innermost_if(what: str) -> Branch:
    if (branch := tracer.current(what).scope.branch) is None:
        raise ProgramError(f"{what} must stand directly in a `with T.If(...)`, and T.Else last")
    return branch


@contextlib.contextmanager
def Then() -> Iterator[None]:
    """What the `T.If` around it runs when its condition holds."""
    _innermost_if("T.Then")
    yield


@contextlib.contextmanager
def Else() -> Iterator[None]:
    """What the `T.If` around it runs when its condition does not hold."""
    _innermost_if("T.Else").otherwise()
    yield
