"""Model-based offline policy optimisation (Yu et al., 2020, arXiv:2005.13239)."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import jax
from jaxtyping import PRNGKeyArray

from fulltilt.algos.actor_critic.sac import SAC
from fulltilt.algos.common.max_entropy import InitialTemperature
from fulltilt.algos.offline.imagination import ImaginationSettings, RealRows
from fulltilt.extend import Metrics, Setting, Transitions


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

    def update(self, state: Any, batch: Transitions, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        """SAC's update, on a batch whose imagined rewards are `r - lambda * disagreement`."""
        model_key, learner_key = jax.random.split(key)
        penalty = self.penalty / state.learner.scaler.reward_scale
        state, batch, model_metrics = self.with_imagined_steps(state, batch, model_key, penalty)
        learner, metrics = super().update(state.learner, batch, learner_key)
        return state._replace(learner=learner), metrics | model_metrics
