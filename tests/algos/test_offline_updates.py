"""Single updates of the offline algorithms, against values worked by hand."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from single_updates import KEY, batch_of, giving, start, with_critics
from toys import box

import fulltilt as ft
from fulltilt.algos.offline.advantage_weighting import advantage_weighted_loss
from fulltilt.algos.offline.iql import expectile_loss
from fulltilt.core.experience import EpisodeWindows


def metrics_of(algo, state, batch):
    return jax.jit(algo.update)(state, batch, KEY)[1]


@pytest.mark.parametrize(("how", "value"), [("min", 2), ("mix", 4), ("mean", 6), ("max", 10)])
@pytest.mark.every(2)
def test_the_number_of_critics_and_their_reduction(how, value):
    algo = ft.TD3BC(hidden=(4,), num_critics=3, critic_reduction=how)
    state = with_critics(start(algo, box(1, -1, 1)), (0, 0, 0), (6, 2, 10))
    assert metrics_of(algo, state, batch_of([0.0]))["critic_loss"] == 3 * (1 + 0.5 * value) ** 2


def test_iql():
    algo = ft.IQL(hidden=(4,), beta=0.5)
    state = with_critics(start(algo, box(1, -1, 1)), (0, 0), (6, 4))
    state = eqx.tree_at(lambda s: s.value.net, state, giving(state.value.net, 2))
    metrics = metrics_of(algo, state, batch_of([0.0]))
    # The advantage is 4 - 2, and the critics' target is 1 + 0.5 * 2.
    found = [metrics[name] for name in ("value_loss", "weight", "critic_loss")]
    assert found == pytest.approx([0.7 * 2**2, np.e, 2 * 2**2])


def test_the_expectile_of_zero_and_one_is_itself():
    slope = jax.grad(lambda v: expectile_loss(jnp.array([0.0, 1]) - v, 0.7).sum())
    assert slope(0.7) == pytest.approx(0, abs=1e-6)


def test_a_huge_advantage_gets_the_largest_weight():
    assert advantage_weighted_loss(jnp.ones(1), jnp.full(1, 1e30), 1, 100)[1][
        "weight"
    ] == pytest.approx(100)


def test_awac_has_no_entropy_in_its_target():
    algo = ft.AWAC(hidden=(4,))
    state = with_critics(start(algo, box(1, -1, 1)), (0, 0), (6, 4))
    assert metrics_of(algo, state, batch_of([0.0]))["critic_loss"] == 2 * 3**2


@pytest.mark.parametrize(("known", "penalty"), [(True, 2 * (0.25 + 1)), (False, 0)])
def test_rebrac_penalises_the_target_by_the_next_logged_action(known, penalty):
    algo = ft.ReBRAC(hidden=(4,), critic_penalty=2, target_noise=0)
    state = with_critics(start(algo, box(2, -1, 1)), (0, 0), (6, 4))
    state = state._replace(target_actor=giving(state.target_actor, 0, 0))
    batch = batch_of([0.0, 0])._replace(
        next_action=jnp.array([[0.5, 1]] * 4), has_next_action=jnp.full(4, known)
    )
    assert metrics_of(algo, state, batch)["critic_loss"] == 2 * (1 + 0.5 * (4 - penalty)) ** 2


def conservative(algo, return_to_go=-np.inf):
    """Flat values, and a policy so narrow that only the uniform proposals count."""
    state = with_critics(start(algo, box(1, -1, 1)), (0, 0), (0, 0))
    state = eqx.tree_at(lambda s: s.actor.net, state, giving(state.actor.net, 0, -20))
    batch = batch_of([0.0])._replace(return_to_go=jnp.full(4, return_to_go))
    return jax.jit(algo.update)(state, batch, KEY)


@pytest.mark.parametrize(("target_gap", "direction"), [(2.9, 1), (3.1, -1)])
@pytest.mark.every(2)
def test_cql_raises_its_weight_when_the_gap_is_above_the_target(target_gap, direction):
    state, metrics = conservative(ft.CQL(hidden=(4,), action_samples=10, target_gap=target_gap))
    assert metrics["gap"] == pytest.approx(np.log(10) + np.log(2), abs=1e-4)
    assert np.sign(state.log_multiplier.net) == direction


def test_calql_lifts_the_policys_proposals_to_the_logged_return():
    algo = ft.CalQL(hidden=(4,), action_samples=10)
    assert conservative(algo)[1]["gap"] == pytest.approx(np.log(20), abs=1e-4)
    # Each of 20 proposals has a log density of about 19.
    assert conservative(algo, 100.0)[1]["gap"] == pytest.approx(100 - 19 + np.log(20), abs=2.5)


# The target is 1 + 0.5 * 2, less `action_gap` times the 8 by which choice 1 falls short.
@pytest.mark.parametrize(
    ("choice", "huber", "gap", "loss"),
    [(0, True, np.log(4), 2 - 0.5), (1, False, np.log(4 / 3), (np.log(3) + 2) ** 2 / 2)],
)
def test_discrete_cql(choice, huber, gap, loss):
    algo = ft.CQL(hidden=(4,), num_critics=1, huber=huber, action_gap=0.5)
    state = start(algo, spaces.Discrete(2))
    nets = [giving(state.target_critics.members[0], *q) for q in ((0, np.log(3)), (10, 2))]
    state = eqx.tree_at(
        lambda s: [s.critics.net.members[0], s.target_critics.members[0]], state, nets
    )
    metrics = metrics_of(algo, state, batch_of(choice))
    assert (metrics["gap"], metrics["critic_loss"]) == pytest.approx((gap, loss), rel=1e-5)


def test_the_decision_transformer_sees_nothing_from_its_own_action_on():
    model = start(ft.DT(context=4, width=8, layers=2, heads=2), box(1, -1, 1)).model.net

    def third_output(seen, action, wanted):
        steps = EpisodeWindows(
            seen[None, :, None], action[None, :, None], wanted[None], jnp.arange(4)[None], None
        )
        return model(steps, 0, KEY)[0, 2, 0]

    slopes = jax.jit(jax.grad(third_output, (0, 1, 2)))(*jax.random.normal(KEY, (3, 4)))
    assert (np.array(slopes) != 0).tolist() == [[1, 1, 1, 0], [1, 1, 0, 0], [1, 1, 1, 0]]
