"""Passes, which map a module to a changed copy, and the pipelines and contexts that run them."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Concatenate, NamedTuple, ParamSpec, Self

from zellige.errors import UnsupportedError
from zellige.graph import analysis, visitors, walk
from zellige.graph.errors import GraphError, GraphTypeError, user_span
from zellige.graph.module import IRModule, as_module
from zellige.graph.nodes import DataflowBlock, Function, GlobalVar

Transform = Callable[[Any], Any]
Names = Sequence[str] | None
_Options = ParamSpec("_Options")
_contexts: ContextVar[tuple[Any, ...]] = ContextVar("zellige.graph.pass_contexts", default=())


class PassInfo(NamedTuple):
    opt_level: int
    name: str


class PassContext:
    """Within `with`, a `Sequential` skips the passes above `opt_level` or in `disabled_pass`.

    An instrument has any of the methods `enter_pass_ctx()`, `exit_pass_ctx()`, `should_run(mod, info)`,
    `run_before_pass(mod, info)` and `run_after_pass(mod, info)`. `config` is for your own passes to read.
    """

    def __init__(
        self,
        opt_level: int = 2,
        required_pass: Iterable[str] | None = None,
        disabled_pass: Iterable[str] | None = None,
        instruments: Iterable[Any] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self.opt_level, self.instruments, self.config = opt_level, list(instruments or ()), dict(config or {})
        lists = ([x] if isinstance(x, str) else list(x or ()) for x in (required_pass, disabled_pass))
        self.required_pass, self.disabled_pass = lists

    @classmethod
    def current(cls) -> Self:
        return _contexts.get()[-1] if _contexts.get() else cls()

    def __enter__(self) -> Self:
        self._notify("enter_pass_ctx")
        _contexts.set((*_contexts.get(), self))
        return self

    def __exit__(self, *error: object) -> None:
        _contexts.set(_contexts.get()[:-1])
        self._notify("exit_pass_ctx")

    def _notify(self, event: str, *args: Any) -> list[Any]:
        return [getattr(each, event)(*args) for each in self.instruments if hasattr(each, event)]

    def _enables(self, info: PassInfo) -> bool:
        is_wanted = info.name in self.required_pass or info.opt_level <= self.opt_level
        return is_wanted and info.name not in self.disabled_pass


class Pass:
    """A callable that returns a changed copy of a module, and leaves the original as it is."""

    info = PassInfo(0, "Pass")

    def __init_subclass__(cls) -> None:
        cls.info = vars(cls).get("info", PassInfo(0, cls.__name__))

    def __call__(self, mod: Any) -> Any:
        return self._run(self._transform, mod)

    def _transform(self, mod: Any) -> Any:
        raise NotImplementedError

    def _run(self, transform: Transform, mod: Any) -> Any:
        if not isinstance(mod, IRModule):  # Such as the pieces of a function that a build gives to its rules.
            return transform(mod)
        context, info = PassContext.current(), self.info
        if info.name not in context.required_pass and not all(context._notify("should_run", mod, info)):
            return mod
        context._notify("run_before_pass", mod, info)
        result = _with_current_calls(_expect(IRModule, transform(mod), info.name), mod)
        context._notify("run_after_pass", result, info)
        return result


def _with_current_calls(mod: IRModule, before: IRModule) -> IRModule:
    """Infers the callers of each function whose type has changed again, and then theirs."""

    def current(var: GlobalVar) -> GlobalVar:
        return var if changed.get(var.name, var.ty) == var.ty else GlobalVar(var.name, changed[var.name])

    for _ in mod:
        if not (changed := {n: f.ty for n, f in mod.items() if n in before and f.ty != before[n].ty}):
            break
        before, mod = mod, mod.map_functions(lambda function: visitors.mapped(function, GlobalVar, current))
    return mod


def _expect(kind: type, result: Any, name: str) -> Any:
    if not isinstance(result, kind):
        raise GraphTypeError(f"the pass {name} must return its {kind.__name__}, not {type(result).__name__}")
    return result


def _info(opt_level: int | None, name: str, required: Names) -> PassInfo:
    if required:
        message = f"the pass {name} cannot require others by name"
        raise UnsupportedError(message, user_span(), hint=f"put {required[0]} before it in a Sequential")
    return PassInfo(opt_level or 0, name)


class Sequential(Pass):
    """Runs passes in order. Any function from a module to a module is a pass here."""

    def __init__(
        self, passes: Iterable[Transform] = (), opt_level: int = 0, name: str = "", required: Names = None
    ) -> None:
        self.passes, self.info = list(passes), _info(opt_level, name or "sequential", required)

    def _transform(self, mod: Any) -> Any:
        for each in self.passes:
            if not isinstance(each, Pass) or PassContext.current()._enables(each.info):
                mod = each(mod)
        return mod


class ModulePass(Pass):
    """`change` is given a copy of the module, which it may alter."""

    def __init__(self, name: str, change: Transform) -> None:
        self.info, self._change = PassInfo(0, name), change

    @classmethod
    def maker(cls, change: Callable[Concatenate[Any, _Options], Any]) -> Callable[_Options, Pass]:
        """Decorates `Name(graph, *options)`, so that `Name(*options)` makes the pass."""
        signature = inspect.Signature(list(inspect.signature(change).parameters.values())[1:])

        @functools.wraps(change)
        def make(*args: _Options.args, **named: _Options.kwargs) -> Pass:
            signature.bind(*args, **named)
            return cls(change.__name__, lambda graph: change(graph, *args, **named))

        make.__signature__ = signature  # type: ignore[attr-defined]
        return make

    def _transform(self, mod: Any) -> Any:
        return self._change(as_module(mod).clone())


class FunctionPass(ModulePass):
    """Changes each graph function of a module, or the one function that it is given."""

    def _transform(self, mod: Any) -> Any:
        return self._change(mod) if isinstance(mod, Function) else as_module(mod).map_functions(self._change)


def _apply_to_each(kind: type, change: Any, mod: Any, name: str) -> Any:
    """Runs a user's `change` on the module, or on each of its functions or dataflow blocks."""
    if kind is IRModule:
        return change(as_module(mod).clone(), PassContext.current())

    def checked(part: Any) -> Any:
        return _expect(kind, change(part, as_module(mod), PassContext.current()), name)

    def on_blocks(function: Function) -> Function:
        analysis.check_well_formed(function := walk.map_all(function, kind, checked))
        return function

    return FunctionPass(name, checked if kind is Function else on_blocks)._transform(mod)


