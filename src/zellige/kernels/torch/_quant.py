"""References for `quant` and `transform`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from zellige.kernels import config
from zellige.kernels.quant.types import QuantTensor
from zellige.kernels.utils import align, ceil_div, str_to_dtype

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _decode(data: torch.Tensor) -> torch.Tensor:
    if data.dtype.is_floating_point:
        return data.float()
    values = torch.tensor([*_E2M1_MAGNITUDES, *(-m for m in _E2M1_MAGNITUDES)], device=data.device)
    return values[torch.stack((data & 15, data >> 4 & 15), dim=-1).flatten(-2).long()]


def _encode(x: torch.Tensor, fmt: str) -> torch.Tensor:
    if fmt == "e4m3":
        return x.clamp(-448, 448).to(torch.float8_e4m3fn)
    size = x.abs().nan_to_num(6.0)
    codes = (x.signbit() & ~x.isnan()) * 8
    for lower in range(7):
        midpoint = (_E2M1_MAGNITUDES[lower] + _E2M1_MAGNITUDES[lower + 1]) / 2
        codes = codes + (size >= midpoint if lower % 2 else size > midpoint)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.int8)


def _pack(scales: torch.Tensor) -> torch.Tensor:
    """The exponents of each four scales along the last axis, as one word."""
    exponents = F.pad(scales.view(torch.int32) >> 23, (0, -scales.shape[-1] % 4))
    first, second, third, fourth = (exponents[..., byte::4] << 8 * byte for byte in range(4))
    return first | second | third | fourth


def _unpack(words: torch.Tensor) -> torch.Tensor:
    exponents = torch.stack([words >> shift & 255 for shift in (0, 8, 16, 24)], dim=-1)
    return (exponents << 23).view(torch.float32).flatten(-2)


def _per_element(sf: torch.Tensor, block: Sequence[int], shape: torch.Size) -> torch.Tensor:
    if sf.dtype == torch.int32:
        sf = _unpack(sf.T).T if block[1] == 1 else _unpack(sf)
    return sf.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def cast_back(x: QuantTensor, fmt: str, block_size: tuple[int, int] = (32, 32)) -> torch.Tensor:
    values = _decode(x[0])
    return (values * _per_element(x[1], block_size, values.shape)).to(str_to_dtype(fmt))


def cast(
    x: torch.Tensor | QuantTensor,
    fmt: str,
    block_size: tuple[int, int] = (32, 32),
    sf: torch.Tensor | None = None,
    x_block_size: tuple[int, int] | None = None,
    round_sf: bool = False,
    use_tma_aligned_col_major_sf: bool = False,
    use_packed_ue8m0: bool = False,
    use_e4m3_sf: bool = False,
) -> Any:
    """`(data, sf)` for blocks of any size, or only the data if `sf` is given."""
    data = _decode(x[0]) if isinstance(x, tuple) else x.float()
    old = _per_element(x[1], x_block_size or (), data.shape) if isinstance(x, tuple) else 1.0
    (tokens, hidden), (rows, cols) = data.shape, block_size

    def encoded(inverses: torch.Tensor) -> torch.Tensor:
        return _encode(data * old * inverses if cols == 1 else data * (old * inverses), fmt)

    if sf is not None:
        return encoded(1 / _per_element(sf, block_size, data.shape))
    sizes = F.pad((data * old).abs(), (0, -hidden % cols, 0, -tokens % rows))
    amax = sizes.view(ceil_div(tokens, rows), rows, ceil_div(hidden, cols), cols).amax((1, 3))
    amax = amax.clamp(min=config.get_amax_clamp_for_quant(fmt, use_e4m3_sf))
    # A tensor, since torch turns division by a number into multiplication by its reciprocal.
    limit = torch.full_like(amax, 448 if fmt == "e4m3" else 6)
    scales, inverses = amax / limit, limit / amax
    if round_sf:
        bits = (amax * (1 / limit)).view(torch.int32)
        scales = ((bits + (2**23 - 1)) >> 23 << 23).view(torch.float32)
    elif use_e4m3_sf:
        scales = _encode(scales, "e4m3")
    inverses = 1 / scales.float() if round_sf or use_e4m3_sf else inverses
    result = encoded(_per_element(inverses, block_size, data.shape))
    if use_packed_ue8m0:
        scales = _pack(scales.T).T.contiguous() if cols == 1 else _pack(scales)
    if use_tma_aligned_col_major_sf:
        pitch = align(scales.shape[0], 16 // scales.element_size())
        scales = scales.new_empty_strided(scales.shape, (1, pitch)).copy_(scales)
    return result, scales


def batched_transpose_weight_sf(
    sf: Sequence[torch.Tensor], block_size: int, transpose_sf1s: Sequence[bool]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    def words_by_rows(scales: torch.Tensor) -> torch.Tensor:
        return _pack(scales).mT.repeat_interleave(block_size, dim=-1).contiguous()

    return [
        (words_by_rows(scales).mT, words_by_rows(scales.mT) if transposes else words_by_rows(scales.mT).mT)
        for scales, transposes in zip(sf, transpose_sf1s, strict=True)
    ]


def _live_rows(x: torch.Tensor, psum: torch.Tensor | None, alignment: int | None = None) -> torch.Tensor:
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    if psum is None:
        return rows >= 0
    alignment = alignment or config.get_token_alignment()
    starts = (F.pad(psum, (1, 0))[:-1] + alignment - 1) // alignment * alignment
    return ((rows >= starts) & (rows < psum)).any(1, keepdim=True)


def get_mapping_from_psum(x: torch.Tensor, psum_num_tokens_per_expert: torch.Tensor) -> torch.Tensor:
    """Which rows of `x` belong to an expert."""
    return _live_rows(x, psum_num_tokens_per_expert)[:, 0]


def _row_weights(weights: torch.Tensor | None, factor: float | None) -> Any:
    return 1.0 if weights is None else weights[:, None] * (1.0 if factor is None else factor)


def swiglu_forward(
    x: torch.Tensor,
    psum_num_tokens_per_expert: torch.Tensor | None = None,
    topk_weights: torch.Tensor | None = None,
    routed_scaling_factor: float | None = None,
    clamp_value: float | None = None,
    clamped_count: torch.Tensor | None = None,
) -> torch.Tensor:
    """The float32 result, on padding rows too."""
    gate, up = x.float().chunk(2, dim=-1)
    if clamp_value is not None:
        if clamped_count is not None:
            live = _live_rows(x, psum_num_tokens_per_expert).expand_as(gate)
            events = gate > clamp_value, up > clamp_value, up < -clamp_value, live
            clamped_count += torch.stack([(event & live).sum() for event in events])
        gate, up = gate.clamp(max=clamp_value), up.clamp(-clamp_value, clamp_value)
    return gate / (1 + (-gate).exp()) * up * _row_weights(topk_weights, routed_scaling_factor)


def swiglu_backward(
    x: torch.Tensor,
    grad_out: torch.Tensor,
    psum_num_tokens_per_expert: torch.Tensor | None = None,
    topk_weights: torch.Tensor | None = None,
    routed_scaling_factor: float | None = None,
    clamp_value: float | None = None,
    alignment: int | None = None,
) -> tuple[torch.Tensor, ...]:
    """`(x_grad[, weight_grad], act_out)` in float32."""
    live = _live_rows(x, psum_num_tokens_per_expert, alignment)
    raw_gate, raw_up = x.float().chunk(2, dim=-1)
    limit = torch.inf if clamp_value is None else clamp_value
    gate, up, d = raw_gate.clamp(max=limit), raw_up.clamp(-limit, limit), grad_out.float().flatten(0, -2)
    weights, denominator = _row_weights(topk_weights, routed_scaling_factor), 1 + (-gate).exp()
    s, act = 1 / denominator, gate / denominator * up
    p = d * weights * s
    gate_grad = (p * up * (1 + gate * (1 - s))).masked_fill(raw_gate > limit, 0)
    x_grad = torch.cat((gate_grad, (p * gate).masked_fill(raw_up.abs() > limit, 0)), dim=1).where(live, 0)
    act_out = (act * weights).where(live, 0)
    if topk_weights is None:
        return x_grad, act_out
    factor = 1.0 if routed_scaling_factor is None else routed_scaling_factor
    return x_grad, (d * act).where(live, 0).sum(1) * factor, act_out


def norm_forward_ref(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    eps: float,
    residual: torch.Tensor | None = None,
    out_scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`(out, rstd, z)`."""
    z = x if residual is None else x + residual
    rstd = torch.rsqrt(z.float().square().mean(-1) + eps)
    gain = out_scale if weight is None else weight.float() * out_scale
    return (z.float() * rstd.unsqueeze(-1) * gain).to(x.dtype), rstd, z


