"""Writes to inputs run in our kernels, in order with the reads around them."""

import pytest
import torch
import torch.nn.functional as F

import zellige
from zellige.graph.lowering.plan import Plan


@pytest.fixture
def plans(monkeypatch):
    made, routine = [], Plan.routine
    monkeypatch.setattr(Plan, "routine", lambda self, *args: made.append(self) or routine(self, *args))
    return made


def compare(function, make, device, **options):
    """The report of a compiled call, whose results, arguments and versions are eager mode's."""
    compiled = torch.compile(function, backend="zellige", fullgraph=True, **options)
    for _ in range(3):  # On a GPU the last call may be a replay.
        sides = []
        for each in function, compiled:
            torch.manual_seed(1)
            with torch.device(device):
                args = make()
            tensors = [x for x in args if isinstance(x, torch.Tensor)]
            versions = [x._version for x in tensors]
            with zellige.torch_backend.report() as report:
                results = each(*args)
            sides.append(
                (results, tensors, [x._version > old for x, old in zip(tensors, versions, strict=True)])
            )
        torch.testing.assert_close(*sides, rtol=1e-4, atol=1e-4)
    return report


def decode(keys, values, at, q, k, v):
    keys.index_copy_(2, at, k.tanh())
    values[:, :, at] = v
    return F.scaled_dot_product_attention(q, keys, values)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cache_is_written_and_attended_to_in_one_graph(device, plans, dynamic):
    def make():
        caches, new = torch.randn(2, 2, 4, 40, 32), torch.randn(3, 2, 4, 3, 32)
        return *caches, torch.tensor([39, 0, 7]), *new

    report = compare(decode, make, device, dynamic=dynamic)
    assert not report.fallbacks and len(report.graphs) == 1
    if not dynamic:
        names = [step.name for step in plans[0].steps]
        # On the CPU, torch's attention gives its result in another layout.
        last = ["attention", "copy"] if device == "cpu" else ["attention"]
        assert names == ["check_indices", "tanh_update", "check_indices", "update", *last]
        writes = [step.formula for step in plans[0].steps if step.name.endswith("update")]
        assert [formula.extents for formula in writes] == [(2, 4, 3, 32)] * 2
        assert plans[0].agenda.slots_bytes[0].lo < 4 * 2 * 4 * 40 * 32  # No cache is copied.


def assign_a_slice(x, y, at):
    x[1:4, 2:6] = y[:3, :4].exp()


def assign_with_steps(x, y, at):
    x.T[::2, 1] = 7.0


def add_to_a_slice(x, y, at):
    x[2:, 1:] += y[2:, 1:]


def scale_all(x, y, at):
    return x.mul_(y)


def read_before(x, y, at):
    old = x.sin()
    x[0] = y[0]
    return old + x


def keep_the_old(x, y, at):
    old = x[1].clone()
    x.zero_()
    return old, x[1], x.clone()


def swap(x, y, at):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def shift(x, y, at):
    x[1:] = x[:-1] * 2


def centre(x, y, at):
    x -= x.mean(0)


def multiply_before(x, y, at):
    product = x @ y.T
    x[:, 0] = 1
    return product + x[:, :6]


def put_at_pairs(x, y, at):
    x[at, -1 - at] = y[0, :3]


def put_columns(x, y, at):
    x[1:, at] = y[1:, :1]
    return x.sum(1)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (assign_a_slice, 1), (assign_with_steps, 1), (add_to_a_slice, 1), (scale_all, 1), (read_before, 3),
        (keep_the_old, 3), (swap, 1), (shift, 2), (centre, 2), (multiply_before, 3), (put_at_pairs, 3),
        (put_columns, 3),
    ],
)  # fmt: skip
def test_writes_keep_their_order_among_reads(device, plans, function, kernels, is_transposed):
    def make():
        x = torch.randn(9, 6).T if is_transposed else torch.randn(6, 9)
        return x, torch.randn(6, 9), torch.tensor([5, 0, 2])

    assert not compare(function, make, device).fallbacks
    # One kernel can swap only tensors that lie in the same order.
    assert [len(plan.steps) for plan in plans] == [3 if function is swap and is_transposed else kernels]


def test_a_whole_input_is_written_in_the_order_of_its_memory(device, plans):
    def make():
        return (torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),)

    compare(lambda x: x.relu_(), make, device)
    assert [step.formula.domain for step in plans[0].steps] == [(120,)]


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float64), (torch.int8, torch.int64)])
def test_an_operand_may_be_wider_than_the_target(device, dtypes):
    def make():
        return [(torch.randn(4, 5) * 20).to(dtype) for dtype in dtypes]

    assert not compare(lambda x, y: x.mul_(y), make, device).fallbacks


def test_a_position_that_changes_needs_no_new_graph(device, plans):
    def store(cache, new, at):
        cache[:, at : at + 2] = new * 2

    for at in 2, 3, 6:
        compare(store, lambda at=at: (torch.randn(3, 10, 8), torch.randn(3, 2, 8), at), device, dynamic=True)
    assert [len(plan.steps) for plan in plans] == [1]


def test_arguments_that_overlap_only_later_stay_right(device):
    def step(x, y):
        x += 1
        return x * y

    def make(first):
        memory = torch.randn(16)
        return memory[:8], memory[first : first + 8]

    assert not compare(step, lambda: make(8), device).fallbacks
    assert "overlaps another" in str(compare(step, lambda: make(7), device))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.add_(10),
        lambda x: torch._foreach_add_([x], 10),
        lambda x: F.batch_norm(torch.full((2, 4), 10.0), x, torch.ones(4), training=True, momentum=1.0),
    ],
)
def test_so_they_do_in_a_graph_with_gradients(write):
    def step(x, y, weight):
        write(x)
        return y * weight

    compiled, weight = torch.compile(step, backend="zellige"), torch.ones(4, requires_grad=True)
    compiled(torch.zeros(4), torch.zeros(4), weight)
    memory = torch.zeros(6)
    assert compiled(memory[:4], memory[2:], weight).tolist() == [10, 10, 0, 0]


def test_a_view_that_torch_made_sees_the_write(device):
    def step(x):
        diagonal = x.diagonal()
        before = diagonal * 2
        x += 1
        return before + diagonal

    compare(step, lambda: (torch.randn(4, 4),), device)


def test_autograd_notices_the_write():
    weight, x = torch.ones(4, requires_grad=True), torch.ones(4)
    loss = (weight * x).sum()
    torch.compile(lambda x: x.add_(1), backend="zellige")(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_index_out_of_range_writes_nothing():
    cache = torch.zeros(4, 8)
    store = torch.compile(lambda cache, at, new: cache.index_copy_(0, at, new), backend="zellige")
    with pytest.raises(zellige.errors.ExecutionError, match="out of range"):
        store(cache, torch.tensor([1, 4]), torch.ones(2, 8))
    assert not cache.any()
