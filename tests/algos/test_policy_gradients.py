"""VPG, TRPO, Q-Prop, IPG and Stein: their updates, and whole runs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from jax.flatten_util import ravel_pytree
from single_updates import KEY, start
from toys import Bandit, Constant, box, small, train

import fulltilt as ft
from fulltilt.algos.on_policy import policy_gradient
from fulltilt.algos.on_policy.off_policy_critic import fit_critic
from fulltilt.core.experience import Rollout, TimeStep, Transitions
from fulltilt.engine.schedule import UpdateSchedule
from fulltilt.maths.distributions import Gaussian
from fulltilt.optim.targets import polyak_update

QUICK = {"hidden": (), "num_envs": 1, "rollout_length": 100}
GUIDED = {**QUICK, "critic_hidden": (32,), "learning_rate": 0.01, "learning_starts": 0}


def rollout_of(reward, first, ended):
    reward, first, ended = (jnp.array(x)[:, None] for x in (reward, first, ended))
    seen = jnp.ones((len(reward), 1, 1))
    step, action = TimeStep(seen, None, None, first > 0, None, None), jnp.cumsum(seen, 0) / 3
    return Rollout(
        step, (), Gaussian(0 * seen, 0 * seen), action, reward, ended < 0, ended > 0, seen
    )


def test_a_time_limit_ends_a_return_and_the_end_of_a_rollout_does_not():
    rollout = rollout_of([1.0, 2, 4], first=[0, 0, 1], ended=[0, 1, 0])
    times, samples = policy_gradient.estimate_advantages(
        rollout, jnp.array([7.0]), lambda _, t: t + 10, 0.5, 0
    )
    assert (times.tolist(), samples.time.tolist()) == ([1], [7, 8, 0])
    assert samples.returns.tolist() == [2, 2, 9.5]
    assert samples.advantage.tolist() == [1 + 9 - 17, 2 - 18, 4 + 5.5 - 10]


@pytest.mark.parametrize("name", ["vpg", "trpo", "qprop", "stein"])
@pytest.mark.every(2)
def test_a_step_that_gives_nan_changes_nothing_and_is_counted(name):
    algo = small(name, num_envs=1, rollout_length=3, gradient_variance=True)
    state, update = start(algo, box(1)), jax.jit(algo.update)
    rollout = rollout_of([1.0, 2, 4], [1, 0, 0], [0, 0, 1])
    rollout = rollout._replace(extras=jax.vmap(state.actor.net)(rollout.step.observation))
    spoiled = rollout._replace(action=rollout.action.at[1].set(1e30))
    for given, count in [(rollout, 0), (spoiled, 1)]:
        after, metrics = update(state, given, KEY)
        assert eqx.tree_equal(after.actor, state.actor) == count == metrics["nan_count"]
        assert np.isfinite(ravel_pytree((after, metrics))[0]).all()


def test_failed_line_searches_are_counted_in_the_log():
    rows, env = [], Bandit(box(1), lambda *_: 0.0)
    train(small("trpo", num_envs=1, rollout_length=16), env, 96, callback=rows.append, log_every=48)
    assert [(row["rejected_count"], row["kl"]) for row in rows] == [(3, 0), (3, 0)]


@pytest.mark.every(2)
def test_the_critics_scan_is_a_plain_loop_and_each_stage_leaves_the_other_alone():
    algo = small("qprop", tau=0.5, num_envs=1, rollout_length=3)
    state, (seen, action, after) = start(algo, box(1)), jax.random.normal(KEY, (3, 24, 1))
    batches = Transitions(seen, action, seen[:, 0], jnp.full(24, 0.9), after)

    @jax.jit
    def one_update(trained, target, x):
        next_action = state.actor.net(x.next_observation).mean
        value = x.reward + 0.9 * target(x.next_observation, next_action)
        trained, _ = trained.descend(
            lambda net: (jnp.mean((net(x.observation, x.action) - value) ** 2), None), 1e-3
        )
        return trained, polyak_update(target, trained.net, 0.5)

    expected = state.critic[:2]
    for rows in np.arange(24).reshape(3, 8):
        expected = one_update(*expected, jax.tree.map(lambda x, rows=rows: x[rows], batches))
    fitted, _ = jax.jit(fit_critic, static_argnums=0)(algo, state, batches, KEY)
    np.testing.assert_allclose(
        *(ravel_pytree(x)[0] for x in (fitted.critic[:2], expected)), atol=1e-6
    )
    assert eqx.tree_equal(fitted.actor, state.actor)
    stepped, _ = jax.jit(algo.update)(fitted, rollout_of([1.0, 2, 4], [1, 0, 0], [0, 0, 1]), KEY)
    assert eqx.tree_equal(stepped.critic[:2], fitted.critic[:2])
    assert eqx.tree_equal(stepped.critic.earlier, fitted.critic.trained.net)


@pytest.mark.parametrize(
    ("steps", "ratio", "updates"),
    [(5000, 1, 5000), (25_013, 1, 25_013), (100, 0.07, 7), (7, 0.5, 4)],
)
def test_an_iteration_makes_the_batch_times_the_ratio_in_updates(steps, ratio, updates):
    plan = ft.QProp(
        num_envs=1, rollout_length=steps, updates_per_step=ratio, learning_starts=0
    ).plan()
    assert UpdateSchedule(plan, offline=False).updates_after(1000) == 1000 * updates


@pytest.mark.learns
@pytest.mark.parametrize(
    "algo",
    [
        ft.VPG(**QUICK, learning_rate=0.03),
        ft.TRPO(**QUICK, baseline="neural"),
        ft.QProp.preset("unbiased", **GUIDED),
        ft.IPG(**GUIDED, nu=1, states="replay", reparameterised=True),
        ft.Stein(**QUICK, learning_rate=0.005, target_kl=0.01, phi_hidden=(8,), phi_steps=10),
    ],
    ids=lambda algo: type(algo).__name__,
)
@pytest.mark.every(6)
def test_the_best_continuous_action_is_found(algo):
    run = train(algo, Bandit(box(1, 0, 10), lambda _, action: -abs(action[0] - 7)), 6000)
    assert run.policy([1.0])[0] == pytest.approx(7, abs=0.4)


@pytest.mark.parametrize("algo", [ft.TRPO(**QUICK), ft.IPG(**GUIDED, nu=1)], ids=["trpo", "ipg"])
@pytest.mark.every(6)
def test_the_best_discrete_action_is_found(algo):
    env = Bandit(spaces.MultiDiscrete([2, 3]), lambda _, action: float(action.tolist() == [0, 2]))
    assert train(algo, env, 2000).policy([1.0]).tolist() == [0, 2]


@pytest.mark.learns
@pytest.mark.every(2)
def test_the_critic_values_a_time_limit_by_what_would_follow():
    rows, algo = [], ft.QProp(**GUIDED, gamma=0.9, tau=0.1)
    run = train(algo, Constant(box(1, -1, 1)), 2000, callback=rows.append)
    assert rows[-1]["q"] == pytest.approx(10, abs=0.2)
    assert run.q_values([1.0], [0.0]) == pytest.approx(10, abs=0.3)
    assert run.summary["updates"] == 2000


@pytest.mark.parametrize(
    ("algo", "env", "message"),
    [
        (ft.QProp(), "CartPole-v1", "QProp takes continuous actions"),
        (ft.Stein(), "CartPole-v1", "Stein takes continuous actions"),
        (ft.IPG(reparameterised=True), "CartPole-v1", "reparameterised critic takes continuous"),
        (ft.TRPO(), lambda: Bandit(box(1), 0, spaces.Box(0, 255, (9, 9), "uint8")), "Use ppo"),
    ],
)
def test_what_a_variant_cannot_take_is_refused_by_name(algo, env, message, tmp_path):
    with pytest.raises(ft.InputError, match=message):
        train(algo, env, 10, out="run", workers=0)
    assert not list(tmp_path.iterdir())
