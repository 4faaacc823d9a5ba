"""Algorithms that learn from unrolls, through the engine, on tasks whose answers are known."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from toys import Constant, box, train

import fulltilt as ft
from fulltilt.algos.value.r2d2 import unrolled_q

pytestmark = pytest.mark.learns

SMALL = {"hidden": (16,), "memory_size": 16, "learning_rate": 1e-2}
BATCHES = {"num_envs": 16, "rollout_length": 32, "minibatch_size": 128}


class Recall(ft.JaxEnv):
    """Shows one of four cues, then nothing, and then asks for it."""

    observation_space, action_space = box(5), spaces.Discrete(4)

    def __init__(self, shortest, longest):
        self.delays = (shortest, longest + 1)

    def reset(self, key):
        cue, delay = jax.random.randint(
            key, (2,), jnp.array([0, self.delays[0]]), jnp.array([4, self.delays[1]])
        )
        return (cue, delay), jax.nn.one_hot(cue, 5)

    def step(self, state, action, key):
        cue, left = state
        answered = left < 0
        return (
            (cue, left - 1),
            jax.nn.one_hot(4, 5) * (left == 0),
            answered & (action == cue),
            answered,
        )


@pytest.mark.parametrize(
    ("algo", "steps", "score"),
    [
        (ft.VTrace(**SMALL, memory="lstm"), 100_000, 1),
        (ft.VTrace(**SMALL), 100_000, 0.25),
        (ft.PPO(**SMALL, **BATCHES, memory="lstm", anneal_learning_rate=True), 30_000, 1),
    ],
    ids=["vtrace", "no-memory", "ppo"],
)
@pytest.mark.every(4)
def test_only_memory_recalls_a_cue(algo, steps, score):
    rows = []
    train(algo, Recall(3, 3), steps, callback=rows.append, log_every=steps // 5)
    assert rows[-1]["episode_return"] == pytest.approx(score, abs=0.05)


@dataclass(frozen=True, kw_only=True)
class Examined(ft.R2D2):
    """Also scores the learner's own answers, where the cue came before the burn-in."""

    def update(self, state, batch, key):
        rollout = batch.rollout
        unseen = ~batch.burn_in.first.any(0)[None] & (jnp.cumsum(rollout.step.first, 0) == 0)
        # Where the actor was right, its action is the cue.
        asked = unseen & (rollout.reward > 0)

        def right(memory):
            q = unrolled_q(state.online.net, batch._replace(memory=memory))[0]
            return jnp.sum(asked & (q.argmax(-1) == rollout.action))

        blank = jax.tree.map(jnp.zeros_like, batch.memory)
        scores = {"asked": asked.sum(), "stored": right(batch.memory), "blank": right(blank)}
        state, metrics = super().update(state, batch, key)
        return state, metrics | scores


@pytest.mark.every(4)
def test_r2d2_recalls_a_cue_from_before_its_unroll_by_the_stored_memory():
    rows, algo = [], Examined(**SMALL, rollout_length=8, burn_in=2, buffer_size=10_000)
    train(algo, Recall(1, 12), 100_000, callback=rows.append, log_every=20_000)
    assert rows[-1]["stored"] / rows[-1]["asked"] > 0.9
    assert rows[-1]["blank"] / rows[-1]["asked"] < 0.4


@pytest.mark.every(4)
def test_r2d2_values_a_time_limit_by_what_would_follow():
    algo = ft.R2D2(**SMALL, memory="none", gamma=0.9, target_period=10)
    run = train(algo, Constant(spaces.Discrete(2)), 20_000)
    np.testing.assert_allclose(run.q_values([1.0]), 10, atol=0.2)


class Target(Constant):
    def step(self, state, action, key):
        return state + 1, jnp.ones(1), 1 - jnp.abs(action[0] - 0.5), False


def test_vmpo_finds_the_best_action_and_values_a_time_limit_by_what_would_follow():
    rows, algo = [], ft.VMPO(**SMALL, gamma=0.9, spread_bound=0.01)
    run = train(algo, Target(box(1, -2, 2)), 100_000, callback=rows.append)
    assert run.policy([1.0]) == pytest.approx(0.5, abs=0.05)
    assert rows[-1]["value"] == pytest.approx(2 * rows[-1]["episode_return"], abs=0.3)
