"""`sample` against a sort in float64."""

import math

import pytest
import torch

from zellige.errors import ArgumentError, ExecutionError
from zellige.kernels import _sampling, sample
from zellige.kernels._calls import traced

INF, NAN = math.inf, math.nan


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def probabilities(logits, temperature, top_k, top_p):
    """For tensors of options, one for each row."""
    values, order = logits.double().nan_to_num(-INF, INF, -INF).sort(descending=True, stable=True)
    past_k = (torch.arange(logits.shape[1]) >= top_k[:, None]) & (top_k[:, None] > 0)
    chances = (values / temperature[:, None]).masked_fill(past_k, -INF).softmax(1)
    ahead = chances.cumsum(1) - chances
    chances = chances.masked_fill((ahead >= top_p[:, None]) & (ahead > 0), 0)
    return torch.zeros_like(chances).scatter(1, order, chances / chances.sum(1, keepdim=True))


def random_call(rows, vocabulary, dtype=torch.float32):
    """Every other row is full of ties, and all have holes."""
    logits = 3 * torch.randn(rows, vocabulary)
    logits[::2] = logits[::2].round()
    logits[:, 1::7], logits[:, 2::11] = -INF, NAN

    def each(*choices):
        return torch.tensor(choices)[torch.randint(len(choices), (rows,))]

    top_k = each(0, 0, 1, 3, 50, vocabulary // 2, vocabulary + 1)
    return logits.to(dtype), each(0.3, 1.0, 7.0), top_k, each(0.0, 0.07, 0.53, 0.91, 1.0)


def test_tokens_are_among_those_that_a_sort_keeps_and_follow_their_seeds():
    call = random_call(16, 131075, torch.bfloat16)
    seeds, steps = torch.arange(16), torch.arange(16) % 3
    tokens = torch.stack([sample(*call, seed=seeds, offset=steps + step) for step in range(8)], 1)
    assert (probabilities(*call).gather(1, tokens) > 0).all() and (tokens[:, 0] != tokens[:, 1]).any()
    moved = sample(*(tensor.flip(0) for tensor in call), seed=seeds.flip(0), offset=steps.flip(0))
    assert torch.equal(moved.flip(0), tokens[:, 0])


def test_the_distribution_is_right():
    rows, (logits, *_) = 4000, random_call(2, 300)
    for row, *options in [(1, 1.5, 0, 1.0), (0, 2.0, 7, 1.0), (0, 3.0, 0, 0.6), (1, 4.0, 40, 0.3)]:
        options = [torch.tensor([option]).expand(rows) for option in options]
        tokens = sample(logits[row].expand(rows, -1), *options, seed=2)
        expected = rows * probabilities(logits[row, None], *(option[:1] for option in options))[0]
        seen, is_common = tokens.bincount(minlength=300), expected > 5
        assert torch.equal(seen[is_common | (expected == 0)] > 0, is_common[is_common | (expected == 0)])
        chi_square, freedom = ((seen - expected) ** 2 / expected)[is_common].sum(), int(is_common.sum())
        assert chi_square < freedom + 4 * math.sqrt(2 * freedom)


def test_every_target_draws_the_same_tokens(backend):
    tokens = sample(*(tensor.to(backend.device) for tensor in random_call(8, 300)), seed=3, offset=2**40)
    assert tokens.tolist() == [59, 184, 283, 122, 272, 187, 152, 28]  # From the CPU.


@pytest.mark.gpu
@pytest.mark.parametrize(("vocabulary", "dtype"), [(128256, torch.float32), (262147, torch.bfloat16)])
def test_a_gpu_draws_the_tokens_of_the_cpu(vocabulary, dtype):
    call = random_call(256, vocabulary, dtype)
    assert torch.equal(sample(*(tensor.cuda() for tensor in call), seed=4).cpu(), sample(*call, seed=4))


def test_ties_infinities_and_rows_without_a_token():
    logits = torch.full((400, 300), -INF)
    logits[:, [299, 40, 7]] = torch.tensor([0.0, 0.0, -0.0])

    def drawn(*options):
        return set(sample(logits, *options, seed=5).tolist())

    assert drawn() == drawn(INF) == drawn(1e-45) == {7, 40, 299}
    assert drawn(1, 2) == drawn(1, None, 0.5) == {7, 40}
    assert drawn(0) == drawn(1, 1) == drawn(1, None, 0) == {7}
    logits[:, [3, 200]] = INF
    assert drawn() == {3, 200}
    logits[::2], logits[1::2] = NAN, -INF
    assert drawn() == drawn(1, 5, 0.5) == {-1}
    assert sample(logits[:0], seed=5).shape == (0,)


def test_a_huge_temperature_brings_back_logits_whose_difference_overflows():
    logits = torch.tensor([[3e38, -3e38] + [-INF] * 298]).expand(4000, -1)
    share = sample(logits, 3e38, seed=1).float().mean()
    assert abs(share - (logits[0] / 3e38).softmax(0)[1]) < 0.02


def test_bad_options_are_refused():
    logits = torch.randn(2, 300)
    for name, value in [("temperature", -1), ("top_p", NAN), ("top_k", 2.5), ("top_p", torch.ones(3))]:
        with pytest.raises(ArgumentError, match=name):
            sample(logits, **{name: value}, seed=0)
    with pytest.raises(ExecutionError, match="out of range"):
        sample(logits, torch.tensor([1.0, -1.0]), torch.tensor(0), torch.tensor(1.0), seed=0)


def test_steps_share_one_compiled_graph():
    logits = torch.randn(5, 300)

    def step(logits, offset):
        return sample(logits, 0.8, 20, 0.9, seed=6, offset=offset)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for offset in range(12):
        assert torch.equal(compiled(logits, offset), step(logits, offset))


def test_shares_are_exact_without_the_float64_that_ascend_lacks():
    assert "float64" not in traced(sample, torch.empty(2, 64), seed=0).script()
    edges = [0, 1, 2**31 - 1, 2**31, 3 * 2**40 + 5, 2**61, 2**62 - 1, 2**62]
    parts = _sampling._part_of(torch.tensor(edges)[:, None], torch.tensor(edges))
    assert parts.tolist() == [[total * fraction >> 62 for fraction in edges] for total in edges]
