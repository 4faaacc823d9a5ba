"""Hindsight experience replay (Andrychowicz et al., 2017, arXiv:1707.01495).

Goals are replaced as a batch is drawn, so replay holds each step once. `HindsightSampler` draws the
transitions and their new goals, under JAX. `rescore` then computes the rewards with the
environment's own functions: under JAX too if they are written in it, and otherwise on the host.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from fulltilt.core.experience import Transitions
from fulltilt.core.plan import Hindsight
from fulltilt.core.spaces import Parts
from fulltilt.core.step_spec import Steps, StepSpec
from fulltilt.replay.buffer import ReplayBuffer, read
from fulltilt.replay.episodes import EpisodeIndex
from fulltilt.samplers.base import Sampler
from fulltilt.samplers.transitions import Selection, TransitionSampler

# From achieved and desired goals, as stored and with one leading axis, to a value for each.
GoalFunction = Callable[[Parts, Parts], Any]


@dataclass(frozen=True)
class Goals:
    """What relabelling needs of a goal environment."""

    # Which of an observation's parts make up each of its two goals.
    achieved_parts: tuple[int, ...]
    desired_parts: tuple[int, ...]
    reward: GoalFunction
    # None if the environment does not say which goals end an episode.
    terminated: GoalFunction | None
    # Without `terminated`: the reward for being exactly at the goal, if all goals pay the same.
    success_reward: float | None
    # Whether the functions can be compiled.
    in_jax: bool

    def achieved(self, observation: Parts) -> Parts:
        return tuple(observation[i] for i in self.achieved_parts)

    def desired(self, observation: Parts) -> Parts:
        return tuple(observation[i] for i in self.desired_parts)


class Unscored(NamedTuple):
    """Transitions that have their new goals, and still the rewards and discounts of the old."""

    transitions: Transitions
    relabelled: Bool[Array, " batch"]
    goal: Parts
    # Of the n steps that a transition may span: which it does, and the goals that they achieved.
    # The last that it spans stands in for the others.
    spanned: Bool[Array, "batch n"]
    achieved: Parts
    # Of the last step that it spans, as that was played.
    old_goal: Parts
    old_reward: Array
    old_terminated: Bool[Array, " batch"]
    # Whether that step left any action to take.
    can_continue: Bool[Array, " batch"]
    # Whether every success so far has ended its episode, and there has been one.
    success_ends: Bool[Array, " batch"]


class GoalSelection(NamedTuple):
    transitions: Selection
    goal_row: Int[Array, " batch"]
    relabelled: Bool[Array, " batch"]
    span: Int[Array, "batch n"]
    spanned: Bool[Array, "batch n"]
    success_ends: Bool[Array, " batch"]


@dataclass(frozen=True)
class HindsightSampler(Sampler):
    """Gives the transitions that `plain` draws, most of them with a goal that was achieved.

    A batch is `Transitions` if the goals' functions are JAX. Otherwise it is `Unscored`, for the
    host to `rescore`.
    """

    plain: TransitionSampler
    hindsight: Hindsight
    goals: Goals

    def __post_init__(self) -> None:
        for name in ("batch_size", "prioritised", "extras"):
            object.__setattr__(self, name, getattr(self.plain, name))

    def empty_buffer(self, rows: PyTree, memory: PyTree, prioritised: bool) -> ReplayBuffer:
        buffer = self.plain.empty_buffer(rows, memory, prioritised)
        episodes = EpisodeIndex.empty(*rows.reward.shape)
        return buffer._replace(episodes=episodes, after_success=jnp.zeros(2, bool))

    def add(self, buffer: ReplayBuffer, steps: Steps) -> ReplayBuffer:
        buffer = self.plain.add(buffer, steps)
        if self.goals.success_reward is None:
            return buffer
        success = steps.reward == self.goals.success_reward
        seen = jnp.stack([(success & steps.terminated).any(), (success & ~steps.terminated).any()])
        return buffer._replace(after_success=buffer.after_success | seen)

    def select(
        self, buffer: ReplayBuffer, spec: StepSpec, size: int, key: PRNGKeyArray
    ) -> tuple[GoalSelection, Array]:
        assert buffer.episodes is not None and buffer.after_success is not None
        transition_key, goal_key, relabel_key = jax.random.split(key, 3)
        selection, slots = self.plain.select(buffer, spec, size, transition_key)
        capacity, row, env = len(buffer.rows.reward), selection.first_stack[:, -1], selection.env

        oldest_row = (buffer.head - buffer.filled) % capacity
        first, last = buffer.episodes.bounds(row, env[:, 0], oldest_row)
        earliest = {"future": row, "final": last, "episode": first}[self.hindsight.strategy]
        offset = jax.random.randint(goal_key, (size,), 0, (last - earliest) % capacity + 1)
        share = self.hindsight.goals / (self.hindsight.goals + 1)

        span, spanned = buffer.rows_from(row[:, None], env, self.plain.n_step)
        ended, went_on = buffer.after_success
        return GoalSelection(
            transitions=selection,
            goal_row=(earliest + offset) % capacity,
            relabelled=jax.random.bernoulli(relabel_key, share, (size,)),
            span=span,
            spanned=spanned,
            success_ends=jnp.full(size, ended & ~went_on),
        ), slots

    def gather(
        self, steps: Steps, selection: GoalSelection, spec: StepSpec
    ) -> Transitions | Unscored:
        goals, env, relabelled = self.goals, selection.transitions.env, selection.relabelled
        batch, last_row = (
            self.plain.gather(steps, selection.transitions, spec),
            selection.span[:, -1],
        )
        goal = read(goals.achieved(steps.next_observation), selection.goal_row, env[:, 0])

        def with_goal(stack: Parts) -> Parts:
            parts = list(stack)
            for i, new in zip(goals.desired_parts, goal, strict=True):
                where = relabelled.reshape(-1, *[1] * new.ndim)
                parts[i] = jnp.where(where, new[:, None], parts[i])
            return tuple(parts)

        can_continue = jnp.ones_like(relabelled)
        if spec.mask:
            can_continue = spec.actions.allows_any(batch.next_action_mask)
        unscored = Unscored(
            transitions=batch._replace(
                observation=with_goal(batch.observation),
                next_observation=with_goal(batch.next_observation),
            ),
            relabelled=relabelled,
            goal=goal,
            spanned=selection.spanned,
            achieved=read(goals.achieved(steps.next_observation), selection.span, env),
            old_goal=read(goals.desired(steps.next_observation), last_row, env[:, 0]),
            old_reward=read(steps.reward, last_row, env[:, 0]),
            old_terminated=read(steps.terminated, last_row, env[:, 0]),
            can_continue=can_continue,
            success_ends=selection.success_ends,
        )
        return rescore(unscored, goals, self.plain.gamma) if goals.in_jax else unscored

    def decode(self, batch: Transitions, spec: StepSpec) -> Transitions:
        return self.plain.decode(batch, spec)


def with_hindsight(sampler: Sampler, hindsight: Hindsight | None, goals: Goals | None) -> Sampler:
    """The sampler, made to relabel its batches if there are goals to do that with."""
    if hindsight is None or goals is None:
        return sampler
    assert isinstance(sampler, TransitionSampler)
    return HindsightSampler(sampler, hindsight, goals)


def rescore(batch: Unscored, goals: Goals, gamma: float) -> Transitions:
    """The transitions with the n-step returns and discounts of their new goals, in NumPy or JAX."""
    xp, (size, n) = batch.old_reward.__array_namespace__(), batch.spanned.shape
    achieved = tuple(x.reshape(size * n, *x.shape[2:]) for x in batch.achieved)
    goal = tuple(xp.repeat(x, n, axis=0) for x in batch.goal)
    rewards = goals.reward(achieved, goal).reshape(size, n)

    if goals.terminated:
        goal_ends = goals.terminated(achieved, goal).reshape(size, n)
        old_goal_ended = goals.terminated(tuple(x[:, -1] for x in batch.achieved), batch.old_goal)
    elif goals.success_reward is not None:
        goal_ends = batch.success_ends[:, None] & (rewards == goals.success_reward)
        old_goal_ended = batch.success_ends & (batch.old_reward == goals.success_reward)
    else:
        goal_ends, old_goal_ended = xp.zeros_like(batch.spanned), xp.zeros_like(batch.relabelled)
    # An ending that was not the old goal's doing, such as a crash, stands whatever the goal.
    ends_anyway = batch.old_terminated & ~(old_goal_ended & batch.can_continue)

    total, discount = xp.zeros(size, "float32"), xp.ones(size, "float32")
    for step in range(n):
        spanned = batch.spanned[:, step]
        total = xp.where(spanned, total + discount * rewards[:, step], total)
        discount = xp.where(spanned, xp.where(goal_ends[:, step], 0, discount * gamma), discount)
    old = batch.transitions
    return old._replace(
        reward=xp.where(batch.relabelled, total, old.reward),
        discount=xp.where(batch.relabelled, xp.where(ends_anyway, 0, discount), old.discount),
    )
