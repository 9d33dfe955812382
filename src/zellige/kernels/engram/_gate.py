"""The gate that adds a looked-up value to each stream, by how well the stream matches its key."""

import math
from typing import Any

import torch

import zellige.language as T
from zellige.kernels import _calls as calls
from zellige.kernels import _macros as macros
from zellige.kernels._calls import HIDDEN, STREAMS, TOKENS, fixed, tile_function, tiler
from zellige.kernels._checks import reject
from zellige.kernels._macros import TOKEN_MASK, PartialSums, fill, floats, halves, like, strided, total, zeros
from zellige.kernels._tile_sizes import VECTOR
from zellige.kernels.utils import next_power_of_two

_WEIGHT: Any = halves(STREAMS, HIDDEN)
_FUSED: Any = floats(STREAMS, HIDDEN)
_SAVED: Any = floats(TOKENS, STREAMS)


@tile_function()
def fused_weight(weight_hidden: _WEIGHT, weight_embed: _WEIGHT) -> torch.Tensor:
    """The float32 product of the two norms' weights."""
    tile, out = tiler().stream(weight_hidden.shape[1], 8), like(floats(*weight_hidden.shape))
    macros.write_each(tile, out, lambda *at: T.float32(weight_hidden[at]) * T.float32(weight_embed[at]))
    return out


@tile_function("hidden_states", only_if="inplace")
def engram_gate_fwd(
    hidden_states: strided((TOKENS, STREAMS, HIDDEN), T.bfloat16),
    kv: strided((TOKENS, STREAMS + 1, HIDDEN), T.bfloat16),
    weight_fused: _FUSED,
    eps: T.float32,
    clamp_value: T.float32,
    save_for_backward: bool = True,
    image_token_mask: TOKEN_MASK = None,
    inplace: bool = False,
) -> tuple[Any, ...]:
    """`(output, dot, gate_score, rstd_x, rstd_k)`; the last four are None without `save_for_backward`."""
    if inplace and save_for_backward:
        reject("save_for_backward", "False, since inplace overwrites what the backward pass needs", True)
    streams, hidden = weight_fused.shape
    tile, output = tiler().whole_rows(hidden, 16), hidden_states if inplace else like(hidden_states)
    saved = [like(floats(TOKENS, streams)) for _ in range(4) if save_for_backward]
    with T.Kernel(tile.down(TOKENS) * streams, threads=tile.threads) as block:
        row0, s = block // streams * tile.rows, block % streams
        x, k = (T.alloc_fragment(tile.shape, T.bfloat16) for _ in "xk")
        dots, x_squares, k_squares = (zeros(tile.rows) for _ in "dxk")
        for chunk in T.serial(tile.chunks):
            col0 = chunk * tile.cols
            fill(x, lambda i, j: hidden_states[row0 + i, s, col0 + j])
            fill(k, lambda i, j: kv[row0 + i, s, col0 + j])
            terms = [T.alloc_fragment(tile.shape, T.float32) for _ in "dxk"]
            for i, j in T.Parallel(*tile.shape, coalesced_width=VECTOR):
                own, key = T.float32(x[i, j]), T.float32(k[i, j])
                terms[0][i, j] = own * weight_fused[s, col0 + j] * key
                terms[1][i, j] = own * own
                terms[2][i, j] = key * key
            for fragment, sums in zip(terms, (dots, x_squares, k_squares), strict=True):
                T.reduce_sum(fragment, sums, dim=1, clear=False)
        gates = T.alloc_fragment((tile.rows,), T.float32)
        for i in T.Parallel(tile.rows):
            rstd_x, rstd_k = T.rsqrt(x_squares[i] / hidden + eps), T.rsqrt(k_squares[i] / hidden + eps)
            z = dots[i] * rstd_x * rstd_k * hidden**-0.5
            gates[i] = macros.sigmoid(T.copysign(T.sqrt(T.max(T.abs(z), clamp_value)), z))
            for tensor, value in zip(saved, (dots[i], gates[i], rstd_x, rstd_k), strict=False):
                tensor[row0 + i, s] = value
        for chunk in T.serial(tile.chunks):
            for i, j in T.Parallel(*tile.shape):
                row, col = row0 + i, chunk * tile.cols + j
                own = T.float32(x[i, j] if tile.chunks == 1 else hidden_states[row, s, col])
                gated = own + gates[i] * T.float32(kv[row, streams, col])
                result = gated if image_token_mask is None else T.Select(image_token_mask[row], own, gated)
                output[row, s, col] = result
    return output, *(saved or [None] * 4)


