"""The two ways to ask for tuning: the decorator `autotune` and the builder `AutoTuner`."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, replace
from typing import Any, Self

from zellige.autotuner.search import AutotuneResult, Config, Search
from zellige.autotuner.trials import Settings
from zellige.autotuner.winners import TunedOnCalls, Winners
from zellige.entry import keys
from zellige.entry.binding import ABSENT, binder
from zellige.entry.jit import JITFunction, jit, runtime_names, table_for, variant
from zellige.entry.kernel import JITKernel, signature_of
from zellige.errors import ArgumentError
from zellige.profiler.supply import can_be_made_up
from zellige.runtime.dynamo import opaque

Configs = Iterable[Config] | Callable[..., Iterable[Config]]
_Names = Iterable[str]
_Args = tuple[Any, ...]
_Named = dict[str, Any]

_PASS_CONFIGS = "pass_configs"
_WITHOUT_EFFECT = frozenset(
    {"backend", "cache_input_tensors", "early_stop", "use_pipeline", "enable_grouped_compile"}
    | {"group_compile_size", "benchmark_devices", "benchmark_multi_gpu"}
)
"""TileLang's keywords for the mechanics of its own search."""

_captured: ContextVar[list[Any] | None] = ContextVar("zellige.autotune_inputs", default=None)


@contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Within the block, tuning runs on copies of these arguments. They may be given as one list."""
    is_list = len(inputs) == 1 and isinstance(inputs[0], list | tuple)
    token = _captured.set(list(inputs[0] if is_list else inputs))
    try:
        yield
    finally:
        _captured.reset(token)


def get_autotune_inputs() -> list[Any] | None:
    """The arguments of the enclosing `set_autotune_inputs`."""
    return _captured.get()


def _updated(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    known = [each.name for each in fields(Settings)]
    if unknown := sorted(changes.keys() - {*known, *_WITHOUT_EFFECT}):
        raise ArgumentError(f"the autotuner has no option {unknown[0]!r}", hint=f"it has {', '.join(known)}")
    return replace(settings, **{name: changes[name] for name in known if name in changes})


def _checked(configs: Iterable[Config], function: JITFunction) -> list[Config]:
    listed, parameters = list(configs), function.signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for config in listed:
        if not isinstance(config, Mapping):
            raise ArgumentError(f"configs: expected a list of dicts of keywords, got the item {config!r}")
        unknown = [name for name in config if name not in (*parameters, _PASS_CONFIGS)]
        if unknown and not takes_any:
            message = f"configs: {function.name} has no parameter {unknown[0]!r}"
            raise ArgumentError(message, hint=f"it has {', '.join(parameters)}")
    return listed


def _candidate(function: JITFunction, args: _Args, named: _Named, config: Config) -> JITKernel:
    keywords = {name: value for name, value in config.items() if name != _PASS_CONFIGS}
    return variant(function, function.get_tir(*args, **named, **keywords), config.get(_PASS_CONFIGS))


class TunedFunction:
    """What `@autotune` returns. It is called as the `@jit` function is, without the tuned parameters."""

    def __init__(
        self, jitted: JITFunction, configs: Configs, settings: Settings, shared: _Names, by_magnitude: _Names
    ) -> None:
        functools.update_wrapper(self, jitted.func)
        self.jit_impl, self._settings, self._unspecialised = jitted, settings, frozenset(shared)
        self._by_magnitude = [by_magnitude] if isinstance(by_magnitude, str) else [*by_magnitude]
        self._configs = configs if callable(configs) else _checked(configs, jitted)
        self._winners: dict[Hashable, JITKernel] = {}
        self._ways: dict[Hashable, tuple[Callable[..., Any], keys.Table[Any]]] = {}

    @opaque
    def __call__(self, /, *args: Any, **named: Any) -> Any:
        entry, runtime = self._entry(args, named)
        if isinstance(entry, Winners):
            return entry.run(runtime, self._tune, args, named, runtime, entry)
        return self.jit_impl(*args, **named) if entry is self.jit_impl else entry

    def compile(self, /, *args: Any, **named: Any) -> Any:
        """The tuned kernel, which is not run."""
        entry, runtime = self._entry(args, named)
        if entry is self.jit_impl:
            return self.jit_impl.compile(*args, **named)
        if not isinstance(entry, Winners):
            return entry
        if any(arg is ABSENT for arg in runtime):
            return self._tune(args, named, None)
        return entry.find(runtime, lambda: self._tune(args, named, runtime, entry))

    def __reduce__(self) -> str:
        return self.jit_impl.__reduce__()

    def get_tir(self, /, *args: Any, **named: Any) -> Any:
        return self.compile(*args, **named).prim_func

    def get_kernel_source(self, /, *args: Any, **named: Any) -> str:
        return self.compile(*args, **named).get_kernel_source()

    def _entry(self, args: _Args, named: _Named) -> tuple[Any, tuple[Any, ...]]:
        """What serves these compile-time arguments, and the run-time ones.

        That is the untuned function, a kernel of a lazy function, or the kernels of an eager one.
        """
        way = len(args), *named
        if way not in self._ways:
            self._ways[way] = self._new_way(len(args), named)
        bind, entries = self._ways[way]
        fixed, runtime = bind(*args, **named)
        return entries.get(fixed) or entries.add(fixed, self._new_entry(args, named)), runtime

    def _new_way(self, count: int, named: Iterable[str]) -> tuple[Callable[..., Any], keys.Table[Any]]:
        """Each way to spell a call has its own table, as passing a parameter's default turns tuning off."""
        function, runtime = self.jit_impl, runtime_names(self.jit_impl)
        parameters = list(function.signature.parameters.values())
        if runtime is not None and not any(each.kind is each.VAR_KEYWORD for each in parameters):
            sizes = [name for name in named if name not in function.signature.parameters]
            parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in sizes]
        bind = binder(inspect.Signature(parameters), function.name, runtime or (), is_partial=True)
        fixed = [each.name for each in parameters if each.name not in (runtime or ())]
        return bind, table_for(function, fixed)

    def _new_entry(self, args: _Args, named: _Named) -> Any:
        given = self._given(args, named)
        if any(name in given for config in self._configs_for(args, named) for name in config):
            return self.jit_impl
        if runtime_names(self.jit_impl) is None:
            return self._lazy_kernel(args, named)
        return Winners(not self._settings.skip_check, self._by_magnitude)

    def _given(self, args: _Args, named: _Named) -> dict[str, Any]:
        return {**self.jit_impl.signature.bind_partial(*args).arguments, **named}

    def _configs_for(self, args: _Args, named: _Named) -> list[Config]:
        if not callable(self._configs):
            return self._configs
        takes_arguments = bool(inspect.signature(self._configs).parameters)
        return _checked(self._configs(*args, **named) if takes_arguments else self._configs(), self.jit_impl)

    def _lazy_kernel(self, args: _Args, named: _Named) -> JITKernel:
        settings, build = self._settings, functools.partial(_candidate, self.jit_impl, args, named)
        if settings.skip_check and self._sharing_key(args, named) in self._winners:
            return self._tune(args, named, None)
        search = Search(self.jit_impl.name, self._configs_for(args, named), build, settings)
        winners = Winners(not settings.skip_check, self._by_magnitude)
        tune = functools.partial(self._tune, args, named, family=winners, search=search)
        if can_be_made_up(signature_of(search.sample).inputs):
            return tune(None)
        kernel = TunedOnCalls(search.sample, winners, tune)
        if _captured.get() is None and not settings.supply_prog:
            return kernel
        winner = tune(None)
        return kernel if winners.tells_apart(winner) else winner

    def _tune(
        self,
        args: _Args,
        named: _Named,
        actual: Sequence[Any] | None,
        family: Winners | None = None,
        search: Search | None = None,
    ) -> JITKernel:
        build = functools.partial(_candidate, self.jit_impl, args, named)
        key, settings = self._sharing_key(args, named), self._settings
        favourite = family and family.favourite(actual or ())
        earlier = favourite or self._winners.get(key)
        if earlier and settings.skip_check:
            kernel = build(earlier.config or {})
            kernel.config = earlier.config
            kernel.latency, kernel.ref_latency = earlier.latency, earlier.ref_latency
            if family and actual is not None:
                family.add(kernel, actual)
            return kernel
        search = search or Search(self.jit_impl.name, self._configs_for(args, named), build, settings)
        inputs = actual if favourite or (actual and self._by_magnitude) else _captured.get()
        if inputs is None:
            inputs = search.generate_inputs() if actual is None or settings.supply_prog else actual
        if family:
            family.magnitudes(search.sample, inputs)  # A wrong name should not wait for the search.
        kernel = search.run(inputs, earlier).kernel
        if family:
            family.add(kernel, inputs)
            # The inputs of the trials may have had other sizes than the call's.
            if actual and not family.checked_for(actual):
                family.add(kernel := search.run(actual, kernel).kernel, actual)
        if key is not None:
            self._winners[key] = kernel
        return kernel

    def _sharing_key(self, args: _Args, named: _Named) -> Hashable:
        """Calls with equal keys share one search, as `do_not_specialize` asks."""
        if not self._unspecialised or self._by_magnitude:
            return None
        runtime = runtime_names(self.jit_impl) or ()
        return frozenset(
            (name, getattr(value, "shape", None), getattr(value, "dtype", None))
            if name in runtime
            else (name, keys.freeze(value, name))
            for name, value in self._given(args, named).items()
            if name not in self._unspecialised
        )


