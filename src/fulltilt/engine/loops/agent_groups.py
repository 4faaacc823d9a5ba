"""The loop for several groups of agents, each of which has a host loop and a policy of its own."""

from collections.abc import Sequence
from typing import Any

from fulltilt.core.agents import array_prefix
from fulltilt.engine.collectors.agents import GroupCollector, SharedEpisodes
from fulltilt.engine.loops.base import BlockReport, Loop
from fulltilt.engine.loops.host import HostLoop
from fulltilt.envs.episodes import AGENTS, episode_seed
from fulltilt.replay.segments import SEALED
from fulltilt.system import trees
from fulltilt.system.files import Arrays


class AgentGroupsLoop(Loop):
    """An iteration is the first group's. Any other learns whenever it has a rollout's worth."""

    def __init__(self, loops: Sequence[HostLoop], shared: SharedEpisodes) -> None:
        first, self._loops, self._shared = loops[0], loops, shared
        super().__init__(first.program, first.device, first.clock, None)
        self.changes = first.changes
        self._names = [group.name for group in shared.layout.agents.groups]

    @property
    def learner(self) -> Any:  # type: ignore[override]
        return self._loops[0].learner

    @property
    def metric_names(self) -> list[str]:
        pairs = zip(self._names, self._loops, strict=True)
        return [
            f"{group}/{x}" for group, loop in pairs for x in ("episode_return", *loop.metric_names)
        ]

    def advance(self, iterations: int) -> BlockReport:
        for _ in range(iterations):
            report = self._loops[0].advance(1)
            for loop in self._loops[1:]:
                assert isinstance(loop.collector, GroupCollector)
                while loop.collector.has_rollout():
                    loop.advance(1)
            self.iteration += 1
        metrics = dict(report.others)
        sums = self._shared.return_sums[1:]
        for group, loop, (count, total) in zip(self._names, self._loops, sums, strict=True):
            own = BlockReport(loop.learner.totals, 0 * report.episodes).means()
            own |= {"episode_return": float(total / count)} if count else {}
            metrics |= {f"{group}/{name}": value for name, value in own.items()}
        return BlockReport((), report.episodes, metrics)

    def begin(self, seed: int) -> None:
        for index, loop in enumerate(self._loops):
            loop.begin(episode_seed(seed, AGENTS, index) if index else seed)

    def snapshot(self) -> Arrays:
        return {
            _in_group(index, name): array
            for index, loop in enumerate(self._loops)
            for name, array in loop.snapshot().items()
        }

    def restore(self, arrays: Arrays) -> bool:
        continued = self._loops[0].restore(arrays)
        for index, loop in enumerate(self._loops[1:], 1):
            sealed = trees.with_prefix(arrays, _in_group(index, SEALED))
            own = trees.with_prefix(arrays, array_prefix(index))
            loop.restore(own | {SEALED + name: array for name, array in sealed.items()})
        self.iteration = self._loops[0].iteration
        return continued

    def reopen_episodes(self) -> bool:
        continued = [loop.reopen_episodes() for loop in self._loops]
        return all(continued)

    def recover(self) -> bool:
        recovered = [loop.recover() for loop in self._loops]
        self.iteration = self._loops[0].iteration
        return all(recovered)

    def clear_totals(self) -> None:
        for loop in self._loops:
            loop.clear_totals()

    def policy(self) -> Arrays:
        policies = enumerate(loop.policy() for loop in self._loops)
        return {array_prefix(n) + name: x for n, arrays in policies for name, x in arrays.items()}

    def replay_bytes(self) -> int:
        return sum(loop.replay_bytes() for loop in self._loops)

    def is_finite(self) -> bool:
        return all(loop.is_finite() for loop in self._loops)

    def close(self) -> None:
        for loop in self._loops:
            loop.close()


def _in_group(index: int, name: str) -> str:
    """A run folder knows a segment of replay by how its name begins."""
    start = SEALED if name.startswith(SEALED) else ""
    return start + array_prefix(index) + name.removeprefix(start)
