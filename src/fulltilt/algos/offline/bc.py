"""Behaviour cloning (Pomerleau, 1988)."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.algos.common import settings
from fulltilt.algos.common.gaussian_actors import clipped_action
from fulltilt.algos.common.off_policy import Scaled
from fulltilt.algos.common.optimisers import make_optimiser
from fulltilt.extend import (
    MLP,
    ActionSpec,
    Categorical,
    FromReplay,
    Gaussian,
    Metrics,
    NetworkBuilder,
    Plan,
    Scaler,
    Setting,
    Task,
    TimeStep,
    TrainState,
    Transitions,
)


class Actor(eqx.Module):
    """Gives logits, or a Gaussian whose mean is within the bounds."""

    mlp: MLP
    actions: ActionSpec = eqx.field(static=True)

    def __call__(self, observation: Array) -> Categorical | Gaussian:
        output = self.mlp(observation)
        if self.actions.kind != "continuous":
            return Categorical(output)
        # A deterministic actor has no outputs for the standard deviation.
        mean, log_std = jnp.split(output, [self.actions.size], axis=-1)
        return Gaussian(jnp.tanh(mean), jnp.clip(log_std, -5, 2) if log_std.shape[-1] else 0 * mean)


class State(NamedTuple):
    actor: TrainState[Actor]
    scaler: Scaler


@dataclass(frozen=True, kw_only=True)
class BC(settings.CommonSettings):
    """Behaviour cloning, which copies the dataset's actions: offline, for any actions.

    Example:
        >>> run = ft.train(ft.BC(), "log.csv", steps=10_000)
    """

    needs_bounded_actions = True
    needs_dataset = True
    validation_metric = "cloning_loss"

    hidden: settings.Hidden = (256, 256)
    batch_size: settings.BatchSize = 256
    learning_rate: settings.LearningRate = 1e-3
    history: settings.History = 1
    scale_observations: settings.ScaleObservations = True
    stochastic: Annotated[
        bool, Setting("Fit a Gaussian to continuous actions by likelihood, not just their mean.")
    ] = False

    def plan(self) -> Plan:
        return Plan((FromReplay(self.update, self.batch_size, gamma=1.0),), history=self.history)

    def init(self, key: PRNGKeyArray, task: Task) -> State:
        if task.actions.kind == "continuous":
            outputs = 2 * task.actions.size if self.stochastic else task.actions.size
        else:
            outputs = task.actions.choices
        mlp = NetworkBuilder(task, self.hidden, self.history, self.encoder).mlp(outputs, key)
        return State(
            actor=TrainState.of(Actor(mlp, task.actions), make_optimiser(self)),
            scaler=Scaler.of(task, self.history, observations=self.scale_observations),
        )

    def policy(self, state: State) -> Scaled[Actor]:
        return Scaled(state.actor.net, state.scaler)

    def act(
        self,
        policy: Scaled[Actor],
        memory: PyTree,
        step: TimeStep,
        key: PRNGKeyArray,
        explore: bool,
    ) -> tuple[Array, PyTree, PyTree]:
        distribution = policy(step.observation)
        if isinstance(distribution, Categorical):
            choice = distribution.sample(key) if explore else distribution.mode()
            return policy.net.actions.from_choice(choice), memory, ()
        return clipped_action(distribution, key, explore and self.stochastic), memory, ()

    def update(self, state: State, batch: Transitions, key: PRNGKeyArray) -> tuple[State, Metrics]:
        def cloning_loss(actor: Actor) -> tuple[Array, Metrics]:
            distribution = actor(state.scaler(batch.observation))
            if isinstance(distribution, Categorical):
                loss = -distribution.log_prob(actor.actions.to_choice(batch.action)).mean()
            elif self.stochastic:
                loss = -distribution.log_prob(batch.action).mean()
            else:
                loss = jnp.mean((distribution.mean - batch.action) ** 2)
            return loss, {"cloning_loss": loss}

        optimiser = make_optimiser(self, self.learning_rate)
        actor, metrics = state.actor.minimise(cloning_loss, optimiser)
        return state._replace(actor=actor), metrics

    def logits(self, policy: Scaled[Actor], observation: Array) -> Array:
        return policy(observation).logits
