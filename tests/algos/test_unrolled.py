"""The pieces of V-trace, V-MPO and R2D2."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from scipy import optimize, stats
from single_updates import KEY, giving, start

import fulltilt as ft
from fulltilt.algos.on_policy.actor_learner import PopArt
from fulltilt.algos.on_policy.vmpo import e_step, kl_constraint_loss
from fulltilt.algos.value.r2d2 import burn_in
from fulltilt.core.experience import Rollout, Sequences, TimeStep
from fulltilt.engine.schedule import UpdateSchedule
from fulltilt.maths.distributions import Categorical, Gaussian, MultiCategorical
from fulltilt.nets.mlp import MLP, Layer
from fulltilt.nets.recurrent import LSTM, LSTMState

TWO = spaces.Discrete(2)


def steps_of(observation, first):
    zeros = jnp.zeros(first.shape)
    return TimeStep(
        observation[..., None], zeros.astype(int), zeros, first, zeros.astype(int), zeros
    )


def test_an_lstm_step_by_hand():
    core = LSTM(Layer(jnp.array([[0.0, 1, 2, 3]]), jnp.zeros(4)), jnp.array([[2.0, 0, 0, 0]]))
    output, memory = core(
        LSTMState(jnp.full((1, 1), 0.5), jnp.full((1, 1), 2)), core.project(jnp.ones((1, 1)))
    )
    # sigmoid(1) * (2 + tanh(2)), and sigmoid(3) times the tanh of that.
    assert (memory.cell.item(), output.item()) == pytest.approx((2.166878, 0.927910), abs=1e-5)


def test_an_unroll_from_its_stored_memory_gives_what_acting_did_across_episodes():
    algo, rng = ft.VTrace(hidden=(4,), memory="lstm", memory_size=3), np.random.default_rng(0)
    first = jnp.array([[0, 1], [0, 0], [1, 0], [0, 0]], bool)
    seen, finals = rng.normal(size=(2, 4, 2)).astype("float32")
    steps, cut = steps_of(seen, first), jnp.roll(first, -1, 0).at[-1].set(False)
    led_to = np.where(cut, finals, np.roll(seen, -1, 0))[..., None]
    rollout = Rollout(
        steps, None, None, steps.last_action, steps.last_reward, cut & False, cut, led_to
    )

    @jax.jit
    def both(memory):
        trunk = start(algo, TWO).nets.net.policy.trunk

        def act(memory, row):
            features, memory = trunk(memory, row[0])
            return memory, (features, trunk(memory, row[1])[0])

        features, memories = trunk.unroll(memory, steps)
        acted = jax.lax.scan(act, memory, (steps, rollout.next_step()))[1]
        return (features, trunk.next_features(rollout, features, memories)), acted

    replayed, acted = both(LSTMState(jnp.ones((2, 3)), jnp.ones((2, 3))))
    np.testing.assert_allclose(replayed, acted, atol=1e-6)
    forgetful = both(LSTMState.empty(2, 3))[0][0]
    assert np.isclose(forgetful, replayed[0]).all(-1).T.tolist() == [[0, 0, 1, 1], [1, 1, 1, 1]]


class Leaky(eqx.Module):
    def project(self, x):
        return x[:, :1]

    def __call__(self, memory, drive):
        return 0.5 * memory + drive, 0.5 * memory + drive


def test_burn_in_shrinks_the_error_of_a_stored_memory_and_takes_no_gradient():
    trunk = eqx.tree_at(
        lambda x: x.core,
        start(ft.R2D2(hidden=(), memory="none"), TWO).target.trunk,
        Leaky(),
        is_leaf=lambda x: x is None,
    )

    def after(error, seen):
        steps = steps_of(seen, jnp.zeros((3, 1), bool))
        return burn_in(trunk, Sequences(jnp.full((1, 1), 2.0 + error), steps, None, None))[0, 0]

    assert (after(0, jnp.ones((3, 1))), after(8, jnp.ones((3, 1)))) == (2, 3)
    assert not jax.grad(after, 1)(0.0, jnp.ones((3, 1))).any()


@pytest.mark.parametrize(
    ("limit", "corrected", "value"), [(1, True, 0.5), (9, True, 0.9), (1, False, 0.1)]
)
def test_vtrace_finds_the_value_of_a_policy_between_the_two(limit, corrected, value):
    algo = ft.VTrace(hidden=(), ratio_limit=limit)
    state, new = start(algo, TWO), np.log([0.1, 0.9])
    head = giving(state.nets.net.policy.actor.mlp, *new)
    nets = eqx.tree_at(lambda x: x.policy.actor.mlp, state.nets.net, head)
    action, ended = jnp.array([[0] * 9 + [1]]), jnp.ones((1, 10), bool)
    old = Categorical(jnp.broadcast_to(new[::-1] if corrected else new, (1, 10, 2)))
    steps = steps_of(jnp.ones((1, 10)), ended)
    rollout = Rollout(steps, (), old, action, 1.0 * action, ended, ~ended, steps.observation)

    @jax.jit
    def mean_target(estimate):
        critic = giving(nets.critic, estimate)
        return algo.loss(nets._replace(critic=critic), state.scale, rollout)[1][1].mean()

    assert mean_target(value) == pytest.approx(value, abs=1e-6)
    assert mean_target(value - 0.3) > value - 0.29


def test_vmpo_weighs_the_better_half_as_far_from_uniform_as_its_bound():
    advantage = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")
    weigh = jax.jit(lambda shift, temperature: e_step(advantage + shift, temperature, 0.1))
    best = optimize.brentq(jax.jit(jax.grad(lambda x: weigh(0.0, x)[1])), 0.1, 10)
    weights = np.asarray(weigh(0.0, best)[0])
    assert weights.sum() == pytest.approx(1)
    assert ((weights > 0) == (advantage > np.median(advantage))).all()
    np.testing.assert_allclose(weigh(7.0, best)[0], weights, atol=1e-5)
    assert stats.entropy(weights[weights > 0], np.ones(10)) == pytest.approx(0.1, abs=1e-4)


@pytest.mark.parametrize(("kl", "slope"), [(0.3, -0.2), (0.05, 0.05)])
def test_the_price_of_kl_rises_exactly_when_it_is_over_the_bound(kl, slope):
    assert jax.grad(kl_constraint_loss, (0, 1))(kl, 2.0, 0.1) == pytest.approx((2, slope))


def test_kl_by_hand():
    narrow, wide = (
        Gaussian(jnp.zeros(1), jnp.zeros(1)),
        Gaussian(jnp.ones(1), jnp.log(jnp.full(1, 2))),
    )
    assert narrow.kl(wide) == pytest.approx(np.log(2) + 2 / 8 - 0.5)
    even, uneven = Categorical(jnp.zeros(2)), Categorical(jnp.log(jnp.array([1.0, 3])))
    assert MultiCategorical((even, even)).kl(MultiCategorical((uneven, uneven))) == pytest.approx(
        np.log(4 / 3)
    )


def test_a_new_scale_leaves_the_values_as_they_were():
    critic, x, scale = MLP(2, (), 1, key=KEY), jnp.eye(2), PopArt(jnp.float32(1), jnp.float32(2))
    new, changed = scale.update(jnp.array([1.0, 9]), 0.5, critic)
    assert (new.mean, new.spread**2) == pytest.approx((3, 14))
    np.testing.assert_allclose(new.unnormalise(changed(x)), scale.unnormalise(critic(x)), atol=1e-6)


def test_r2d2s_exploration_priority_and_replay_ratio():
    algo = ft.R2D2.preset("atari")
    assert algo.epsilons(jnp.array([0, 63])).tolist() == pytest.approx([0.4, 0.4**8], rel=1e-5)
    assert ft.R2D2(num_envs=1).epsilons(jnp.array([0])) == pytest.approx(0.4)
    assert algo.priority(jnp.array([[1.0], [-3]])) == pytest.approx(2.9**0.9)
    schedule = UpdateSchedule(algo.plan(), False, actors=True)
    updates = schedule.updates_after(schedule.first_replay_iteration + 1000)
    assert updates * algo.batch_size / (1000 * schedule.width) == pytest.approx(0.75, abs=0.002)
