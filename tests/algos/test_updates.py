"""Single updates, against values worked by hand."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from single_updates import KEY, batch_of, giving, start, with_critics
from toys import box

import fulltilt as ft
from fulltilt.algos.common.deterministic import normalised_mean
from fulltilt.algos.on_policy.ppo import Samples
from fulltilt.core.experience import TimeStep


def explore(algo, state, elapsed=0):
    step = TimeStep(jnp.ones((4000, 1)), *[None] * 4, jnp.full(4000, elapsed))
    return algo.act(algo.policy(state), (), step, KEY, True)[0]


def moved(before, after):
    return not all(map(np.array_equal, jax.tree.leaves(before), jax.tree.leaves(after)))


def test_td3_takes_the_smaller_target_and_delays_the_actor():
    algo = ft.TD3(hidden=(4,))
    state = start(algo, box(1, -1, 1))
    update = jax.jit(lambda state: algo.update(state, batch_of([0.0]), KEY))
    # The target is 1 + 0.5 * 4.
    assert update(with_critics(state, (0, 1), (6, 4)))[1]["critic_loss"] == 3**2 + 2**2
    once = update(state)[0]
    twice = update(once)[0]
    for part in ("actor", "target_actor", "target_critics"):
        assert not moved(getattr(state, part), getattr(once, part))
        assert moved(getattr(once, part), getattr(twice, part))


def test_sac_subtracts_the_log_probability_in_its_target():
    algo = ft.SAC(hidden=(4,), initial_temperature=0.5)
    state = with_critics(start(algo, box(1, -1, 1)), (0, 0), (6, 4))
    state = eqx.tree_at(lambda s: s.actor.net, state, giving(state.actor.net, 0, -10))
    noise = jax.random.normal(KEY, (2, 4, 1))[1, :, 0]
    target = 1 + 0.5 * (4 - 0.5 * (10 - 0.9189385 - noise**2 / 2))
    after, metrics = jax.jit(algo.update)(state, batch_of([0.0]), KEY)
    assert metrics["critic_loss"] == pytest.approx(2 * float(np.mean(target**2)), rel=1e-4)
    # So narrow a policy has too little entropy.
    assert after.log_temperature.net > state.log_temperature.net


@pytest.mark.parametrize(("double", "huber", "loss"), [(False, 0, 6**2 / 2), (True, 1, 2 - 0.5)])
def test_double_dqn_values_the_online_choice(double, huber, loss):
    algo = ft.DQN(
        hidden=(4,), double=double, duelling=False, target_period=2, huber_threshold=huber
    )
    state = start(algo, spaces.Discrete(2))
    nets = (giving(state.target.mlp, 0, 1), giving(state.target.mlp, 10, 2))
    state = eqx.tree_at(lambda s: (s.online.net.mlp, s.target.mlp), state, nets)
    update = jax.jit(lambda state: algo.update(state, batch_of(0), KEY))
    once, metrics = update(state)
    assert metrics["critic_loss"] == loss
    assert not moved(state.target, once.target)
    twice = update(once)[0]
    assert not moved(twice.online.net, twice.target)


def test_duelling_centres_the_advantages():
    q = start(ft.DQN(hidden=(4,)), spaces.Discrete(2)).target
    q = eqx.tree_at(lambda net: net.mlp, q, giving(q.mlp, 10, 1, 5))
    assert q(jnp.ones((1, 1))).tolist() == [[8, 12]]


@pytest.mark.parametrize(("elapsed", "epsilon"), [(0, 1), (250, 0.6), (5000, 0.2)])
def test_epsilon_falls_over_its_share_of_the_planned_steps(elapsed, epsilon):
    algo = ft.DQN(hidden=(4,), final_epsilon=0.2, exploration_share=0.5)
    shares = np.bincount(explore(algo, start(algo, spaces.Discrete(4)), elapsed)) / 4000
    assert np.sort(shares)[:3] == pytest.approx([epsilon / 4] * 3, abs=0.025)


@pytest.mark.fault("exploration noise")
def test_exploration_noise_is_drawn_and_clipped_for_each_dimension():
    algo = ft.TD3(hidden=(4,), exploration_noise=2.0)
    actions = explore(algo, start(algo, box(2, -1, 1)))
    assert (actions.min(0).tolist(), actions.max(0).tolist()) == ([-1, -1], [1, 1])
    assert abs(np.corrcoef(actions.T)[0, 1]) < 0.06


@pytest.mark.parametrize("scale", [1, 1000])
def test_td3bc_weighs_q_by_its_own_size(scale):
    value, gradient = jax.value_and_grad(normalised_mean)(scale * jnp.array([1.0, 1, -3, 3]))
    assert value == pytest.approx(0.5 / 2)
    assert gradient * scale == pytest.approx([1 / 2 / 4] * 4)

    algo = ft.TD3BC(hidden=(4,), policy_delay=1)
    state = with_critics(start(algo, box(2, -1, 1)), (-scale, 7), (0, 0))
    actor = giving(state.actor.net, *np.arctanh([0.5, 0.5]))
    state = state._replace(actor=state.actor.replace(net=actor))
    metrics = jax.jit(algo.update)(state, batch_of([0.0, 1.5]), KEY)[1]
    assert metrics["actor_loss"] == pytest.approx(2.5 + (0.25 + 1) / 2)


def test_ppo_clips_only_where_that_lowers_the_objective():
    algo = ft.PPO(hidden=(4,), entropy_weight=0.1)
    nets = jax.tree.map(jnp.zeros_like, start(algo, spaces.Discrete(2)).nets.net)
    # The advantages standardise to -1, 0 and 1, and each ratio is 0.5 / 0.25.
    old, advantage = jnp.log(jnp.full(3, 0.25)), jnp.array([1.0, 3, 5])
    samples = Samples(jnp.ones((3, 1)), jnp.zeros(3, int), old, advantage, jnp.full(3, 2.0))
    total, metrics = algo.loss(nets, samples)
    assert metrics["actor_loss"] == pytest.approx(-(-2 + 1.2) / 3)
    assert total == pytest.approx(0.8 / 3 + 0.5 * 4 - 0.1 * np.log(2))
