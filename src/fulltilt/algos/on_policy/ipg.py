"""The interpolated policy gradient (Gu et al., 2017, arXiv:1706.00387)."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.critic_guided import Critic, CriticGuided, Terms
from fulltilt.algos.common.policy_gradient import Samples, State, standardised
from fulltilt.core.algorithm import Task
from fulltilt.core.errors import InputError
from fulltilt.core.experience import Transitions
from fulltilt.core.plan import Metrics, Plan
from fulltilt.core.settings import Setting
from fulltilt.nets.late_critic import LateCritic
from fulltilt.samplers.transitions import FromReplay


@dataclass(frozen=True, kw_only=True)
class IPG(CriticGuided):
    """A mix of TRPO's sampled gradient and an off-policy critic's, for any kind of action.

    As in the released code, only the sampled term is standardised, so the critic's real share is
    usually far above nu. With --rescale it is nu.
    """

    nu: Annotated[float, Setting("Share of the critic's gradient in the mix.", high=1)] = 0.2
    control_variate: Annotated[
        bool, Setting("Also use the critic as Q-Prop does, with the weight eta.")
    ] = False
    states: Annotated[
        Literal["on-policy", "replay"], Setting("Where the critic's gradient is taken.")
    ] = "on-policy"
    reparameterised: Annotated[
        bool, Setting("Ask the critic about a sampled action, and not the mean.")
    ] = False

    def plan(self) -> Plan:
        plan, steps = super().plan(), self.num_envs * self.rollout_length
        fitting, stepping = plan.stages
        if not (self.nu or self.control_variate):
            return dataclasses.replace(plan, stages=(stepping,))
        if self.states == "on-policy":
            return plan
        drawing = FromReplay(self.keep_states, steps, self.gamma, 1 / steps)
        return dataclasses.replace(plan, stages=(fitting, drawing, stepping))

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        if self.reparameterised and task.actions.kind != "continuous":
            raise InputError(
                f"IPG's reparameterised critic takes continuous actions, not {task.actions}. "
                "Leave reparameterised out: the sum over discrete actions is exact."
            )
        state = super().init(key, task)
        if self.states == "on-policy":
            return state
        room = jnp.zeros((self.num_envs * self.rollout_length, task.observations.size))
        return state._replace(critic=state.critic._replace(replayed_states=room))

    def keep_states(
        self, state: State, batch: Transitions, key: PRNGKeyArray
    ) -> tuple[State, Metrics]:
        return state._replace(critic=state.critic._replace(replayed_states=batch.observation)), {}

    def variate(self, critic: LateCritic, samples: Samples, key: PRNGKeyArray) -> Array:
        if not self.control_variate:
            return jnp.zeros_like(samples.advantage)
        if critic.actions.kind == "continuous" and not self.reparameterised:
            return super().variate(critic, samples, key)
        expected = critic.under(samples.observation, samples.behaviour, self._noise(samples, key))
        return critic(samples.observation, samples.action) - expected

    def terms(self, critic: Critic, residual: Samples, eta: Array, key: PRNGKeyArray) -> Terms:
        samples, states = standardised(residual), critic.replayed_states
        if states is not None:
            # A weight that belongs to a sample means nothing at another state.
            eta = jnp.ones_like(eta)
            states = jnp.where(critic.trained.steps > 0, states, samples.observation)
        # With a control variate, 1 - nu puts that back and nu is the critic's own share.
        weight = eta if self.control_variate else jnp.full_like(eta, self.nu)
        samples = samples._replace(advantage=(1 - self.nu) * samples.advantage)
        return Terms(samples, weight, states, self._noise(samples, key))

    def _noise(self, samples: Samples, key: PRNGKeyArray) -> Array | None:
        """Drawn once, so that the line search compares like with like."""
        return jax.random.normal(key, samples.action.shape) if self.reparameterised else None
