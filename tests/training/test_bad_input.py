"""Each refusal names its cause and its remedy, and what was saved survives."""

from pathlib import Path

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from toys import SMALL, Bandit, Counter, JaxCounter, Tally, box, checkpoint, train

import fulltilt as ft

LOG = {"observations": np.eye(4), "actions": np.eye(4), "terminations": np.ones(4)}
DATA = ft.Dataset.from_arrays(**LOG, rewards=np.ones(4))
ATARI = Bandit(spaces.Discrete(4), None, spaces.Box(0, 255, (4, 84, 84), np.uint8))


@pytest.mark.parametrize(
    ("algo", "source", "options", "message"),
    [
        (ft.PPO(), "cartpol-v1", {}, "Did you mean CartPole-v1"),
        (ft.PPO(), "CartPole-v7", {}, "Did you mean CartPole"),
        (ft.PPO(), "not_installed:Thing-v0", {}, "PYTHONPATH"),
        (ft.PPO(), 7, {}, "not an environment"),
        (ft.PPO, "CartPole-v1", {}, "with brackets"),
        (ft.TD3BC(), "logs/missing.h5", {}, "missing.h5: there is no such file"),
        (ft.TD3(), "CartPole-v1", {}, "TD3 takes continuous actions, but CartPole-v1 has discrete"),
        (ft.DQN(), "Pendulum-v1", {}, "DQN takes discrete actions"),
        (ft.DQN(), Bandit(spaces.MultiDiscrete([2, 5]), None), {}, "multi-discrete .* 2 x 5"),
        (ft.SAC(), Bandit(box(1), None), {}, "finite low and high"),
        (ft.TD3(), Bandit(box(1, low=0), None), {}, "finite low and high"),
        (ft.PPO(), DATA, {}, "cannot learn from a dataset"),
        (ft.PPO(rollout_length=8), "CartPole-v1", {}, "Lower minibatch_size"),
        (ft.SAC(num_envs=4, buffer_size=3), "Pendulum-v1", {}, "Raise it to at least 4"),
        (ft.SAC(num_envs=4), Counter(), {}, "holds 1. Leave num_envs out"),
        (
            ft.DQN(buffer_size=10**9),
            ATARI,
            {},
            r"needs 732\.0 GB .* is available\. Lower buffer_size",
        ),
        (ft.SAC(hidden=(10**6, 10**6)), "Pendulum-v1", {}, "TB of memory.*Lower hidden"),
        (ft.DQN(batch_size=10**9), "CartPole-v1", {}, "[GT]B of memory.*Lower batch_size"),
        (ft.PPO(), "CartPole-v1", {"steps": 0}, "steps is 0"),
        (ft.PPO(), "CartPole-v1", {"seed": -1}, "seed is -1"),
        (ft.PPO(), "CartPole-v1", {"precision": "half"}, "float32, tf32, bfloat16"),
        (ft.TD3BC(), DATA, {"eval_every": 5}, "--env"),
        (ft.TD3BC(), DATA, {"stop_at_return": 5}, "needs evaluations"),
        (ft.TD3BC(), DATA, {"env": "Pendulum-v1"}, r"shape \(4,\).*Pendulum-v1 has .* \(3,\)"),
    ],
)
@pytest.mark.fault("unbounded actions, or too large a buffer")
def test_a_mistake_is_refused_before_anything_is_written(algo, source, options, message):
    with pytest.raises(ft.InputError, match=message):
        ft.train(algo, source, out="run", **options)
    assert not Path("run").exists()


class Spoiled(Counter):
    def __init__(self, spoil):
        super().__init__(length=100)
        self.spoil = spoil

    def step(self, action):
        seen, reward, *rest = super().step(action)
        at, bad_observation, bad_reward = self.spoil
        return (
            (np.full(2, bad_observation), bad_reward, *rest)
            if self.count == at
            else (seen, reward, *rest)
        )


@pytest.mark.parametrize(
    ("make", "spoil", "field"),
    [
        (Spoiled, (50, np.nan, 1.0), "observation"),
        (Spoiled, (50, 1e300, 1.0), "observation"),
        (Spoiled, (50, 0.0, np.inf), "reward"),
        (lambda spoil: JaxCounter(100, spoil), (50, np.nan, 1.0), "observation"),
        (lambda spoil: JaxCounter(100, spoil), (50, 0.0, np.inf), "reward"),
    ],
)
@pytest.mark.fault("bad value from an environment")
def test_a_bad_value_from_the_environment_stops_the_run_and_is_never_saved(make, spoil, field):
    with pytest.raises(ft.InputError, match=rf"\(environment 0\) .* as the {field} at step 50\."):
        train(ft.DDPG(**SMALL), make(spoil), 80, out="run", checkpoint_seconds=0, log_every=10)
    assert 40 <= ft.load("run").summary["steps"] < 50
    assert all(np.isfinite(array).all() for array in checkpoint("run").values())


class BadStart(JaxCounter):
    def reset(self, key):
        return jnp.zeros(2), jnp.full(2, jnp.nan)


def test_a_bad_first_observation_is_blamed_on_the_environment():
    with pytest.raises(ft.InputError, match=r"BadStart .* observation at step 0"):
        train(Tally(), BadStart(), 10)


def test_a_discrete_observation_out_of_range_is_refused():
    env = Bandit(box(1, -1, 1), lambda *_: 0, spaces.Discrete(3))
    env = gym.wrappers.TransformObservation(env, lambda seen: seen + 3, env.observation_space)
    with pytest.raises(ft.InputError, match="outside its space as the observation"):
        train(Tally(), env, 10)


@pytest.mark.fault("bad value in a file")
def test_a_loss_that_blows_up_stops_the_run_and_keeps_the_last_checkpoint():
    data = ft.Dataset.from_arrays(**LOG, rewards=[1, 1, 1, 1e30])
    with pytest.raises(ft.InputError, match=r"diverged: bellman_error .* Lower learning_rate"):
        train(ft.TD3BC(**SMALL, scale_rewards=False), data, 100, out="run", checkpoint_seconds=0)
    assert np.isfinite(ft.load("run").policy(np.ones(4))).all()


def test_an_error_in_the_environment_reaches_the_caller_and_frees_the_folder():
    env = Bandit(box(1, -1, 1), lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(Tally(), env, 10, out="run")
    env.pay = lambda *_: 1
    assert ft.resume("run", source=env, algo=Tally(), quiet=True).summary["steps"] == 10


@pytest.mark.parametrize("name", ["collect", "watch", "estimate"])
def test_an_unknown_keyword_is_named(name):
    rest = {"data": "log.npz"} if name == "estimate" else {"out": "out.gif"}
    with pytest.raises(ft.InputError, match=r"no option 'sead'\. Did you mean seed"):
        getattr(ft, name)("run", sead=1, **rest)
