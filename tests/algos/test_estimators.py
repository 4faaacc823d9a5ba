"""The gradient that each policy-gradient method estimates, on tasks where it is known."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.flatten_util import ravel_pytree
from single_updates import KEY, start
from toys import box

import fulltilt as ft
from fulltilt.algos.on_policy import policy_gradient, policy_steps, qprop, stein
from fulltilt.algos.on_policy.control_variates import gradient_variance
from fulltilt.algos.on_policy.policy_gradient import Samples
from fulltilt.algos.on_policy.stein import stein_gradients
from fulltilt.core.experience import Rollout, TimeStep
from fulltilt.maths.distributions import Categorical, Gaussian
from fulltilt.optim.train_state import TrainState

LINEAR = {"hidden": (), "critic_hidden": ()}
CURVED = {"hidden": (), "critic_hidden": (8, 8)}


def improved(algo, state, samples):
    """The metrics of a step, with its gradient in the policy's (weight, bias, log std)."""

    def show_gradient(_, actor, objective, observation):
        return actor, {"gradient": ravel_pytree(jax.grad(objective)(actor.net))[0]}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy_steps, "trust_region_step", show_gradient)
        patch.setattr(policy_steps, "gradient_step", show_gradient)
        return algo.update_policy(state, samples, KEY)[1]


def gradient(algo, state, samples):
    return np.array(jax.jit(lambda *x: improved(algo, *x)["gradient"])(state, samples))


def state_of(algo, weight=0.0, spread=1.0, slope=None, space=None):
    """The policy's mean is `weight * s`. Given a slope, the critic is `slope * a`."""
    state = start(algo, space or box(1))
    if space is None:
        values = (jnp.full((1, 1), weight), jnp.log(jnp.full(1, spread)))
        state = eqx.tree_at(
            lambda x: (x.actor.net.mlp.head.weight, x.actor.net.log_std), state, values
        )
    if slope is None:
        return state
    net = state.critic.earlier
    return with_critic(
        state, eqx.tree_at(lambda x: x.rest.head.weight, net, jnp.array([[0, slope]]))
    )


def with_critic(state, net):
    return state._replace(critic=state.critic._replace(trained=TrainState.of(net), earlier=net))


def one_step(noise, rows=1000, seed=0):
    """Actions are standard normal, and the advantage is `a + noise * xi`."""
    seen, action, xi = np.random.default_rng(seed).normal(size=(3, rows, 1)).astype(np.float32)
    zero, advantage = np.zeros_like(seen), (action + noise * xi)[:, 0]
    return Samples(seen, zero[:, 0], action, Gaussian(zero, zero), advantage, advantage)


def assert_means(estimate, batches, expected):
    """To four standard errors, which must be small enough to mean something."""
    batches = jax.tree.map(lambda *x: np.stack(x), *batches)
    values = np.array(jax.jit(lambda x: jax.lax.map(estimate, x))(batches))
    error = values.std(0, ddof=1) / len(values) ** 0.5
    assert (error < 0.025 * np.abs(expected)).all()
    assert (np.abs(values.mean(0) - expected) < 4 * error).all(), (values.mean(0), error)


def linear_quadratic(seed, episodes=1000):
    rng, rows = np.random.default_rng(seed), []
    state = rng.normal(size=(episodes, 1))
    for t in range(10):
        action = -0.3 * state + 0.5 * rng.normal(size=state.shape)
        after = 0.9 * state + 0.5 * action + 0.1 * rng.normal(size=state.shape)
        step = TimeStep(state, None, None, np.full(episodes, t == 0), None, None)
        policy = Gaussian(-0.3 * state, np.full_like(state, np.log(0.5)))
        reward, ends = -(state**2 + 0.1 * action**2)[:, 0], np.full(episodes, t == 9)
        rows.append(Rollout(step, (), policy, action, reward, ends & False, ends, after))
        state = after
    return jax.tree.map(lambda *x: np.stack(x), *rows)


