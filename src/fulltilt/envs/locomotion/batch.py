"""Stepping the physics of many copies at once, past Gymnasium's Python."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import mujoco
import numpy as np

from fulltilt.core.spaces import Parts
from fulltilt.envs.batch import EnvList, StepResult
from fulltilt.envs.locomotion.tasks import Data, Locomotion

# With fewer copies for each thread, waking it takes longer than it saves.
_COPIES_FOR_A_THREAD = 4


class LocomotionBatch(EnvList):
    """Gymnasium's own copies, which it still resets. Only their `step` is replaced.

    Each keeps its own `MjData`, and with it the solver's warm start. So the physics is the same as
    Gymnasium's, bit for bit, on any number of threads.

    Args:
        copies: Made from an id, with no keywords and no wrappers but the usual ones.
        task: What computes their observations, rewards and endings.
        time_limit: The most steps in an episode.
        threads: The most threads that may step them. MuJoCo releases the GIL.
    """

    def __init__(
        self, copies: EnvList, task: type[Locomotion], time_limit: int | None, threads: int
    ) -> None:
        super().__init__(copies.envs, copies.spec)
        envs = [env.unwrapped for env in self.envs]
        # The models are all equal, and one stays in the cache.
        self._model, self._substeps, self._seconds = envs[0].model, envs[0].frame_skip, envs[0].dt
        self._task, self._time_limit = task(self._model), time_limit or np.inf
        self._simulations = [env.data for env in envs]
        # These are views, which follow the simulations.
        self._controls = [data.ctrl for data in self._simulations]
        self._views = {x: [getattr(data, x) for data in self._simulations] for x in task.fields}
        self._position, self._steps = np.zeros(self.count), np.zeros(self.count, int)
        threads = max(1, min(threads, self.count // _COPIES_FOR_A_THREAD))
        self._shares = [self._simulations[first::threads] for first in range(threads)]
        self._helpers = ThreadPoolExecutor(threads, "fulltilt-mujoco")

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        parts = super().reset(seeds)
        self._position, self._steps[list(seeds)] = self._task.position(self._data()), 0
        return parts

    def step(self, actions: np.ndarray) -> StepResult:
        for control, action in zip(self._controls, actions, strict=True):
            control[:] = action
        helped = [self._helpers.submit(self._simulate, share) for share in self._shares[1:]]
        self._simulate(self._shares[0])
        for work in helped:
            work.result()

        task, data, before = self._task, self._data(), self._position
        self._position, healthy = task.position(data), task.is_healthy(data)
        speed = (self._position - before) / self._seconds
        reward = (
            task.speed_weight * speed + task.healthy_reward * healthy - task.cost(data, actions)
        )
        self._steps += 1
        terminated, truncated = ~healthy, self._steps >= self._time_limit
        return StepResult(
            (task.observation(data).astype(np.float32),),
            reward.astype(np.float32),
            terminated,
            truncated,
            any_ended=bool((terminated | truncated).any()),
        )

    def close(self) -> None:
        self._helpers.shutdown()

    def _simulate(self, simulations: list[mujoco.MjData]) -> None:
        needs_contact_forces = "cfrc_ext" in self._views
        for data in simulations:
            mujoco.mj_step(self._model, data, self._substeps)
            if needs_contact_forces:
                mujoco.mj_rnePostConstraint(self._model, data)

    def _data(self) -> Data:
        return {name: np.array(views) for name, views in self._views.items()}
