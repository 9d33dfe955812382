"""Sorts, scatters and histograms, of which the routing of a mixture of experts is made, beside eager mode."""

import pytest
import torch

import zellige
from zellige import graph
from zellige.graph import R
from zellige.graph.aten import importer
from zellige.torch_backend import report


def in_one_graph(function, *calls, dynamic=None, **tolerances):
    runnable = torch.compile(function, backend="zellige", fullgraph=True, dynamic=dynamic)
    for arguments in calls:
        with report() as seen:
            torch.testing.assert_close(
                runnable(*arguments), function(*arguments), equal_nan=True, **tolerances
            )
        assert seen.zellige_share == 1 and len(seen.graphs) == 1, str(seen)
    return seen.graphs[0]


def exported(function, *arguments):
    class Calls(torch.nn.Module):
        def forward(self, *arguments):
            return function(*arguments)

    return graph.from_exported_program(torch.export.export(Calls(), arguments))


def with_ties(*shape, device):
    x = torch.randint(-9, 9, shape, device=device).float()
    return torch.where(x == 8, torch.nan, torch.where(x.abs() == 7, x * torch.inf, x))


def test_short_rows_are_sorted(backend):
    def function(x, n, distinct):
        return x.sort(stable=True), n.sort(dim=0, descending=True, stable=True), distinct.topk(3)

    n = torch.tensor([[-(2**63)], [2**63 - 1], [0], [-(2**63)], [5]], device=backend.device)
    distinct = torch.randperm(60, device=backend.device).view(5, 12).bfloat16()
    in_one_graph(function, (with_ties(3, 7, device=backend.device), n, distinct))


def test_long_rows_are_merged(device):
    def function(x, distinct):
        return x.sort(stable=True, descending=True), distinct.topk(5, largest=False)

    distinct = torch.randperm(5123, device=device).int()
    in_one_graph(function, (with_ties(2, 2100, device=device), distinct))


def test_a_gpu_merges_rows_without_a_race():
    x, distinct = with_ties(1030, device="cpu"), torch.randperm(4200).int()
    with zellige.target("simulator"):
        in_one_graph(lambda x, distinct: (x.sort(stable=True), distinct.topk(2)), (x, distinct))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float64])
def test_the_first_of_long_rows_are_those_of_a_stable_sort(device, dtype):
    info = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
    odd = [info.min, info.max, 0, 1, *[-0.0, -torch.nan, -torch.inf] * dtype.is_floating_point]
    x = torch.tensor(odd, dtype=dtype)[torch.randint(len(odd), (11, 1500))]
    x[1], x[2], x[3], x[4] = info.min, info.max, torch.arange(1500) // 6, x[4].sort().values
    largest = dtype != torch.int64
    built = graph.build(exported(lambda x: [x.topk(k, largest=largest) for k in (0, 70, 1500)], x))
    # On a GPU torch itself puts a NaN by its sign.
    found, expected = [each.cpu() for each in built(x.to(device))], x.sort(descending=largest, stable=True)
    for values, order in zip(found[::2], found[1::2], strict=True):
        assert torch.equal(order, expected.indices[:, : order.shape[1]])
        assert torch.equal(values.nan_to_num(), x.gather(1, order).nan_to_num())
    assert [each.shape[1] for each in found[::2]] == [0, 70, 1500]


def test_rows_of_any_length_are_sorted(device):
    calls = [(with_ties(n, device=device),) for n in (5, 1024, 1025, 33000)]
    in_one_graph(lambda x: x.sort(stable=True), *calls, dynamic=True)


