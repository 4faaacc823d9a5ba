"""TQC, CrossQ, PQN and the delayed actor, against values worked by hand."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from single_updates import KEY, batch_of, giving, start
from toys import box, small, train

import fulltilt as ft
from fulltilt.algos.actor_critic.batch_renorm import Moments, renormalised
from fulltilt.algos.actor_critic.tqc import is_kept, quantile_huber_loss
from fulltilt.algos.value.pqn import lambda_returns
from fulltilt.core.experience import Rollout


def test_the_lowest_quantiles_are_kept_and_a_tie_keeps_no_more():
    pooled = jnp.array([[1.0, 3, 2, 9, 0, 8], [5, 5, 5, 5, 5, 1]]).T
    assert is_kept(pooled, 4).T.tolist() == [[1, 1, 1, 0, 1, 0], [1, 1, 1, 0, 0, 1]]


def test_the_quantile_loss_weighs_an_error_by_its_side():
    quantiles, targets = jnp.array([[[0.5], [4]]]), jnp.array([[1.0], [99]])
    kept = jnp.array([[True], [False]])
    loss, gradient = jax.value_and_grad(quantile_huber_loss)(quantiles, targets, kept)
    # The levels are 1/4 and 3/4. The errors are 0.5 and -3, whose Huber losses are 0.125 and 2.5.
    assert loss == pytest.approx((0.25 * 0.125 + 0.25 * 2.5) / 2)
    assert gradient.ravel().tolist() == [-0.25 * 0.5 / 2, 0.25 / 2]


def test_tqc_regresses_on_the_quantiles_that_it_keeps():
    algo = ft.TQC(hidden=(4,), quantiles=2, dropped_quantiles=1, initial_temperature=1e-12)
    state = start(algo, box(1, -1, 1))
    net = state.target_critics.members[0]
    members = ((giving(net, 0, 0),) * 2, (giving(net, 2, 50), giving(net, 6, 70)))
    state = eqx.tree_at(lambda s: (s.critics.net.members, s.target_critics.members), state, members)
    # The targets are 1 + 0.5 * 2 and 1 + 0.5 * 6, and the mean level is a half.
    metrics = jax.jit(algo.update)(state, batch_of([0.0]), KEY)[1]
    assert metrics["critic_loss"] == pytest.approx(0.5 * (1.5 + 3.5) / 2)


def test_tqc_must_keep_a_quantile():
    with pytest.raises(ft.InputError, match="leaves none of the 2 quantiles"):
        ft.TQC(quantiles=2).plan()


@pytest.mark.parametrize(
    ("corrected", "running", "expected"),
    [
        (False, (0, 400), [-1, 1]),
        # Within the limits on r and d, the result is that of the running moments.
        (True, (10, 400), [0, 1]),
        # Here r is 10 and d is 20, which are clipped to 3 and 5.
        (True, (0, 1), [2, 8]),
    ],
)
def test_batch_renormalisation(corrected, running, expected):
    moments = Moments(*jnp.array(running, float)[:, None])
    result, of_batch = renormalised(jnp.array([[10.0], [30]]), moments, corrected)
    assert result[:, 0] == pytest.approx(np.array(expected), abs=1e-3)
    assert (of_batch.mean[0], of_batch.variance[0]) == (20, 100)


def test_crossq_normalises_both_steps_as_one_batch():
    algo = ft.CrossQ(hidden=(4,), critic_hidden=(4,), policy_delay=1, momentum=0.5)
    batch = batch_of([0.0])._replace(next_observation=jnp.full((4, 1), 5.0))
    after = jax.jit(algo.update)(start(algo, box(1, -1, 1)), batch, KEY)[0]
    of_inputs = after.critics.statistics[0][0]
    # Observations of 1 and 5 have mean 3 and variance 4. The running values began at 0 and 1.
    assert (of_inputs.mean[0], of_inputs.variance[0]) == (1.5, 2.5)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"),
    [
        ([0, 0, 0], [0, 0, 0], [1 + 0.25 * (11.5 + 10), 2 + 0.25 * (18 + 20), 3 + 15]),
        ([0, 1, 0], [0, 0, 0], [1 + 0.25 * (2 + 10), 2, 18]),
        ([0, 0, 0], [0, 1, 0], [1 + 0.25 * (12 + 10), 2 + 10, 18]),
    ],
)
def test_lambda_returns(terminated, truncated, expected):
    rollout = Rollout(*[None] * len(Rollout._fields))._replace(
        reward=jnp.array([[1.0], [2], [3]]),
        terminated=jnp.array(terminated, bool)[:, None],
        truncated=jnp.array(truncated, bool)[:, None],
    )
    returns = lambda_returns(rollout, jnp.array([[10.0], [20], [30]]), gamma=0.5, lam=0.5)
    assert returns[:, 0].tolist() == expected


@pytest.mark.parametrize("name", ["sac", "tqc", "crossq"])
@pytest.mark.every(3)
def test_a_delayed_actor_steps_once_for_several_steps_of_the_critics(name):
    algo = small(name, policy_delay=2)
    after = jax.jit(algo.update)(start(algo, box(1, -1, 1)), batch_of([0.0]), KEY)[0]
    assert (after.critics.steps, after.actor.steps) == (2, 1)


def test_a_delayed_actor_leaves_the_count_of_updates_alone():
    assert train(small("sac", policy_delay=4), "Pendulum-v1", 60).summary["updates"] == 40


def test_running_statistics_follow_the_batches():
    algo = ft.SAC(hidden=(4,), normalise_observations=True, normalise_rewards=True)
    seen, reward = jnp.array([[1.0], [1], [5], [5]]), jnp.array([3.0, -3, 3, 3])
    batch = batch_of([0.0])._replace(observation=seen, reward=reward)
    update = jax.jit(algo.plan().stages[0].update)
    scaler = update(start(algo, box(1, -1, 1)), batch, KEY)[0].scaler
    assert scaler(jnp.array([[7.0], [1e6]]))[:, 0].tolist() == pytest.approx([2, 10])
    assert scaler.reward_scale == pytest.approx(1 / 3)
