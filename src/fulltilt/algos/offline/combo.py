"""Conservative offline model-based policy optimisation (Yu et al., 2021, arXiv:2102.08363)."""

from dataclasses import dataclass
from typing import Annotated, Any

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from fulltilt.algos.offline.cql import CQL
from fulltilt.algos.offline.imagination import ImaginationSettings
from fulltilt.extend import Metrics, Setting, Transitions


@dataclass(frozen=True, kw_only=True)
class COMBO(ImaginationSettings, CQL):
    """CQL on the log and on a model of it: for continuous or discrete actions.

    Example:
        >>> run = ft.train(ft.COMBO(), "log.csv", steps=100_000)
    """

    epsilon: Annotated[
        float, Setting("Probability of a random discrete action in the model.", high=1)
    ] = 0.3

    def update(self, state: Any, batch: Transitions, key: PRNGKeyArray) -> tuple[Any, Metrics]:
        model_key, learner_key = jax.random.split(key)
        state, batch, model_metrics = self.with_imagined_steps(state, batch, model_key)
        learner, metrics = super().update(state.learner, batch, learner_key)
        return state._replace(learner=learner), metrics | model_metrics

    def gap(self, soft_maximum: Float[Array, "*member batch"], taken: Array) -> Array:
        """Values are pushed down in all states, and up only for the dataset's own rows."""
        return soft_maximum.mean(-1) - taken[..., : self.real_rows].mean(-1)
