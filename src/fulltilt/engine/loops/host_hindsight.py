"""Hindsight replay for an environment whose `compute_reward` is NumPy, and cannot be compiled.

Replay stays on the host, as it does for images. All of a round's batches are drawn at once, and
given their rewards by one call of the environment's function, while the learner takes the round
before. So the compiled programs hold no callback, and the compile cache serves them.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from fulltilt.core.experience import Transitions
from fulltilt.core.step_spec import Steps
from fulltilt.engine.loops.host_replay import HostReplay
from fulltilt.engine.program import Program
from fulltilt.envs.goals import require_same_rewards
from fulltilt.samplers.hindsight import Goals, HindsightSampler, Unscored, rescore


class HindsightReplay(HostReplay):
    """Replay on the host that relabels its batches. `name` is the environment's."""

    def __init__(
        self,
        program: Program,
        round_length: int,
        rounds_in_flight: int,
        *,
        goals: Goals,
        name: str,
        compress: bool,
        spill_to: str | None,
    ) -> None:
        self._goals, self._name = goals, name
        drawing = dataclasses.replace(program, goals=goals)
        super().__init__(
            drawing, round_length, rounds_in_flight, compress=compress, spill_to=spill_to
        )

    def feed(
        self, rows: Steps, first: int, count: int, read_images: Callable[[PyTree], Any]
    ) -> tuple[Any, np.ndarray]:
        steps = (rows.observation, rows.next_observation, rows.reward)
        length = count * self._program.schedule.plan.rollout_length
        require_same_rewards(self._name, self._goals, *_joined(steps, length))
        return super().feed(rows, first, count, read_images)

    def _finished(self, batches: Unscored, count: int) -> Transitions:
        sampler, padded = self._program.replay_sampler, batches.transitions
        assert isinstance(sampler, HindsightSampler)
        if not count:
            return padded
        scored = rescore(_joined(batches, count), self._goals, sampler.plain.gamma)
        reward, discount = np.zeros((2, *padded.reward.shape), np.float32)
        reward[:count] = scored.reward.reshape(count, -1)
        discount[:count] = scored.discount.reshape(count, -1)
        return padded._replace(reward=reward, discount=discount)


def _joined(tree: PyTree, count: int) -> PyTree:
    """The first `count` rows of each array, with its two leading axes as one."""
    return jax.tree.map(lambda x: x[:count].reshape(count * x.shape[1], *x.shape[2:]), tree)
