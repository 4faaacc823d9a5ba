"""MuJoCo as a batch, held to Gymnasium step by step."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from toys import assert_same_arrays, checkpoint, small, train

import fulltilt as ft
from fulltilt.envs.environment import Environment
from fulltilt.envs.locomotion.batch import LocomotionBatch

TASKS = ["HalfCheetah-v5", "Swimmer-v5", "Walker2d-v5", "Hopper-v5", "Ant-v5", "Humanoid-v5"]


@pytest.mark.parametrize("name", TASKS)
def test_each_step_is_gymnasiums(name):
    copies, limit, random = 8, 60, np.random.default_rng(0)
    originals = [gym.make(name, max_episode_steps=limit) for _ in range(copies)]
    with contextlib.closing(Environment(name)) as env:
        env.time_limit = limit
        batch = env.open_batch(copies, physics_threads=2)
        assert isinstance(batch, LocomotionBatch)
        ended, endings = range(copies), np.zeros(2, int)
        for step in range(2 * limit):
            seeds = {i: step * copies + i for i in ended}
            (first,) = batch.reset(seeds)
            for i, seed in seeds.items():
                assert (first[i] == originals[i].reset(seed=seed)[0].astype("float32")).all()
            actions = env.actions.to_env(random.uniform(-1, 1, (copies, env.actions.size)))
            result = batch.step(actions)
            steps = (x.step(action) for x, action in zip(originals, actions, strict=True))
            observation, reward, terminated, truncated, _ = map(np.array, zip(*steps, strict=True))
            assert (result.observation[0] == observation.astype("float32")).all()
            np.testing.assert_allclose(result.reward, reward.astype("float32"), rtol=2e-7)
            assert (result.terminated == terminated).all()
            assert (result.truncated == truncated).all()
            ended = np.flatnonzero(terminated | truncated).tolist()
            assert result.any_ended == bool(ended)
            endings += terminated.sum(), truncated.sum()
    can_fall = name not in ("HalfCheetah-v5", "Swimmer-v5")
    assert endings[0 if can_fall else 1] > 0


def test_a_run_learns_the_same_without_it_and_resumes_exactly(capsys):
    algo = small("sac", num_envs=4)
    train(algo, "Hopper-v5", 100, out="batch", quiet=False)
    assert "MuJoCo stepped as a batch" in capsys.readouterr().err
    ft.resume("batch", steps=200, quiet=True)
    train(algo, "Hopper-v5", 200, out="plain", quiet=False, twin=False, workers=0)
    assert "as a batch" not in capsys.readouterr().err
    assert_same_arrays(checkpoint("batch"), checkpoint("plain"))


def test_it_never_stands_in_for_a_task_that_was_changed_or_whose_info_is_wanted():
    gym.register("HeavyHopper-v0", gym.spec("Hopper-v5").entry_point, kwargs={"healthy_reward": 2})
    with contextlib.closing(Environment("HeavyHopper-v0")) as env:
        assert env.locomotion(4) is None
    with contextlib.closing(Environment("Hopper-v5")) as env:
        assert env.locomotion(4)
        env.logged_keys = ("x_position",)
        assert env.locomotion(4) is None