@pytest.mark.parametrize("name", ["vpg", "qprop", "stein"])
@pytest.mark.every(4)
def test_the_linear_quadratic_gradient_whatever_the_critic(name):
    def large(net):
        return jax.tree.map(lambda x: 3 * x, net)

    unbiased = ft.QProp.preset("unbiased", **CURVED)
    guided = state_of(unbiased, -0.3, 0.5)
    guided = with_critic(guided, large(guided.critic.earlier))
    guided = guided._replace(critic=guided.critic._replace(best_eta=0.7))
    phi = start(ft.Stein(phi_hidden=(8, 8)), box(1)).phi.net
    phi = eqx.tree_at(lambda x: x.rest.head.weight, large(phi), jnp.ones((1, 8)) / 8)

    def estimate(rollout):
        # Any baseline will do. This one is near the truth, which keeps the error small.
        samples = policy_gradient.estimate_advantages(
            rollout, jnp.zeros(1000), lambda s, t: -2 * s[:, 0] ** 2 - 0.2 * (9 - t), 1, 1
        )[1]
        if name == "stein":
            actor = stein.Actor(guided.actor.net.mlp, jnp.full(1, (2 * np.log(0.5) + 1) / 2), 2)
            found = ravel_pytree(
                jax.grad(stein.stein_surrogate)(actor, stein.with_control_variate(phi, samples))
            )[0]
        elif name == "vpg":
            algo = ft.VPG(hidden=())
            found = improved(algo, guided, samples)["gradient"] * samples.advantage.std()
        else:
            metrics = improved(unbiased, guided, samples)
            found = metrics["gradient"] * metrics["advantage_spread"]
        return 10 * found[::2]

    assert_means(estimate, [linear_quadratic(seed) for seed in range(40)], [-5.2064, -2.7260])


@pytest.mark.parametrize(("plain", "step"), [(ft.TRPO, "trpo"), (ft.VPG, "vpg")])
@pytest.mark.every(4)
def test_a_zero_critic_or_a_zero_eta_gives_the_plain_step(plain, step):
    def stepped(algo, slope):
        state, _ = jax.jit(algo.update_policy)(state_of(algo, slope=slope), one_step(1), KEY)
        return ravel_pytree(state.actor.net)[0]

    expected = stepped(plain(hidden=()), None)
    assert expected.any()
    # The adaptive weight starts at 0.
    for eta, slope in [("standard", 0.0), ("adaptive", 2.0)]:
        found = stepped(ft.QProp(**LINEAR, eta=eta, policy_step=step), slope)
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("rescale", "slope", "expected"),
    [
        (False, 2.0, 2 - 101**-0.5),
        (True, 2.0, 101**-0.5),
        (False, -2.0, 3 * 109**-0.5 - 2),
        (True, -2.0, 109**-0.5),
    ],
)
def test_released_q_prop_follows_even_a_wrong_critic_and_rescaled_does_not(
    rescale, slope, expected
):
    algo = ft.QProp(**LINEAR, eta="standard", rescale=rescale)
    state, batches = state_of(algo, slope=slope), [one_step(10, 20_000, s) for s in range(20)]
    assert_means(lambda x: improved(algo, state, x)["gradient"][1], batches, expected)


@pytest.mark.parametrize(
    ("eta", "expected"),
    [("standard", 1), ("conservative", 1 - 0.5 / np.pi), ("aggressive", 1 - 1 / np.pi), (None, -1)],
)
def test_a_weight_that_looks_at_the_action_is_biased(eta, expected, monkeypatch):
    algo = ft.QProp(**LINEAR, eta=eta or "adaptive", rescale=True)
    state, batches = state_of(algo, slope=1.0), [one_step(1, 5000, s) for s in range(20)]
    if eta is None:
        # The one-sample ratio, which is why the adaptive weight comes from the last rollout. With
        # the exact variance below it, it is Â·Ā / 1.
        monkeypatch.setattr(
            qprop, "control_variate_weight", lambda kind, a, variate, _: a * variate
        )

    def estimate(samples):
        metrics = improved(algo, state, samples)
        return metrics["gradient"][1] * metrics["advantage_spread"]

    assert_means(estimate, batches, expected)


def test_the_adaptive_weight_is_the_last_rollouts_best():
    algo = ft.QProp(**LINEAR, eta="adaptive", policy_step="vpg")
    state, first = jax.jit(algo.update_policy)(state_of(algo, slope=4.0), one_step(0), KEY)
    assert (first["eta"], improved(algo, state, one_step(9))["eta"]) == (0, pytest.approx(0.25))


