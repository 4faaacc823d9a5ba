import numpy as np
import pytest
from toys import assert_same_arrays, checkpoint, small, train

import fulltilt as ft
from fulltilt.envs.environment import Environment

envs = pytest.importorskip("brax.envs")
playground = pytest.importorskip("mujoco_playground")


def pendulum(**settings):
    return envs.create("inverted_pendulum", backend="positional", **settings)


def cart_pole(**settings):
    return playground.registry.load("CartpoleBalance", config_overrides={"impl": "jax", **settings})


def test_a_fall_terminates_the_time_limit_truncates_and_each_start_is_new():
    data = ft.collect("random", pendulum(episode_length=6), steps=600, out="data")
    np.testing.assert_array_equal(data.terminations, np.abs(data.next_observations[:, 1]) > 0.2)
    assert data.terminations.any()
    ends = np.flatnonzero(data.terminations | data.truncations)
    assert np.diff(ends).max() == 6
    starts = data.observations[ends[:-1] + 1]
    assert len(np.unique(starts, axis=0)) == len(starts)


def test_the_wrappers_settings_are_kept():
    env = Environment(pendulum(episode_length=10, action_repeat=2, batch_size=3))
    assert (env.name, env.time_limit, env.count) == ("InvertedPendulum", 5, 3)
    assert Environment(envs.get_environment("inverted_pendulum")).time_limit == 1000


@pytest.mark.parametrize(
    "make",
    [lambda: pendulum(episode_length=5), lambda: cart_pole(episode_length=5)],
    ids=["brax", "playground"],
)
def test_a_run_resumes_exactly_and_is_evaluated(make):
    run = train(small("sac"), make, 48, out="whole")
    train(small("sac"), make(), 48, out="cut", log_every=24, callback=lambda row: True)
    ft.resume("cut", source=make, quiet=True)
    assert_same_arrays(checkpoint("whole"), checkpoint("cut"))
    assert max(ft.evaluate(run, episodes=4).lengths) == 5


@pytest.mark.parametrize("wrapped", [False, True])
def test_playground_repeats_actions_and_its_metrics_can_be_logged(wrapped):
    env = cart_pole(episode_length=6, action_repeat=2)
    if wrapped:
        env = playground.wrapper.wrap_for_brax_training(env, episode_length=6, action_repeat=2)
    rows = []
    run = train(small("sac"), env, 6, info_keys=["reward/upright"], callback=rows.append)
    assert run.dataset().truncations.tolist() == [False, False, True] * 2
    # A step of the simulator pays at most 1.
    assert run.dataset().rewards.min() > 1
    assert rows[-1]["info/reward/upright"] == pytest.approx(1, abs=0.01)


def test_a_dict_of_observations_is_kept():
    env = envs.get_environment("fast", obs_mode="dict_state", asymmetric_obs=True)
    data = ft.collect("random", env, steps=3, out="data")
    assert {k: x.shape for k, x in data.observations.items()} == {
        "privileged_state": (3, 4),
        "state": (3, 2),
    }


def test_a_model_for_each_copy_is_refused():
    bare = envs.get_environment("inverted_pendulum")
    env = envs.training.wrap(bare, randomization_fn=lambda system: (system, None))
    with pytest.raises(ft.InputError, match="Leave out randomization_fn"):
        Environment(env)
