"""Few rows: shared launches, early starts, held weights, experts and the filled part of a cache."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F

import zellige
from zellige import graph
from zellige.graph import R
from zellige.graph.lowering.plan import Placement, Plan
from zellige.kernels import pack_weight, quantized_gemm, unpack_weight

GPU = pytest.mark.gpu


def on(*places, gpu=()):
    """Cases for targets that need no GPU. A GPU takes those, and more."""
    more = [*dict.fromkeys(case[1:] for case in places), *gpu]
    return [*places, *(pytest.param("cuda", *case, marks=GPU) for case in more)]


def device_of(target):
    return "cuda" if target == "cuda" else "cpu"


def variables(*tensors):
    return [graph.Var("x", R.Tensor(tuple(x.shape), str(x.dtype)[6:])) for x in tensors]


def run(target, body, *tensors):
    params = variables(*tensors)
    built = graph.build(graph.Function(params, body(*params)), target=target)
    return built(*(x.to(device_of(target)) for x in tensors)).cpu()


def integers(*shape, dtype=torch.bfloat16):
    """Their sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.fixture
def plans(monkeypatch):
    made, routine = [], Plan.routine
    monkeypatch.setattr(Plan, "routine", lambda self, *args: made.append(self) or routine(self, *args))
    return made


def layer(x, weights, keys, values, length):
    at = length + torch.arange(1, device=x.device)
    length += 1
    q, k, v = (F.linear(x, weight).view(len(x), -1, 1, 64) for weight in weights[:3])
    keys.index_copy_(2, at, k.flip(3) - k)
    values.index_copy_(2, at, v)
    seen = torch.arange(keys.shape[2], device=x.device) <= at
    mixed = F.scaled_dot_product_attention(q.flip(3) - q, keys, values, seen[None], enable_gqa=True)
    return x + F.linear(mixed.flatten(1), weights[3])


@pytest.mark.parametrize(("target", "batch"), on(("simulator", 1), gpu=[(3,), (200,)]))
@torch.no_grad()
def test_a_step_shares_launches_and_reads_only_the_filled_cache(target, batch, plans):
    with torch.device(device_of(target)):
        x, caches = torch.randn(batch, 256).bfloat16(), torch.randn(2, batch, 1, 256, 64).bfloat16()
        weights = [
            torch.randn(shape).bfloat16() / 16 for shape in ((128, 256), (64, 256), (64, 256), (256, 128))
        ]
        ours, theirs = ([*(cache.clone() for cache in caches), torch.tensor(63)] for _ in range(2))
    ours[1][:, :, 128:] = torch.nan
    compiled = torch.compile(layer, backend="zellige", fullgraph=True)
    for _ in range(4 if target == "cuda" else 1):  # The last ones are replayed.
        with zellige.target(target):
            found = compiled(x, weights, *ours)
        torch.testing.assert_close(found, layer(x, weights, *theirs), rtol=0.03, atol=0.03)
    assert ours[2] == theirs[2]
    if batch < 64:
        kinds = [
            [each.kind for each in s.formula.anchor] for s in plans[0].steps if s.formula.kind == "together"
        ]
        assert ["matmul"] * 3 in kinds and len(plans[0].steps) <= 6


def test_only_what_the_plan_never_writes_is_read_before_the_wait():
    x, first, second, third = params = variables(torch.empty(1, 256), *torch.empty(3, 256, 256))
    halved = second * R.const(0.5, "float32")
    y = R.linear(R.linear(R.linear(R.linear(x, first), halved), third), first)
    function = graph.Function(params, R.tuple(y, halved)).with_attr("inplace_indices", (-1, 2))
    (plan,) = graph.build(function, target="simulator")._plans(None)
    place, early = Placement("cuda:sm_90a", torch.device("cpu")), []
    for step in (step for step in plan.steps if step.formula.kind == "matmul"):
        source = place.kernel(step, {}).get_kernel_source().partition("__global__")[2].partition(") {")[2]
        before = re.sub(r".*prefetch.global.*", "", source.partition("griddepcontrol.wait")[0])
        early.append([n for n in range(3) if f"array{n} +" in before])
    assert early[:3] == [[], [], [1]]


