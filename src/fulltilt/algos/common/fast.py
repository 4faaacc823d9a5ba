"""Settings that several `fast` presets share. docs/auto.md says how they were found.

Narrow networks make an update cheap, and large steps of the optimiser and the targets make up for
there being few updates.
"""

from typing import Any

ONLINE: dict[str, Any] = {
    "hidden": (64, 64),
    "batch_size": 128,
    "num_envs": 16,
    "updates_per_step": 0.5,
    "policy_delay": 2,
    # Random steps cost little, and with fewer of them more runs settle on a poor gait.
    "learning_starts": 10_000,
    "normalise_observations": True,
    "initial_temperature": 0.1,
}
OFFLINE: dict[str, Any] = {"hidden": (64, 64), "batch_size": 128, "learning_rate": 2e-3}