def autotune(
    func: JITFunction | None = None,
    *,
    configs: Configs,
    do_not_specialize: Iterable[str] | None = None,
    by_magnitude: Iterable[str] = (),
    **settings: Any,
) -> Any:
    """Decorate a `@jit` function so that it picks the fastest of `configs`, a list of keyword dicts.

    `configs` may be a function of the call's arguments. A call that passes any tuned parameter is not
    tuned. Each power of two of the dynamic sizes named in `by_magnitude` gets a search of its own.
    The other keywords are `warmup`, `rep`, `timeout`, `supply_type`, `supply_prog`, `ref_prog`,
    `rtol`, `atol`, `max_mismatched_ratio`, `skip_check`, `manual_check_prog` and `early_stop_factor`.
    """
    chosen = _updated(Settings(), settings)

    def decorate(function: Any) -> TunedFunction:
        if not isinstance(function, JITFunction):
            message = f"autotune expected a @jit function, got {type(function).__name__}"
            raise ArgumentError(message, hint="put @autotune above @jit")
        return TunedFunction(function, configs, chosen, do_not_specialize or (), by_magnitude)

    return decorate if func is None else decorate(func)


class AutoTuner:
    """Tunes a plain function from a configuration's keywords to a `T.prim_func`."""

    def __init__(self, fn: Callable[..., Any], configs: Configs) -> None:
        self.configs, self._settings = configs, Settings()
        self._function = fn if isinstance(fn, JITFunction) else jit(fn)

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Any], configs: Configs) -> Self:
        return cls(kernel, configs)

    def set_compile_args(self, out_idx: Any = None, target: object = None, **keywords: Any) -> Self:
        """Takes the keywords of `jit`."""
        self._function = jit(self._function.func, out_idx=out_idx, target=target, **keywords)
        return self

    def set_profile_args(self, **settings: Any) -> Self:
        """Takes the keywords of `autotune`."""
        self._settings = _updated(self._settings, settings)
        return self

    def run(
        self,
        warmup: float | None = None,
        rep: float | None = None,
        timeout: float | None = None,
        **others: Any,
    ) -> AutotuneResult:
        changes = {"warmup": warmup, "rep": rep, "timeout": timeout, **others}
        settings = _updated(self._settings, {name: v for name, v in changes.items() if v is not None})
        configs = _checked(self.configs() if callable(self.configs) else self.configs, self._function)
        build = functools.partial(_candidate, self._function, (), {})
        return Search(self._function.name, configs, build, settings).run(_captured.get())
