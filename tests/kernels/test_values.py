"""Every kernel beside plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fulltilt.kernels import library
from fulltilt.kernels.library import Native
from fulltilt.nets import fused, matmul
from fulltilt.nets.encoders.channels import channels_last
from fulltilt.nets.fused import LayerSpec
from fulltilt.nets.mlp import Layer
from fulltilt.nets.noisy import NoisyLayer
from fulltilt.optim.adam import Adam
from fulltilt.optim.targets import polyak_update
from fulltilt.optim.train_state import TrainState

SIZES, THREADS = st.integers(1, 70), st.integers(1, 4)
MOVING = st.sampled_from([(0,), (1,), (0, 1)])
FEW = settings(max_examples=4)


def drawn(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def layers_of(*shapes, outputs_first):
    return [
        Layer(weight / np.float32(shape[first] ** 0.5), *drawn(shape[not first]))
        for shape, weight, first in zip(shapes, drawn(*shapes), outputs_first, strict=True)
    ]


def natively(function, arguments, kernels, precision="float32"):
    with library.using(kernels), matmul.matmul_precision(precision):
        lowered = jax.jit(lambda *x: function(*x)).lower(*arguments)
    assert f"fulltilt-{kernels.instructions}" in lowered.as_text()
    return lowered.compile()(*arguments)


def agree(function, arguments, kernels, *, bfloat16=False):
    found = natively(function, arguments, kernels, "bfloat16" if bfloat16 else "float32")
    wanted = jax.jit(function)(*arguments)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        size = np.abs(np.nan_to_num(theirs)).max() + 0.1
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=(4e-2 if bfloat16 else 2e-5) * size)


def with_gradients(function, has_tangent=(0, 1)):
    def both(*arguments):
        return function(*arguments), jax.grad(lambda *x: jnp.sin(function(*x)).sum(), has_tangent)(
            *arguments
        )

    return both


@FEW
@given(
    SIZES, st.lists(SIZES, min_size=2, max_size=4), THREADS, MOVING, st.booleans(), st.booleans()
)
@example(1, [1, 1], 2, (0, 1), False, False)
@example(37, [32, 64, 48, 3], 2, (0, 1), False, True)
@example(531, [33, 65, 17, 3], 2, (0, 1), False, False)
@example(267, [35, 67, 49, 1], 3, (0, 1), True, True)
def test_dense_layers(path, rows, widths, threads, has_tangent, bfloat16, turned):
    # Rounding may move a value across a relu's kink, and so change a gradient by far more.
    names = ["tanh" if bfloat16 else "relu", "tanh", "none"][: len(widths) - 1]
    specs = [LayerSpec(name, bool(i % 2) != turned) for i, name in enumerate(names)]
    shapes = [
        tuple(widths[i : i + 2])[:: -1 if x.outputs_first else 1] for i, x in enumerate(specs)
    ]
    layers = layers_of(*shapes, outputs_first=[x.outputs_first for x in specs])
    function = with_gradients(lambda x, layers: fused.run(x, layers, specs), has_tangent)
    agree(function, (*drawn((rows, widths[0])), layers), Native(path, threads), bfloat16=bfloat16)


@FEW
@given(
    st.integers(1, 5),
    st.integers(1, 9),
    SIZES,
    st.integers(1, 3),
    st.integers(1, 2),
    THREADS,
    st.booleans(),
)
@example(7, 4, 32, 5, 1, 2, False)
@example(3, 5, 33, 4, 2, 2, True)
def test_convolutions(path, images, channels, filters, stride, tiles, threads, bfloat16):
    kernel = stride * tiles
    first = LayerSpec(
        "tanh" if bfloat16 else "relu",
        True,
        kernel + 11 * stride + 1,
        kernel + 12 * stride,
        kernel,
        stride,
    )
    specs = [first, LayerSpec("tanh", True, *first.output_size, 3, 1)]
    shapes = [(filters, kernel**2 * channels), (5, 9 * filters)]
    arguments = (
        *drawn((images, first.height * first.width * channels)),
        layers_of(*shapes, outputs_first=[True] * 2),
    )
    function = with_gradients(lambda x, layers: fused.run(x, layers, specs))
    agree(function, arguments, Native(path, threads), bfloat16=bfloat16)


@FEW
@given(SIZES, SIZES, SIZES, THREADS, MOVING, st.booleans())
@example(1, 1, 1, 2, (0, 1), False)
@example(33, 1101, 67, 2, (0, 1), True)
def test_noisy_layers(path, rows, inputs, outputs, threads, has_tangent, bfloat16):
    x, *noise = drawn((rows, inputs), (1, inputs), (1, outputs))
    layer = NoisyLayer(*layers_of(*[(outputs, inputs)] * 2, outputs_first=[True] * 2))
    function = with_gradients(lambda x, layer: layer.with_noise(noise)(x), has_tangent)
    agree(function, (x, layer), Native(path, threads), bfloat16=bfloat16)


@FEW
@given(st.tuples(SIZES, SIZES), THREADS, st.sampled_from([0, 0.5, 1e6]), st.sampled_from([0, 0.1]))
@example((9, 131), 3, 0.5, 0.1)
def test_adam_and_targets(path, shape, threads, max_norm, decay):
    def step(trained, target):
        def loss(net):
            return sum(jnp.sin(x).sum() for x in net), None

        adam = Adam(0.1, betas=(0.5, 0.99), max_norm=max_norm, epsilon=1e-3, weight_decay=decay)
        trained, _ = trained.minimise(loss, adam)
        return trained, polyak_update(target, trained.net, 0.25)

    arrays = drawn(*[shape, shape[:1], ()] * 4)
    net, mean, square, target = (arrays[i : i + 3] for i in range(0, 12, 3))
    trained = TrainState(net, mean, [abs(x) for x in square], np.int32(shape[0] - 1))
    agree(step, (trained, target), Native(path, threads))


@FEW
@given(st.integers(1, 5), st.integers(5, 23), st.integers(5, 23), THREADS)
@example(3, 84, 84, 2)
def test_stacked_frames(path, images, height, width, threads):
    (frames,) = drawn((images, 1, 4, height, width))
    found = natively(channels_last, [frames], Native(path, threads))
    np.testing.assert_array_equal(found, np.moveaxis(frames[:, 0], 1, -1))


def test_a_reduced_product_rounds_its_operands_to_the_nearest(path):
    x, weight = drawn((19, 37), (37, 35))
    # Halfway between two values, of which the even one is first the lower and then the higher.
    x[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8
    layers, rounded = (
        [Layer(weight, np.zeros(35, np.float32))],
        lambda x: x.astype(jnp.bfloat16).astype(float),
    )
    found = natively(
        lambda x: fused.run(x, layers, [LayerSpec()]), [x], Native(path, 1), "bfloat16"
    )
    np.testing.assert_allclose(found, rounded(x) @ rounded(weight), atol=1e-5)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_what_is_not_finite_stays_in_its_row(path, bfloat16):
    (x,), layers = drawn((9, 5)), layers_of((5, 19), (19, 3), (3, 4), outputs_first=[False] * 3)
    x[1, 4], x[4, 0] = np.nan, np.inf
    x[7, 2] = np.uint32(0x7FFFFFFF).view(np.float32)
    specs = [LayerSpec("relu"), LayerSpec("tanh"), LayerSpec("swish")]
    agree(lambda x: fused.run(x, layers, specs), [x], Native(path, 2), bfloat16=bfloat16)


def test_a_gradient_that_is_not_finite_reaches_the_weights(path):
    def step(trained, x):
        def loss(layers):
            return fused.run(x, layers, [LayerSpec("tanh")]).sum(), None

        return trained.descend(loss, 0.1, max_norm=1.0)[0].net

    trained = TrainState.of(layers_of((3, 5), outputs_first=[False]))
    net = natively(step, (trained, np.float32([[0, np.nan, 1]])), Native(path, 1))
    assert all(np.isnan(x).all() for x in jax.tree.leaves(net))


@pytest.mark.parametrize("name", ["tanh", "swish"])
def test_activations_over_their_whole_range(path, name):
    x, identity = (
        np.float32(np.sinh(np.linspace(-6, 6, 4001)))[:, None],
        [Layer(jnp.ones((1, 1)), jnp.zeros(1))],
    )
    found = natively(lambda x: fused.run(x, identity, [LayerSpec(name)]), [x], Native(path, 1))
    exact = np.tanh(x.astype(float)) if name == "tanh" else x / (1 + np.exp(-x.astype(float)))
    np.testing.assert_allclose(found, exact, rtol=5e-7, atol=0 if name == "tanh" else 2e-5)


def _value(x, layers):
    return jnp.sin(fused.run(x, layers, [LayerSpec("tanh"), LayerSpec("none", True)])).sum()


def _fisher(x, layers):
    push = jax.linearize(lambda w: _value(x, w), layers)[1]
    return jax.linear_transpose(push, layers)(push(layers))


def _stacked(tree):
    return jax.tree.map(lambda x: jnp.stack([x, 0.5 * x]), tree)


TRANSFORMED = {
    "jvp": lambda *given: jax.jvp(_value, given, given),
    "linear transpose": _fisher,
    "forward over reverse": lambda *given: (
        _value(*given),
        jax.jvp(jax.grad(_value, (0, 1)), given, given),
    ),
    "reverse over reverse": lambda x, w: (
        _value(x, w),
        jax.grad(lambda w: (jax.grad(_value)(x, w) ** 2).sum())(w),
    ),
    "vmap of rows": lambda x, w: jax.vmap(jax.grad(_value, 1), (0, None))(_stacked(x), w),
    "vmap of weights": lambda x, w: jax.vmap(jax.grad(_value, 1), (None, 0))(x, _stacked(w)),
    "checkpoint": jax.grad(jax.checkpoint(lambda x, w: _value(x, w)), 1),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_transformations(name):
    arguments = (*drawn((9, 30)), layers_of((30, 40), (3, 40), outputs_first=[False, True]))
    agree(TRANSFORMED[name], arguments, Native("avx2", 2))


def test_an_accelerator_gets_plain_products():
    arguments = (*drawn((9, 30)), layers_of((30, 40), (3, 40), outputs_first=[False, True]))
    with library.using(Native("avx2", 1)):
        traced = jax.jit(jax.grad(lambda *x: _value(*x), 1)).trace(*arguments)
    assert "custom_call" in traced.lower().as_text()
    assert "custom_call" not in traced.lower(lowering_platforms=("cuda",)).as_text()