NORMED = [(100, torch.float32), (576, torch.bfloat16), (2048, torch.bfloat16), (5120, torch.float16)]


@pytest.mark.parametrize(("target", "k", "dtype"), on(("simulator", 200, torch.float32), gpu=NORMED))
def test_a_norm_is_the_prologue_of_its_products(target, k, dtype, plans):
    tensors = torch.randn(1, k), torch.randn(k), torch.randn(k), torch.randn(k, k) / k**0.5
    x, gain, bias, weight = tensors = [each.to(dtype) for each in tensors]

    def body(x, gain, bias, weight):
        normed = R.nn.layer_norm(x := R.tanh(x), gain, bias, -1)
        return R.linear(R.linear(normed, weight, bias), weight) + normed + x

    normed = F.layer_norm(x := x.float().tanh(), (k,), gain.float(), bias.float())
    expected = (normed @ weight.float().T + bias) @ weight.float().T + normed + x
    assert (run(target, body, *tensors) - expected).norm() < 0.01 * expected.norm()
    assert [step.formula.kind for step in plans[0].steps] == ["together", "matmul"]


GATED = [(k, dtype, None) for k in (64, 2048, 7168) for dtype in (torch.bfloat16, torch.float32)]
GATED_PACKED = [(4096, torch.bfloat16, "int4"), (2304, torch.float16, "int8")]


@pytest.mark.parametrize(
    ("target", "k", "dtype", "format"),
    on(("simulator", 256, torch.float16, None), gpu=[*GATED, *GATED_PACKED]),
)
@torch.no_grad()
def test_a_product_runs_in_the_blocks_of_its_gate(target, k, dtype, format, plans):
    with torch.device(device_of(target)):
        width = 5003 if target == "cuda" else 21
        layers = torch.nn.ModuleList([torch.nn.RMSNorm(k), *(torch.nn.Linear(k, width) for _ in range(2))])
        x, layers = torch.randn(1, k).to(dtype), layers.to(dtype)
    norm, gate, up = zellige.torch_backend.quantise(layers, format) if format else layers

    def gated(x, turned):
        opened = gate(x := norm(x))
        return F.silu(opened.flip(1) if turned else opened) * up(x), opened

    for turned in (False, True):  # The second needs the columns of other blocks.
        with zellige.target(target):
            found = torch.compile(gated, backend="zellige")(x, turned)
        torch.testing.assert_close(found, gated(x, turned), rtol=0.03, atol=0.03)
        assert len(plans[-1].steps) == 1 + turned


LENGTHS = [(k, dtype) for k in (256, 1000, 4104, 14336, 40000) for dtype in (torch.bfloat16, torch.float32)]


@pytest.mark.parametrize(("target", "k", "dtype"), on(("simulator", 1101, torch.float16), gpu=LENGTHS))
def test_a_row_times_a_matrix(target, k, dtype):
    x, weight = integers(1, k, dtype=dtype), integers(13, k, dtype=dtype)
    found = run(target, lambda x, w: R.linear(x, w, out_dtype="float32"), x, weight)
    assert torch.equal(found, x.float() @ weight.float().T)


FORMATS = [(1, k, format) for k in (32, 4096, 14336) for format in ("int4", "int8")] + [(5, 4096, "int4")]


@pytest.mark.parametrize(
    ("target", "m", "k", "format"), on(("simulator", 1, 96, "int4"), ("cpu", 2, 64, "int8"), gpu=FORMATS)
)
def test_a_product_reads_packed_weights(target, m, k, format):
    x, packed = torch.randn(m, k).bfloat16(), pack_weight(torch.randn(21, k), format, 32)

    def body(x, words, scales):
        return R.linear(x, R.unpack_weight(words, scales, 21, k, "bfloat16"), out_dtype="float32")

    found, expected = run(target, body, x, *packed[:2]), x.float() @ unpack_weight(packed).T
    assert (found - expected).norm() < 0.004 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("target", "bits"), on(("simulator", 4), ("simulator", 8)))
