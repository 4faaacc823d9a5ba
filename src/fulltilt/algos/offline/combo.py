"""Conservative offline model-based policy optimisation (Yu et al., 2021, arXiv:2102.08363)."""

from dataclasses import dataclass
from typing import Annotated, Any

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.algos.common.off_policy import Scaled
from fulltilt.algos.offline import imagination
from fulltilt.algos.offline.cql import CQL
from fulltilt.algos.offline.dataset_only import two_stage_plan
from fulltilt.algos.offline.imagination import ImaginationSettings, State
from fulltilt.extend import Metrics, Plan, Setting, Task, TimeStep, Transitions


@dataclass(frozen=True, kw_only=True)
class COMBO(ImaginationSettings, CQL):
    """CQL on the log and on a model of it: for continuous or discrete actions.

    Example:
        >>> run = ft.train(ft.COMBO(), "log.csv", steps=100_000)
    """

    epsilon: Annotated[
        float, Setting("Probability of a random discrete action in the model.", high=1)
    ] = 0.3

    def plan(self) -> Plan:
        return two_stage_plan(self, self.fit_model, self.update)

    def init(self, key: PRNGKeyArray, task: Task) -> Any:
        model_key, learner_key = jax.random.split(key)
        return imagination.init_state(self, model_key, task, super().init(learner_key, task))

    def fit_model(self, state: State, batch: Transitions, _: PRNGKeyArray) -> tuple[State, Metrics]:
        return imagination.fit_model(self, state, batch)

    def update(self, state: Any, batch: Transitions, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        model_key, learner_key = jax.random.split(key)

        def explore(step: TimeStep, key: PRNGKeyArray) -> Array:
            return self.act(self.policy(state), (), step, key, explore=True)[0]

        state, batch, model_metrics = imagination.with_imagined_steps(
            self, state, batch, model_key, explore
        )
        learner, metrics = super().update(state.learner, batch, learner_key)
        return state._replace(learner=learner), metrics | model_metrics

    def gap(self, soft_maximum: Float[Array, "*member batch"], taken: Array) -> Array:
        """Values are pushed down in all states, and up only for the dataset's own rows."""
        return soft_maximum.mean(-1) - taken[..., : self.real_rows].mean(-1)

    def policy(self, state: Any) -> Scaled:
        return super().policy(state.learner)

    def critic(self, state: Any) -> Scaled:
        return super().critic(state.learner)
