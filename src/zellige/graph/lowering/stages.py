"""A plan in stages, between which its inputs are freed and its results allocated.

A backward pass reads every saved tensor and writes every gradient. Run at once, it would hold them all.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from zellige import dtypes
from zellige.graph import dims
from zellige.graph.lowering import tensors as t
from zellige.graph.lowering.launches import Condition, Routine, remember
from zellige.graph.lowering.overwrites import home
from zellige.graph.lowering.plan import Plan

LEAST_STAGE_BYTES, _MOST_STAGES = 2**26, 32


class _Stage(NamedTuple):
    routine: Routine
    given: list[t.Tensor]
    made: list[t.Tensor]
    freed: list[t.Tensor]


class Stages(dict[Any, Callable[[list[torch.Tensor]], list[torch.Tensor]]]):
    """As a `Routine`, for a plan that writes no input. A call empties the list of its inputs."""

    def __init__(
        self, plan: Plan, usual: Mapping[dims.Symbol, int], conditions: Sequence[Condition], uses_graphs: bool
    ):
        used = [list(dict.fromkeys(home(x.base) for x in step.operands)) for step in plan.steps]
        last = {x: number for number, each in enumerate(used) for x in each}
        first = {x: number for number, each in reversed(list(enumerate(used))) for x in each}
        self._inputs = [x for x in last if isinstance(x, t.Input)]
        self._results = list(map(home, plan.results))
        shown = dict(zip(self._results, plan.results, strict=True))
        end, turnover = len(used), [0] * (len(used) + 1)
        for x, number in (*((x, last[x]) for x in self._inputs), *((x, first.get(x, end)) for x in shown)):
            turnover[number] += int(dims.substitute(x.size, usual) * dtypes.parse(x.dtype).bytes)
        cuts, enough = [0], max(LEAST_STAGE_BYTES, sum(turnover) // _MOST_STAGES)
        for number in range(1, end):
            cuts += [number] * (sum(turnover[cuts[-1] : number]) >= enough)
        self._stages = []
        for start, stop in zip(cuts, [*cuts[1:], end + 1], strict=True):
            own = dict.fromkeys(x for each in used[start:stop] for x in each if not isinstance(x, t.Data))
            given = [x for x in own if first[x] < start or isinstance(x, t.Input)]
            made = [x for x in own if x not in given and (x in shown or last[x] >= stop)]
            made += (x for x in shown if x not in first and stop > end)  # These are empty.
            part = plan.part(plan.steps[start:stop], given, [shown.get(x, x) for x in made])
            freed = [x for x in given if last[x] < stop and x not in shown]
            self._stages.append(_Stage(part.routine(conditions, uses_graphs), given, made, freed))

    def __missing__(self, key: Any) -> Any:
        launches = [stage.routine[key] for stage in self._stages]
        return remember(self, key, functools.partial(self._run, launches))

    def _run(self, launches: Sequence[Any], inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        held: dict[t.Tensor, torch.Tensor] = {x: inputs[x.position] for x in self._inputs}
        inputs.clear()
        for launch, (_, given, made, freed) in zip(launches, self._stages, strict=True):
            held.update(zip(made, launch([held[x] for x in given]), strict=True))
            for x in freed:
                del held[x]
        return [held[x] for x in self._results]
