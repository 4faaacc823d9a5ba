"""Tasks whose physics change with each episode (Lee et al., 2020; Guo et al., 2022)."""

import gymnasium as gym

from fulltilt.core.planning import Reward
from fulltilt.envs.varied import rewards

# The class, the time limit and the planner's reward.
_TASKS: dict[str, tuple[str, int, Reward]] = {
    "VariedPendulum-v0": ("pendulum:Pendulum", 200, rewards.pendulum),
    "VariedHalfCheetah-v0": ("robots:HalfCheetah", 1000, rewards.half_cheetah),
    "CrippledHalfCheetah-v0": ("robots:CrippledHalfCheetah", 1000, rewards.half_cheetah),
    "VariedAnt-v0": ("robots:Ant", 1000, rewards.ant),
    "CrippledAnt-v0": ("robots:CrippledAnt", 1000, rewards.crippled_ant),
    "VariedHopper-v0": ("robots:Hopper", 500, rewards.hopper),
    "VariedSlimHumanoid-v0": ("robots:SlimHumanoid", 1000, rewards.humanoid),
    "VariedSwimmer-v0": ("robots:Swimmer", 500, rewards.swimmer),
}


def register() -> None:
    """Registers the tasks' ids with Gymnasium."""
    for env_id, (name, limit, _) in _TASKS.items():
        if env_id not in gym.registry:
            gym.register(env_id, f"{__name__}.{name}", max_episode_steps=limit)


def reward_of(env_id: str | None) -> Reward | None:
    """The planner's reward function for one of these ids, and None for any other id."""
    task = _TASKS.get((env_id or "").removeprefix("fulltilt:"))
    return task[2] if task else None
