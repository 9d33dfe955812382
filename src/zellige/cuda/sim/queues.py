"""The commit groups that cp.async, wgmma and TMA stores complete in."""

from __future__ import annotations

import numpy as np

from zellige.cuda.sim.groups import Group
from zellige.interpreter.scalars import Array

_DEPTH = 16
"""The commits remembered. A wait that leaves this many pending is taken to wait for none."""


class CommitGroups:
    """For each lane, the times of its latest commits and of its last TMA store that is not awaited."""

    def __init__(self, lanes: int) -> None:
        self.commits = np.zeros((_DEPTH, lanes), np.int32)
        self.last_issue = np.zeros(lanes, np.int32)

    def commit(self, group: Group) -> None:
        self.commits[1:, group.rows] = self.commits[:-1, group.rows]
        self.commits[0, group.rows] = group.machine.clocks.now

    def wait(self, group: Group, pending: int, agents: Array) -> None:
        """Let the lanes know that all but their latest `pending` groups are complete."""
        if pending < _DEPTH:
            times = self.commits[pending, group.rows]
            # Lanes of a warp may share an agent, and the last of them to be assigned wins.
            order = np.argsort(times, kind="stable")
            group.machine.clocks.learn(group.warps[order], agents[order], times[order])
