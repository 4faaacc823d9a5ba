"""Whole runs with hindsight replay, on the host and in the fused loop."""

import dataclasses

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bit_flipping import BitFlipping
from gymnasium import spaces
from toys import SMALL, assert_same_arrays, checkpoint, train

import fulltilt as ft

BITS = 10


class JaxFlipping(ft.JaxEnv):
    """It ends on success, and has no `compute_terminated` to say so."""

    observation_space = BitFlipping(BITS).observation_space
    action_space, max_episode_steps = spaces.Discrete(BITS), BITS

    def reset(self, key):
        bits, goal = jax.random.bernoulli(key, shape=(2, BITS)).astype("int8")
        return (bits, goal), {"achieved_goal": bits, "desired_goal": goal}

    def step(self, state, action, key):
        bits, goal = state[0].at[action].set(1 - state[0][action]), state[1]
        reward = self.compute_reward(bits, goal, {})
        return (bits, goal), {"achieved_goal": bits, "desired_goal": goal}, reward, reward == 0

    def compute_reward(self, achieved, desired, info):
        return jnp.where((achieved == desired).all(), 0.0, -1.0)


class Unannounced(BitFlipping):
    """The same on the host."""

    compute_terminated = None

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self.observe(), reward, reward == 0, self.steps == self.bits, {}


def with_camera():
    env, picture = BitFlipping(4), spaces.Box(0, 255, (8, 8, 1), np.uint8)

    def show(observation):
        frame = np.tile(255 * observation["achieved_goal"].astype(np.uint8), 16)
        return observation | {"observation": frame.reshape(8, 8, 1)}

    space = spaces.Dict({**env.observation_space, "observation": picture})
    return gym.wrappers.TransformObservation(env, show, space)


def solved(run):
    """An episode that fails earns -BITS."""
    return np.mean(np.array(ft.evaluate(run, episodes=40).returns) > -BITS)


@pytest.mark.learns
@pytest.mark.every(2)
@pytest.mark.parametrize(
    "source", [lambda: BitFlipping(BITS), JaxFlipping()], ids=["host", "fused"]
)
def test_hindsight_solves_what_random_play_almost_never_does(source):
    algo = ft.DQN(hindsight=True, hidden=(128,), n_step=1, gamma=0.9, num_envs=8, target_period=32)
    assert solved(train(algo, source, 8_000, workers=0)) > 0.8


CASES = {
    "priorities": (ft.Rainbow(**SMALL, num_envs=2, history=2), lambda: Unannounced(5), {}),
    "fused": (ft.DQN(**SMALL, num_envs=3, rollout_length=2), JaxFlipping(), {}),
    "workers": (ft.DQN(**SMALL, num_envs=2), lambda: BitFlipping(4), {"workers": 2}),
    "images": (ft.DQN(**SMALL), with_camera, {}),
}


@pytest.mark.every(4)
@pytest.mark.parametrize("case", CASES)
def test_an_interrupted_run_ends_as_an_unbroken_one(case):
    algo, source, options = CASES[case]
    algo = dataclasses.replace(algo, hindsight=True)
    train(algo, source, 360, out="whole", **options)
    train(algo, source, 360, out="parts", log_every=37, callback=lambda row: True, **options)
    assert ft.resume("parts", source=source, quiet=True).summary["steps"] == 360
    whole, parts = (
        {k: x for k, x in checkpoint(run).items() if k.startswith(("learner.state", "replay"))}
        for run in ("whole", "parts")
    )
    assert "replay.episodes.number" in whole
    assert_same_arrays(whole, parts)
    # Replay holds the steps as they were played, which is what a dataset should be.
    data = ft.load("whole").dataset()
    goals = data.next_observations
    at_goal = (goals["achieved_goal"] == goals["desired_goal"]).all(-1)
    np.testing.assert_array_equal(data.rewards, at_goal - 1.0)


@pytest.mark.every(6)
def test_compressed_images_give_the_same_weights():
    algo = ft.DQN(**SMALL, hindsight=True)
    compressed, raw = (train(algo, with_camera, 100, compress=x) for x in (True, False))
    assert_same_arrays(compressed.policy.arrays, raw.policy.arrays)


@pytest.mark.every(4)
def test_a_reward_that_disagrees_only_on_success_stops_the_run():
    env = gym.wrappers.TransformReward(BitFlipping(3), lambda reward: reward or 10.0)
    with pytest.raises(ft.InputError, match="paid 10, but compute_reward gives 0"):
        train(ft.DQN(**SMALL, hindsight=True), env, 500)
