"""The offline algorithms that model the log's actions or dynamics, and quantile critics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from single_updates import KEY, batch_of, giving, start
from toys import assert_same_arrays, box, small, train

import fulltilt as ft
from fulltilt.algos.common.critics import with_spread
from fulltilt.algos.common.quantiles import quantile_bellman_loss
from fulltilt.algos.offline.bear import maximum_mean_discrepancy
from fulltilt.core.step_spec import Steps
from fulltilt.extend import Critics, NeighbourSampler


@pytest.mark.parametrize(("kernel", "distance"), [("laplacian", 3), ("gaussian", 5)])
def test_the_mmd_of_two_points(kernel, distance):
    found = maximum_mean_discrepancy(jnp.zeros((1, 1, 2)), jnp.array([[[1.0, 2]]]), kernel, 2.0)
    assert found == pytest.approx(np.sqrt(2 - 2 * np.exp(-distance / 4)), rel=1e-4)


def test_quantile_targets_spread_as_those_of_the_critic_with_the_lower_mean():
    state = start(ft.TD3(hidden=(4,), quantiles=2), box(1, -1, 1))
    first, second = state.target_critics.members
    critics, batch = Critics((giving(first, 0, 10), giving(second, 2, 4)), 2), batch_of([0.0])
    assert critics(batch.observation, batch.action)[:, 0].tolist() == [5, 3]
    # The discount is 0.5.
    assert with_spread(jnp.full(4, 7.0), critics, batch, batch.action)[:, 0].tolist() == [6.5, 7.5]


def test_the_quantile_loss_is_summed_over_quantiles_and_averaged_over_targets():
    # At 1/4 the errors are 0 and 2, and at 3/4 they are -2 and 0. Huber's loss of 2 is 1.5.
    loss, _ = quantile_bellman_loss(jnp.array([[[0.0], [2]]]), jnp.array([[0.0], [2]]))
    assert loss == pytest.approx(0.25 * 1.5 / 2 + 0.25 * 1.5 / 2)


def test_neighbours_are_those_of_a_plain_search():
    states = np.random.default_rng(0).normal(size=(50, 3)) * [1, 10, 100]
    steps = Steps((states,), None, np.zeros(50), None, None, ())
    rows, distances = NeighbourSampler(4, 0.9, neighbours=5).with_dataset_columns(steps).neighbours
    every = np.square((states[:, None] - states[None]) / states.std(0)).sum(-1)
    assert rows.tolist() == every.argsort(1)[:, :5].tolist()
    np.testing.assert_allclose(distances, np.sort(every)[:, :5], atol=1e-5)


@pytest.mark.parametrize(("beta", "cloned"), [(1.0, 0.9), (2.0, 0.0)])
def test_prdc_clones_the_nearest_pair(beta, cloned):
    # From an action of 1, its own row is 1 away, and the other 0.5 * beta ** 2 + 0.01.
    batch = batch_of([0.0])._replace(extras=(jnp.array([[0, 0.5]]), jnp.array([[[0.0], [0.9]]])))
    assert ft.PRDC(beta=beta).action_to_clone(batch, jnp.ones((1, 1))) == pytest.approx(cloned)


@pytest.mark.every(4)
def test_combo_on_real_rows_alone_is_cql():
    combo, cql = small("combo", real_percent=100, batch_size=4), small("cql", batch_size=4)
    state, batch = start(combo, spaces.Discrete(3)), batch_of(1)
    expected = jax.jit(cql.update)(state.learner, batch, KEY)[0]
    found = jax.jit(combo.update)(state, batch, KEY)[0].learner
    assert_same_arrays(*(dict(enumerate(jax.tree.leaves(x))) for x in (found, expected)))


@pytest.mark.parametrize("name", ["MOPO", "COMBO"])
@pytest.mark.learns
@pytest.mark.every(6)
def test_a_model_learns_that_the_larger_reward_ends_the_episode(name):
    actions = np.random.default_rng(0).integers(2, size=1000)
    data = ft.Dataset.from_arrays(
        observations=np.zeros((1000, 1)),
        next_observations=np.zeros((1000, 1)),
        actions=actions,
        rewards=1.0 + actions,
        terminations=actions,
    )
    sizes = {"hidden": (16,), "model_hidden": (16,), "batch_size": 64, "real_percent": 1}
    algo = getattr(ft, name)(**sizes, members=2, gamma=0.9, tau=0.1, learning_rate=1e-2)
    assert train(algo, data, 2000).policy([0.0]) == 0


def test_a_run_that_would_only_fit_its_model_is_refused():
    data = ft.Dataset.from_arrays(
        observations=[[0.0], [1]], actions=[[0.0], [1]], rewards=[0, 1], terminations=[0, 1]
    )
    with pytest.raises(ft.InputError, match="would never learn"):
        train(small("plas", model_steps=10), data, 10)


@pytest.mark.every(3)
def test_an_algorithm_that_is_given_again_keeps_what_its_task_filled_in():
    data = ft.collect("random", "CartPole-v1", steps=30, out="log")
    train(small("cql", n_step=2), data, 1, out="run")
    assert small("cql").for_task(ft.load("run").policy.task).n_step == 3
    assert ft.load("run", algo=small("cql")).algo.n_step == 2
