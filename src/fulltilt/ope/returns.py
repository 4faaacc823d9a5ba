"""The return that is estimated: its discount, its horizon, and the values that it can take."""

from typing import Any, NamedTuple, Self

import numpy as np

from fulltilt.core.errors import InputError
from fulltilt.data import episodes, last_rewards
from fulltilt.data.dataset import Dataset

# Rewards beyond so many times 1 / (1 - gamma) steps are under 1% of a return.
_DISCOUNT_LENGTHS = 5
# If this share of the episodes terminate at the greatest length, time is what ends them.
_ENDED_BY_TIME = 0.05


class Return(NamedTuple):
    gamma: float
    # 0 means that there is none.
    horizon: int
    # The steps over which rewards matter.
    reach: int
    # Whether a step is valued only at the time at which it was logged. Otherwise it is taken to be
    # as likely at any other. That is wrong for an outcome, whose step has no steps after it.
    keeps_time: bool
    # The range of the rewards before a termination, and of those at one if there are any.
    reward_range: tuple[float, float]
    last_reward_range: tuple[float, float] | None

    @classmethod
    def of(cls, data: Dataset, gamma: float, horizon: int | None) -> Self:
        lengths, terminated = episodes.lengths(data._ended), data.terminations[data._ended]
        longest, is_truncated = int(lengths.max()), bool(data.truncations.any())
        at_longest = np.count_nonzero(terminated & (lengths == longest))
        ends_by_time = at_longest >= max(2, _ENDED_BY_TIME * len(lengths))
        if horizon is None:
            horizon = longest if is_truncated or gamma == 1 or ends_by_time else 0
        elif horizon == 0 and gamma == 1:
            raise InputError("With no horizon, the return needs a discount. Set gamma below 1.")
        reach = horizon or (np.inf if is_truncated else 10 * longest)
        last, others = data.rewards[data.terminations], data.rewards[~data.terminations]
        return cls(
            gamma,
            horizon,
            reach=int(min(reach, _DISCOUNT_LENGTHS / max(1 - gamma, 1e-9))),
            keeps_time=bool(horizon and (ends_by_time or last_rewards.are_outcomes(last, others))),
            reward_range=(float(others.min()), float(others.max())) if len(others) else (0, 0),
            last_reward_range=(float(last.min()), float(last.max())) if len(last) else None,
        )

    def discounted_steps(self, steps_left: Any) -> Any:
        """The sum of the discounts over so many steps, or over all if there is no horizon."""
        if not self.horizon:
            return 0 * steps_left + 1 / (1 - self.gamma)
        return steps_left if self.gamma == 1 else (1 - self.gamma**steps_left) / (1 - self.gamma)

    def bounds(self, steps_left: Any) -> tuple[Any, Any]:
        """The least and the greatest value that the logged rewards allow."""
        steps, (low, high) = self.discounted_steps(steps_left), self.reward_range
        if self.last_reward_range is None:
            return low * steps, high * steps
        last_low, last_high = self.last_reward_range
        return min(low, 0) * steps + min(last_low, 0), max(high, 0) * steps + max(last_high, 0)
