"""Effects, checks and numbers that a trace does not show, and that a compiled function must keep."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from zellige import graph
from zellige.errors import ArgumentError, ExecutionError, ShapeError, UnsupportedError
from zellige.torch_backend import report


def compiled(function, **keywords):
    return torch.compile(function, backend="zellige", **keywords)


NORMALISERS = {
    "batch": lambda x, mean, var: F.batch_norm(x, mean, var, training=True, momentum=0.25),
    "instance": lambda x, mean, var: F.instance_norm(x, mean, var),
    "native": lambda x, mean, var: torch.native_batch_norm(x, None, None, mean, var, True, 0.5, 1e-5),
    "update only": lambda x, mean, var: torch.batch_norm_update_stats(x.detach(), mean, var, 0.5),
}


@pytest.mark.parametrize("needs_gradients", [False, True])
@pytest.mark.parametrize("name", NORMALISERS)
def test_running_statistics_change_between_their_readers(device, name, needs_gradients):
    def function(x, mean, var):
        before = mean + var
        NORMALISERS[name](x, mean, var)
        return before, mean + var, x + 1

    x = (torch.randn(4, 3, 5, device=device) + 2).requires_grad_(needs_gradients)
    ours, theirs = ([torch.ones(3, device=device) for _ in range(2)] for _ in range(2))
    assert_close((compiled(function)(x, *ours), ours), (function(x, *theirs), theirs))


@torch.library.custom_op("zellige_tests::count_call", mutates_args=())
def count_call(counter: torch.Tensor) -> torch.Tensor:
    return counter.add_(1).clone()


@torch.library.custom_op("zellige_tests::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor, how: str) -> torch.Tensor:
    return {"shorter": x[1:].clone(), "narrower": x.half(), "transposed": x.T.contiguous().T}[how]


count_call.register_fake(torch.empty_like)
misdescribed.register_fake(lambda x, how: torch.empty_like(x))


def test_another_librarys_operator_may_write_what_it_does_not_declare():
    def function(counter):
        before = counter * 10
        count_call(counter)
        return before + counter

    assert compiled(function)(torch.ones(2)).tolist() == [12, 12]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_must_be_what_its_fake_says(dynamic):
    runnable, x = compiled(lambda x, how: misdescribed(x, how)[:, 1:] + 1, dynamic=dynamic), torch.randn(3, 4)
    assert_close(runnable(x, "transposed"), x[:, 1:] + 1)
    for how in ("shorter", "narrower"):
        with pytest.raises(ShapeError, match=r"(?s)misdescribed returned the shape.*test_like_eager.py"):
            runnable(x, how)


def test_a_written_input_is_returned_in_its_own_place():
    def function(followed, plain):
        followed.mul_(2)
        return plain * 5, plain.add_(1)

    found = compiled(function)(torch.ones(1, requires_grad=True).clone(), torch.ones(1))
    assert [each.item() for each in found] == [5, 2]


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_an_idle_dropout_returns_its_input(needs_gradients):
    def function(x):
        return F.dropout(torch.dropout(x, 0.0, True), training=False).add_(1) * 2

    x = torch.zeros(2, requires_grad=needs_gradients).clone()
    assert compiled(function, dynamic=True)(x).tolist() == [2, 2] and x.tolist() == [1, 1]


def test_what_autograd_cannot_trace_runs_in_torch():
    def function(x, row):
        x.tril_()
        kept = F.dropout(row, training=False)
        kept.copy_(kept.flip(0))

    x = torch.ones(2, 3, requires_grad=True).clone()
    compiled(function)(x, x[0])
    assert x.tolist() == [[0, 0, 1], [1, 1, 0]]


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_unused_draws_move_the_generator_once(device, needs_gradients):
    def function(x):
        F.dropout(x.exp(), 0.5)
        torch.rand(3, device=device)
        torch.empty_like(x).uniform_().zero_()
        return F.dropout(x, 0.5).sin() + torch.randn(8, device=device)

    def observe(function):
        torch.manual_seed(1)
        x = torch.ones(8, device=device, requires_grad=needs_gradients)
        y = function(x)
        return y, needs_gradients and torch.autograd.grad(y.sum(), x), torch.rand(4, device=device)

    assert_close(observe(compiled(function)), observe(function))


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_mask_must_fit_a_tensor_that_nothing_reads(needs_gradients):
    def function(x, mask):
        unused = x * 2
        unused[None, ..., mask, :] = 1
        return x + 1

    run, mask = compiled(function, dynamic=True), torch.ones(4, dtype=torch.bool)
    fitting, longer = (torch.zeros(2, n, 3, requires_grad=needs_gradients) for n in (4, 5))
    assert run(fitting, mask).eq(1).all()
    with pytest.raises(IndexError, match="mask"):
        run(longer, mask)


def test_a_view_is_of_the_right_one_of_two_inputs_that_overlap():
    x = torch.arange(4.0, requires_grad=True).view(2, 2).clone()
    _, found = compiled(lambda x, row: (x.mul_(2) + 1, row[1:]))(x, x[1])
    assert found.tolist() == [6] and found.data_ptr() == x[1, 1].data_ptr()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_list_operator_runs_beside_a_write_to_inputs_that_overlap(dynamic):
    def function(x, row, counts):
        torch._foreach_add_([counts], 1)
        x[x > 5] = 2
        return row * 2

    ours, theirs = ((x := torch.arange(24.0).view(3, 8)[:, ::2], x[0], torch.zeros(3)) for _ in range(2))
    assert_close((compiled(function, dynamic=dynamic)(*ours), ours), (function(*theirs), theirs))


@pytest.mark.parametrize("loss", [F.huber_loss, F.soft_margin_loss, F.binary_cross_entropy_with_logits])
def test_a_loss_of_two_dtypes_has_the_one_of_eager_mode(loss):
    wide = torch.tensor([0.25, 0.5, 1])
    for pair in ((wide, wide.half().flip(0)), (wide.half(), wide.flip(0))):
        torch.testing.assert_close(compiled(lambda a, b: loss(a, b))(*pair), loss(*pair), rtol=2e-3, atol=0)


def test_a_margin_loss_takes_no_halves_on_the_cpu():
    scores = torch.ones(2, 3, dtype=torch.float16, requires_grad=True)
    with pytest.raises(RuntimeError, match="float16"):
        compiled(lambda x, classes: F.multi_margin_loss(x, classes))(scores, torch.tensor([0, 2]))


@pytest.mark.parametrize("detach", [lambda x: x.data, torch.detach])
def test_gradients_written_into_a_detached_tensor_miss_its_source(detach):
    x, y = (torch.ones(2, requires_grad=True) for _ in range(2))
    source = y.clone()
    written = compiled(lambda x, source: detach(source.mul_(2)).copy_(x))(x, source)
    (written + source).sum().backward()
    assert x.grad.tolist() == [1, 1] and y.grad.tolist() == [2, 2]


def test_a_part_of_a_written_input_stays_a_view():
    x = torch.ones(2, 3, requires_grad=True).clone()
    row = compiled(lambda x: x.mul_(2).unbind()[1])(x)
    assert row.data_ptr() == x[1].data_ptr() and row.tolist() == [2, 2, 2]


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_fraction_is_not_written_into_integers(needs_gradients):
    with pytest.raises(RuntimeError, match="cast"):
        compiled(lambda x: (x * 2, x.long().mul_(0.5)))(torch.ones(2, requires_grad=needs_gradients))


def test_an_input_is_detached_in_place():
    x = torch.ones(2, requires_grad=True) * 2
    with torch.no_grad():
        compiled(lambda x: x.detach_() + 1)(x)
    assert not x.requires_grad


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x + k,
        lambda x, k: x + k * k * k % 1000,
        lambda x, k: torch.arange(k, k + 2) - x,
        lambda x, k: x[:k] * 2,
    ],
)
def test_an_integer_argument_may_outgrow_any_size(function):
    runnable, x = compiled(lambda x, k: function(x, k) if k > 0 else x), torch.tensor([3, -4])
    for k in (3, 4, 2**31 - 1, 2**31, 2**45 + 1, 6):
        assert torch.equal(runnable(x, k), function(x, k))


def test_a_number_that_follows_from_sizes_does_not_wrap_in_silence():
    runnable = compiled(lambda x: x + x.shape[0] * 3**38 % 1000, dynamic=True)
    assert runnable(torch.zeros(2)).tolist() == [2 * 3**38 % 1000] * 2
    with pytest.raises(ArgumentError, match="does not fit 64 bits"):
        runnable(torch.zeros(50))


def test_integers_wrap_as_torchs_do(device):
    def function(x):
        hashes = [
            torch.arange(8, dtype=d, device=device) * 30011 * 30011 * 7 for d in (torch.int16, torch.int32)
        ]
        return *(h.abs() // 7 for h in hashes), x.to(torch.uint8), x.new_zeros(8).byte().copy_(x)

    x = torch.tensor([-300.5, -128, -1.5, -0.5, 127, 200.9, 256, 70000], device=device)
    assert_close(compiled(function)(x), function(x))


def test_floats_wrap_into_narrow_signed_integers():
    x = torch.tensor([-129.5, 128, 40000])
    found = compiled(lambda x: (x.to(torch.int8), x.short()))(x)
    assert [each.tolist() for each in found] == [[127, -128, 64], [-129, 128, -25536]]


@torch.no_grad()
def test_equal_values_have_no_deviation(device):
    def function(x):
        ones, zeros = torch.ones_like(x[0]), torch.zeros_like(x[0])
        layer = F.layer_norm(x, (1000,), eps=1e-12), F.layer_norm(x, (1000,), ones, zeros, 1e-12)
        return *layer, F.group_norm(x.view(3, 4, 250), 2, eps=1e-12), x.std(1), torch.var_mean(x, 1)[0]

    x = torch.tensor([[0.1], [-123.456], [7e4 / 3]], device=device).repeat(1, 1000)
    assert not any(each.any() for each in compiled(function)(x))


def test_a_long_running_sum_does_not_drift():
    x = torch.full((3_000_000,), 0.1)
    assert_close(compiled(lambda x: x.cumsum(0))(x), x.double().cumsum(0).float(), rtol=5e-6, atol=0)


VALUE_CHECKS = {
    "one_hot": (lambda x, y: F.one_hot(y, 3) * x, [0, 2], [0, 3], [-1, 0]),
    "one_hot by keyword": (lambda x, y: F.one_hot(y, num_classes=3) * x, [0, 2], [2**32, 0]),
    "probabilities": (lambda x, y: F.binary_cross_entropy(x * y[0], x.detach()), [1], [9], [-1]),
    "targets": (
        lambda x, y: F.binary_cross_entropy(x, x.detach() * y[0], x[0].detach(), reduction="sum"),
        [1],
        [9],
    ),
    "quantile": (lambda x, y: x.quantile(y / 100), [50], [-1]),
    "labels": (lambda x, y: F.multilabel_margin_loss(x, y.expand(2, 3)), [1, -1, 0], [1, -1, 7]),
    "classes": (lambda x, y: F.cross_entropy(x, y), [2, -100], [3, 0]),
}


@pytest.mark.parametrize("needs_gradients", [False, True])
@pytest.mark.parametrize("name", VALUE_CHECKS)
def test_values_that_eager_mode_rejects_raise(name, needs_gradients):
    function, valid, *invalid = VALUE_CHECKS[name]
    runnable, x = compiled(function), torch.linspace(0.2, 0.8, 6).view(2, 3).requires_grad_(needs_gradients)
    assert_close(runnable(x, torch.tensor(valid)), function(x, torch.tensor(valid)))
    for each in (function, runnable):
        for values in invalid:
            with pytest.raises((RuntimeError, IndexError)):
                each(x, torch.tensor(values))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.half().masked_fill(x > 0, -1e9),
        lambda x: x.char().masked_fill(x > 0, x.sum().long() + 1000),
        lambda x: x.long() ** -2,
        lambda x: F.multi_margin_loss(x.long(), x[0].long()),
        lambda x: x.long().softmax(0),
        lambda x: F.layer_norm(x, (2,), x[0].double()),
        lambda x: (lambda y: y.add_(y.T))(x + 1),
    ],
)
def test_arguments_that_torchs_kernels_reject_raise(function):
    for each in (function, compiled(function)):
        with pytest.raises(RuntimeError):
            each(torch.ones(2, 2))


def test_a_later_number_that_overflows_the_dtype_raises():
    runnable, x = compiled(lambda x, k: x.clamp(max=k) if k > 0 else x), torch.tensor([9], dtype=torch.int8)
    assert [runnable(x, k).item() for k in (3, 4)] == [3, 4]
    with pytest.raises(RuntimeError, match="overflow"):
        runnable(x, 255)


def test_an_imported_program_keeps_checks_and_refuses_hidden_writes():
    def imported(function, *args):
        class Calls(nn.Module):
            def forward(self, *args):
                return function(*args)

        return graph.build(graph.from_exported_program(torch.export.export(Calls(), copy.deepcopy(args))))

    encode = imported(lambda labels: F.one_hot(labels, 2), torch.tensor([1, 0]))
    assert encode(torch.tensor([0, 1]))[0].tolist() == [[1, 0], [0, 1]]
    with pytest.raises(ExecutionError, match="a class is out of range"):
        encode(torch.tensor([2, 1]))
    with pytest.raises(UnsupportedError, match="torch rejects such arguments"):
        imported(lambda x: x.masked_fill(x > 0, -1e9), torch.ones(2).half())


@pytest.mark.parametrize("needs_gradients", [False, True])
def test_jagged_tensors_run_in_our_kernels(device, needs_gradients):
    layer = nn.Linear(8, 4, device=device).requires_grad_(needs_gradients)
    runnable = compiled(lambda x: layer(x).tanh())
    for lengths in ((2, 5), (4, 1, 3)):
        x = torch.nested.nested_tensor(
            [torch.randn(n, 8, device=device) for n in lengths], layout=torch.jagged
        )
        with report() as seen:
            assert_close(runnable(x).values(), layer(x.values()).tanh())
        assert seen.graphs


def test_inductors_modes_are_taken_and_others_named():
    for mode in ("reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"):
        assert compiled(lambda x: x + 1, mode=mode)(torch.ones(1)).item() == 2
    with pytest.raises(Exception, match="no mode 'fastest'"):
        compiled(lambda x: x + 2, mode="fastest")(torch.ones(1))


def test_a_row_of_a_transposed_input_that_was_written_is_returned():
    def function(x):
        return x.tril_()[len(x) - 2]

    x = torch.arange(12.0).view(4, 3).requires_grad_()
    found = torch.compile(function, backend="zellige", dynamic=True)(x.clone().t())
    assert torch.equal(found, function(x.clone().t()))


@pytest.mark.parametrize("axes", [(1, 0), (0, 2, 1), (0, 3, 1, 2), (0, 1, 3, 2)])
def test_a_batch_norms_result_has_eager_strides(axes):
    def function(x):
        return torch.nn.functional.batch_norm(x, None, None, training=True)

    x = torch.randn((2, 3, 4, 5)[: len(axes)]).permute(axes)
    torch.testing.assert_close(torch.compile(function, backend="zellige")(x), function(x), check_stride=True)


def test_a_part_of_an_input_that_a_list_operator_wrote_is_a_view():
    def function(x):
        part = x.unbind(-1)[0]
        torch._foreach_add_([x], 1)
        return part

    x = torch.ones(3, 4, requires_grad=True).clone()
    assert torch.compile(function, backend="zellige")(x).data_ptr() == x.data_ptr()


def test_the_backward_pass_sees_a_write_through_data():
    def function(x):
        y = x * 2
        result = y.sin()
        y.data.add_(1)
        return result.sum()

    x = torch.arange(4.0, requires_grad=True)
    found = torch.autograd.grad(torch.compile(function, backend="zellige")(x), x)
    torch.testing.assert_close(found, torch.autograd.grad(function(x), x))


@pytest.mark.parametrize("same", [lambda x: x, lambda x: F.dropout(x, training=False)])
def test_a_written_input_keeps_its_gaps(same):
    def function(x):
        (x := same(x)).fill_(0.5).contiguous().mul_(3)
        return x + 1

    assert compiled(function)(torch.ones(8, requires_grad=True).clone()[::2]).eq(1.5).all()


def test_a_tensor_passed_as_out_keeps_its_strides():
    def function(x, out):
        torch._foreach_add_([torch.add(x, 1, out=out)], 1)
        (y := out.relu()).flatten().zero_()
        return y

    assert not compiled(function)(torch.ones(3, 4).T, out := torch.ones(4, 3)).any() and out.eq(3).all()
