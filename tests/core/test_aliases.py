import dataclasses
import functools
import inspect
import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import pytest
from toys import JaxCounter, Tally, small, train

import fulltilt as ft
from fulltilt import algos
from fulltilt.cli import main, run_flags
from fulltilt.cli.flags import Parser
from fulltilt.core import settings, spelling
from fulltilt.core.settings import Setting
from fulltilt.runs import config
from fulltilt.runs.options import Options
from fulltilt.sweeps.specification import SweepSpec
from fulltilt.training.request import RunRequest


@dataclass(frozen=True, kw_only=True)
class Aliased(Tally):
    presets = {"bold": {"weight": 5.0}}

    weight: Annotated[float, Setting("A weight.", aliases=("coef", "normaliser"))] = 1.0
    duelling: Annotated[bool, Setting("A switch.", aliases=("split",))] = False
    betas: Annotated[tuple[float, float], Setting("A pair.")] = (0.9, 0.99)
    optimiser: Any = None


def parsed(*words):
    parser = Parser("train")
    parser.add_settings("all", settings.fields(Aliased) + settings.fields(Options))
    return parser.parse(words)


@pytest.mark.parametrize(
    "pair",
    [
        "duelling dueling",
        "prioritised prioritized",
        "normalise_rewards normalize_rewards",
        "behaviour_steps behavior_steps",
        "optimiser optimizer",
        "target_noise target_noise",
        "four_hours four_hours",
    ],
)
def test_american_spellings(pair):
    british, american = pair.split()
    assert spelling.american(british) == american


def test_a_setting_is_given_and_read_by_any_of_its_names():
    algo = Aliased(coef=2, dueling=True, optimizer=min)
    assert algo == Aliased(weight=2, duelling=True, optimiser=min)
    assert (algo.coef, algo.normalizer, algo.split, algo.optimizer) == (2, 2, True, min)
    assert Aliased.preset("bold", coef=3).weight == 3
    assert dataclasses.replace(algo, coef=4) == dataclasses.replace(algo, weight=4)
    assert pickle.loads(pickle.dumps(ft.DQN(dueling=True))).duelling
    assert "weight" in inspect.signature(Aliased).parameters
    assert not hasattr(algo, "coefficient")


def test_a_plan_takes_raw_games_for_raw_rewards():
    plan = ft.DQN().plan()
    assert not plan.raw_rewards
    assert dataclasses.replace(plan, raw_games=True).raw_rewards


def test_flags_have_the_same_names_and_the_alias_leads(capsys):
    assert parsed("--coef=2", "--dueling", "--no-jax-env", "--kernels", "xla") == {
        "weight": 2,
        "duelling": True,
        "twin": False,
        "kernels": "plain",
    }
    assert parsed("--split", "--no-split") == parsed("--no-dueling") == {"duelling": False}
    with pytest.raises(SystemExit):
        main(["train", "sac", "--help"])
    assert "\n  --max-policy-lag" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Aliased(coef=1, weight=1), "coef and weight are two names"),
        (lambda: parsed("--split", "--no-dueling"), "--split and --no-dueling are two names"),
        (lambda: ft.train(Tally(), "x", lag=0, max_policy_lag=0), "two names"),
        (lambda: ft.sweep(Aliased(), "x", out="x", over={"coef": [1], "weight": [2]}), "two names"),
        (lambda: ft.sweep(Aliased(), "x", out="x", max_parallel=1, at_once=1), "two names"),
        (lambda: Aliased(coef=-1), "coef is -1"),
        (lambda: parsed("--coef", "-1"), "coef is -1"),
        (lambda: Aliased(coeff=1), "Did you mean coef"),
        (lambda: Aliased(betas=[0.9]), "a list of 2"),
        (lambda: ft.train(Aliased(), "x", coef=1), "brackets of Aliased"),
    ],
)
def test_mistakes_are_named_in_the_user_s_own_words(call, message):
    with pytest.raises(ft.InputError, match=message):
        call()


@pytest.mark.parametrize("name", algos.CLASSES)
def test_no_alias_is_hidden_by_another_name(name):
    parser = run_flags.parser_for("train", [name])
    for field in settings.fields(algos.named(name)) + settings.fields(Options):
        for written in field.names:
            assert parser.action_of("--" + written.replace("_", "-")).dest == field.name


def test_a_folder_records_the_field_s_name_and_may_lack_a_setting():
    train(small("dqn", dueling=True), "CartPole-v1", 2, out="run", kernels="xla", offline_ratio=0.1)
    record = json.loads(Path("run/config.json").read_text())
    assert (record["options"]["offline_share"], record["options"]["kernels"]) == (0.1, "plain")
    assert record["settings"]["duelling"]
    del record["settings"]["gamma"]
    Path("run/config.json").write_text(json.dumps(record))
    assert ft.resume("run", steps=4, kernels="xla", quiet=True).algo.gamma == ft.DQN().gamma


def test_a_sweep_s_grid_takes_aliases():
    request = RunRequest.of(Aliased(), JaxCounter(), {"jax_env": True})
    spec = SweepSpec.of(request, 1, {"coef": [1, 2], "max_policy_lag": [0]}, None)
    assert spec.grid.over == {"weight": [1, 2], "lag": [0]}


def test_code_in_any_field_is_recorded_by_name_and_never_rebuilt():
    record = config.algorithm_to_json(Aliased(optimiser=functools.partial(small, b1=0.5)))
    assert record["settings"]["optimiser"] == "functools.partial(<function small>, b1=0.5)"
    with pytest.raises(ft.InputError, match="has its own optimiser"):
        config.algorithm_from_json(record, Aliased)
    assert config.needs_own_code(ft.SAC(encoder=small))
    assert not config.needs_own_code(ft.SAC(gamma=0.5))


def test_a_run_can_be_fine_tuned_by_another_algorithm_of_its_family():
    def kind(family):
        return type("Relative", (Tally,), {"state_family": family})

    earlier = train(kind("tally")(), JaxCounter(), 3)
    assert train(kind("tally")(), JaxCounter(), 2, start_from=earlier).policy.arrays["updates"] == 5
    with pytest.raises(ft.InputError, match="Use the same algorithm"):
        train(kind("other")(), JaxCounter(), 2, start_from=earlier)
