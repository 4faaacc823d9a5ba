"""The user's own metrics: the last value in each episode of some keys of `info`."""

import functools
import math

import numpy as np
import pytest
from info_toys import BatchedJaxGated, Greedy, JaxGated
from plain_envs import BatchedReporterAdapter, Course, progress
from toys import Tally, train

import fulltilt as ft
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import EpisodeTracker

KEYS = ("time", "early", "level")
MEANS = {"info/time": 3, "info/early": 0.5, "info/level": 7, "info/is_success": 1}


def after(steps, source, keys=KEYS):
    env = Environment(source)
    env.logged_keys = keys
    episodes = EpisodeTracker("it", env.open_batch(2), 0)
    episodes.begin()
    for _ in range(steps):
        episodes.step(np.zeros(2, int))
    return episodes


def test_the_last_value_counts_whichever_step_gave_it():
    assert after(2, lambda: Course(progress)).logged.means() == {}
    assert after(7, lambda: Course(progress)).logged.means() == MEANS
    assert after(3, lambda: Course(progress), ()).logged.means() == {"info/is_success": 1}
    assert after(6, BatchedReporterAdapter(), ("cost",)).logged.means() == {"info/cost": 50}


def test_an_episode_without_a_value_is_left_out_and_inherits_none():
    values = iter([4, 2, None, math.nan, 9, None])
    episodes = after(9, lambda: Course(lambda t: {"x": next(values)} if t == 3 else {}), ("x",))
    assert episodes.logged.sums[0].tolist() == [3, 15]


def test_a_resumed_episode_keeps_its_earlier_values():
    resumed = after(0, lambda: Course(progress))
    assert resumed.restore(after(5, lambda: Course(progress)).snapshot())
    resumed.step(np.zeros(2, int))
    assert resumed.logged.sums.tolist() == [[4, 12], [4, 2], [4, 28], [4, 4]]


def test_a_key_that_never_comes_is_warned_of_once_with_those_that_do(capsys):
    logged = after(3, lambda: Course(progress), ("tiem",)).logged
    assert logged.means() == logged.means() == {"info/is_success": 1}
    (line,) = capsys.readouterr().err.splitlines()
    assert "'early', 'is_success', 'level', 'text', 'time'. Did you mean 'time'?" in line


@pytest.mark.parametrize("value", ["0.5", [1, 2], {"a": 1}, np.zeros(2), [[1], []], 1j])
def test_a_value_that_is_no_number_is_refused_only_if_it_was_asked_for(value, capsys):
    with pytest.raises(ft.InputError, match=r"Course gave .* as its info\['x'\]"):
        after(0, lambda: Course(lambda time: {"x": value}), ("x",))
    assert after(3, lambda: Course(lambda time: {"is_success": value}), ()).logged.means() == {}
    assert capsys.readouterr().err.count("is not logged") == 1


def test_an_infinite_value_is_not_taken_for_divergence(capsys):
    assert after(3, lambda: Course(lambda time: {"x": math.inf}), ("x",)).logged.means() == {}
    assert "infinite info['x']" in capsys.readouterr().err


def test_a_jax_port_does_not_stand_in_where_keys_are_logged():
    env = Environment("CartPole-v1")
    env.logged_keys = ("x",)
    assert env.compiled(use_port=True) is None


@pytest.mark.every(3)
@pytest.mark.parametrize(("workers", "unrolls"), [(0, 0), (1, 0), (1, 2)])
def test_keys_reach_the_metrics_and_evaluation_from_every_host_loop(workers, unrolls, capsys):
    rows, keys = [], [*KEYS, "absent"]
    source = functools.partial(Course, progress)
    run = train(
        Greedy(unrolls=unrolls), source, 32, workers=workers, info_keys=keys, callback=rows.append
    )
    # With asynchronous workers, no episode need have ended since the row before the last.
    logged = [{name: value for name, value in row.items() if "info/" in name} for row in rows]
    assert [means for means in logged if means][-1] == MEANS
    assert capsys.readouterr().err.count("'absent', for which") == 1
    info = ft.evaluate(run, episodes=2).info
    assert np.isnan(info.pop("absent")).all()
    assert info == {name.removeprefix("info/"): [mean] * 2 for name, mean in MEANS.items()}
    assert ft.evaluate(run, episodes=1, max_steps=2).info["time"] == [2]


@pytest.mark.every(2)
@pytest.mark.parametrize(
    ("source", "means", "times"),
    [
        (JaxGated(), {"info/time": 5, "info/early": 0.5, "info/is_success": 1}, [5, 5]),
        # In 16 steps, one copy ends 3 episodes of 5 steps, and the other 5 episodes of 3.
        (BatchedJaxGated(), {"info/time": 30 / 8}, [5, 3]),
    ],
)
def test_keys_come_out_of_the_fused_loop(source, means, times):
    rows, keys = [], [name.removeprefix("info/") for name in means if "success" not in name]
    run = train(Greedy(), source, 32, info_keys=keys, callback=rows.append, log_every=32)
    assert {name: value for name, value in rows[-1].items() if "info/" in name} == means
    assert ft.evaluate(run, episodes=2).info["time"] == times


@pytest.mark.parametrize(
    ("key", "message"), [("tiem", "Did you mean 'time'"), ("action_mask", "only one number")]
)
def test_a_compiled_environments_bad_key_is_refused_before_compiling(key, message):
    with pytest.raises(ft.InputError, match=message):
        train(Tally(), JaxGated(), 8, info_keys=[key], action_masks=False)
