import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.flatten_util import ravel_pytree

import fulltilt as ft
from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Task
from fulltilt.core.spaces import ObservationSpec
from fulltilt.nets.encoders.convolution import Convolutions
from fulltilt.nets.encoders.resnet import ResNet

KEY = jax.random.key(0)


def convolved(layer, x, kernel, stride, padding):
    """By XLA's own convolution. A layer's weights go tile by tile."""
    across = kernel // stride
    tiles = layer.weight.T.reshape(across, across, stride, stride, x.shape[-1], -1)
    weight = tiles.swapaxes(1, 2).reshape(kernel, kernel, x.shape[-1], -1)
    axes = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(x, weight, (stride,) * 2, padding, dimension_numbers=axes)
    return y + layer.bias[None, None, None]


@pytest.mark.parametrize("torso", ["canonical", "data-efficient"])
def test_values_and_gradients_are_those_of_convolutions(torso):
    def plain(net, x):
        for layer, step in zip(net.layers, net.steps, strict=True):
            x = jax.nn.relu(convolved(layer, x, *step, "VALID"))
        return x.reshape(2, -1)

    @jax.jit
    def both(x):
        net, found = Convolutions(*x.shape[1:], torso, KEY), []
        for way in (Convolutions.__call__, plain):
            values, pull = jax.vjp(way, net, x)
            found.append(ravel_pytree((way(net, x), values, pull(values)))[0])
        return found

    np.testing.assert_allclose(*both(np.random.default_rng(0).random((2, 52, 84, 2))), 1e-4, 1e-5)


def test_a_large_batch_in_pieces_has_the_values_and_the_gradient_of_the_whole():
    def loss(net, x, way):
        return jnp.sum(way(net, x) ** 2)

    @jax.jit
    def both(x):
        net = Convolutions(*x.shape[1:], "canonical", KEY)
        ways = (Convolutions.__call__, Convolutions._features)
        return [ravel_pytree(jax.value_and_grad(loss)(net, x, way))[0] for way in ways]

    np.testing.assert_allclose(*both(np.random.default_rng(0).random((131, 8, 8, 1))), 1e-4, 1e-4)


def test_the_resnet_is_impalas():
    @jax.jit
    def both(x):
        net = ResNet(2, KEY)
        got = net(x)
        for first, *rest in net.stages:
            x = convolved(first, x, 3, 1, "SAME")
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
            for inner, outer in (rest[:2], rest[2:]):
                y = convolved(inner, jax.nn.relu(x), 3, 1, "SAME")
                x = x + convolved(outer, jax.nn.relu(y), 3, 1, "SAME")
        return got, jax.nn.relu(x).reshape(2, -1)

    np.testing.assert_allclose(*both(np.random.default_rng(0).random((2, 10, 13, 2))), atol=1e-5)


@pytest.mark.parametrize(
    ("algo", "image", "choices", "weights"),
    [
        (ft.VTrace.preset("atari", memory="lstm"), (72, 96, 3), 9, 1_520_714),
        # SEED RL's advantages have no bias.
        (ft.R2D2.preset("atari"), (4, 84, 84), 18, 4_357_281 + 18),
    ],
    ids=["vtrace", "r2d2"],
)
def test_the_presets_have_the_sizes_of_seed_rls_networks(algo, image, choices, weights):
    seen = ObservationSpec.of(spaces.Box(0, 255, image, np.uint8))
    task = Task(seen, ActionSpec.of(spaces.Discrete(choices)), 1)
    net = jax.eval_shape(lambda: algo.init(KEY, task))[0].net
    assert sum(leaf.size for leaf in jax.tree.leaves(net)) == weights
