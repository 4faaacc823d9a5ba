import dataclasses

import numpy as np
import pytest
from toys import assert_same_arrays, checkpoint, small, train

import fulltilt as ft

gymnax = pytest.importorskip("gymnax")
wrappers = pytest.importorskip("gymnax.wrappers")


def limited(name, steps, **changes):
    env, params = gymnax.make(name)
    return env, dataclasses.replace(params, max_steps_in_episode=steps, **changes)


@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: wrappers.LogWrapper(env)], ids=["bare", "wrapped"]
)
def test_the_time_limit_truncates_and_the_last_observation_is_kept(wrap):
    env, params = limited("CartPole-v1", 3)
    data = train(small("dqn"), (wrap(env), params), 24).dataset()
    assert data.truncations.tolist() == [False, False, True] * 8
    assert not data.terminations.any()
    # The position moves by the speed times 0.02 s, which a reset would not keep to.
    position, speed = data.observations[:, :2].T
    np.testing.assert_allclose(data.next_observations[:, 0], position + 0.02 * speed, atol=1e-6)


def test_a_fall_in_the_last_step_is_still_a_termination():
    data = ft.collect("random", limited("CartPole-v1", 12), steps=2000, out="data")
    fell = np.abs(data.next_observations[:, 2]) > np.radians(12)
    np.testing.assert_array_equal(data.terminations, fell)
    ends = np.flatnonzero(data.terminations | data.truncations)
    assert fell[ends[np.diff(ends, prepend=-1) == 12]].any()


def test_wrappers_apply_and_stay_as_they_were():
    inner, _ = gymnax.make("Breakout-MinAtar")
    env = wrappers.FlattenObservationWrapper(inner)
    assert ft.collect("random", env, steps=30, out="data").observations.shape == (30, 400)
    assert env._env is inner
    assert "step" not in vars(inner)


def test_a_run_resumes_exactly_and_is_evaluated():
    def make():
        return limited("Pendulum-v1", 7)

    run = train(small("sac"), make, 48, out="whole")
    train(small("sac"), make(), 48, out="cut", log_every=24, callback=lambda row: True)
    ft.resume("cut", source=make, quiet=True)
    assert_same_arrays(checkpoint("whole"), checkpoint("cut"))
    assert ft.evaluate(run, episodes=2).lengths == [7, 7]


# MNIST would be downloaded.
@pytest.mark.parametrize("name", [x for x in gymnax.registered_envs if "MNIST" not in x])
def test_every_task_plays(name):
    assert len(ft.collect("random", gymnax.make(name), steps=20, out="data")) == 20
