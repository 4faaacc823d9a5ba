import numpy as np
import pytest
from toys import small, train

import fulltilt as ft

envpool = pytest.importorskip("envpool")
pytestmark = pytest.mark.filterwarnings("error:EnvPool seeds")


def pool(**settings):
    return envpool.make_gymnasium("CartPole-v1", **{"num_envs": 3, **settings})


def test_no_reset_is_learned_from_and_the_time_limit_truncates():
    data = train(small("dqn"), pool(max_episode_steps=12), 198).dataset()
    position, speed = data.observations[:, :2].T
    np.testing.assert_allclose(data.next_observations[:, 0], position + 0.02 * speed, atol=1e-6)
    assert (data.rewards == 1).all()
    assert data.terminations.any()
    assert (np.abs(data.next_observations[data.terminations, 2]) > np.radians(12)).all()
    assert data.episode_returns.max() == 12


def test_a_function_is_trained_evaluated_collected_and_resumed(capsys):
    def make():
        return pool(max_episode_steps=5)

    run = train(small("ppo"), make, 96, out="run", eval_every=48, info_keys=["elapsed_step"])
    result = ft.evaluate(run, episodes=4)
    assert result.returns == result.info["elapsed_step"] == [5] * 4
    assert ft.collect(run, steps=20, out="data").episode_returns.tolist() == [5] * 4
    assert ft.resume("run", source=make, steps=192).summary["steps"] == 192
    assert "new ones begin" in capsys.readouterr().err
    assert ft.check(make).problems == []


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: pool(batch_size=2), "Leave batch_size out"),
        (lambda: envpool.make_dm("CartPole-v1"), "make_gymnasium"),
    ],
)
def test_what_cannot_be_stepped_is_refused(make, remedy):
    with pytest.raises(ft.InputError, match=remedy):
        train(small("ppo"), make, 48)
