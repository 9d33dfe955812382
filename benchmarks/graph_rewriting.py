"""Seconds to merge QKV groups, through the `tvm` API. `graphs.py` runs it under Zellige and under TVM."""

import json
import sys
import time

from tvm import relax
from tvm.relax.dpl import PatternContext, is_op, rewrite_bindings, wildcard
from tvm.script import relax as R

WIDTH = 64


def qkv_groups(count, is_chained):
    inputs = [
        relax.Var(f"x{i}", R.Tensor((2, 8, WIDTH), "float32")) for i in range(1 if is_chained else count)
    ]
    weights = [relax.Var(f"w{i}", R.Tensor((WIDTH, WIDTH), "float32")) for i in range(3 * count)]
    builder, results = relax.BlockBuilder(), []
    with builder.function("main", inputs + weights):
        with builder.dataflow():
            for group in range(count):
                x = results.pop() if is_chained and group else inputs[group]
                q, k, v = (builder.emit(R.matmul(x, w)) for w in weights[3 * group : 3 * group + 3])
                results.append(builder.emit(R.add(R.add(q, k), v)))
            out = builder.emit_output(relax.Tuple(results))
        builder.emit_func_output(out)
    return builder.get()["main"]


def merge_seconds(function, count):
    with PatternContext() as context:
        x, weights = wildcard(), [wildcard() for _ in range(3)]
        products = [is_op("relax.matmul")(x, weight) for weight in weights]

    def merge(found, _):
        merged = R.matmul(found[x], R.concat([found[weight] for weight in weights], axis=1))
        slices = (R.strided_slice(merged, [2], [WIDTH * i], [WIDTH * (i + 1)]) for i in range(3))
        return {found[product]: part for product, part in zip(products, slices, strict=True)}

    start = time.process_time()
    rewritten = rewrite_bindings(context, merge, function)
    seconds = time.process_time() - start
    values = [binding.value for binding in rewritten.body.blocks[0].bindings]
    assert sum(isinstance(v, relax.Call) and v.op.name == "relax.matmul" for v in values) == count
    return seconds


if __name__ == "__main__":
    repeats, times = int(sys.argv[1]), {}
    for kind in ("independent", "chained"):
        for count in (100, 1000):
            function = qkv_groups(count, kind == "chained")
            times[f"{kind} {count}"] = min(merge_seconds(function, count) for _ in range(repeats))
    print(json.dumps(times))
