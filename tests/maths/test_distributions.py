import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fulltilt.maths.distributions import Categorical, Gaussian, MultiCategorical
from fulltilt.maths.shuffling import minibatch_indices

HALF_LOG_TWO_PI = 0.9189385


def test_a_gaussian_sums_over_its_dimensions():
    gaussian = Gaussian(jnp.array([[1.0, 0.0]]), jnp.log(jnp.array([[2.0, 1.0]])))
    expected = -0.5 - math.log(2) - 2 * HALF_LOG_TWO_PI
    assert gaussian.log_prob(jnp.array([[3.0, 0.0]]))[0] == pytest.approx(expected)
    assert gaussian.entropy()[0] == pytest.approx(1 + math.log(2) + 2 * HALF_LOG_TWO_PI)


@pytest.mark.parametrize(("u", "log_slope"), [(0, 0), (1, math.log(0.4199743)), (30, -58.613706)])
def test_the_squashed_density_is_exact_even_where_tanh_saturates(u, log_slope):
    zero = jnp.zeros((1, 1))
    action, log_prob = Gaussian(zero + u, zero).squashed_sample(zero)
    assert action[0, 0] == pytest.approx(math.tanh(u))
    assert log_prob[0] == pytest.approx(-HALF_LOG_TWO_PI - log_slope, abs=1e-5)


def test_independent_choices_multiply():
    def choice(*probabilities):
        return Categorical(jnp.log(jnp.tile(jnp.array(probabilities), (4000, 1))))

    both = MultiCategorical((choice(0.25, 0.75), choice(0.5, 0.25, 0.25)))
    action = jnp.tile(jnp.array([1, 2]), (4000, 1))
    assert both.log_prob(action)[0] == pytest.approx(math.log(0.75 * 0.25))
    assert both.entropy()[0] == pytest.approx(0.5623351 + 1.5 * math.log(2))
    assert both.mode()[0].tolist() == [1, 0]
    drawn = both.sample(jax.random.key(0))
    assert (drawn == action).all(1).mean() == pytest.approx(0.75 * 0.25, abs=0.025)


def test_each_epoch_is_a_fresh_shuffle_without_repeats():
    epochs = np.asarray(minibatch_indices(jax.random.key(0), 14, 4, 2)).reshape(2, 12)
    assert [len(set(epoch)) for epoch in epochs] == [12, 12]
    assert epochs[0].tolist() != epochs[1].tolist()