@pytest.mark.parametrize(("first", "slope_taken_off"), [(False, 1.0), (True, 3.0)])
def test_only_the_unbiased_order_has_one_critic_in_both_terms(first, slope_taken_off):
    algo, samples = ft.QProp(**LINEAR, eta="standard", critic_first=first), one_step(1)
    state = state_of(algo, slope=3.0)
    earlier = state_of(algo, slope=1.0).critic.earlier
    metrics = improved(algo, state._replace(critic=state.critic._replace(earlier=earlier)), samples)
    residual = samples.advantage - slope_taken_off * samples.action[:, 0]
    assert metrics["advantage_spread"] == pytest.approx(residual.std(), rel=1e-5)


@pytest.mark.parametrize("preset", ft.QProp.presets)
@pytest.mark.every(4)
def test_only_the_released_step_depends_on_the_rewards_units(preset):
    algo, steps = ft.QProp.preset(preset, **LINEAR), []
    improve = jax.jit(algo.update_policy)
    for units in (1.0, 64.0):
        state, samples = state_of(algo, slope=-units), one_step(1)
        state = state._replace(critic=state.critic._replace(best_eta=0.5))
        state, _ = improve(state, samples._replace(advantage=units * samples.advantage), KEY)
        steps.append(ravel_pytree(state.actor.net)[0])
    assert steps[0].any()
    assert np.allclose(*steps, atol=1e-4) == (preset != "released")


@pytest.mark.every(4)
def test_ipg_runs_from_trpo_or_q_prop_to_ddpg_in_a_straight_line():
    state, samples = state_of(ft.IPG(**CURVED)), one_step(1)

    def ipg(nu, **settings):
        return gradient(ft.IPG(**CURVED, nu=nu, **settings), state, samples)

    def followed(noise):
        def value(actor):
            policy = actor(samples.observation)
            action = policy.mean + jnp.exp(policy.log_std) * noise
            return state.critic.earlier(samples.observation, action).mean()

        return ravel_pytree(jax.grad(value)(state.actor.net))[0]

    close, ddpg = functools.partial(np.testing.assert_allclose, atol=1e-6), followed(0)
    trpo, q_prop = (
        gradient(x, state, samples) for x in (ft.TRPO(), ft.QProp(**CURVED, eta="standard"))
    )
    assert ddpg[1] != 0 == ddpg[2]
    for control_variate, plain in [(False, trpo), (True, q_prop)]:
        for nu in (0, 0.3, 1):
            close(ipg(nu, control_variate=control_variate), (1 - nu) * plain + nu * ddpg)
    svg = followed(jax.random.normal(jax.random.split(KEY)[1], samples.action.shape))
    assert svg[2] != 0
    close(ipg(1, reparameterised=True), svg)


def test_ipg_takes_the_critics_gradient_at_replayed_states_once_it_has_learned():
    algo = ft.IPG(**LINEAR, nu=1, states="replay", num_envs=1)
    state, samples = state_of(algo, slope=2.0), one_step(1)
    state = eqx.tree_at(lambda x: x.critic.replayed_states, state, jnp.full((1000, 1), 5.0))
    assert gradient(algo, state, samples)[0] == pytest.approx(2 * samples.observation.mean(), 1e-4)
    state = eqx.tree_at(lambda x: x.critic.trained.steps, state, 1)
    assert gradient(algo, state, samples)[0] == pytest.approx(10)


@pytest.mark.parametrize("discrete", [False, True], ids=["reparameterised", "discrete"])
def test_the_other_control_variates_of_ipg_are_unbiased(discrete):
    algo = ft.IPG(**CURVED, nu=0, control_variate=True, rescale=True, reparameterised=not discrete)
    state = state_of(algo, space=spaces.Discrete(2) if discrete else None)
    state = with_critic(state, jax.tree.map(lambda x: 2 * x, state.critic.earlier))
    batches = [one_step(0, 2000, seed) for seed in range(20)]
    if discrete:
        state = state._replace(actor=jax.tree.map(jnp.zeros_like, state.actor))
        even, choices = Categorical(np.zeros((2000, 2))), [x.advantage > 0 for x in batches]
        batches = [
            x._replace(action=chosen.astype(int), behaviour=even, advantage=1.0 * chosen)
            for x, chosen in zip(batches, choices, strict=True)
        ]

    def estimate(samples):
        metrics = improved(algo, state, samples)
        return metrics["gradient"][3 if discrete else 1] * metrics["advantage_spread"]

    assert_means(estimate, batches, 0.25 if discrete else 1)


