"""Model-based offline policy optimisation (Yu et al., 2020, arXiv:2005.13239)."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import jax
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.actor_critic.sac import SAC
from fulltilt.algos.common.max_entropy import InitialTemperature
from fulltilt.algos.common.off_policy import Scaled
from fulltilt.algos.offline import imagination
from fulltilt.algos.offline.dataset_only import two_stage_plan
from fulltilt.algos.offline.imagination import ImaginationSettings, RealRows, State
from fulltilt.extend import Metrics, Plan, Setting, Task, TimeStep, Transitions


@dataclass(frozen=True, kw_only=True)
class MOPO(ImaginationSettings, SAC):
    """SAC in a model of the log, penalised where that is unsure: continuous or discrete actions.

    Example:
        >>> run = ft.train(ft.MOPO(), "log.csv", steps=100_000)
    """

    policy_delay: ClassVar[int] = 1  # type: ignore[misc]
    initial_temperature: InitialTemperature = 0.1
    real_percent: RealRows = 5
    penalty: Annotated[
        float, Setting("Weight (lambda) of the models' disagreement, against scaled rewards.")
    ] = 1.0

    def plan(self) -> Plan:
        return two_stage_plan(self, self.fit_model, self.update)

    def init(self, key: PRNGKeyArray, task: Task) -> Any:
        model_key, learner_key = jax.random.split(key)
        return imagination.init_state(self, model_key, task, super().init(learner_key, task))

    def fit_model(self, state: State, batch: Transitions, _: PRNGKeyArray) -> tuple[State, Metrics]:
        return imagination.fit_model(self, state, batch)

    def update(self, state: Any, batch: Transitions, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        """SAC's update, on a batch whose imagined rewards are `r - lambda * disagreement`."""
        model_key, learner_key = jax.random.split(key)

        def explore(step: TimeStep, key: PRNGKeyArray) -> Array:
            return self.act(self.policy(state), (), step, key, explore=True)[0]

        penalty = self.penalty / state.learner.scaler.reward_scale
        state, batch, model_metrics = imagination.with_imagined_steps(
            self, state, batch, model_key, explore, penalty
        )
        learner, metrics = super().update(state.learner, batch, learner_key)
        return state._replace(learner=learner), metrics | model_metrics

    def policy(self, state: Any) -> Scaled:
        return super().policy(state.learner)

    def critic(self, state: Any) -> Scaled:
        return super().critic(state.learner)
