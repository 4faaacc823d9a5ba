import jax.numpy as jnp
import numpy as np
import pytest

from fulltilt.algos.on_policy.ppo import running_returns
from fulltilt.algos.on_policy.vtrace import vtrace
from fulltilt.algos.value.r2d2 import inverse_rescale, n_step_targets, rescale
from fulltilt.maths.returns import gae, n_step_return
from fulltilt.maths.schedules import linear_schedule


def flags(*values):
    return jnp.array(values, bool)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        # The errors are 1 + 0.5 * 4 - 1 = 2, then 2 + 0.5 * 6 - 4 = 1, then 3 + 0.5 * 8 - 2 = 5.
        (0, 0, [2 + 0.25 * 2.25, 1 + 0.25 * 5, 5]),
        (0, 1, [2 + 0.25 * 1, 1, 5]),
        # A termination makes the middle one 2 - 4 = -2, with or without a time limit beside it.
        (1, 0, [2 - 0.25 * 2, -2, 5]),
        (1, 1, [2 - 0.25 * 2, -2, 5]),
    ],
)
@pytest.mark.fault("time limit")
def test_advantages_around_an_ending(terminated, truncated, expected):
    reward, value, next_value = jnp.array([[1.0, 2, 3], [1, 4, 2], [4, 6, 8]])
    endings = flags(0, terminated, 0), flags(0, truncated, 0)
    np.testing.assert_allclose(
        gae(reward, value, next_value, *endings, gamma=0.5, lam=0.5), expected
    )


@pytest.mark.parametrize(
    ("terminated", "cut", "expected"),
    [
        ((0, 0, 0), (0, 0, 0), (1 + 1 + 1, 0.125, 2)),
        ((0, 0, 0), (0, 1, 0), (1 + 1, 0.25, 1)),
        ((0, 1, 0), (0, 1, 0), (1 + 1, 0, 1)),
        ((0, 0, 1), (1, 0, 0), (1, 0.5, 0)),
    ],
)
@pytest.mark.fault("time limit")
def test_an_n_step_sum_stops_at_the_first_ending(terminated, cut, expected):
    got = n_step_return(jnp.array([1.0, 2, 4]), flags(*terminated), flags(*cut), gamma=0.5)
    assert tuple(map(float, got)) == expected


def test_the_running_return_starts_again_after_an_ending():
    carried, rows = running_returns(jnp.float32(4), jnp.ones(3), flags(0, 1, 0), gamma=0.5)
    assert (rows.tolist(), carried) == ([3, 2.5, 1], 1)


def test_a_schedule_holds_its_end_value():
    assert linear_schedule(1.0, 0.2, jnp.array([0, 5, 10, 99]), 10).tolist() == pytest.approx(
        [1, 0.6, 0.2, 0.2]
    )
    assert linear_schedule(1.0, 0.25, 0, 0) == 0.25


def test_vtrace_by_hand():
    reward, value, never = jnp.array([1.0, 0, 2]), jnp.arange(1.0, 5), jnp.zeros(3, bool)
    steps = (reward, value[:-1], value[1:], never, never)
    targets, advantages = vtrace(*steps, jnp.array([2, 0.5, 1]), gamma=0.9, lam=1)
    np.testing.assert_allclose(
        [targets, advantages], [[4.168, 3.52, 5.6], [3.168, 1.52, 2.6]], 1e-6
    )
    on_policy = vtrace(*steps, jnp.ones(3), gamma=0.9, lam=0.7)[0]
    np.testing.assert_allclose(on_policy, value[:-1] + gae(*steps, gamma=0.9, lam=0.7), 1e-6)


def test_vtrace_takes_nothing_from_beyond_a_time_limit_but_the_value_there():
    cut, ones = jnp.array([True, False]), jnp.ones(2)
    found = vtrace(jnp.array([1.0, 99]), ones, 4 * ones, cut & False, cut, ones, gamma=0.5, lam=1)
    assert [x[0] for x in found] == [3, 2]


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [(0, 0, [7, 14, 24]), (1, 0, [2, 2, 24]), (0, 1, [7, 12, 24])],
)
def test_n_step_targets_by_hand(terminated, truncated, expected):
    flags = (jnp.array([0, x, 0], bool) for x in (terminated, truncated))
    reward = jnp.array([1.0, 2, 4])
    assert n_step_targets(reward, 10 * reward, *flags, gamma=0.5, n=2).tolist() == expected


def test_squashing_by_hand_and_back():
    np.testing.assert_allclose(
        rescale(jnp.array([1, 10, -100.0])), [0.415214, 2.326625, -9.149876], 2e-6
    )
    values = jnp.array([-1e4, -3, 0, 0.01, 0.5, 1, 777])
    np.testing.assert_allclose(inverse_rescale(rescale(values)), values, rtol=1e-5, atol=1e-6)