def test_a_perfect_control_variate_leaves_no_variance():
    algo, samples = ft.QProp(**LINEAR, eta="standard", gradient_variance=True), one_step(0)
    samples = samples._replace(observation=np.ones_like(samples.observation))
    metrics = jax.jit(functools.partial(improved, algo))(state_of(algo, slope=1.0), samples)
    assert metrics["gradient"].tolist() == pytest.approx([1, 1, 0])
    assert metrics["gradient_variance"] < 1e-10
    # Of a ** 2, twice, and of a ** 3 - a.
    assert metrics["plain_variance"] == pytest.approx((2 + 2 + 10) / 1000, rel=0.4)


def test_the_variance_counts_noise_that_neighbours_share():
    rows = jnp.repeat(jnp.tile(jnp.array([1.0, -1]), 25), 7)
    found = gradient_variance(lambda weight, x: weight * x.mean(), 0.0, rows)
    assert found == pytest.approx(1 / 49)


def test_stein_contains_q_prop_and_the_plain_gradient():
    samples, slope = one_step(1, 100_000), 3.0
    policy = Gaussian(samples.behaviour.mean, samples.behaviour.log_std + np.log(2, dtype="f"))
    action, advantage = 2 * samples.action, samples.advantage + samples.action[:, 0] ** 2

    def by_autodiff(weights):
        def objective(mean, variance):
            log_prob = Gaussian(mean, jnp.log(variance) / 2).log_prob(action)
            return jnp.sum(jnp.exp(log_prob - policy.log_prob(action)) * weights)

        return jax.grad(objective, (0, 1))(policy.mean, jnp.full_like(action, 4))

    plain = stein_gradients(policy, action, advantage, 0 * action)
    np.testing.assert_allclose(plain, by_autodiff(advantage), atol=1e-4)
    residual = advantage - slope * action[:, 0]
    found, q_prop = (
        stein_gradients(policy, action, residual, slope + 0 * action),
        by_autodiff(residual),
    )
    np.testing.assert_allclose(found[0], q_prop[0] + slope, atol=1e-4)
    gap = found[1] - q_prop[1]
    assert gap.std() > 0.5
    assert abs(gap.mean()) < 4 * gap.std() / len(gap) ** 0.5


STEIN = ft.Stein(hidden=(), phi_hidden=(16, 16), phi_steps=100, phi_learning_rate=0.02)


def stein_state():
    state = start(STEIN, box(1))
    actor = stein.Actor(jax.tree.map(jnp.zeros_like, state.actor.net.mlp), jnp.ones(1), 1)
    return state._replace(actor=TrainState.of(actor))


@pytest.mark.every(4)
def test_stein_with_a_zero_phi_is_its_own_ppo_and_only_the_released_order_sees_the_new_phi():
    state = stein_state()
    state = state._replace(phi=jax.tree.map(jnp.zeros_like, state.phi))

    def stepped(**changes):
        improve = jax.jit(dataclasses.replace(STEIN, **changes).update_policy)
        return ravel_pytree(improve(state, one_step(1, 50))[0].actor)[0]

    ppo = stepped(fit="none")
    np.testing.assert_allclose(stepped(order="unbiased"), ppo, rtol=1e-5)
    assert not np.allclose(stepped(order="released"), ppo, rtol=1e-3)


@pytest.mark.parametrize("fit", ["fitq", "minvar"])
@pytest.mark.every(4)
def test_a_phi_that_was_fitted_to_other_samples_adds_no_bias(fit):
    algo, state = dataclasses.replace(STEIN, fit=fit), stein_state()
    small = one_step(2, 16, seed=99)
    losses = [
        jax.jit(dataclasses.replace(algo, phi_steps=n).fit_phi)(state.phi, small) for n in (1, 100)
    ]
    (_, before), (overfitted, after) = losses
    assert after < 0.3 * before

    def estimate(samples):
        rows = stein.with_control_variate(overfitted.net, samples)
        return jax.grad(stein.stein_surrogate)(state.actor.net, rows).mlp.head.bias

    assert_means(estimate, [one_step(2, 3000, seed) for seed in range(20)], 1)
