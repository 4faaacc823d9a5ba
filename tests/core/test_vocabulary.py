import pickle
import re

import pytest

import fulltilt as ft
from fulltilt import algos
from fulltilt.cli import main
from fulltilt.core import settings, vocabulary
from fulltilt.runs.options import Limits, Options


def names(*owners):
    return {field.name for owner in owners for field in settings.fields(owner)}


@pytest.mark.parametrize(
    ("name", "foreign", "ours"),
    [
        ("ppo", "n_steps", "rollout_length"),
        ("trpo", "n_steps", "rollout_length"),
        ("dqn", "n_steps", "n_step"),
        ("ppo", "lr", "learning_rate"),
        ("ppo", "batch_size", "minibatch_size"),
        ("sac", "ent_coef", "initial_temperature"),
        ("sac", "gradient_steps", "updates_per_step"),
        ("sac", "total_timesteps", "steps"),
        ("bc", "n_steps_per_epoch", "eval_every"),
        ("dt", "n_steps", "steps"),
        ("dt", "context_size", "context"),
        ("iql", "weight_temp", "beta"),
        ("dqn", "actor_learning_rate", "learning_rate"),
        ("cql", "n_critics", "num_critics"),
        ("bcq", "action_flexibility", "threshold"),
    ],
)
def test_another_library_s_name_is_answered_with_ours(name, foreign, ours, capsys):
    with pytest.raises(ft.InputError, match=rf"no setting '{foreign}'\. Use {ours}[.,]"):
        algos.named(name)(**{foreign: 1})
    assert main(["train", name, "Pendulum-v1", f"--{foreign.replace('_', '-')}", "1"]) == 2
    assert re.search(rf"Use --{ours.replace('_', '-')}[.,]", capsys.readouterr().err)


def test_every_translation_is_a_name_that_exists():
    others = {"steps", "out", "env", "quiet", "episodes", "encoder", "optimiser"}
    known = names(*map(algos.named, algos.CLASSES), Options, Limits) | others
    for entries in vocabulary._TRANSLATIONS.values():
        assert {getattr(entry, "name", entry) for entry in entries} <= known


@pytest.mark.parametrize("name", algos.CLASSES)
def test_a_setting_of_another_algorithm_is_never_taken_for_a_slip(name):
    known = names(algos.named(name), Options, Limits) | {"steps", "seed", "seeds"}
    for other in names(*map(algos.named, algos.CLASSES)) - known:
        assert "Did you mean" not in vocabulary.hint(other, known), other


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ft.PPO(gamam=1), "Did you mean gamma"),
        (lambda: ft.PPO(normalise_reward=True), "Did you mean normalise_rewards"),
        (lambda: ft.PPO(clip_range_vf=0.2), "Nothing here corresponds"),
        (lambda: ft.PPO(clip_range_vf=1), "Nothing here corresponds"),
        (lambda: ft.PPO(buffer_size=1), "Its settings are .*hidden, "),
        (lambda: ft.PPO(seed=1), "'seed'. It goes to ft.train"),
        (lambda: ft.PPO(verbose=1), "Use quiet, which is the opposite. It goes to ft.train"),
        (lambda: ft.PPO("MlpPolicy", "CartPole-v1"), "The environment goes to train"),
        (lambda: ft.PPO.preset("atari", n_epochs=1), "Use epochs"),
        (lambda: ft.train(ft.PPO(), "CartPole-v1", total_timesteps=1), r"Use steps\.$"),
        (lambda: ft.train(ft.CQL(), "log.csv", n_steps=1), "d3rlpy's n_steps.* is steps"),
        (lambda: ft.train(ft.PPO(), "CartPole-v1", n_envs=1), "Use num_envs. It goes in .* PPO"),
        (lambda: ft.sweep(ft.PPO(), "CartPole-v1", out="x", gamma=1), "It goes in .* PPO"),
        (lambda: ft.resume("run", total_timesteps=1), "Use steps"),
    ],
)
def test_an_unknown_keyword_gets_advice_and_is_still_a_type_error(call, message):
    with pytest.raises(TypeError, match=message) as caught:
        call()
    assert isinstance(caught.value, ft.InputError)


def test_a_sweep_knows_the_other_names():
    with pytest.raises(ft.InputError, match="Use learning_rate"):
        ft.sweep(ft.PPO(), "CartPole-v1", out="x", over={"lr": [0, 1]})


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("TD3PlusBC", " Use td3bc."),
        ("DiscreteCQLConfig", " Use cql."),
        ("a2c", " Use ppo with --preset a2c."),
        ("redq", ""),
    ],
)
def test_an_algorithm_is_offered_only_if_it_is_the_one_that_was_meant(name, advice):
    with pytest.raises(ft.InputError, match=f"'{name}'.{advice} The choices"):
        algos.named(name)


def test_an_algorithm_can_still_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(ft.PPO(epochs=3))) == ft.PPO(epochs=3)
