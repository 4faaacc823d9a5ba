import contextlib

import gymnasium as gym
import numpy as np
import pytest
from doors import DoorsByInfo, DoorsByMethod
from gymnasium import spaces
from toys import Counter, assert_same_arrays, checkpoint, small, train

import fulltilt as ft

vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
env_util = pytest.importorskip("stable_baselines3.common.env_util")


def dummy(make):
    return env_util.make_vec_env(make, 2)


def subprocesses(make):
    return env_util.make_vec_env(make, 2, vec_env_cls=vec_env.SubprocVecEnv)


def monitored(make):
    return vec_env.VecMonitor(vec_env.DummyVecEnv([make] * 2))


def monitored_subprocesses(make):
    return vec_env.VecMonitor(vec_env.SubprocVecEnv([make] * 2))


each_kind = pytest.mark.parametrize(
    "kind", [dummy, subprocesses, monitored, monitored_subprocesses]
)


@pytest.mark.parametrize("kind", [dummy, subprocesses, monitored])
@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_an_episodes_last_step_is_its_own(kind, ending):
    with contextlib.closing(kind(lambda: Counter(3, ending))) as env:
        data = train(small("sac"), env, 12).dataset()
    assert data.observations[:, 0].tolist() == [0, 1, 2] * 4
    assert data.next_observations[:, 0].tolist() == [1, 2, 3] * 4
    assert data.terminations.tolist() == [False, False, ending == "terminated"] * 4
    assert data.truncations.tolist() == [False, False, ending == "truncated"] * 4


@each_kind
@pytest.mark.parametrize("doors", [DoorsByMethod, DoorsByInfo])
def test_masks_nested_actions_metrics_and_callbacks_work(kind, doors):
    rows = []

    def callback(row, envs):
        rows.append(row)
        envs.set_attr("prize", envs.get_attr("prize", 0)[0] * 10)

    with contextlib.closing(kind(doors)) as env:
        run = train(small("ppo"), env, 64, info_keys=["doors"], log_every=32, callback=callback)
        assert rows[0]["info/doors"] == rows[0]["episode_length"] == rows[0]["episode_return"]
        result = ft.evaluate(run, episodes=5)
        assert result.info["doors"] == result.lengths
        assert result.returns == [10 ** len(rows) * length for length in result.lengths]
        assert len(ft.collect(run, steps=20, epsilon=0.5, out="data")) == 20


@pytest.mark.parametrize("kind", [dummy, subprocesses])
def test_a_plain_one_resumes_exactly_and_is_closed_if_a_function_made_it(kind):
    made = []

    def make():
        made.append(kind("CartPole-v1"))
        return made[-1]

    train(small("ppo"), make, 96, out="whole")
    train(small("ppo"), make, 96, out="cut", log_every=32, callback=lambda row: True)
    ft.resume("cut", source=make, quiet=True)
    assert_same_arrays(checkpoint("whole"), checkpoint("cut"))
    assert kind is dummy or all(env.closed for env in made)


def test_a_wrapped_one_follows_the_seed_and_resumes_with_new_episodes(capsys):
    for out in ("first", "second"):
        train(small("ppo"), lambda: monitored(lambda: gym.make("CartPole-v1")), 64, out=out)
    assert_same_arrays(checkpoint("first"), checkpoint("second"))
    env = monitored(lambda: gym.make("CartPole-v1"))
    assert ft.resume("first", source=env, steps=96).summary["steps"] == 96
    assert "new ones begin" in capsys.readouterr().err
    assert ft.check(env).time_limit == 500


def test_under_vec_normalize_returns_are_raw_and_evaluation_leaves_the_statistics(capsys):
    env, rows = vec_env.VecNormalize(dummy(Counter)), []
    run = train(small("sac"), env, 20, callback=rows.append)
    assert "VecNormalize keeps its statistics" in capsys.readouterr().err
    assert rows[-1]["episode_return"] == 5
    assert (run.dataset().rewards != 1).all()
    count = env.obs_rms.count
    assert ft.evaluate(run, episodes=3).returns == [5] * 3
    assert (env.obs_rms.count, env.training) == (count, True)
    (problem,) = ft.check(env).problems
    assert problem.startswith("VecNormalize normalises")


def test_stacked_and_transposed_frames_end_with_the_last_one():
    def screen():
        space = spaces.Box(0, 255, (8, 8, 1), np.uint8)
        return gym.wrappers.TransformObservation(
            Counter(3), lambda x: np.full((8, 8, 1), x[0] + 1, np.uint8), space
        )

    env = vec_env.VecTransposeImage(vec_env.VecFrameStack(dummy(screen), 2))
    data = ft.collect("random", env, steps=6, out="data")
    assert data.observations.shape == (6, 2, 8, 8)
    assert data.observations[:, :, 0, 0].tolist() == [[0, 1], [1, 2], [2, 3]] * 2
    assert data.next_observations[:, :, 0, 0].tolist() == [[1, 2], [2, 3], [3, 4]] * 2


def test_one_that_hides_the_last_observation_is_refused():
    class Hiding(vec_env.DummyVecEnv):
        def step_wait(self):
            return *super().step_wait()[:3], [{}]

    with pytest.raises(ft.InputError, match=r"info\['terminal_observation'\]"):
        ft.collect("random", Hiding([Counter]), steps=6, out="data")
