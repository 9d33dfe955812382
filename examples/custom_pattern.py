"""Give SmolLM2 a kernel of your own: SwiGLU is found by a pattern and replaced by a tile program."""

import torch
import transformers

import zellige
import zellige.language as T
from zellige.graph import R, dpl

Vector = T.Tensor((T.dynamic("n"),), T.float32)


@T.prim_func
def swiglu(gate: Vector, up: Vector, out: Vector):
    with T.Kernel(T.ceildiv(out.shape[0], 1024), threads=128) as block:
        for i in T.Parallel(1024):
            at = block * 1024 + i
            out[at] = gate[at] * T.sigmoid(gate[at]) * up[at]


def replace(call, found):
    flat = [R.flatten(found[gate]), R.flatten(found[up])]
    return R.reshape(R.call_tir(swiglu, flat, flat[0].struct_info), call.struct_info.shape)


gate, up = dpl.wildcard(), dpl.wildcard()
pattern = dpl.is_op("relax.multiply")(dpl.is_op("relax.nn.silu")(gate), up)
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, num_hidden_layers=4)
compiled = torch.compile(model, backend="zellige", options={"rules": [(pattern, replace)]})
tokens = torch.randint(1000, (2, 24))
with torch.no_grad(), zellige.torch_backend.report() as report:
    torch.testing.assert_close(compiled(tokens).logits, model(tokens).logits, rtol=1e-3, atol=1e-3)
print(report, f"\nswiglu replaced {report.graphs[0].script().count('swiglu')} matches")
