import jax.numpy as jnp
import numpy as np
import pytest

from fulltilt.maths.returns import gae, n_step_return, returns_so_far
from fulltilt.maths.schedules import linear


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
def test_an_n_step_sum_stops_at_the_first_ending(terminated, cut, expected):
    got = n_step_return(jnp.array([1.0, 2, 4]), flags(*terminated), flags(*cut), gamma=0.5)
    assert tuple(map(float, got)) == expected


def test_the_running_return_starts_again_after_an_ending():
    carried, rows = returns_so_far(jnp.float32(4), jnp.ones(3), flags(0, 1, 0), gamma=0.5)
    assert (rows.tolist(), carried) == ([3, 2.5, 1], 1)


def test_a_schedule_holds_its_end_value():
    assert linear(1.0, 0.2, jnp.array([0, 5, 10, 99]), 10).tolist() == pytest.approx(
        [1, 0.6, 0.2, 0.2]
    )
    assert linear(1.0, 0.25, 0, 0) == 0.25
