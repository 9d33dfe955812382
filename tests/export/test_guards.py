import io
import math

import pytest
import torch
from torch.export import Dim

from zellige import export, graph
from zellige.errors import ArgumentError, ExecutionError


class Model(torch.nn.Module):
    def __init__(self, condition):
        super().__init__()
        self.condition = condition

    def forward(self, x, rest):
        y = rest["y"]
        return (x * 2 if self.condition(x.shape[0], y.shape[0]) else x * 3), y + 1


def arguments(n, m):
    return torch.ones(n), torch.ones(m)


def exported(condition, first, second, **options):
    x, y = arguments(8, 6)
    shapes = [{0: first}, {"y": {0: second}}]
    return torch.export.export(Model(condition), (x, {"y": y}), dynamic_shapes=shapes, **options)


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue()))


def intricate(n, m):
    return n % 4 == 0 and (n > m) | (m > 40) and n != 16


SHARED = Dim("shared")
INTRICATE = [(12, 3), (8, 7)], [(10, 3), (4, 9), (16, 3)]
GUARDS = {
    "range": (
        lambda: exported(lambda n, m: n > 4, Dim("n", min=5, max=20), Dim("m")),
        [(5, 1), (20, 0)],
        [(4, 6), (21, 6)],
    ),
    "two_or_more": (lambda: exported(lambda n, m: n > 1, Dim("n", min=2), Dim.AUTO), [(2, 1)], [(1, 6)]),
    "quotient": (lambda: exported(lambda n, m: n / 3 > 1.5, Dim.AUTO, Dim.AUTO), [(5, 2)], [(4, 2)]),
    "aspect": (lambda: exported(lambda n, m: n / m > 1.2, Dim.AUTO, Dim.AUTO), [(13, 10)], [(12, 10)]),
    "rounded": (
        lambda: exported(lambda n, m: math.ceil(n / 4) < int(m * 0.5), Dim.AUTO, Dim.AUTO),
        [(4, 6), (8, 7)],
        [(8, 8), (9, 7)],
    ),
    "derived": (lambda: exported(lambda n, m: n > m, SHARED + 2, SHARED), [(5, 3)], [(5, 5)]),
    "found_while_tracing": (lambda: exported(intricate, Dim.AUTO, Dim.AUTO), *INTRICATE),
    "found_by_dynamo": (lambda: exported(intricate, Dim.AUTO, Dim.AUTO, strict=True), *INTRICATE),
    "saved_by_torch": (lambda: reloaded(exported(intricate, Dim.AUTO, Dim.AUTO)), *INTRICATE),
    "asserted": (
        lambda: exported(intricate, Dim.AUTO, Dim.AUTO, prefer_deferred_runtime_asserts_over_guards=True),
        *INTRICATE,
    ),
}


@pytest.mark.parametrize("name", GUARDS)
def test_the_guards_of_torch_export_hold_through_saving_and_exporting(name, tmp_path):
    make, valid, invalid = GUARDS[name]
    graph.save(module := graph.from_exported_program(make()), tmp_path / "graph")
    export.save(built := graph.build(graph.load(tmp_path / "graph")), tmp_path / "export", target="cpu")
    for run in (built, export.load(tmp_path / "export"), lambda *args: graph.evaluate(module, *args)):
        for n, m in valid:
            assert [result.tolist() for result in run(*arguments(n, m))] == [[2] * n, [2] * m]
        for sizes in invalid:
            with pytest.raises(ArgumentError, match=r"requires .*torch.export|expected"):
                run(*arguments(*sizes))


def test_an_integer_input_is_guarded_or_else_no_parameter():
    class Scales(torch.nn.Module):
        def forward(self, x, k):
            return x * k if k > 2 else x

    x = torch.ones(2)
    free, fixed = (
        graph.build(graph.from_exported_program(torch.export.export(Scales(), (x, 3), dynamic_shapes=shapes)))
        for shapes in ([None, Dim.DYNAMIC], None)
    )
    assert free(x, 5)[0].tolist() == [5, 5] and fixed(x)[0].tolist() == [3, 3]
    for run in (free, fixed):
        with pytest.raises(ArgumentError):
            run(x, 2)


def test_what_torch_checks_while_it_runs_is_checked(tmp_path):
    class Asserts(torch.nn.Module):
        def forward(self, x):
            torch._assert_async((x > 0).all(), "a value is not positive")
            torch._assert_async((x < 9).all())
            return x.amax(0)

    program = torch.export.export(Asserts(), (torch.ones(4),), dynamic_shapes=[{0: Dim("n")}])
    graph.save(graph.from_exported_program(program), tmp_path / "graph")
    export.save(built := graph.build(graph.load(tmp_path / "graph")), tmp_path / "export", target="cpu")
    for run in (built, export.load(tmp_path / "export")):
        assert run(torch.tensor([1.0, 3.0])) == (3,)
        with pytest.raises(ExecutionError, match="a value is not positive"):
            run(torch.tensor([1.0, -3.0]))
        with pytest.raises(ExecutionError, match="_assert_async"):
            run(torch.tensor([1.0, 9.0]))
        with pytest.raises(ArgumentError, match="no empty axis"):
            run(torch.ones(0))


@pytest.mark.parametrize("axis", [(), (0,), ((0, 1),)])
@pytest.mark.parametrize("through", [lambda program: program, reloaded])
def test_a_squeeze_refuses_an_axis_of_one_that_it_would_keep(axis, through):
    class Squeezed(torch.nn.Module):
        def forward(self, x):
            return x.squeeze(*axis).sum(0)

    program = torch.export.export(Squeezed(), (torch.ones(4, 3),), dynamic_shapes=[{0: Dim("n")}])
    module = graph.from_exported_program(through(program))
    assert graph.evaluate(module, torch.ones(2, 3))[0].tolist() == [2] * 3
    with pytest.raises(ArgumentError, match="!= 1"):
        graph.evaluate(module, torch.ones(1, 3))
