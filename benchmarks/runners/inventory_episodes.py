"""The episodes of the inventory example on which both libraries are scored.

Demand does not depend on the orders, so on one seed every policy meets the same customers.
"""

from collections.abc import Callable

import numpy as np
from inventory import Inventory

# The seeds of the episodes. No run trains on them.
EPISODES = range(10**6, 10**6 + 200)


def play(
    act: Callable[[dict[str, np.ndarray], np.ndarray], np.ndarray], seeds: range
) -> tuple[float, int]:
    """The mean return, and the number of forbidden orders. Each of those becomes no order."""
    envs = [Inventory() for _ in seeds]
    observations = [env.reset(seed=seed)[0] for env, seed in zip(envs, seeds, strict=True)]
    total, forbidden = 0.0, 0
    for _ in range(envs[0].days):
        masks = np.stack([env.action_masks() for env in envs])
        orders = act(
            {key: np.array([x[key] for x in observations]) for key in observations[0]}, masks
        )
        allowed = masks[np.arange(len(envs)), orders]
        steps = [env.step(order) for env, order in zip(envs, orders * allowed, strict=True)]
        observations = [step[0] for step in steps]
        total += sum(step[1] for step in steps)
        forbidden += int(np.count_nonzero(~allowed))
    return total / len(envs), forbidden
