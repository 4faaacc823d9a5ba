"""What hindsight replay asks of an environment. Nothing here compiles a run."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bit_flipping import BitFlipping
from gymnasium import spaces
from toys import box

import fulltilt as ft
from fulltilt.envs.environment import Environment
from fulltilt.envs.goals import goals_of, require_same_rewards


def flipping(**attributes):
    return type("Flipping", (BitFlipping,), attributes)


def scored_by(function):
    """Its steps pay -1, whatever `function` does."""

    def step(self, action):
        return self.observe(), -1.0, False, False, {"cost": 1}

    return flipping(compute_reward=staticmethod(function), step=step)


def with_goals(achieved, desired, **methods):
    def make():
        env = flipping(**methods)()
        env.observation_space = spaces.Dict(achieved_goal=achieved, desired_goal=desired)
        env.observe = env.observation_space.sample
        return env

    return make


class Point(ft.JaxEnv):
    observation_space = spaces.Dict(achieved_goal=box(1), desired_goal=box(1))
    action_space = spaces.Discrete(2)

    def __init__(self, compute_reward):
        self.compute_reward = compute_reward

    def reset(self, key):
        return 0, {"achieved_goal": jnp.zeros(1), "desired_goal": jax.random.normal(key, (1,))}

    def step(self, state, action, key):
        return *self.reset(key), -1.0, False


LOG = ft.Dataset.from_arrays(
    observations=np.zeros((3, 1)),
    actions=np.array([0, 1, 0]),
    rewards=np.zeros(3),
    terminations=np.ones(3, bool),
)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("CartPole-v1", "needs a goal environment"),
        (lambda: gym.wrappers.FlattenObservation(BitFlipping()), "wrapper that flattens"),
        (LOG, "a dataset has none"),
        (flipping(compute_reward=None), "none was found on Flipping"),
        (with_goals(box(2), box(3)), "Give both the same space"),
        (scored_by(lambda a, b, info: -np.linalg.norm(a - b)), r"gives shape \(\) for a batch"),
        (scored_by(lambda a, b, info: 0 if a[0] == b[0] else -1), "fails on a batch of goals"),
        (scored_by(lambda a, b, info: -info["cost"]), r"reads info\['cost'\]"),
        (scored_by(lambda a, b, infos: [-x["cost"] for x in np.ravel(infos)]), "reads info"),
        (scored_by(lambda a, b, infos: [-x.get("cost", 0) for x in infos]), "paid -1, but .* 0"),
        (lambda: gym.wrappers.TransformReward(BitFlipping(), lambda x: 2 * x), "paid -2, but"),
        (Point(lambda a, b, info: -np.abs(a - b).sum()), "cannot be compiled"),
        pytest.param(
            Point(lambda a, b, info: 0 * a.sum()), "paid -1, but", marks=pytest.mark.every(3)
        ),
    ],
)
def test_what_cannot_be_relabelled_is_refused_in_one_line(source, message, monkeypatch):
    monkeypatch.setattr("fulltilt.system.backend.compile_for", None)
    with pytest.raises(ft.InputError, match=message) as refusal:
        ft.train(ft.DQN(hindsight=True), source, steps=10, quiet=True, workers=0)
    assert "\n" not in str(refusal.value)


def test_goals_reach_compute_reward_nested_and_typed_as_the_environment_has_them():
    goal = spaces.Dict(bits=spaces.MultiBinary(2), door=spaces.Discrete(3))

    def compute_reward(self, achieved, desired, info):
        return (achieved["bits"] - desired["bits"]).sum(-1) + achieved["door"]

    make = with_goals(goal, goal, compute_reward=compute_reward, compute_terminated=None)
    goals = goals_of(Environment(lambda: gym.wrappers.TimeLimit(make(), 5)), print)
    zeros, ones, door = np.zeros((1, 2), np.uint8), np.ones((1, 2), np.uint8), np.array([1])
    observation = (zeros, door, ones, door)
    assert goals.reward(goals.achieved(observation), goals.desired(observation)).tolist() == [-1]
    # Being at the goal pays differently from goal to goal, so it cannot be recognised.
    assert goals.success_reward is None
    assert goals_of(Environment(flipping(compute_terminated=None)), print).success_reward == 0


@pytest.mark.parametrize("continuing", [True, False])
def test_compute_terminated_may_take_one_goal_at_a_time(continuing):
    def compute_terminated(self, achieved, desired, info):
        return not continuing and bool(np.linalg.norm(achieved - desired) == 0)

    notes = []
    goals = goals_of(Environment(flipping(compute_terminated=compute_terminated)), notes.append)
    bits = np.eye(15, dtype=np.uint8)
    assert goals.terminated((bits[[0, 1]],), (bits[[0, 2]],)).tolist() == [not continuing, False]
    assert len(notes) == (not continuing)


def test_rounding_and_a_new_goal_are_no_disagreement():
    def compute_reward(self, achieved, desired, info):
        return -1.0 * (abs(achieved - desired)[:, 0] > 0.1)

    line = spaces.Box(0, 9, (1,), np.float64)
    goals = goals_of(Environment(with_goals(line, line, compute_reward=compute_reward)), print)

    def check(place, goal_before, goal_after):
        before, after = (tuple(np.float32([[[place]], [[x]]])) for x in (goal_before, goal_after))
        require_same_rewards("Line", goals, before, after, np.zeros(1))

    # In float64 this is at the goal, and in float32 it is not.
    assert 0.3 - 0.2 <= 0.1 < float(np.float32(0.3)) - float(np.float32(0.2))
    check(0.3, 0.2, 0.2)
    check(0.3, 0.3, 5.0)
    with pytest.raises(ft.InputError, match="paid 0, but compute_reward gives -1"):
        check(0.31, 0.2, 0.2)