def test_one_row_meets_exact_weights_beside_outliers_and_infinities(target, bits, dtype):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (16, 64))
    codes[:, ::32], codes[:, 1:32:3], codes[:3, 5] = -(2 ** (bits - 1)), 0, torch.tensor([-1, 0, 1])
    weight, largest = codes / 2**12, torch.finfo(dtype).max
    packed = pack_weight(weight.to(device_of(target)), f"int{bits}", 32)
    rows = integers(3, 64, dtype=dtype)
    rows[0, 1:32:3], rows[1], rows[2, 5] = largest, largest, torch.inf
    for row in rows.split(1):
        with zellige.target(target):
            found = quantized_gemm(row.to(device_of(target)), packed, out_dtype=torch.float32).cpu()
        expected = (row.double() * weight).sum(1)[None].float()
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_an_unpacked_weight_is_the_librarys(format):
    packed = pack_weight(torch.randn(21, 128), format, 64)
    params = variables(*packed[:2])
    function = graph.Function(params, R.unpack_weight(*params, 21, 128))
    assert torch.equal(graph.build(graph.from_source(function.script()))(*packed[:2]), unpack_weight(packed))
    with pytest.raises(graph.GraphTypeError, match="no packed weight"):
        R.unpack_weight(*params, 40, 128).struct_info  # noqa: B018


@pytest.mark.parametrize(("target",), on(("simulator",)))
def test_few_rows_find_their_experts(target):
    x, weights, ends = integers(4, 256), integers(40, 5, 256), torch.full((40,), 3, dtype=torch.int32)
    x[3], ends[:2], ends[2:35] = torch.nan, 0, 2

    def body(x, weights, ends):
        return R.grouped_matmul(x, R.permute_dims(weights, [0, 2, 1]), ends)

    expected = torch.cat([x[:2] @ weights[2].T, x[2:3] @ weights[35].T, torch.zeros_like(x[:1, :5])])
    assert torch.equal(run(target, body, x, weights, ends), expected)
    if target != "cuda":
        with pytest.raises(zellige.errors.ExecutionError, match="ends fall"):
            run(target, body, x, weights, ends.flip(0))


@pytest.mark.parametrize(("target", "flipped"), on(("cpu", False), ("cpu", True)))
def test_picked_matrices_are_not_copied(target, flipped, plans):
    x, weights, picks = integers(3, 256), integers(4, 256, 256), torch.tensor([3, -4, 3])

    def body(x, weights, picks):
        taken = R.take(weights, picks, 0)
        return R.matmul(taken, R.expand_dims(x, 2)) if flipped else R.matmul(R.expand_dims(x, 1), taken)

    expected = weights[picks] @ x[:, :, None] if flipped else x[:, None] @ weights[picks]
    assert torch.equal(run(target, body, x, weights, picks), expected)
    assert plans[0].agenda.slots_bytes[0].lo < weights[0].nbytes


class Experts(torch.nn.Module):
    def __init__(self, is_transposed):
        super().__init__()
        self.is_transposed = is_transposed
        self.weights = torch.nn.Parameter(torch.randn(8, 64, 64).bfloat16() / 8)

    def forward(self, x, ends):
        return torch._grouped_mm(x, self.weights if self.is_transposed else self.weights.mT, ends)


@pytest.mark.parametrize(
    ("target", "rows", "is_transposed"), on(("cpu", 2, False), gpu=[(2, True), (40, False), (900, True)])
)
@torch.no_grad()
def test_quantised_experts_stay_packed(target, rows, is_transposed, plans):
    with torch.device(target):
        model, x = Experts(is_transposed), torch.randn(rows, 64).bfloat16()
        ends = torch.linspace(0, rows, 8).int()
        exact = model(x, ends)
        state = zellige.torch_backend.quantise(model, "int8").state_dict()
        other = zellige.torch_backend.quantise(Experts(is_transposed), "int8")
    other.load_state_dict(state)
    assert sum(each.nbytes for each in state.values()) < 1.1 * 8 * 64 * 64
    for found in (model(x, ends), torch.compile(other, backend="zellige", fullgraph=True)(x, ends)):
        assert (found - exact).norm() < 0.02 * exact.norm()
    assert [step.formula.anchor.bits for step in plans[-1].steps] == [8]


