import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fulltilt.algos.on_policy.baselines import LinearBaseline, NeuralBaseline

KEY = jax.random.key(0)
rng = np.random.default_rng(0)
# One column is constant and one is a copy, as in real observations.
SEEN = rng.normal(size=(1000, 2)) @ [[1, 0, 0, 1], [0, 3, 0, 0]] + [0, 0, 7, 0]
TIME = np.arange(1000.0)
RETURNS = 100 + 20 * SEEN[:, 0] ** 2 - 5 * SEEN[:, 1].clip(-10, 10) - (TIME / 100) ** 3 / 10


def test_the_linear_baseline_is_zero_and_then_exact_and_survives_nan():
    fresh, fit = LinearBaseline.of(4, KEY), jax.jit(LinearBaseline.fitted)
    assert not fresh(SEEN, TIME).any()
    fitted = fit(fresh, SEEN, TIME, RETURNS)
    np.testing.assert_allclose(fitted(SEEN, TIME), RETURNS, atol=0.01)
    assert (fit(fitted, SEEN, TIME, RETURNS * np.nan).weights == fitted.weights).all()


@pytest.mark.every(3)
def test_the_neural_baseline_is_zero_and_then_nears_the_returns():
    baseline, fit = NeuralBaseline.of(4, KEY), jax.jit(NeuralBaseline.fitted)
    assert not baseline(SEEN, TIME).any()
    for _ in range(60):
        baseline = fit(baseline, SEEN, TIME, RETURNS)
    assert jnp.std(baseline(SEEN, TIME) - RETURNS) < 0.2 * RETURNS.std()
