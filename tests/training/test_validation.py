"""The Bellman error where rewards are rare."""

import jax
import jax.numpy as jnp
import pytest

from fulltilt.maths.losses import critic_metrics
from fulltilt.training.validation import pooled


def metrics(target):
    return critic_metrics(jnp.zeros(()), jnp.full((1, 4), 0.1), target)


def test_a_batch_whose_targets_are_all_zero_has_an_error_of_one():
    assert metrics(jnp.zeros(4))["bellman_error"] == pytest.approx(1, rel=1e-4)


def test_validation_divides_the_total_error_by_the_total_scale():
    found = pooled(jax.vmap(metrics)(jnp.array([[0.0, 0, 0, 0], [2, 0, 0, 0]])))
    # The errors are 0.01 and (1.9^2 + 3 * 0.01) / 4 = 0.91, and the scales 0.01 and 1.
    assert found == pytest.approx({"bellman_error": 0.92 / 1.01, "critic_loss": 0, "q": 0.1})
