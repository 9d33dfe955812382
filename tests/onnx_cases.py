"""ONNX's own node cases. `python -m onnx_cases [PATTERN]`, from this folder, runs all and counts them.

A case whose inputs hold shapes or axes is refused as it stands, so it runs again with those as constants.
"""

import argparse
import collections
import re
import warnings

import numpy as np
import onnx

from zellige import graph
from zellige.errors import UnsupportedError
from zellige.graph.arrays import NDArray


def all_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _with_constants(model, inputs):
    """The model with its first input alone left as one, and that input."""
    bound = onnx.ModelProto()
    bound.CopyFrom(model)
    kept = 0 if model.graph.node[0].op_type in ("Range", "ConstantOfShape") else 1
    for value, given in list(zip(model.graph.input, inputs, strict=True))[kept:]:
        bound.graph.initializer.append(onnx.numpy_helper.from_array(_array(given), value.name))
    return bound, inputs[:kept]


def _compare(found, expected, case):
    found = found if isinstance(found, tuple) else (found,)
    for ours, theirs in zip((NDArray(x).numpy() for x in found), map(_array, expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if "float" not in theirs.dtype.name:
            np.testing.assert_array_equal(ours, theirs)
            continue
        # As ONNX's own runner does.
        rtol = max(case.rtol, 2**-6) if theirs.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(ours.astype(np.float64), theirs.astype(np.float64), rtol, case.atol)


def outcome(case, target="cpu"):
    """Whether the case is right or refused; anything else raises. No target means the reference."""
    ((inputs, expected),), model, verdict = case.data_sets, case.model, "right"
    try:
        try:
            module = graph.from_onnx(model)
        except UnsupportedError as error:
            if "only at run time" not in error.message:
                raise
            (model, inputs), verdict = _with_constants(model, inputs), "right with constants"
            module = graph.from_onnx(model)
    except UnsupportedError as error:
        named = [node.op_type for node in model.graph.node] + [repr(x.name) for x in model.graph.input]
        assert any(name in error.message for name in named), error
        return f"refused: {error.message}"
    arrays = list(map(_array, inputs))
    _compare(
        graph.build(module, target)(*arrays) if target else graph.evaluate(module, *arrays), expected, case
    )
    return verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--target", default="cpu", help="or '' for the NumPy reference")
    parser.add_argument("--verbose", action="store_true")
    options, counts = parser.parse_args(), collections.Counter()
    for case in (case for case in all_cases() if re.search(options.pattern, case.name)):
        try:
            verdict = outcome(case, options.target)
        except Exception as error:
            verdict = f"WRONG: {type(error).__name__} {' '.join(str(error).split())[:400]}"
        counts[verdict.partition(":")[0]] += 1
        if options.verbose or verdict.startswith("WRONG"):
            print(case.name, verdict, flush=True)
    print(dict(counts))
    return counts["WRONG"] > 0


if __name__ == "__main__":
    raise SystemExit(main())
