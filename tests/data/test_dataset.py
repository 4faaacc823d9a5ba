import numpy as np
import pytest
from gymnasium import spaces

import fulltilt as ft
from fulltilt.data.statistics import statistics


def log(**changes):
    """Three steps that terminate, then three that time out."""
    return {
        "observations": np.arange(6.0)[:, None],
        "actions": np.linspace(-2, 3, 6)[:, None],
        "rewards": np.arange(1.0, 7),
        "terminations": [0, 0, 1, 0, 0, 0],
        "truncations": [0, 0, 0, 0, 0, 1],
        **changes,
    }


@pytest.mark.fault("ends in a dataset")
def test_without_final_observations_only_the_timed_out_step_is_lost():
    data = ft.Dataset.from_arrays(**log())
    assert data.observations[:, 0].tolist() == [0, 1, 2, 3, 4]
    assert data.next_observations[:, 0].tolist() == [1, 2, 2, 4, 5]
    assert data.terminations.tolist() == [0, 0, 1, 0, 0]
    assert data.truncations.tolist() == [0, 0, 0, 0, 1]
    assert data.episode_returns.tolist() == [6, 15]
    assert (data.action_spec.low, data.action_spec.high) == ((-2,), (3,))


@pytest.mark.fault("ends in a dataset")
def test_with_final_observations_every_step_is_kept_and_termination_wins():
    following = np.arange(6.0)[:, None] + 0.5
    data = ft.Dataset.from_arrays(
        **log(next_observations=following, truncations=[0, 0, 1, 0, 0, 0])
    )
    np.testing.assert_array_equal(data.next_observations, following)
    assert data.terminations.tolist() == [0, 0, 1, 0, 0, 0]
    assert data.truncations.tolist() == [0, 0, 0, 0, 0, 1]


def test_other_ordinary_layouts_give_the_same_dataset():
    clean = log()
    other = log(
        actions=clean["actions"][:, 0].tolist(),
        rewards=clean["rewards"][:, None].astype(np.float16),
        terminations=np.float32(clean["terminations"])[:, None],
        truncations=None,
    )
    assert ft.Dataset.from_arrays(**other).checksum() == ft.Dataset.from_arrays(**clean).checksum()


def test_integers_are_discrete_actions_and_observations_may_be_nested():
    observations = {"b": np.ones((6, 2)), "a": np.full((6, 4, 4), 255, np.uint8)}
    data = ft.Dataset.from_arrays(**log(actions=[[1], [3]] * 3, observations=observations))
    assert (data.action_spec.kind, data.action_spec.counts) == ("discrete", (4,))
    assert data.observations["a"].dtype == np.uint8
    assert [x.tolist() for x in statistics(data)[:2]] == [[0] * 16 + [1] * 2, [1] * 16 + [0] * 2]


def test_statistics():
    mean, std, *of_rewards = statistics(ft.Dataset.from_arrays(**log()))
    assert (mean[0], std[0], *of_rewards) == pytest.approx((2, 2**0.5, 11**0.5, 6, 9, 3, 1.8))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize("field", ["observations", "actions", "rewards"])
@pytest.mark.fault("bad value in a file")
def test_a_value_that_is_not_finite_is_refused_by_field_and_row(field, value):
    arrays = log()
    arrays[field][4] = value
    with pytest.raises(ft.InputError, match=f"{field} holds .* in row 4"):
        ft.Dataset.from_arrays(**arrays)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.zeros((5, 1))}, "observations has 5 rows, but rewards has 6"),
        ({"observations": [[1], [1, 2]]}, "differ in length"),
        ({"observations": np.array([{}] * 6)}, "holds object"),
        ({"rewards": []}, "rewards is empty"),
        ({"rewards": np.zeros((6, 2))}, "one value for each step"),
        ({"terminations": [0, 0, 2, 0, 0, 0]}, "row 2.*neither 0 nor 1"),
        ({"terminations": [0] * 6, "truncations": [1] * 6}, "Give next_observations"),
        ({"action_space": spaces.Box(-2, 2, (1,))}, "row 5.*outside the action space"),
        ({"action_space": spaces.Discrete(9), "actions": [0.5] * 6}, "outside the action space"),
        ({"observation_space": spaces.Discrete(5)}, "row 5.*outside its space"),
    ],
)
def test_a_malformed_log_is_refused(changes, message):
    with pytest.raises(ft.InputError, match=message):
        ft.Dataset.from_arrays(**log(**changes))
