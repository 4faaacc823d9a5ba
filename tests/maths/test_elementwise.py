import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fulltilt.engine.rng import key_for
from fulltilt.maths.elementwise import standard_normal, tanh_and_log_jacobian


def test_the_noise_is_that_of_jax():
    key = key_for(np.uint32(3), 1)
    np.testing.assert_allclose(standard_normal(key, (5, 3)), jax.random.normal(key, (5, 3)), 1e-6)


def test_tanh_and_its_log_jacobian():
    # At log(3) / 2, tanh is a half. Far out, the slope is 4 * exp(-2x).
    x = jnp.array([[0, np.log(3) / 2, 50]])
    tanh, log_jacobian = tanh_and_log_jacobian(x)
    assert tanh[0].tolist() == pytest.approx([0, 0.5, 1])
    assert log_jacobian[0].tolist() == pytest.approx([0, np.log(0.75), np.log(4) - 100], abs=1e-5)
    of_tanh, of_log_jacobian = jax.vmap(jax.jacrev(tanh_and_log_jacobian))(x[0])
    assert of_tanh.tolist() == pytest.approx([1, 0.75, 0], abs=1e-6)
    assert of_log_jacobian.tolist() == pytest.approx([0, -1, -2])


def used_twice(key):
    noise = standard_normal(key, (8, 3))
    return noise[:4] + 1, 2 * noise[4:]


@pytest.mark.optimised
def test_a_cpu_keeps_the_branch_that_stops_fusion_and_a_gpu_has_none():
    traced = jax.jit(used_twice).trace(key_for(np.uint32(0), 0))
    assert " conditional(" in traced.lower().compile().as_text()
    assert "optimization_barrier" not in traced.lower(lowering_platforms=("cuda",)).as_text()
