import sys

import numpy as np
import pytest
from PIL import Image
from toys import assert_same_arrays, checkpoint, small, train

import fulltilt as ft
from fulltilt.envs.adapters import atari
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import EpisodeTracker


def one_game(env_id, **rules):
    """Random play: what the learner is trained on at each step, and the game's totals."""
    env = Environment(env_id, atari.AtariOptions(**rules))
    episodes = EpisodeTracker(env_id, env.open_batch(1), 0)
    episodes.begin()
    rng, trained_on = np.random.default_rng(0), []
    while not episodes.totals[0]:
        result = episodes.step(rng.integers(env.actions.choices, size=1))
        trained_on.append((result.reward[0], result.terminated[0], result.truncated[0]))
    return np.array(trained_on), episodes


@pytest.mark.fault("Atari score")
def test_a_lost_life_ends_only_the_bootstrap_and_the_score_is_the_raw_whole_game():
    trained_on, episodes = one_game("ALE/MsPacman-v5")
    raw, plain = one_game("ALE/MsPacman-v5", life_loss=False, clip_rewards=False)
    assert (trained_on[:, 1].sum(), raw[:, 1].sum()) == (3, 1)
    assert trained_on[:, 0].tolist() == raw[:, 0].clip(-1, 1).tolist()
    assert episodes.totals.tolist() == plain.totals.tolist() == [1, raw[:, 0].sum(), len(raw)]
    assert raw[:, 0].max() >= 10


def test_breakout_loses_five_lives_in_one_game_and_then_starts_afresh():
    trained_on, episodes = one_game("ALE/Breakout-v5")
    assert trained_on[:, 1].sum() == 5
    assert episodes.observation[0][0].any(axis=(1, 2)).tolist() == [0, 0, 0, 1]
    assert episodes.step(np.zeros(1, int)).observation[0][0].any(axis=(1, 2)).tolist() == [
        0,
        0,
        1,
        1,
    ]


@pytest.mark.fault("frame skip")
def test_a_step_is_four_frames_and_the_cap_is_a_truncation(monkeypatch):
    monkeypatch.setattr(atari.Game, "max_episode_steps", 50)
    trained_on, _ = one_game("ALE/Skiing-v5", noops=0)
    assert (len(trained_on), trained_on[-1, 1:].tolist()) == (50, [0, 1])


@pytest.mark.fault("frame skip")
def test_sticky_actions_change_the_game_only_when_asked_for():
    lengths = [
        len(one_game("ALE/Qbert-v5", **rules)[0])
        for rules in ({}, {"sticky_actions": 0}, {"sticky_actions": 0.5})
    ]
    assert lengths[0] == lengths[1] != lengths[2]


@pytest.mark.every(3)
def test_a_run_resumes_exactly_is_scored_and_can_be_watched(monkeypatch):
    monkeypatch.setattr(atari.Game, "max_episode_steps", 70)
    algo = small(
        "rainbow", torso="data-efficient", num_envs=2, anneal_learning_rate=False, weight_exponent=1
    )
    options = {"sticky_actions": 0.25, "lag": 4}
    train(algo, "ALE/Pong-v5", 200, out="whole", **options)
    train(algo, "ALE/Pong-v5", 200, out="cut", **options, callback=lambda row: row["steps"] == 150)
    run = ft.resume("cut", quiet=True)
    assert_same_arrays(checkpoint("whole"), checkpoint("cut"))
    assert run.summary["replay_bytes"] < 200 * 700 + 2 * 8 * 84 * 84
    result = ft.evaluate("cut", episodes=2)
    assert result.normalised == pytest.approx((result.mean + 20.7) / (14.6 + 20.7))
    ft.watch(run, out="pong.gif", max_steps=30)
    with Image.open("pong.gif") as video:
        assert (video.size, video.n_frames > 10) == ((160, 210), True)


@pytest.mark.every(3)
def test_a_run_on_a_small_screen_is_evaluated_on_that_screen(monkeypatch):
    monkeypatch.setattr(atari.Game, "max_episode_steps", 20)
    algo = ft.PPO.preset("fast-atari", num_envs=2, rollout_length=4, minibatch_size=8)
    run = train(algo, "ALE/Pong-v5", 8, out="run", screen_size=42)
    assert run.policy(np.zeros((4, 42, 42), np.uint8)) in range(6)
    assert ft.evaluate("run", episodes=1).lengths == [20]


@pytest.mark.parametrize(
    ("env_id", "message"),
    [
        ("ALE/Qbart-v5", r"Did you mean ALE/Qbert-v5\?"),
        ("ALE/ms_pacman", "Did you mean ALE/MsPacman-v5"),
        ("PongNoFrameskip-v4", "Did you mean ALE/Pong-v5"),
    ],
)
def test_an_unknown_game_gets_the_nearest_names(env_id, message):
    with pytest.raises(ft.InputError, match=message):
        train(ft.Rainbow(), env_id, 1)


def test_a_missing_extra_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(ft.InputError, match=r"pip install 'ale-py>=[\d.]+'$"):
        train(ft.Rainbow(), "ALE/Pong-v5", 1)


@pytest.mark.fault("too large a buffer")
def test_a_billion_frames_are_refused_with_their_size():
    with pytest.raises(ft.InputError, match=r"needs 7\d\d\.\d GB .* Lower buffer_size"):
        train(ft.Rainbow(buffer_size=10**9), "ALE/Pong-v5", 1)
