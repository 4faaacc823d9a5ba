"""Acting for one group of agents in every copy of a host environment."""

from collections.abc import Mapping

import jax
import numpy as np

from fulltilt.engine.collectors.agent_steps import NO_ROW, AgentSteps
from fulltilt.engine.collectors.base import Weights
from fulltilt.engine.collectors.policy_runner import PolicyRunner, require_finite
from fulltilt.engine.program import Program
from fulltilt.envs.agents.layout import ACTS, TERMINATED, TRUNCATED, GroupView
from fulltilt.envs.batch import where_rows
from fulltilt.system import trees

# The arrays of a `GroupPlayer` that a checkpoint holds, beside its memory and its steps.
_SAVED = ("last_action", "reward", "first", "returns", "has_played", "is_opponent", "acted")


class GroupPlayer:
    """Chooses the actions of one group's agents, and records their steps.

    Each array has a row for each seat, which is one agent in one copy of the environment. A step
    runs from an agent's action to its next turn, with every reward that came in between.

    Args:
        program: The group's algorithm and task.
        seed: Seeds its exploration. No two groups may share one.
        device: Where the policy runs. The default is the CPU.
        has_opponents: Whether an earlier policy plays some of the seats.
    """

    def __init__(
        self, program: Program, seed: int, device: jax.Device | None, *, has_opponents: bool
    ) -> None:
        self.program, plan = program, program.schedule.plan
        self.row = program.row_shapes(seats := plan.num_envs)
        self.steps = AgentSteps(jax.tree.leaves(self.row), plan.rollout_length)
        # A runner caches work for the weights that it last ran, so the opponent has its own.
        arguments = (program, self.row, seed, max(plan.rollout_length, 8), device)
        self.acting = PolicyRunner(*arguments)
        self._opposing = PolicyRunner(*arguments) if has_opponents else None
        self._memory = [np.array(leaf) for leaf in jax.tree.leaves(program.init_memory())]
        self._seats = np.arange(seats, dtype=np.int32)
        self.last_action = program.task.actions.empty(seats)
        # The reward since each seat's last action, and since its episode began.
        self.reward, self.returns = np.zeros(seats, np.float32), np.zeros(seats)
        self.first, self.has_played, self.is_opponent = np.zeros((3, seats), bool)
        # The steps that have been taken to learn from.
        self.acted = np.zeros((), np.int64)

    def begin(self, seats: np.ndarray, view: GroupView) -> None:
        """Starts the episodes of the seats that are marked."""
        self.first[seats], self.has_played[seats] = True, view.status[seats] != 0
        self.returns[seats] = view.reward[seats]

    def act(self, view: GroupView, tick: int, policy: Weights, opponent: Weights) -> np.ndarray:
        """An action for every seat, of which only those whose turn it is mean anything."""
        acts = (view.status & ACTS) != 0
        if not acts.any():
            return self.last_action
        first, elapsed = self.first, np.full(len(acts), self.acted, np.float32)
        inputs = [*view.observation, where_rows(first, 0, self.last_action)]
        inputs += [where_rows(first, 0, self.reward), first, self._seats, elapsed, *self._memory]
        outputs = self.acting(policy, tick, inputs)
        if self._opposing and (acts & self.is_opponent).any():
            pairs = zip(self._opposing(opponent, tick, inputs), outputs, strict=True)
            outputs = [where_rows(self.is_opponent, *pair) for pair in pairs]
        action, *rest = outputs
        memory, extras = rest[: len(self._memory)], rest[len(self._memory) :]
        require_finite(action, int(self.acted))
        learning = np.flatnonzero(acts & ~self.is_opponent)
        self.steps.start(learning, [*inputs, *extras, action])
        self.acted += len(learning)

        self._memory = [where_rows(acts, *pair) for pair in zip(memory, self._memory, strict=True)]
        self.last_action = where_rows(acts, action, self.last_action)
        self.reward[acts], self.first = 0, first & ~acts
        return self.last_action

    def observe(self, view: GroupView, lost: np.ndarray) -> None:
        """Takes the result of a step. The seats that are `lost` with a worker are truncated."""
        reward, status = view.reward, view.status
        if lost.any():
            reward, status = np.where(lost, 0, reward), np.where(lost, TRUNCATED, status)
        self.reward += reward
        self.returns += reward
        self.has_played |= status != 0
        terminated, truncated = (status & TERMINATED) != 0, (status & TRUNCATED) != 0
        ended, due = terminated | truncated, (status != 0) & (self.steps.open_rows != NO_ROW)
        results = [self.reward, terminated, truncated, *view.observation]
        self.steps.finish(np.flatnonzero(due), results, ended)
        # An agent that joins again begins an episode of its own.
        self.first = self.first | ended

    def snapshot(self) -> dict[str, np.ndarray]:
        return {
            **{name: np.array(getattr(self, name)) for name in _SAVED},
            **{f"memory.{n}": leaf for n, leaf in enumerate(self._memory)},
            **{f"steps.{name}": array for name, array in self.steps.snapshot().items()},
        }

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        for name in _SAVED:
            setattr(self, name, np.array(saved[name]))
        self._memory = [saved[f"memory.{n}"] for n in range(len(self._memory))]
        self.steps.restore(trees.with_prefix(saved, "steps."))
