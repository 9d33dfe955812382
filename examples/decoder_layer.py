"""A Llama-style decoder layer as a graph with a symbolic sequence length, checked against PyTorch.

The graph spells out its norms and its attention. The build finds them, merges Q, K and V and also
gate and up, and fuses the rest.
"""

import torch
import torch.nn.functional as F

from zellige import graph
from zellige.graph import R


class DecoderLayer(torch.nn.Module):
    def __init__(self, hidden=256, heads=8, key_heads=2, inner=704):
        super().__init__()
        self.heads, self.key_heads, self.head_size = heads, key_heads, hidden // heads
        keys = key_heads * self.head_size
        self.q, self.k, self.v, self.o = (
            torch.nn.Linear(hidden, n, bias=False) for n in (hidden, keys, keys, hidden)
        )
        self.gate, self.up = (torch.nn.Linear(hidden, inner, bias=False) for _ in range(2))
        self.down = torch.nn.Linear(inner, hidden, bias=False)
        self.attention_norm, self.mlp_norm = (torch.nn.RMSNorm(hidden, eps=1e-5) for _ in range(2))

    def forward(self, x, cos, sin):
        def heads(y):
            return y.unflatten(-1, (-1, self.head_size)).transpose(1, 2)

        def rotate(y):
            low, high = y.chunk(2, -1)
            return y * cos + torch.cat([-high, low], -1) * sin

        h = self.attention_norm(x)
        q, k, v = rotate(heads(self.q(h))), rotate(heads(self.k(h))), heads(self.v(h))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))

    def example_inputs(self, tokens):
        like = self.q.weight
        angles = torch.arange(tokens)[:, None] / 10000 ** torch.linspace(0, 1, self.head_size // 2).repeat(2)
        return [x.to(like) for x in (torch.randn(1, tokens, like.shape[1]), angles.cos(), angles.sin())]


def as_graph(layer):
    """The layer as a function of `x`, `cos` and `sin`, with its weights as constants."""
    dtype, hidden, size = layer.q.weight.dtype, layer.q.in_features, layer.head_size
    n = graph.Symbol("n")
    x = graph.Var("x", R.Tensor((1, n, hidden), dtype))
    cos, sin = (graph.Var(name, R.Tensor((n, size), dtype)) for name in ("cos", "sin"))

    def linear(y, module):
        return R.linear(y, R.const(module.weight))

    def norm(y, module):
        spread = R.mean(y * y, axis=-1, keepdims=True) + R.const(module.eps, dtype)
        return y * R.rsqrt(spread) * R.const(module.weight)

    def heads(y):
        return R.permute_dims(R.reshape(y, (1, n, y.struct_info.shape[2] // size, size)), [0, 2, 1, 3])

    def rotate(y):
        halves = R.split(y, 2, axis=-1)
        return y * cos + R.concat([-halves[1], halves[0]], axis=-1) * sin

    def attend(q, k, v):
        k, v = (R.repeat(y, layer.heads // layer.key_heads, axis=1) for y in (k, v))
        scores = R.matmul(q, R.permute_dims(k, [0, 1, 3, 2])) * R.const(size**-0.5, dtype)
        future = R.triu(R.full((n, n), float("-inf"), dtype), 1)
        return R.matmul(R.nn.softmax(scores + future), v)

    builder = graph.BlockBuilder()
    with builder.function("main", [x, cos, sin]):
        with builder.dataflow():
            h = builder.emit(norm(x, layer.attention_norm), "h")
            q, k, v = (builder.emit(heads(linear(h, getattr(layer, name))), name) for name in "qkv")
            attended = R.reshape(
                R.permute_dims(attend(rotate(q), rotate(k), v), [0, 2, 1, 3]), (1, n, hidden)
            )
            mixed = builder.emit(x + linear(attended, layer.o), "mixed")
            h = builder.emit(norm(mixed, layer.mlp_norm), "h")
            gated = R.nn.silu(linear(h, layer.gate)) * linear(h, layer.up)
            out = builder.emit_output(mixed + linear(gated, layer.down), "out")
        builder.emit_func_output(out)
    return builder.get()


if __name__ == "__main__":
    layer = DecoderLayer().to("cuda" if torch.cuda.is_available() else "cpu").requires_grad_(False)
    built = graph.build(as_graph(layer))
    print(built.explain())
    for tokens in (1, 37, 200):
        inputs = layer.example_inputs(tokens)
        torch.testing.assert_close(built(*inputs), layer(*inputs), rtol=1e-4, atol=1e-4)
        print(f"{tokens} tokens: matches PyTorch")