@tile_function()
def engram_gate_bwd(
    grad_out: halves(TOKENS, STREAMS, HIDDEN),
    hidden_states: halves(TOKENS, STREAMS, HIDDEN),
    kv: halves(TOKENS, STREAMS + 1, HIDDEN),
    weight_fused: _FUSED,
    dot: _SAVED,
    gate_score: _SAVED,
    rstd_x: _SAVED,
    rstd_k: _SAVED,
    clamp_value: T.float32,
    image_token_mask: TOKEN_MASK = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`(grad_x, grad_kv, grad_w_partial)`. The last is for `grad_w_reduce`."""
    (streams, hidden), workers = weight_fused.shape, calls.num_sms()
    grad_x, grad_kv, each = like(hidden_states), like(kv), list(range(streams))
    grad_w_partial = like(floats(workers, streams, hidden))
    tile = tiler().whole_rows(hidden, VECTOR, threads=min(max(4 * next_power_of_two(hidden), 128), 1024))
    # The sums of all streams would spill from the registers, so as many as fit stay in shared memory.
    # The factors and one reduction's scratch need room there too.
    in_shared, machine = 0, calls.machine()
    if machine.is_gpu and tile.chunks == 1:
        room = machine.shared_bytes // T.float32.bytes - 3 * tile.rows * streams
        in_shared = room // math.prod(tile.shape) - 1
    # If room is left, `grad_out` waits there for the second pass, since the cache loses some of it.
    stages = in_shared >= 1.5 * streams

    def if_text(row: Any, value: Any) -> Any:
        """What is saved for an image token may be anything."""
        return value if image_token_mask is None else T.Select(image_token_mask[row], 0.0, value)

    @T.macro
    def pull(row0: Any, staged: list[Any]) -> list[Any]:
        """Write the value's gradient, and return each stream's sums of `grad_out * value`."""
        pulls = [zeros(tile.rows) for _ in each]
        for chunk in T.serial(tile.chunks):
            terms = [T.alloc_fragment(tile.shape, T.float32) for _ in each]
            for i, j in T.Parallel(*tile.shape, coalesced_width=VECTOR):
                row, col = row0 + i, chunk * tile.cols + j
                grads = [T.float32(grad_out[row, s, col]) for s in each]
                v = T.float32(kv[row, streams, col])
                gated = [grads[s] * gate_score[row, s] for s in each]
                grad_kv[row, streams, col] = if_text(row, total(gated))
                for s in each:
                    terms[s][i, j] = grads[s] * v
                    if stages:
                        staged[s][i, j] = grad_out[row, s, col]
            for s in each:
                T.reduce_sum(terms[s], pulls[s], dim=1, clear=False)
        return pulls

    with T.Kernel(workers, threads=tile.threads) as worker:
        grad_w = [PartialSums(tile, grad_w_partial, worker, s, in_shared=s < in_shared) for s in each]
        slopes, by_x, by_k = (T.alloc_shared((tile.rows, streams), T.float32) for _ in "sxk")
        staged = [T.alloc_shared(tile.shape, T.bfloat16) for _ in each if stages]
        for step in T.serial(tile.steps(TOKENS, worker, workers)):
            row0 = tile.first_row(step, worker, workers)
            for i, s in T.Parallel(tile.rows, streams):
                at: Any = row0 + i, s
                gate, size, c = gate_score[at], T.abs(dot[at]), hidden**-0.5 * rstd_x[at] * rstd_k[at]
                is_flat = size * c < clamp_value or row0 + i >= TOKENS
                slopes[i, s] = T.Select(is_flat, 0.0, gate * (1 - gate) * 0.5 * T.rsqrt(T.quick_div(size, c)))
                for factors, rstd in ((by_x, rstd_x), (by_k, rstd_k)):
                    factors[i, s] = dot[at] * rstd[at] * rstd[at] * (1 / hidden)
            for s, pulls in enumerate(pull(row0, staged)):
                for chunk in T.serial(tile.chunks):
                    for i, j in T.Parallel(*tile.shape, coalesced_width=VECTOR):
                        row, col, e = row0 + i, chunk * tile.cols + j, pulls[i] * slopes[i, s]
                        x, k = T.float32(hidden_states[row, s, col]), T.float32(kv[row, s, col])
                        grad = T.float32(staged[s][i, j] if stages else grad_out[row, s, col])
                        w = weight_fused[s, col]
                        grad_x[row, s, col] = grad + if_text(row, e * (k * w - x * by_x[i, s]))
                        grad_kv[row, s, col] = if_text(row, e * (x * w - k * by_k[i, s]))
                        grad_w[s].terms[i, j] += if_text(row, e * x * k)
                    grad_w[s].end_chunk(chunk * tile.cols)
        for sums in grad_w:
            sums.finish()
    return grad_x, grad_kv, grad_w_partial


@tile_function("grad_weight_hidden", "grad_weight_embed")
def grad_w_reduce(
    grad_w_partial: floats(fixed("parts", least=0), STREAMS, HIDDEN),
    weight_hidden: _WEIGHT,
    weight_embed: _WEIGHT,
    grad_weight_hidden: _FUSED,
    grad_weight_embed: _FUSED,
) -> None:
    """Sum the partial gradients of the fused weight, and add each factor's share to its float32 gradient."""
    workers, streams, hidden = grad_w_partial.shape
    tile = tiler().columns(streams * hidden, workers)
    with T.Kernel(T.ceildiv(hidden, tile.cols), streams, threads=tile.threads) as (block, s):
        col0 = block * tile.cols
        # These are read first, so that nothing is waited for after the sums.
        operands = grad_weight_hidden, grad_weight_embed, weight_hidden, weight_embed
        held = [T.alloc_fragment((tile.cols,), operand.dtype) for operand in operands]
        for operand, fragment in zip(operands, held, strict=True):
            T.copy(operand[s, col0], fragment)
        sums = macros.column_sums(tile, workers, lambda row, j: grad_w_partial[row, s, col0 + j])
        for j in T.Parallel(tile.cols):
            grad_weight_hidden[s, col0 + j] = held[0][j] + sums[j] * T.float32(held[3][j])
            grad_weight_embed[s, col0 + j] = held[1][j] + sums[j] * T.float32(held[2][j])
