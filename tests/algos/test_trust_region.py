import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from fulltilt.algos.on_policy import trust_region
from fulltilt.maths.distributions import Categorical, Gaussian
from fulltilt.nets.mlp import MLP


def shifted(mean):
    return Gaussian(mean[None], jnp.log(jnp.array([[1.0, 2.0]])))


def ascend(objective, start=(0.0, 0.0)):
    region = trust_region.Region()
    return jax.jit(lambda x: trust_region.maximise(x, objective, shifted, region))(jnp.array(start))


@pytest.mark.parametrize("kind", [lambda x: Gaussian(*jnp.split(x, 2, axis=-1)), Categorical])
def test_fisher_products_are_those_of_the_dense_hessian(kind):
    key = jax.random.key(0)
    at, unravel = ravel_pytree(MLP(2, (3,), 4, key=key, activation="tanh"))
    seen = jax.random.normal(key, (5, 2))

    def distribution(weights):
        return kind(unravel(weights)(seen))

    @jax.jit
    def both(at):
        dense = jax.hessian(lambda x: distribution(at).kl(distribution(x)).mean())(at)
        return jax.vmap(trust_region.fisher_vector_product(distribution, at))(
            jnp.eye(len(at))
        ), dense

    np.testing.assert_allclose(*both(at), atol=1e-5)


def test_the_step_is_the_natural_gradient_out_to_the_limit():
    # The Fisher matrix is diag(1, 1/4), so the direction is (1, 4), whose divergence is 5/2.
    end, outcome = ascend(jnp.sum)
    np.testing.assert_allclose(end, np.sqrt(0.01 / 2.5) * np.array([1, 4]), rtol=1e-3)
    assert (outcome.accepted, outcome.tries) == (True, 1)
    assert 0.0099 < outcome.kl <= 0.01
    assert outcome.gain == pytest.approx(float(end.sum()))


def test_a_step_that_overshoots_is_shortened_until_the_objective_rises():
    # The full step is 0.1414, and only one under 0.1 gains.
    end, outcome = ascend(lambda x: -((x[0] - 0.05) ** 2))
    assert (end[0], outcome.tries) == (pytest.approx(0.02**0.5 * 0.8**2, rel=1e-3), 3)


@pytest.mark.parametrize(
    ("objective", "finite", "tries"),
    [
        (lambda x: x[0] - 1e6 * (x[0] - 0.3) ** 2, True, 15),
        (lambda x: 0 * x[0], True, 15),
        (lambda x: jnp.where(x[0] > 0.3, jnp.nan, x[0]), True, 15),
        (lambda x: jnp.nan * x[0], False, 0),
    ],
    ids=["falls", "flat", "nan-beyond", "nan"],
)
def test_a_step_that_fails_changes_no_bit(objective, finite, tries):
    end, outcome = ascend(objective, start=(0.3, -0.0))
    assert np.array(end).tobytes() == np.float32([0.3, -0.0]).tobytes()
    assert tuple(outcome) == (False, finite, tries, 0, 0)
