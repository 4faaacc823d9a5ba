"""A stochastic policy for discrete actions."""

import equinox as eqx
from jaxtyping import Array, PRNGKeyArray

from fulltilt.algos.common.off_policy import Scaled
from fulltilt.extend import MLP, ActionSpec, Categorical, TimeStep, masked


class DiscreteActor(eqx.Module):
    """A distribution over every allowed combination of discrete values."""

    mlp: MLP
    actions: ActionSpec = eqx.field(static=True)

    def __call__(self, observation: Array, mask: Array | None = None) -> Categorical:
        return Categorical(masked(self.mlp(observation), self.actions.choice_mask(mask)))


def chosen_action(
    policy: Scaled[DiscreteActor], step: TimeStep, key: PRNGKeyArray, explore: bool
) -> Array:
    """A sample while exploring, and otherwise the likeliest action."""
    choices = policy(step.observation, step.action_mask)
    return policy.net.actions.from_choice(choices.sample(key) if explore else choices.mode())
