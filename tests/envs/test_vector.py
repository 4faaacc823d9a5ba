"""Masks, metrics, nested actions and callbacks, in Gymnasium's vector environments."""

import contextlib

import numpy as np
import pytest
from doors import DoorsByInfo, DoorsByMethod
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import fulltilt as ft
from fulltilt.envs.control import Request
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import EpisodeTracker


def wrapped(kind, mode=AutoresetMode.NEXT_STEP):
    """A plain SyncVectorEnv would be taken apart."""
    return VectorWrapper(SyncVectorEnv([kind] * 3, autoreset_mode=mode))


def open_batch(vector):
    env = Environment(vector)
    assert env.has_action_masks()
    env.info, env.logged_keys = env.step_spec.with_mask().info, ("doors",)
    return env.open_batch(3)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("kind", [DoorsByMethod, DoorsByInfo])
def test_each_mask_belongs_to_its_observation_and_each_metric_to_its_episode(kind, mode):
    batch = open_batch(wrapped(kind, mode))
    episodes, logged, lengths = EpisodeTracker("Doors", batch, 0), [], []
    episodes.begin()
    for _ in range(12):
        mask = episodes.observation[-1]
        result = episodes.step(batch.spec.actions.random_allowed(np.full((3, 2), 0.99), mask))
        if (ended := result.terminated | result.truncated).any():
            logged += batch.logged[ended, 0].tolist()
            lengths += result.observation[0][ended, 0].tolist()
    assert logged == lengths
    assert set(lengths) == {2, 3, 4}


def test_a_method_of_the_copies_is_found():
    assert Environment(wrapped(DoorsByMethod)).adapter.find_attribute("_mask").__name__ == "_mask"


@pytest.mark.parametrize(
    "make",
    [
        lambda: wrapped(DoorsByMethod),
        pytest.param(
            lambda: AsyncVectorEnv([DoorsByMethod] * 3, context="spawn"), marks=pytest.mark.every(4)
        ),
    ],
    ids=["wrapped", "async"],
)
def test_a_callback_reaches_the_copies(make):
    with contextlib.closing(make()) as vector:
        batch, everyone = open_batch(vector), (0, 1, 2)
        with pytest.raises(ft.InputError, match="no attribute 'price'"):
            batch.apply(Request("get", "price", everyone))
        batch.apply(Request("set", "prize", everyone, (5.0,)))
        assert batch.apply(Request("get", "prize", (1,))) == [5]
        masks = batch.reset({0: 0, 1: 1, 2: 2})[-1]
        np.testing.assert_array_equal(batch.apply(Request("call", "_mask", everyone)), masks)
