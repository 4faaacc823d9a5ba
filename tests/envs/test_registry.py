import sys

import gymnasium as gym
import pytest

import fulltilt as ft
from fulltilt.envs import registry


def test_minigrid_trains_from_its_id_and_says_that_the_mission_is_left_out(capsys):
    algo = ft.PPO(num_envs=2, rollout_length=8, minibatch_size=16, epochs=1, hidden=(8,))
    ft.train(algo, "MiniGrid-Empty-5x5-v0", steps=16, eval_every=0, out="run")
    assert "The observation['mission'] is text, and is left out" in capsys.readouterr().err
    observation, _ = gym.make("MiniGrid-Empty-5x5-v0").reset(seed=0)
    assert ft.load("run").policy(observation) in range(7)


@pytest.mark.parametrize(
    ("env_id", "package"),
    [("BabyAI-Other-v0", "minigrid"), ("PointMaze_X-v3", "gymnasium-robotics")],
)
def test_an_id_of_a_known_package_that_is_absent_names_the_package(monkeypatch, env_id, package):
    monkeypatch.setitem(sys.modules, package.replace("-", "_"), None)
    with pytest.raises(ft.InputError, match=f"pip install {package}$"):
        registry.make(env_id)


def test_a_misspelt_id_of_a_known_package_gets_the_nearest_one():
    with pytest.raises(ft.InputError, match="MiniGrid-Empty-5x5-v0"):
        registry.make("MiniGrid-Emty-5x5-v0")
