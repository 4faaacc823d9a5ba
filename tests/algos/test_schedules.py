"""Schedules, held noise, and PPO's controls."""

import copy
import dataclasses
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from journeys import Drift
from toys import JaxCounter, assert_same_arrays, box, checkpoint, small, train

import fulltilt as ft
from fulltilt.algos.on_policy.ppo import explained_variance
from fulltilt.extend import FromRollout, Plan


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("linear:4:0", [4, 3, 2, 0, 0]),
        ("lin_4", [4, 3, 2, 0, 0]),
        ("cosine:4:2", [4, 3 + 0.5**0.5, 3, 2, 2]),
        ("exponential:16:1", [16, 8, 4, 1, 1]),
        ("Linear:0:4:0.5", [0, 2, 4, 4, 4]),
        ("linear:4:2:1:0.5", [0, 2, 4, 2, 2]),
    ],
)
def test_the_values_of_each_shape(text, values):
    schedule = ft.Schedule.parse(text)
    np.testing.assert_allclose(schedule.at(np.array([0, 0.25, 0.5, 1, 3])), values, atol=1e-6)
    assert ft.Schedule.parse(str(schedule)) == schedule != schedule.start
    assert pickle.loads(pickle.dumps(schedule)) == copy.deepcopy(schedule) == schedule


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learning_rate": lambda left: left}, r"such as ft.Schedule\("),
        ({"learning_rate": "linear:0.1"}, "linear:0.001:0"),
        ({"learning_rate": "square:0.1:0"}, "Use one of: linear"),
        ({"gae_lambda": "linear:0.9:2"}, "The end of gae_lambda is 2"),
        ({"clip": "exponential:0.2:0"}, "cannot go from"),
        ({"epochs": ft.Schedule(10, 2)}, "whole number"),
    ],
)
def test_a_bad_schedule_is_refused(settings, message):
    with pytest.raises(ft.InputError, match=message):
        ft.PPO(**settings)


@pytest.mark.every(3)
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("sac", "gamma"),
        ("sac", "updates_per_step"),
        ("ppo", "initial_log_std"),
        ("sac", "initial_temperature"),
    ],
)
def test_a_setting_that_is_read_once_takes_no_schedule(name, setting):
    with pytest.raises(ft.InputError, match=f"{setting} cannot follow a schedule"):
        train(small(name, **{setting: "linear:0.9:0.5"}), JaxCounter(), 64)


def test_a_scheduled_learning_rate_is_not_annealed_too():
    assert not ft.DQN(learning_rate="lin_0.001").anneal_learning_rate


@pytest.mark.every(3)
@pytest.mark.parametrize("name", ["ppo", "td3", "vtrace"])
def test_a_schedule_is_followed_logged_and_resumed_exactly(name):
    own = {
        "ppo": {"entropy_weight": "linear:0:0.1", "history": 2, "target_kl": 0.01},
        "td3": {"exploration_noise": "cosine:0.5:0", "noise_hold_steps": 3},
        "vtrace": {"batch_size": 2},
    }
    algo, rows = small(name, learning_rate=ft.Schedule(0.01, 0), **own[name]), []
    env = Drift(box(2, -1, 1))
    train(algo, env, 64, out="whole", log_every=16, callback=rows.append)
    # On-policy, the value is that at the rollout's start. Off-policy, it is the updates' mean.
    steps_taken = 55.5 if name == "td3" else 48
    assert rows[-1]["learning_rate"] == pytest.approx(0.01 * (1 - steps_taken / 64))

    train(algo, env, 64, out="cut", log_every=16, callback=lambda row: row["steps"] == 32)
    ft.resume("cut", source=env, quiet=True)
    assert_same_arrays(checkpoint("cut"), checkpoint("whole"))
    # A longer run stays at the rate's end, which is 0, and does not jump back.
    before = ft.load("whole").policy.arrays
    assert_same_arrays(ft.resume("whole", source=env, steps=96, quiet=True).policy.arrays, before)


@pytest.mark.every(2)
@pytest.mark.parametrize("source", [JaxCounter(), "Counter-v0"], ids=["compiled", "host"])
def test_noise_is_held(source):
    algo = small("td3", noise_hold_steps=4, learning_starts=100)
    actions = train(algo, source, 12).dataset().actions.reshape(3, 4)
    assert (actions == actions[:, :1]).all()
    assert len(set(actions[:, 0])) == 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeepsStacks(ft.extend.Algorithm):
    """Its policy is the counts in the last rollout: as `act` saw them, and as `update` does."""

    def plan(self):
        return Plan((FromRollout(self.update),), rollout_length=4, history=3)

    def init(self, key, task):
        return dict.fromkeys(["acted", "now", "next"], jnp.zeros((4, 3)))

    def act(self, policy, memory, step, key, explore):
        return jnp.zeros((1, 1)), memory, step.observation

    def update(self, state, rollout, key):
        stacks = (rollout.extras, rollout.step.observation, rollout.next_observation)
        return {
            name: x[:, 0, ::2] for name, x in zip(["acted", "now", "next"], stacks, strict=True)
        }, {}


def test_a_rollout_has_the_stacks_that_were_acted_on():
    kept = train(KeepsStacks(), JaxCounter(), 8).policy.arrays
    assert (
        kept["now"].tolist()
        == kept["acted"].tolist()
        == [[2, 3, 4], [0, 0, 0], [0, 0, 1], [0, 1, 2]]
    )
    assert kept["next"].tolist() == [[3, 4, 5], [0, 0, 1], [0, 1, 2], [1, 2, 3]]


def test_explained_variance():
    target = jnp.array([1.0, 5.0])
    assert explained_variance(target, jnp.array([-1.0, 1.0])) == 0.75
    assert explained_variance(jnp.ones(2), target) == 0


@pytest.mark.every(3)
def test_target_kl_ends_the_epochs_and_changes_nothing_until_then():
    def run(target_kl):
        rows, algo = [], small("ppo", epochs=8, learning_rate=0.05, target_kl=target_kl)
        arrays = train(algo, Drift(spaces.Discrete(3)), 16, callback=rows.append).policy.arrays
        return rows[-1], arrays

    (plain, weights), (loose, same_weights), (tight, _) = map(run, (None, 100.0, 1e-7))
    assert (loose["epochs"], tight["epochs"]) == (8, 0.5)
    assert tight["clip_fraction"] < plain["clip_fraction"] <= 1
    for name in weights:
        np.testing.assert_allclose(weights[name], same_weights[name], atol=1e-5)