def norm_backward_ref(
    out_grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    rstd: torch.Tensor,
    residual_out_grad: torch.Tensor | None = None,
    out_scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`(x_grad, weight_grad or None)`, the second in float32."""
    n, d = x.float() * rstd.unsqueeze(1), out_grad.float() * out_scale
    v = d if weight is None else d * weight
    x_grad = (v - n * (n * v).mean(1, keepdim=True)) * rstd.unsqueeze(1)
    if residual_out_grad is not None:
        x_grad = x_grad + residual_out_grad
    return x_grad.to(x.dtype), None if weight is None else (n * d).sum(0)


def rotary_embedding_ref(
    x: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    positions: torch.Tensor | None = None,
    seqlen_offsets: int = 0,
    interleaved: bool = False,
    conjugate: bool = False,
) -> torch.Tensor:
    """A rotated copy of `x`. Channels past the rotated ones are kept."""
    rows = seqlen_offsets + (torch.arange(x.shape[-3], device=x.device) if positions is None else positions)
    half = cos.shape[-1]
    cos, sin = cos[rows].unsqueeze(-2), sin[rows].unsqueeze(-2) * (-1 if conjugate else 1)
    pairs = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half))
    axis = -1 if interleaved else -2
    a, b = pairs.unbind(axis)
    rotated = torch.stack((a * cos - b * sin, a * sin + b * cos), dim=axis).flatten(-2)
    return torch.cat((rotated.to(x.dtype), x[..., 2 * half :]), dim=-1)
