"""Collecting rollouts from host environments with several agents, one for each group."""

import time
from collections.abc import Sequence

import jax
import numpy as np

from fulltilt.core.experience import Rollout
from fulltilt.engine.collectors.agent_group import GroupPlayer
from fulltilt.engine.collectors.base import Collector, Weights
from fulltilt.engine.collectors.opponents import POOL_SIZE, iterations_between_copies
from fulltilt.engine.program import Program
from fulltilt.envs.agents.layout import JointLayout
from fulltilt.envs.episodes import AGENTS, OPPONENTS, EpisodeTracker, episode_seed
from fulltilt.profiling.clock import Clock
from fulltilt.system import trees
from fulltilt.system.files import Arrays


class SharedEpisodes:
    """The episodes in which all the groups play together.

    Args:
        programs: One for each group.
        episodes: The copies, with the `layout`.
        layout: Of the agents in a copy's arrays.
        clock: Is charged with the time of each phase.
        device: Where the policies run. The default is the CPU.
        self_play: The share of episodes in which one agent meets an earlier policy in all the
            other seats. It is for a single group.
    """

    def __init__(
        self,
        programs: Sequence[Program],
        episodes: EpisodeTracker,
        layout: JointLayout,
        clock: Clock,
        device: jax.Device | None,
        self_play: float,
    ) -> None:
        self.episodes, self.layout, self.clock, self._self_play = episodes, layout, clock, self_play
        self.players = [
            GroupPlayer(
                x, episode_seed(episodes.seed, AGENTS, n), device, has_opponents=self_play > 0
            )
            for n, x in enumerate(programs)
        ]
        self._sizes = [len(group.agents) for group in layout.agents.groups]
        # Each group's acting policy, and for self-play, the first group's earlier ones.
        self.policies: list[Weights] = [[] for _ in programs]
        self._pool: list[Weights] = []
        self._opponent: Weights = []
        # For all the agents, and then for each group: episodes, and the sum of their mean returns.
        self.return_sums = np.zeros((1 + len(programs), 2))
        self.has_continued = True

    def begin(self) -> None:
        with self.clock.phase("environment"):
            self.episodes.begin()
        self._start_afresh()

    def choose_opponent(self, iteration: int) -> None:
        """One serves for a whole iteration, so that it takes one more call of the policy a step."""
        if not self._self_play:
            return
        number, since = divmod(iteration, iterations_between_copies(self.players[0].program))
        if since == 0 or not self._pool:
            self._pool = [*self._pool[1 - POOL_SIZE :], self.policies[0]]
        choice = episode_seed(self.episodes.seed, OPPONENTS, number, since) % len(self._pool)
        self._opponent = self._pool[choice]

    def step(self) -> None:
        """One step of every copy: an action of each agent whose turn it is."""
        episodes, layout, started = self.episodes, self.layout, time.perf_counter()
        actions = [
            player.act(layout.view(n, episodes.observation), episodes.ticks, policy, self._opponent)
            for n, (player, policy) in enumerate(zip(self.players, self.policies, strict=True))
        ]
        acted = time.perf_counter()
        result = episodes.step(layout.joined(actions, episodes.batch.count))
        stepped = time.perf_counter()
        for n, player in enumerate(self.players):
            player.observe(
                layout.view(n, result.observation), result.truncated.repeat(self._sizes[n])
            )
        if result.any_ended:
            ended = result.terminated | result.truncated
            self._count_returns(ended)
            self._begin_episodes(ended)
        self.clock.seconds["inference"] += acted - started
        self.clock.seconds["environment"] += stepped - acted
        self.clock.seconds["replay"] += time.perf_counter() - stepped

    def snapshot(self) -> Arrays:
        saved = {
            "episodes": self.episodes.snapshot(),
            "players": [player.snapshot() for player in self.players],
            "opponents": self._pool,
            "return_sums": self.return_sums.copy(),
        }
        return trees.to_arrays(saved)

    def restore(self, arrays: Arrays) -> None:
        for n, player in enumerate(self.players):
            player.restore(trees.with_prefix(arrays, f"players.{n}."))
        self.return_sums[:] = arrays["return_sums"]
        count = sum(f"opponents.{n}.0" in arrays for n in range(POOL_SIZE))
        self._pool = trees.from_arrays([self.policies[0]] * count, arrays, "opponents")
        with self.clock.phase("environment"):
            self.has_continued = self.episodes.restore(trees.with_prefix(arrays, "episodes."))
        if not self.has_continued:
            self._start_afresh()

    def _start_afresh(self) -> None:
        for player in self.players:
            player.steps.clear()
        self._begin_episodes(np.ones(self.episodes.batch.count, bool))

    def _begin_episodes(self, copies: np.ndarray) -> None:
        episodes = self.episodes
        for n, player in enumerate(self.players):
            player.begin(copies.repeat(self._sizes[n]), self.layout.view(n, episodes.observation))
        for copy in np.flatnonzero(copies).tolist() if self._self_play else ():
            draw = episode_seed(episodes.seed, OPPONENTS, copy, episodes.ticks, 1)
            seats = self.players[0].is_opponent.reshape(len(copies), -1)[copy]
            seats[:] = draw / 2**31 < self._self_play
            seats[draw % len(seats)] = False

    def _count_returns(self, ended: np.ndarray) -> None:
        """An episode's return is the mean over those that played in it, but for any opponents."""
        counted = [(x.has_played & ~x.is_opponent).reshape(len(ended), -1) for x in self.players]
        counts = np.stack([own[ended].sum(1) for own in counted])
        pairs = zip(self.players, counted, strict=True)
        sums = np.stack([(x.returns.reshape(own.shape) * own)[ended].sum(1) for x, own in pairs])
        counts, sums = (np.concatenate([x.sum(0, keepdims=True), x]) for x in (counts, sums))
        self.return_sums[:, 0] += (counts > 0).sum(1)
        self.return_sums[:, 1] += (sums / np.maximum(counts, 1)).sum(1)


