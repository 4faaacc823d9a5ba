"""Each piece that has a second form for a GPU gives the values of its first."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import box

from fulltilt import extend
from fulltilt.control_flow.delays import scan_with_delay
from fulltilt.control_flow.packing import Packing
from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Task
from fulltilt.core.spaces import ObservationSpec
from fulltilt.nets.encoders.convolution import Convolutions
from fulltilt.nets.encoders.resnet import ResNet
from fulltilt.system import target

KEY = jax.random.key(0)
TASK = Task(ObservationSpec.of(box(3)), ActionSpec.of(box(2, -1, 1)), 10)


def on_gpu(function, *arguments):
    with target.tracing_for("gpu"):
        return jax.jit(function)(*arguments)


def operations(function, *arguments):
    with target.tracing_for("gpu"):
        return str(jax.make_jaxpr(function)(*arguments))


def test_discounted_sums_by_doubling():
    terms, discounts = jnp.array([1.0, 2, 4, 8, 16]), jnp.array([0.5, 0.5, 0, 0.5, 0.5])
    assert on_gpu(extend.discounted_sums, terms, discounts).tolist() == [3, 4, 4, 16, 16]


@pytest.mark.parametrize(("limit", "at_most"), [(0, 5), (3, 5), (5, 5), (300, None)])
def test_a_while_loop_stops_where_its_condition_says(limit, at_most):
    def count(start):
        return extend.while_loop(
            lambda x: x[0] < limit, lambda x: (x[0] + 1, x[1] + 0.5), start, at_most=at_most
        )

    start = (np.int32(0), np.float32(0))
    assert on_gpu(count, start) == (limit, limit / 2)
    assert ("while" in operations(count, start)) == (at_most is None)


@pytest.mark.parametrize("length", [2, 9])
def test_a_scan_carries_every_dtype_and_has_a_gradient(length):
    def run(rate):
        def step(carry, row):
            total, count, flag, key = carry
            return (total * rate + row, count + 1, ~flag, key), {"before": total, "n": count}

        start = (jnp.float32(1), jnp.uint32(2**32 - 10), jnp.array([True, False]), KEY)
        carry, outputs = extend.scan(step, start, jnp.arange(length, dtype=float))
        return carry[0], (carry[1:3], outputs)

    both = jax.value_and_grad(run, has_aux=True)
    jax.tree.map(np.testing.assert_array_equal, on_gpu(both, 0.5), jax.jit(both)(0.5))


def test_packing_as_bits_keeps_every_bit():
    tree = (np.float32([np.nan, -0.0, 1e-45]), np.int32(-7), np.bool(True), np.zeros(99, "uint8"))
    packing = Packing(tree, as_bits=True)
    packed = jax.jit(packing.pack)(tree)
    assert len(jax.tree.leaves(packed)) == 2
    for found, given in zip(jax.jit(packing.unpack)(packed), tree, strict=True):
        assert (found.dtype, np.asarray(found).tobytes()) == (given.dtype, given.tobytes())
    with pytest.raises(TypeError, match="float32"):
        packing.pack((np.int32([1, 2, 3]), *tree[1:]))


@pytest.mark.parametrize(("phase", "count"), [(0, 2), (2, 1), (1, 19)])
def test_delayed_work_is_done_in_the_same_updates_with_no_branch(phase, count):
    def run(steps):
        def update(marks, step):
            return extend.delayed(step, 3, lambda marks: marks.at[step].set(1), marks)

        return scan_with_delay(update, jnp.zeros(21), steps, 3, phase)

    steps = np.arange(phase + 1, phase + count + 1)
    assert np.flatnonzero(on_gpu(run, steps)).tolist() == [x for x in steps if x % 3 == 0]
    assert "cond" not in operations(run, steps)


def test_an_ensemble_is_one_product_for_each_layer_and_takes_the_same_step():
    def step(observation, action):
        critics = extend.TrainState.of(extend.Critics.of(extend.NetworkBuilder(TASK, (8,)), 3, KEY))
        stepped, q = critics.minimise(
            lambda net: (jnp.mean((q := net(observation, action)) ** 2), q), extend.Adam(0.1)
        )
        return q, extend.polyak_update(critics.net, stepped.net, 0.5)

    inputs = jax.random.normal(KEY, (5, 3)), jnp.ones((5, 2))
    close = lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5)  # noqa: E731
    jax.tree.map(close, on_gpu(step, *inputs), jax.jit(step)(*inputs))
    critics = jax.eval_shape(lambda: extend.Critics.of(extend.NetworkBuilder(TASK, (8,)), 3, KEY))
    assert operations(lambda net: net(*inputs), critics).count("dot_general") == 2


@pytest.mark.parametrize(
    ("make", "convolutions"),
    [(lambda: Convolutions(12, 12, 4, "canonical", KEY), 2), (lambda: ResNet(4, KEY), 15)],
    ids=["plain", "residual"],
)
@pytest.mark.every(4)
def test_a_gpu_convolves_in_both_directions(make, convolutions):
    net, images = jax.jit(make)(), jax.random.uniform(KEY, (2, 12, 12, 4))
    gradient = jax.grad(lambda net: jnp.sum(net(images) ** 2))
    close = lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4)  # noqa: E731
    jax.tree.map(close, on_gpu(gradient, net), jax.jit(gradient)(net))
    text = operations(gradient, net)
    # The first layer needs no gradient in its input.
    assert text.count("conv_general_dilated") == 3 * convolutions - 1
    assert "dot_general" not in text
