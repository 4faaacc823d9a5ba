import dataclasses

import numpy as np
import pytest

import fulltilt as ft
from fulltilt import algos
from fulltilt.core import settings
from fulltilt.runs.options import Limits, Options

CODE = {"encoder", "optimiser"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gamma": 1.5}, "gamma is 1.5. Use a finite number from 0 to 1"),
        ({"gamma": float("nan")}, "gamma is nan"),
        ({"learning_rate": float("inf")}, "learning_rate is inf"),
        ({"learning_rate": "0.1"}, "learning_rate is '0.1'"),
        ({"epochs": 0}, "epochs is 0. Use a whole number of at least 1"),
        ({"epochs": 2.5}, "whole number"),
        ({"epochs": True}, "whole number"),
        ({"epochs": None}, "whole number"),
        ({"hidden": 64}, "takes a list"),
        ({"hidden": (64, -1)}, "hidden is -1"),
        ({"activation": "swish"}, "relu, tanh"),
        ({"orthogonal_init": "no"}, "True, False"),
    ],
)
def test_an_impossible_setting_is_refused_by_name(given, message):
    with pytest.raises(ft.InputError, match=message):
        ft.PPO(**given)


def test_settings_are_stored_as_their_declared_type():
    algo = ft.SAC(hidden=[np.int64(8), 8], buffer_size=1e5, gamma=1)
    assert algo == ft.SAC(hidden=(8, 8), buffer_size=100_000, gamma=1.0)
    assert {type(algo.buffer_size), type(algo.hidden[0])} == {int}


@pytest.mark.parametrize("owner", [*map(algos.named, algos.CLASSES), Options, Limits])
def test_every_setting_has_help(owner):
    described = {field.name for field in settings.fields(owner) if field.setting.help}
    assert described == {field.name for field in dataclasses.fields(owner)} - CODE


def test_a_preset_can_be_changed_and_an_unknown_one_is_refused():
    algo = ft.PPO.preset("zoo-halfcheetah", epochs=3)
    assert (algo.epochs, algo.rollout_length) == (3, 512)
    with pytest.raises(ft.InputError, match="zoo-halfcheetah"):
        ft.PPO.preset("cheetah")