class GroupCollector(Collector):
    """One group's rollouts. The first group's collector steps the environments, and saves them.

    The last two arguments are as for `SynchronousCollector`.
    """

    def __init__(
        self, shared: SharedEpisodes, index: int, round_length: int, in_flight: int
    ) -> None:
        self.shared, self._index, self._player = shared, index, shared.players[index]
        self._round, self._in_flight, self.acting = round_length, in_flight, self._player.acting
        self.clock, self.changes = shared.clock, shared.episodes.changes
        self.seed = shared.episodes.seed + index
        self._policies: list[Weights] = []
        self._ready: list[np.ndarray] | None = None

    def has_rollout(self) -> bool:
        """If it has, the next call must be `collect`."""
        self._ready = self._ready or self._player.steps.take()
        return self._ready is not None

    def begin(self) -> None:
        if self._index == 0:
            self.shared.begin()

    def start_from(self, policy: Weights, updates: int) -> None:
        self._policies = [policy] * self._in_flight
        self.shared.policies[self._index] = policy

    def publish(self, policy: Weights, updates: int) -> None:
        self._policies.append(policy)
        if self._index:
            self.shared.policies[self._index] = policy

    def collect(self, first: int, count: int) -> Rollout:
        shared, plan, taken = self.shared, self._player.program.schedule.plan, []
        shared.policies[self._index] = self._policies[0]
        if (first + count) % self._round == 0:
            del self._policies[0]
        for iteration in range(first, first + count):
            shared.choose_opponent(iteration)
            # Values that are not finite are reported by name, so NumPy need not warn of them.
            with np.errstate(over="ignore", invalid="ignore"):
                while not self.has_rollout():
                    shared.step()
            taken.append(self._ready)
            self._ready = None
        self.clock.details["reset_seconds"] += shared.episodes.reset_seconds
        shared.episodes.reset_seconds = 0
        with self.clock.phase("replay"):
            taken += taken[-1:] * (self._round - count)
            columns = [np.concatenate(pieces) for pieces in zip(*taken, strict=True)]
            rollout = jax.tree.unflatten(jax.tree.structure(self._player.row), columns)
            ticks, index = np.indices(rollout.reward.shape, np.int32)
            elapsed = (ticks + first * plan.rollout_length).astype(np.float32) * plan.num_envs
            return rollout._replace(step=rollout.step._replace(env_index=index, elapsed=elapsed))

    def totals(self) -> tuple[np.ndarray, dict[str, float]]:
        episodes, (count, total) = self.shared.episodes, self.shared.return_sums[0]
        mean = total / max(count, 1)
        totals = episodes.totals.copy()
        totals[1] = mean * totals[0]
        return totals, {} if self._index else episodes.logged.means()

    def clear_totals(self) -> None:
        episodes = self.shared.episodes
        episodes.totals[:] = episodes.logged.sums[:] = self.shared.return_sums[:] = 0

    def snapshot(self) -> Arrays:
        own = trees.to_arrays(self._policies, "acting")
        return own if self._index else own | self.shared.snapshot()

    def restore(self, arrays: Arrays) -> bool:
        self._policies = trees.from_arrays(self._policies, arrays, "acting")
        if self._index == 0:
            self.shared.restore(arrays)
        return self.shared.has_continued
