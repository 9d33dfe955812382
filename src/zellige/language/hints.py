"""Annotations of a kernel or a program. Most change its speed only."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from zellige.errors import ProgramError, UnsupportedError
from zellige.ir import Func, Kernel, walk
from zellige.language import tracer, values
from zellige.language.arrays import Array
from zellige.language.values import Number

_UNMODELLED_ATTRIBUTES = {
    "tilelang_out_idx": "pass out_idx to jit or compile, or return what T.empty made",
    "cluster_dims": "pass cluster_dims to T.Kernel",
}


def use_swizzle(panel_size: int, order: str = "row", enable: bool = True) -> None:
    """Run the blocks in panels of `panel_size` rows or columns, so that neighbours share cached data."""
    launch, size = tracer.open_launch("T.use_swizzle"), values.to_constant(panel_size, "panel_size")
    if order not in ("row", "col", "column"):
        raise ProgramError(f'the order of T.use_swizzle is "row" or "column", got {order!r}')
    if enable and size > 0:
        launch.hints["swizzle"] = size, "row" if order == "row" else "column"


def annotate_min_blocks_per_sm(count: int) -> None:
    """Ask for few enough registers that `count` blocks fit on one multiprocessor."""
    blocks = values.to_constant(count, "the number of blocks")
    if blocks < 1:
        raise ProgramError(f"T.annotate_min_blocks_per_sm needs at least 1, got {blocks}")
    tracer.open_launch("T.annotate_min_blocks_per_sm").hints["min_blocks"] = blocks


def annotate_even_blocks(are_even: bool = True) -> None:
    """Say whether blocks' work is equal or sorted, so that multiprocessors can take them in fixed turns."""
    tracer.open_launch("T.annotate_even_blocks").hints["even_blocks"] = bool(are_even)


def annotate_safe_value(safe_value_map: Mapping[Array, Number]) -> None:
    """From here to the end of the kernel, reads outside these global tensors give a value other than zero."""
    launch = tracer.open_launch("T.annotate_safe_value")
    for array, value in safe_value_map.items():
        if not isinstance(array, Array) or array.buffer.scope != "global":
            raise ProgramError(f"T.annotate_safe_value takes global tensors, got {array!r}")
        launch.safe_values[array.buffer] = array.to_stored(values.pin(value))


def annotate_pass_configs(configs: Mapping[Any, Any]) -> None:
    """Compile this program with these `pass_configs`. Those that its caller gives prevail."""
    func_attr({"tilelang_pass_configs": configs})


def annotate_compile_flags(flags: str | Iterable[str]) -> None:
    """Compile this program with these `compile_flags`, and those that its caller gives."""
    func_attr({"tilelang_compile_flags": flags})


def func_attr(attrs: Mapping[str, Any]) -> None:
    """Give this program attributes, as `with_attr` does."""
    now = tracer.current("an annotation of the program")
    now.attributes += [(key, _checked_attribute(key, value)) for key, value in attrs.items()]


def _checked_attribute(key: str, value: Any) -> Any:
    if key == "tilelang_compile_flags":
        return (value,) if isinstance(value, str) else tuple(value or ())
    if key == "tilelang_pass_configs":
        if not isinstance(value, Mapping | None):
            raise ProgramError(f"pass configs are a dict, got {type(value).__name__}")
        return dict(value or {})
    if key in _UNMODELLED_ATTRIBUTES:
        raise UnsupportedError(f"the attribute {key!r} is not supported", hint=_UNMODELLED_ATTRIBUTES[key])
    return value


def _as_data(value: Any) -> Any:
    """Hints are printed for the cache's key, and saved in exports."""
    if isinstance(value, Mapping):
        return tuple((str(key), _as_data(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_as_data, value))
    value = value.item() if hasattr(value, "item") else value
    return value if isinstance(value, int | float | None) else str(value)


def with_attribute(func: Func, key: str, value: Any) -> Func:
    """Any attribute but its name and its options is a note that no result depends on."""
    data, name = _checked_attribute(key, value), key.removeprefix("tilelang_")

    def extend(kernel: Kernel) -> list[Kernel]:
        return [replace(kernel, hints={**kernel.hints, name: (*kernel.hints.get(name, ()), *_as_data(data))})]

    if key in ("tilelang_pass_configs", "tilelang_compile_flags"):
        return replace(func, body=walk.rewrite_statements(func.body, walk.only(Kernel, extend)))
    return replace(func, name=str(data)) if key == "global_symbol" else func


def ignored_hint(*args: Any, **named: Any) -> None:
    """Accepted for TileLang's sake. A program means the same without it."""