@torch.no_grad()
def test_quantised_weights_stay_packed_in_an_exported_file(device, plans, tmp_path):
    class Model(Experts):
        def forward(self, x, ends):
            return super().forward(self.first(x), ends)

    with torch.device(device):
        model, args = Model(False), (torch.randn(1, 64).bfloat16(), torch.ones(8).int())
        model.first = torch.nn.Linear(64, 64, bias=False).bfloat16()
    state = zellige.torch_backend.quantise(model, "int4").state_dict()
    built = graph.build(graph.from_exported_program(torch.export.export(model, args)))
    built(*args)
    assert sum(each.array.nbytes for each in plans[-1].constants) == sum(x.nbytes for x in state.values())
    zellige.export.save(built, tmp_path / "model.zellige")
    (found,) = zellige.export.load(tmp_path / "model.zellige")(*args)
    torch.testing.assert_close(found, model(*args), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_to_quantised_experts_raises(mode):
    model = zellige.torch_backend.quantise(Experts(False), "int8")
    refused = functools.partial(pytest.raises, zellige.errors.UnsupportedError, match="written in place")
    writes = (
        lambda w: w.mul_(2),
        lambda w: w[1].zero_(),
        lambda w: w.data.fill_(1),
        lambda w: w.__iadd__(1),
        lambda w: w.detach().numpy().fill(1),
        lambda w: torch.from_dlpack(w).zero_(),
        lambda w: w.__setitem__(0, 1),
        lambda w: setattr(w, "data", torch.zeros_like(w)),
    )
    with mode():
        for write in writes:
            with refused():
                write(model.weights)
        with refused():
            torch.compile(lambda: model.weights.data[1].mul_(2).sum(), backend="zellige")()
        with refused():
            torch.compile(lambda: model.weights[1], backend="zellige")().zero_()
        assert not model.weights.clone().zero_().any()
    model.weights = torch.ones(8, 64, 64).bfloat16()
    assert model.weights.eq(1).all()


@pytest.mark.parametrize("write", [lambda w: w.data[1].zero_(), lambda w: torch._foreach_zero_([w])])
def test_a_traced_forward_cannot_write_its_quantised_experts(write):
    class WrittenExperts(Experts):
        def scaled(self, x):
            write(self.weights)
            return x * self.weights.sum()

        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(self.scaled, x, use_reentrant=False)

    model = zellige.torch_backend.quantise(WrittenExperts(False), "int8")
    x = torch.ones(1, requires_grad=True)
    with pytest.raises(zellige.errors.UnsupportedError, match="written in place"):
        torch.export.export(model, (x,), strict=False)
    with pytest.raises(zellige.errors.UnsupportedError, match="written in place"):
        torch.compile(model, backend="zellige")(x)


@torch.no_grad()
def test_quantise_takes_no_other_parameter_for_experts_and_suits_torchs_encoder():
    encoder = torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval()
    model, x = torch.nn.ModuleList([torch.nn.Bilinear(16, 32, 4), encoder]), torch.randn(1, 3, 32)
    weight, expected = model[0].weight, encoder(x)
    zellige.torch_backend.quantise(model, "int8")
    assert model[0].weight is weight
    assert 0 < (encoder(x) - expected).norm() < 0.02 * expected.norm()


def test_a_complex_rotation_is_one_graph(device):
    def rotate(x, angles):
        turns = torch.polar(torch.ones_like(angles), angles) * 0.5
        pairs = torch.view_as_complex(x.transpose(1, 2).unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns[:, None] * 2j).flatten(3)

    args = torch.randn(2, 5, 3, 8, device=device), torch.randn(2, 5, 4, device=device)
    with zellige.torch_backend.report() as report:
        found = torch.compile(rotate, backend="zellige")(*args)
    torch.testing.assert_close(found, rotate(*args), check_stride=True)
    assert not report.fallbacks and len(report.graphs) == 1