def _decorator(method: str, kind: type) -> Callable[..., Any]:
    def declare(
        pass_func: Any = None, opt_level: int | None = None, name: str | None = None, required: Names = None
    ) -> Any:
        """Make a pass of a function, or a class of passes of a class."""
        if pass_func is None:
            return lambda decorated: declare(decorated, opt_level, name, required)
        info, is_class = _info(opt_level, name or pass_func.__name__, required), inspect.isclass(pass_func)

        def transform(self: Any, mod: Any) -> Any:
            return _apply_to_each(kind, getattr(self, method) if is_class else pass_func, mod, info.name)

        members = {"info": info, "_transform": transform, "__doc__": pass_func.__doc__}
        made = type(pass_func.__name__, (pass_func,) * is_class + (Pass,), members)
        return made if is_class else made()

    return declare


module_pass = _decorator("transform_module", IRModule)
function_pass = _decorator("transform_function", Function)
dataflowblock_pass = _decorator("transform_dataflowblock", DataflowBlock)


@ModulePass.maker
def ApplyPassToFunction(
    mod: Any, transform: Transform, func_name_regex: str, error_if_no_function_matches_regex: bool = False
) -> IRModule:
    """Runs `transform`, but changes only the functions whose whole name matches."""
    chosen = [name for name in mod if re.fullmatch(func_name_regex, name)]
    if not chosen and error_if_no_function_matches_regex:
        raise GraphError(f"no function matches {func_name_regex!r}; there are {list(mod)}")
    # No pass deletes a public function or changes its signature, so the old callers stay right.
    private = [name for name in mod if isinstance(mod[name], Function) and not mod.is_public(name)]
    exposed = mod.clone()
    exposed.update({name: mod[name].with_attr("global_symbol", name) for name in private})
    after = transform(exposed)
    for name in analysis.reachable(after, [name for name in chosen if name in after]):
        if name in chosen or name not in mod:
            mod[name] = after[name].without_attr("global_symbol") if name in private else after[name]
    return mod


# These names are TVM's, for pipelines that only lower a graph, as the build does.
_PIPELINES: dict[str, Callable[..., Any]] = {
    name: functools.partial(ModulePass, name, IRModule.clone) for name in ("default", "default_build", "zero")
}


def get_pipeline(name: str = "zero", **kwargs: Any) -> Any:
    if name not in _PIPELINES:
        raise UnsupportedError(f"there is no pipeline {name!r}", hint=f"there are {', '.join(_PIPELINES)}")
    return _PIPELINES[name](**kwargs)


def register_pipeline(name: str) -> Callable[[Any], Any]:
    """A decorator for a function that makes a pass."""

    def register(make: Any) -> Any:
        if _PIPELINES.setdefault(name, make) is not make:
            raise GraphError(f"a pipeline named {name!r} is registered already")
        return make

    return register
