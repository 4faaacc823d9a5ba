"""Acting step by step, with the memory that a policy carries through an episode."""

from typing import Any

import numpy as np

from fulltilt.core import frame_stack
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import Parts
from fulltilt.deploy import inputs
from fulltilt.deploy.policy import Policy, padded, padded_size


class Actor:
    """A policy that follows one episode, or a batch of them, and carries its memory."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._task = policy, policy.task
        self.reset()

    def reset(self) -> None:
        """Call this before each episode."""
        self._tick = 0

    def step(self, observation: Any, reward: Any = 0.0) -> Any:
        """The next action, given the reward that the last one earned."""
        window, single = inputs.observations(self._task.observations, observation)
        count = len(window[0])
        if self._tick == 0:
            self._count, reward = count, 0.0
        elif count != self._count:
            raise InputError("The size of the batch changed within an episode. Call reset() first.")
        batch = tuple(x[:, 0] for x in window), self._rewards(reward, count)
        if count != padded_size(count):
            batch = padded(batch, 0, count)
        action = self._task.actions.labelled(self._next(*batch)[:count])
        return action[0] if single else action

    def _rewards(self, given: Any, count: int) -> np.ndarray:
        try:
            rewards = np.broadcast_to(np.ravel(np.asarray(given, np.float32)), count)
        except (TypeError, ValueError) as error:
            raise InputError(f"Give one reward, or one for each of the {count} rows.") from error
        if self._policy.has_memory and not np.isfinite(rewards).all():
            raise InputError("The reward is NaN or infinite, and the policy would remember that.")
        return rewards

    def _next(
        self,
        observation: Parts,
        reward: Any,
        seed: int | None = None,
        only: np.ndarray | None = None,
    ) -> np.ndarray:
        """For a batch that is split and checked, in the algorithm's units.

        A `seed` explores. With `only`, those rows act separately, and the others repeat themselves.
        """
        policy, weights = self._policy, self._policy.weights
        count, first = len(observation[0]), self._tick == 0
        if first:
            self._memory = frame_stack.init_memory(policy.algo, self._task, count)
            self._action = self._task.actions.empty(count)
        last_reward = np.full(count, 0 if first else reward, np.float32)
        seen = (observation, self._action, last_reward, np.full(count, first))
        draw = np.array([seed or 0, self._tick], np.uint32)
        if only is None:
            act = policy.compiled(policy.act, static_argnames="explore")
            action, self._memory = act(weights, self._memory, seen, draw, explore=seed is not None)
        else:
            act = policy.compiled(policy.act_separately)
            action, self._memory = act(weights, self._memory, seen, draw, only)
        self._action, self._tick = np.asarray(action), self._tick + 1
        return self._action
