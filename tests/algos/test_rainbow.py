import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from single_updates import KEY, batch_of, start
from toys import Bandit, Constant, train

import fulltilt as ft
from fulltilt.algos.value.rainbow import categorical_projection
from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Task
from fulltilt.core.plan import PRIORITY
from fulltilt.core.spaces import ObservationSpec
from fulltilt.nets import noisy
from fulltilt.nets.encoders.convolution import Convolutions
from fulltilt.nets.mlp import Layer

ATARI = Task(
    ObservationSpec.of(spaces.Box(0, 255, (4, 84, 84), np.uint8)),
    ActionSpec.of(spaces.Discrete(6)),
    1000,
)
TINY = {"hidden": (4,), "value_range": (-10, 10)}
QUICK = {"hidden": (16,), "batch_size": 32, "learning_starts": 100, "updates_per_step": 1}


@pytest.mark.parametrize(
    ("preset", "count"), [("canonical", 6_868_842), ("data-efficient", 828_842)]
)
def test_the_presets_have_the_published_number_of_weights(preset, count):
    state = jax.eval_shape(lambda: ft.Rainbow.preset(preset).init(KEY, ATARI))
    assert sum(leaf.size for leaf in jax.tree.leaves(state.target)) == count


@pytest.mark.parametrize("torso", ["canonical", "data-efficient"])
def test_the_products_are_convolutions(torso):
    net, images = Convolutions(84, 90, 3, torso, KEY), jax.random.normal(KEY, (2, 84, 90, 3))
    x = images
    for layer, (kernel, stride) in zip(net.layers, net.steps, strict=True):
        tiles = layer.weight.T.reshape(*[kernel // stride] * 2, stride, stride, x.shape[-1], -1)
        weight = tiles.swapaxes(1, 2).reshape(kernel, kernel, x.shape[-1], -1)
        axes = ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, weight, [stride] * 2, "VALID", dimension_numbers=axes)
        x = jax.nn.relu(x + layer.bias[None, None, None])
    np.testing.assert_allclose(
        jax.jit(type(net).__call__)(net, images), x.reshape(2, -1), atol=1e-5
    )


def test_the_data_efficient_network_sees_only_75_rows_and_columns():
    net = Convolutions(84, 84, 4, "data-efficient", KEY)
    slopes = jax.jit(jax.grad(lambda x: net(x).sum()))(jax.random.normal(KEY, (1, 84, 84, 4)))
    assert np.argwhere(np.any(slopes[0] != 0, axis=-1)).max(0).tolist() == [74, 74]


def test_the_projection_keeps_the_mass_and_the_mean():
    probabilities = np.zeros((4, 51), np.float32)
    probabilities[:, [20, 35]] = 0.25, 0.75
    moved = categorical_projection(
        probabilities, jnp.array([0, 1, 0.3, 50]), jnp.array([0, 0, 0.9, 1]), -10, 10
    )
    assert moved.sum(1) == pytest.approx([1] * 4)
    assert [moved[0, 25], moved[1, 27], moved[1, 28], moved[3, 50]] == pytest.approx(
        [1, 0.5, 0.5, 1], abs=1e-5
    )
    assert moved[2] @ np.linspace(-10, 10, 51) == pytest.approx(0.3 + 0.9 * (0.25 * -2 + 0.75 * 4))


def test_the_two_forms_of_a_noisy_layer_by_hand():
    layer = noisy.NoisyLayer(
        Layer(jnp.array([[1.0, 2]]), jnp.ones(1)), Layer(jnp.array([[3.0, 4]]), jnp.full(1, 5.0))
    )
    x, noise = jnp.array([[1.0, 10]]), (jnp.array([[1, -0.5]]), jnp.array([[2.0]]))
    assert layer(x) == 22
    assert layer(x, noise) == layer.with_noise(noise)(x) == 22 + 2 * (3 - 20 + 5)
    slopes = jax.grad(lambda layer: layer.with_noise(noise)(x).sum())(layer)
    assert slopes.spread.weight.tolist() == [[2, -10]]


def test_noise_is_the_signed_root_of_a_normal_and_only_for_exploring():
    net = start(ft.Rainbow(**TINY), spaces.Discrete(2)).target
    _, after = noisy.NoisyLayer.draw_noise(net.streams[0], 5000, KEY)[0]
    assert (after.mean(), jnp.mean(after**4)) == pytest.approx((0, 1), abs=0.04)
    seen = jnp.ones((3, 1))
    assert [len(np.unique(net(seen, key).round(4), axis=0)) for key in (None, KEY)] == [1, 3]


def giving(net, advantage):
    """The network, changed so that these are its advantages' outputs and all else is 0."""
    zeroed = jax.tree.map(jnp.zeros_like, net)
    return eqx.tree_at(
        lambda n: n.streams[0][-1].mean.bias, zeroed, jnp.ravel(jnp.array(advantage, float))
    )


def update(algo, online, target, batch):
    state = start(algo, spaces.Discrete(2))
    nets = (giving(state.target, online), giving(state.target, target))
    return jax.jit(algo.update)(
        eqx.tree_at(lambda s: (s.online.net, s.target), state, nets), batch, KEY
    )


def test_advantages_that_all_actions_share_leave_the_prediction_uniform():
    shared = [np.arange(51)] * 2
    metrics = update(ft.Rainbow(**TINY), shared, shared, batch_of(0))[1]
    assert metrics["critic_loss"] == pytest.approx(math.log(51))
    assert metrics[PRIORITY] == pytest.approx([math.log(51) ** 0.5] * 4)


@pytest.mark.parametrize(("double", "error"), [(True, 2), (False, 6)])
def test_the_online_network_chooses_and_the_target_values(double, error):
    algo = ft.Rainbow(**TINY, double=double, duelling=False, distributional=False)
    state, metrics = update(algo, [0, 1], [10, 2], batch_of(0))
    assert metrics["critic_loss"] == error**2 / 2
    assert state.target(jnp.ones((1, 1))).tolist() == [[10, 2]]


@pytest.mark.parametrize(("steps", "weight"), [(-1, 16**-0.5), (449, 16**-0.75), (899, 1 / 16)])
def test_the_weights_exponent_reaches_one_at_the_last_update(steps, weight):
    algo = ft.Rainbow(**QUICK, weight_exponent=0.5)
    state = eqx.tree_at(lambda s: s.online.steps, start(algo, spaces.Discrete(2)), steps)
    batch = batch_of(0)._replace(priority=jnp.array([2.0, 32, 2, 2]))
    assert algo.importance_weights(state, batch) == pytest.approx([1, weight, 1, 1])


@pytest.mark.parametrize(
    "off",
    [
        {},
        dict.fromkeys(["double", "duelling", "noisy", "distributional", "prioritised"], False)
        | {"n_step": 1},
    ],
    ids=["all", "none"],
)
@pytest.mark.every(4)
def test_it_learns_with_all_of_its_parts_and_with_none(off):
    three = spaces.Discrete(3, start=-1)
    env = Bandit(three, lambda seen, action: float(action == -seen), three)
    run = train(ft.Rainbow(**QUICK, value_range=(-2, 2), **off), env, 1500)
    assert run.policy([-1, 0, 1]).tolist() == [1, 0, -1]
    assert run.q_values([-1, 0, 1]).max(1) == pytest.approx([1] * 3, abs=0.1)


@pytest.mark.every(4)
def test_a_time_limit_is_not_an_ending_and_mean_q_is_reported():
    algo = ft.Rainbow(**QUICK, gamma=0.9, target_period=10, value_range=(0, 20), buffer_size=500)
    env = Constant(spaces.Discrete(2))
    assert ft.evaluate(train(algo, env, 2000), env, episodes=1).mean_q == pytest.approx(10, abs=0.3)


def test_on_a_dataset_the_learning_rate_falls_over_the_whole_run():
    rows = np.ones((50, 1), np.float32)
    log = ft.Dataset.from_arrays(
        observations=rows, actions=np.arange(50) % 2, rewards=rows[:, 0], terminations=rows[:, 0]
    )
    algo, options = ft.DQN(hidden=(4,), updates_per_step=0.25), {"log_every": 5, "out": "run"}
    halfway = train(algo, log, 40, callback=lambda row: row["steps"] == 20, **options)
    whole = ft.resume("run", source=log, quiet=True)
    assert (halfway.summary["steps"], whole.summary["steps"]) == (20, 40)
    assert np.abs(whole.q_values([1.0]) - halfway.q_values([1.0])).max() > 1e-3
