"""Policy regularisation with a dataset constraint (Ran et al., 2023, arXiv:2306.06569)."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.critics import best_of
from fulltilt.algos.common.deterministic import State
from fulltilt.algos.offline.dataset_only import DatasetOnlySettings
from fulltilt.algos.offline.td3bc import TD3BC
from fulltilt.extend import Count, InputError, NeighbourSampler, Plan, Setting, Task, Transitions


@dataclass(frozen=True, kw_only=True)
class PRDC(DatasetOnlySettings, TD3BC):
    """TD3+BC that clones the nearest logged action of a like state: for continuous actions.

    Example:
        >>> run = ft.train(ft.PRDC(), "log.csv", steps=50_000)
    """

    history: ClassVar[int] = 1  # type: ignore[misc]
    beta: Annotated[
        float, Setting("Weight of the states' distance, against the actions' (large: TD3+BC).")
    ] = 2.0
    neighbours: Annotated[
        int, Count("The nearest states of each row, among which the search is.", 1, 1000)
    ] = 32

    def plan(self) -> Plan:
        plan = super().plan()
        sampler = NeighbourSampler(
            self.batch_size, self.gamma, n_step=self.n_step, neighbours=self.neighbours
        )
        stage = dataclasses.replace(plan.stages[0].to_stage(), sampler=sampler)
        return dataclasses.replace(plan, stages=(stage,))

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        if task.observations.has_image:
            raise InputError("The distance between images means little to PRDC. Use TD3+BC.")
        return super().init(key, task)

    def action_to_clone(self, batch: Transitions, action: Array) -> Array:
        """That of the logged pair (beta * s_i, a_i) which is nearest to (beta * s, pi(s))."""
        state_distance, logged = (x.swapaxes(0, 1) for x in batch.extras)
        action_distance = jnp.sum((logged - jax.lax.stop_gradient(action)[None]) ** 2, axis=-1)
        return best_of(logged, -(self.beta**2 * state_distance + action_distance))