def scatters(x, at, rows):
    flags, across = x > 0, at[:2].expand(5, 2)
    return (
        x.index_copy(0, at, rows),
        x.index_add(0, at // 2, rows, alpha=2),
        x.index_add(-1, at // 2, x[:, :3]),
        x.index_fill(1, at - 5, 7),
        x.index_put((at - 5, at), rows[0, :3]),
        flags.long().index_put((at[:, None] // 2, at // 3), at, accumulate=True),
        x.index_put((flags,), x[0, 0]),
        x.scatter(1, across, x * 2),
        x.scatter(1, across[:3], 3.0),
        x.scatter_add(0, across // 2, x),
        flags.long().scatter_add(1, across // 2, across),
    )


def test_scatters(device):
    x, rows = torch.randn(5, 6, device=device), torch.randn(3, 6, device=device)
    in_one_graph(scatters, (x, torch.tensor([4, 0, 1], device=device), rows))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, at: x.index_copy(0, at, x[:2]),
        lambda x, at: x.index_add(0, at, x[:2]),
        lambda x, at: x.scatter(0, at, 1.0),
        lambda x, at: x.scatter_add(0, at, x),
    ],
)
def test_an_invalid_index_is_refused(function):
    runnable, x = torch.compile(function, backend="zellige"), torch.ones(4)
    for index in (4, -1):
        with pytest.raises((IndexError, RuntimeError)):
            function(x, torch.tensor([0, index]))
        with pytest.raises(zellige.errors.ExecutionError, match="out of range"):
            runnable(x, torch.tensor([0, index]))


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_rows_are_added_atomically_for_a_gpu(backend, dtype):
    types = ((4, 3), dtype), ((50,), "int64"), ((50, 3), dtype)
    params = [graph.Var("x", R.Tensor(*each)) for each in types]
    body = graph.ops.indexing.combine_rows(*params, "add", in_order=False)
    built = graph.build(graph.Function(params, importer.body_of([body])))
    x, at, rows = (
        torch.randint(4, shape, device=backend.device).to(getattr(torch, to)) for shape, to in types
    )
    assert torch.equal(built(x, at, rows)[0], x.index_add(0, at, rows))


def test_histograms(device):
    def function(few, many):
        return few.histc(49, 0, 49), few.histc(48, 0, 47), many.histc(100, -1.5, 2.25)

    few = torch.cat([torch.arange(-2.0, 52), torch.tensor([torch.nan, torch.inf, -torch.inf])])
    in_one_graph(function, (few.to(device), torch.randn(3000, device=device)))


def test_a_histogram_of_integers_as_a_gpu_makes_it(monkeypatch):
    monkeypatch.setattr(importer, "objection_to", lambda node: None)  # Torch's CPU kernel takes only floats.
    experts = torch.randint(-1, 9, (40,), dtype=torch.int32)
    with torch._subclasses.FakeTensorMode():
        module = exported(lambda x: x.histc(8, 0, 7), torch.empty(40, dtype=torch.int32, device="cuda"))
    (found,) = graph.build(module)(experts)
    torch.testing.assert_close(found, experts.float().histc(8, 0, 7).int())


def test_shifts_and_running_products(backend):
    def function(n, counts, x):
        narrow, by = n.to(torch.uint8), counts.to(torch.uint8)
        return n >> 3, n << counts, n >> counts, narrow >> by, narrow << by, n.int() >> 40, x.cumprod(0)

    counts = torch.tensor([-1, 0, 1, 7, 8, 63, 64, 65], device=backend.device)
    n = torch.tensor([[-77], [201]], device=backend.device)
    in_one_graph(function, (n, counts, torch.rand(300, device=backend.device) / 5 + 0.9))


def experts(x, scores, up, down):
    weights, chosen = scores.softmax(-1).topk(2)
    chosen, order = chosen.flatten().sort()
    ends = chosen.float().histc(len(up), 0, len(up) - 1).cumsum(0, dtype=torch.int32)
    rows = torch._grouped_mm(torch._grouped_mm(x[order // 2], up.mT, ends).relu(), down, ends)
    return (torch.empty_like(rows).index_copy_(0, order, rows).view(-1, 2, 16) * weights[..., None]).sum(1)


def test_a_mixture_of_experts_is_one_graph(device):
    up, down = torch.randn(2, 5, 32, 16, device=device, dtype=torch.bfloat16) / 8
    tokens = [(torch.randn(n, 16).to(up), torch.randn(n, 5, device=device), up, down) for n in (3, 70)]
    for each in (up, down):
        torch._dynamo.mark_static(each)
    in_one_graph(experts, *tokens, dynamic=True, rtol=0.02, atol=0.01)


def test_a_grouped_product_checks_its_ends():
    x, weights = torch.randn(6, 8), torch.randn(3, 8, 4)
    types = (x.shape, "float32"), (weights.shape, "float32"), ((3,), "int32")
    params = [graph.Var("x", R.Tensor(tuple(shape), dtype)) for shape, dtype in types]
    function = graph.Function(params, importer.body_of([R.grouped_matmul(*params)]))
    built, ends = graph.build(function), torch.tensor([2, 2, 5], dtype=torch.int32)
    expected = torch.cat([x[:2] @ weights[0], x[2:5] @ weights[2], torch.zeros(1, 4)])
    torch.testing.assert_close(built(x, weights, ends)[0], expected)
    torch.testing.assert_close(
        graph.evaluate(function, x.numpy(), weights.numpy(), ends.numpy())[0], expected.numpy()
    )
    for wrong in (ends.flip(0), ends + 2):
        with pytest.raises(zellige.errors.ExecutionError, match="ends fall, or pass"):
            built(x, weights, wrong)


def test_an_exported_program_writes_its_arguments():
    def step(cache, at, new):
        return cache.index_copy_(0, at, new).sum()

    cache, at, new = torch.zeros(4, 2), torch.tensor([2]), torch.ones(1, 2)
    total, written = graph.build(exported(step, cache.clone(), at, new))(cache, at, new)
    assert total == 2 and written is cache and cache[2].all()


def test_a_result_is_filled_part_by_part(device):
    def function(x):
        out = x.new_zeros(4, 6)
        column, sums = out[:, 1], []
        for row in range(4):
            out[row, row:] = x[row:] * 2
            sums.append(column.sum())
        out[1:3] += 1
        return out, column, sums

    in_one_graph(function, (torch.randn(6, device=device),))
