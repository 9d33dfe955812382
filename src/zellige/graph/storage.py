"""Saving and loading modules.

A saved module is one safetensors file. Its metadata holds `format`, `version`, the `script` text,
the `dtypes` of the constants and a `sha256` over all of that. Tensor `"<i>"` is the script's
constant number i, stored as unsigned integers of its width if NumPy itself lacks its dtype.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from zellige import dtypes
from zellige.graph.errors import GraphError
from zellige.graph.module import IRModule, as_module
from zellige.graph.nodes import Constant, Function
from zellige.graph.script.printer import CONSTANTS, Printer
from zellige.graph.script.text import from_source
from zellige.runtime.files import write_whole

FORMAT = "zellige.graph"
VERSION = 1

_INDEX_KERNEL = (
    r'R\.call_tir\(R\.kernel\("check_indices", "{}"\), \((.*?),\), .*tir_vars=R\.shape\(\[(.*)\]\)\)'
)
_EARLIER_SPELLINGS = {
    _INDEX_KERNEL.format("303c455fcfe220b1"): r"R.check_indices(\1, \2)",
    _INDEX_KERNEL.format("b3c121f68dfab9d3"): r"R.check_indices(\1, \2, from_end=True)",
    r"(: R\.Tuple\(.* = )(R\.split\(.*, indices_or_sections=(?:1|\[\]), .*)": r"\1(\2,)",
}
"""Files of version 1 may name the index check as a kernel, and take a split into one part as a tuple."""


def _checksum(script: str, dtype_names: str, arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256(f"{script}\n{dtype_names}".encode())
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _storable(constant: Constant) -> np.ndarray:
    dtype = dtypes.parse(constant.struct_info.dtype)
    is_foreign = dtype.is_narrow_float and dtype != "float16"
    return constant.array.view(dtypes.unsigned(dtype.bits).as_numpy()) if is_foreign else constant.array


def save(graph: IRModule | Function, path: str | os.PathLike[str]) -> None:
    """Write a module, or a function as a module, to one file. Tile kernels are saved by name only."""
    from safetensors.numpy import save as serialize

    module = as_module(graph)
    printer = Printer(module)
    script = printer.text(module)
    arrays = [_storable(constant) for constant in printer.constants]
    dtype_names = " ".join(constant.struct_info.dtype for constant in printer.constants)
    metadata = {"format": FORMAT, "version": str(VERSION), "script": script, "dtypes": dtype_names}
    metadata["sha256"] = _checksum(script, dtype_names, arrays)
    write_whole(path, [serialize({str(i): array for i, array in enumerate(arrays)}, metadata)])


def load(path: str | os.PathLike[str], kernels: Mapping[str, Any] | None = None) -> IRModule:
    """Read a module that `save` wrote. `kernels` gives its tile kernels by name. Nothing is executed."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != FORMAT:
                raise GraphError(f"{path} is a safetensors file, but holds no Zellige graph")
            if metadata.get("version") != str(VERSION):
                message = f"{path} has format version {metadata.get('version')}; this Zellige reads {VERSION}"
                raise GraphError(message, hint="upgrade Zellige")
            names = metadata.get("dtypes", "")
            arrays = [file.get_tensor(str(i)) for i in range(len(names.split()))]
    except SafetensorError as error:
        hint = "read script text with from_source"
        raise GraphError(f"{path} is truncated or is no saved graph: {error}", hint=hint) from None
    script = metadata.get("script", "")
    if metadata.get("sha256") != _checksum(script, names, arrays):
        raise GraphError(f"{path} was altered after it was saved: its checksum does not match")
    typed = (x.view(dtypes.parse(name).as_numpy()) for x, name in zip(arrays, names.split(), strict=True))
    predefined = {"metadata": {CONSTANTS: [Constant(array, copy=False) for array in typed]}}
    for pattern, replacement in _EARLIER_SPELLINGS.items():
        script = re.sub(pattern, replacement, script)
    return as_module(from_source(script, predefined, kernels=kernels, filename=f"<{path}>"))
