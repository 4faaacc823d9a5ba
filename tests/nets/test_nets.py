import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import box

from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Statistics, Task
from fulltilt.core.spaces import ObservationSpec
from fulltilt.nets import matmul
from fulltilt.nets.mlp import MLP
from fulltilt.nets.normalisers import RunningMoments, Scaler
from fulltilt.optim.targets import polyak_update
from fulltilt.optim.train_state import TrainState

KEY = jax.random.key(0)


def plain(mlp, x):
    for layer in mlp.hidden:
        x = jax.nn.relu(x @ layer.weight + layer.bias[None])
    return x @ mlp.head.weight.T + mlp.head.bias[None]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def derivatives(apply, mlp, x):
    """The gradient, and the forward derivative of the gradient."""
    gradient = jax.grad(lambda both: jnp.sum(apply(*both) ** 2))
    return flat(jax.jit(lambda both: jax.jvp(gradient, (both,), (both,)))((mlp, x)))


@pytest.mark.parametrize(("rows", "outputs"), [(1, 1), (7, 3), (32, 2), (40, 1)])
@pytest.mark.every(2)
def test_first_and_second_derivatives_are_those_of_plain_products(rows, outputs):
    mlp, x = MLP(5, (9, 6), outputs, key=KEY), jax.random.normal(KEY, (rows, 5))
    expected = derivatives(plain, mlp, x)
    np.testing.assert_allclose(derivatives(MLP.__call__, mlp, x), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("multiply", "rows", "outputs", "rounded"),
    [
        (matmul.matmul, 131, 130, True),
        (matmul.matmul, 64, 130, False),
        (matmul.slim_matmul, 500, 33, True),
        (matmul.slim_matmul, 33, 500, True),
        (matmul.slim_matmul, 64, 130, False),
    ],
)
def test_bfloat16_rounds_large_products_only(multiply, rows, outputs, rounded):
    def gradient(multiply):
        return flat(jax.jit(jax.grad(lambda p: jnp.sum(multiply(*p) ** 2)))(operands))

    rng, slim = np.random.default_rng(0), multiply is matmul.slim_matmul
    weight = rng.normal(size=(outputs, 160))
    operands = rng.normal(size=(rows, 160)), weight if slim else weight.T
    with matmul.matmul_precision("bfloat16"):
        got, exact = gradient(multiply), gradient(jnp.inner if slim else jnp.matmul)
    error = np.linalg.norm(got - exact) / np.linalg.norm(exact)
    assert 1e-4 < error < 1e-2 if rounded else error < 1e-6


def test_first_weights():
    uniform = MLP(100, (400,), 2, key=KEY).hidden[0].weight
    assert (uniform.min(), uniform.max()) == pytest.approx((-0.1, 0.1), abs=1e-3)
    mlp = MLP(3, (8,), 2, key=KEY, head_gain=0.01)
    np.testing.assert_allclose(
        mlp.hidden[0].weight @ mlp.hidden[0].weight.T, 2 * np.eye(3), atol=1e-5
    )
    np.testing.assert_allclose(mlp.head.weight @ mlp.head.weight.T, 1e-4 * np.eye(2), atol=1e-9)


def test_two_adam_steps_by_hand():
    trained, _ = TrainState.of(jnp.float32(1)).descend(lambda w: (2 * w, None), 0.1)
    assert trained.net == pytest.approx(0.9, abs=1e-5)
    trained, _ = trained.descend(lambda w: (-w, None), 0.1)
    mean, square = (0.9 * 0.2 - 0.1) / 0.19, (0.999 * 0.004 + 0.001) / 0.001999
    assert trained.net == pytest.approx(0.9 - 0.1 * mean / square**0.5, abs=1e-5)


def test_one_norm_is_taken_over_the_whole_gradient():
    trained = TrainState.of((jnp.float32(0), jnp.float32(0)))
    trained, _ = trained.descend(lambda w: (3 * w[0] + 4 * w[1], None), 0.1, max_norm=1.0)
    assert trained.mean == pytest.approx((0.06, 0.08))


def test_a_target_moves_by_its_share():
    assert polyak_update(jnp.float32(1), jnp.float32(5), 0.25) == 2


def test_running_moments_equal_those_of_all_rows():
    rows = 1000 + np.random.default_rng(0).normal(size=(50, 2)).astype("float32")
    moments = RunningMoments.of(2).add(rows[:7]).add(rows[7:])
    np.testing.assert_allclose(moments.mean, rows.mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, rows.var(0), rtol=1e-3)
    assert moments.standardise(jnp.zeros((1, 2))).tolist() == [[-10, -10]]


def test_a_constant_column_is_sent_to_zero():
    statistics = Statistics(np.float32([1, 7]), np.float32([2, 0]), 1, 0, 0)
    task = Task(ObservationSpec.of(box(2)), ActionSpec.of(box(1)), 1, statistics)
    np.testing.assert_allclose(Scaler.of(task)(jnp.array([[5.0, 99]])), [[2, 0]], rtol=1e-6)
