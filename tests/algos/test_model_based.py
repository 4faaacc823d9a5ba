"""The parts of RIA, CaDM and TMCL, held to plain forms and to values worked by hand."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from planning_toys import (
    Unfactorised,
    random_steps,
    returns_with_true_dynamics,
    state_and_batch,
    task_of,
)
from toys import small

import fulltilt as ft
from fulltilt.algos.common import chunking
from fulltilt.algos.model_based import relations
from fulltilt.algos.model_based.ensemble import VarianceBounds, truncated_normal
from fulltilt.algos.model_based.fitting import draw_examples, gaussian_loss
from fulltilt.algos.model_based.history import Trajectories, Window, locate
from fulltilt.algos.model_based.normaliser import Moments, Normaliser
from fulltilt.algos.model_based.planner import expected_returns
from fulltilt.core.experience import BufferContents, TimeStep
from fulltilt.envs.classic_control.varied_pendulum import VariedPendulum
from fulltilt.nets.dynamics import DynamicsModel
from fulltilt.nets.mlp import MLP

KEY = jax.random.key(0)
TASK = task_of("VariedPendulum-v0")
STORED = jax.device_put(random_steps(TASK, 12, 2))


@functools.cache
def start(algo):
    return jax.jit(lambda stored: state_and_batch(algo, TASK, stored))(STORED)


def first(tree):
    return jax.tree.map(lambda x: x[0], tree)


def flat(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


def test_a_history_is_the_same_when_acting_and_when_stored():
    """Two episodes of 4 and 2 steps, and a row of padding. A state is a square."""
    states, ended = np.float32([0, 1, 4, 9, 100, 121, 7]), np.arange(7)[:, None] == 3
    states, actions = states[:, None, None], np.arange(1.0, 8)[:, None, None]
    steps = Trajectories.of(BufferContents(states, actions, states, ended, 6))
    changes = [[0, 0], [1, 0], [1, 3], [3, 5], [0, 0], [21, 0]]
    taken = [[0, 0], [1, 0], [1, 2], [2, 3], [0, 0], [5, 0]]
    assert [x.tolist() for x in steps.window(jnp.arange(6), 2).history()] == [changes, taken]
    window = Window.empty(1, 2, 1, 1)
    for t in range(6):
        window = window.after(actions[t - 1], states[t], np.array([t in (0, 4)]))
        assert [x[0].tolist() for x in window.history()] == [changes[t], taken[t]]


def test_rows_are_every_anchor_with_each_later_step_of_its_episode():
    stored = random_steps(TASK, 210, 2)
    stored.ended[[199, 2], [0, 1]] = True
    ends = jax.jit(lambda x: Trajectories.of(x).example_counts(5))(stored._replace(rows=200))
    episodes = [range(200), range(210, 213), range(213, 410)]
    plain = [(a, a + f) for slots in episodes for a in slots for f in range(5) if a + f in slots]
    assert np.transpose(jax.jit(locate)(ends, np.arange(ends[-1]))).tolist() == [*map(list, plain)]
    # The released code has 980, without the first anchor and the last transition.
    assert ends[199] == 990


def test_a_member_draws_from_a_bootstrap_sample_of_its_own():
    draw = jax.jit(functools.partial(draw_examples, ft.RIA(members=2, batch_size=20_000)))
    one, other = (set(x.tolist()) for x in draw(1000, KEY, KEY))
    assert len(one) == pytest.approx(632, abs=40)
    assert len(one & other) == pytest.approx(400, abs=50)
    assert set(draw(1000, KEY, jax.random.key(1))[0].tolist()) == one


@pytest.mark.parametrize("env", ["VariedPendulum-v0", "VariedHalfCheetah-v0", "VariedAnt-v0"])
def test_a_perfect_prediction_gives_the_next_state(env):
    task = task_of(env)

    def gap(stored):
        steps = Trajectories.of(stored)
        units = Normaliser.of(task.planning, task.actions, steps, 2)
        return units.next_state(steps.state, units.example(0, *steps[:3])[1]) - steps.next_state

    np.testing.assert_allclose(jax.jit(gap)(random_steps(task, 9, 1)), 0, atol=1e-5)


def test_a_constant_value_scales_to_zero_and_padding_is_not_counted():
    rows = jnp.array([[0.1, 1.0], [0.1, 3.0], [9.0, 9.0]])
    scaled = Moments.of(rows, jnp.array([True, True, False]))(rows)
    np.testing.assert_allclose(scaled, [[0, -1], [0, 1], [8.9, 7]], atol=1e-6)


def test_the_log_variance_is_bounded():
    bounds, raw = VarianceBounds.of(1, 1), jnp.array([-1e30, -200, -3, 200, 1e30])[:, None, None]
    np.testing.assert_allclose(bounds(raw).ravel(), [-10, -10, -3.028812, 0.5, 0.5], atol=3e-5)
    np.testing.assert_allclose(bounds.std(raw), jnp.exp(bounds(raw) / 2), rtol=1e-5)
    assert gaussian_loss(jnp.ones((1, 1, 1)), jnp.log(4), jnp.full((1, 1), 3)) == 1 + jnp.log(4)


@pytest.mark.every(4)
def test_factorised_losses_and_gradients_are_those_of_the_whole_model(monkeypatch):
    monkeypatch.setattr(relations, "values_at_once", lambda: 128)
    ours = small("ria")
    (state, batch), found = start(ours), []
    members, bounds = state.nets.net
    # Larger weights make the distances a real share of the loss.
    member = jax.tree.map(lambda x: 3 * x, first(members))
    for algo in (ours, Unfactorised(**dataclasses.asdict(ours))):
        both = jax.jit(jax.value_and_grad(algo.model_loss, has_aux=True))
        found.append(both(member, bounds, first(batch)))
    assert found[0][0][1][0]["distance_loss"] > 0.01
    np.testing.assert_allclose(*map(flat, found), rtol=1e-5, atol=1e-5)


def test_distances_are_zero_if_the_context_is_unused_and_need_no_mediator_at_the_output():
    distances = jax.jit(ft.RIA().distances)
    inputs, context = np.float32(np.random.default_rng(0).normal(size=(2, 6, 4)))
    model = DynamicsModel.of(KEY, (4, 8, 3), truncated_normal, context_size=4, context_layer=-1)
    shifts = np.asarray(context @ model.context[:, :3])
    plain = abs(shifts[:, None] - shifts[None]).mean(-1)
    np.testing.assert_allclose(distances(model, inputs, context), plain, atol=1e-6)
    deaf = dataclasses.replace(model, context=0 * model.context)
    assert not distances(deaf, inputs, context).any()


@pytest.mark.every(4)
def test_the_order_of_rows_and_the_names_of_episodes_change_no_loss():
    algo = small("ria", mediators=8)
    state, batch = start(algo)
    renamed = jax.tree.map(lambda x: x[:, ::-1], batch._replace(label=7 - batch.label))
    descend = jax.jit(algo.gradient_step)
    losses = (flat(descend(state, rows)[1]) for rows in (batch, renamed))
    np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.mark.parametrize("relation", ["linear", "mlp"])
def test_only_the_mlp_head_can_tell_that_two_contexts_are_alike(relation):
    algo, same, adam = ft.RIA(relation=relation), np.eye(2, dtype=np.float32), optax.adam(0.05)

    def loss(head):
        return relations.relational_loss(algo.relation_logits(head, same), same, 0)

    def step(_, carried):
        moves, moments = adam.update(jax.grad(loss)(carried[0]), carried[1])
        return eqx.apply_updates(carried[0], moves), moments

    head = MLP(4, (32,) * (relation == "mlp"), 1, key=KEY)
    best = loss(jax.lax.fori_loop(0, 300, step, (head, adam.init(head)))[0])
    assert best == pytest.approx(np.log(2) * (relation == "linear"), abs=0.01)


@pytest.mark.every(4)
def test_two_optimisers_share_only_the_encoder_and_members_share_only_the_bounds():
    algo = small("ria")
    state, batch = start(algo)
    descend = jax.jit(algo.gradient_step)
    both = descend(state, batch)[0]
    alone = jax.jit(small("ria", relation="none").gradient_step)(state, batch)[0]
    before, ours, theirs = (x.nets.net.members for x in (state, both, alone))
    np.testing.assert_allclose(flat(ours.dynamics), flat(theirs.dynamics), atol=1e-7)
    assert (flat(alone.more) == flat(state.more)).all()
    # Adam's first step moves a weight by the rate, so two such steps add up or cancel.
    moves = abs(flat(ours.encoder) - flat(before.encoder)) / algo.learning_rate
    assert {0, 2} <= set(np.round(moves, 1))
    assert (flat(both.more.net.encoder) == flat(ours.encoder)).all()

    changed = descend(state, batch._replace(history=batch.history.at[1].add(1)))[0]
    for member in range(2):
        gradients = [(x.nets.mean.members, x.more.mean) for x in (both, changed)]
        one, other = jax.tree.map(lambda x, member=member: x[member], gradients)
        assert (flat(one) == flat(other)).all() == (member == 0)


def test_true_labels_relate_episodes_and_reach_no_network():
    labelled = np.concatenate([STORED.observation, np.full((12, 2, 1), 7)], axis=2)
    stored = STORED._replace(observation=labelled, next_observation=labelled)
    steps, labels = ft.RIA(true_labels=True).labelled(stored)
    assert (steps.state.shape, steps.next_state.shape) == ((24, 3), (24, 3))
    assert set(labels.tolist()) == {7}
    assert set(ft.RIA().labelled(stored)[1].tolist()) == {0, 12}


@pytest.mark.every(4)
def test_tmcl_with_one_head_has_the_plain_loss():
    algo = small("tmcl", heads=1, shared_iterations=0)
    state, batch = start(algo)
    metrics = jax.jit(algo.gradient_step)(state, batch, jnp.zeros((2, 24, 2), int))[1]
    plain = small("ria", intervention=False).model_loss
    losses = jax.jit(jax.vmap(plain, (0, None, 0)))(*state.nets.net, batch)[1][0]
    for name, value in metrics.items():
        assert value == pytest.approx(losses[name].mean().item(), rel=1e-5)


@pytest.mark.every(4)
def test_in_tmcl_the_best_head_alone_learns_and_plans():
    algo = small("tmcl", shared_iterations=1)
    state, batch = start(algo)
    # The first and last heads predict far too much.
    wrong = np.tile(np.float32([9, 0, 9, 0, 0, 0]).repeat(3), (2, 1))
    state = eqx.tree_at(
        lambda x: [model.output.bias for model in x.nets.net.members.dynamics], state, [wrong] * 2
    )

    def outcome(state):
        steps = Trajectories.of(STORED)
        shares = algo.assign_heads(state, steps)
        beliefs = algo.policy(state).condition(steps.window(jnp.arange(2, 12), 2), KEY)
        return shares, beliefs.head, algo.gradient_step(state, batch, shares)[0].nets.mean.members

    shares, heads, gradients = jax.jit(outcome)(state)
    assert (shares == 1).all()
    assert heads[..., 1].all()
    for model in gradients.dynamics:
        by_head = abs(np.reshape(model.output.bias, (2, 2, 3, 3))).sum((0, 1, 3))
        assert (by_head > 0).tolist() == [False, True, False]


def test_returns_are_those_of_a_plain_rollout_however_they_are_cut(monkeypatch):
    algo, steps = small("ria"), Trajectories.of(STORED)
    model, slots = algo.policy(start(algo)[0]), jnp.array([3, 15])
    beliefs = jax.jit(model.condition.__func__)(model, steps.window(slots, 2), KEY)
    tried = np.float32(np.random.default_rng(0).uniform(-1, 1, (2, 4, 3, 1)))
    noise, states = jax.random.normal(KEY, (2, 4, 3, 1, 3)), steps.state[slots]

    def plain(forward, shift, noise, state, actions):
        total, state = 0, state[None]
        for action, draw in zip(actions[:, None], noise, strict=True):
            total += TASK.planning.reward(state, action, None)[0]
            mean, raw = forward(model.units.inputs(state, action), shift[None])
            predicted = mean[:, 0] + jnp.exp(model.bounds(raw)[:, 0] / 2) * draw
            state = model.units.next_state(state, predicted)
        return total

    for axes in ((None, None, 0, None, 0), (None, 0, None, 0, 0), (0, 0, 0, None, None)):
        plain = jax.vmap(plain, axes)
    expected = jax.jit(plain)(model.members.dynamics[0], beliefs.shift, noise, states, tried)
    for room in (16, 2**20):
        monkeypatch.setattr(chunking, "values_at_once", lambda room=room: room)
        found = jax.jit(lambda: expected_returns(model, beliefs, states, tried, 1, KEY))()
        np.testing.assert_allclose(found, expected.mean(0), rtol=1e-4)


def test_a_plan_is_its_environments_own_and_finite_whatever_the_model_predicts():
    algo = small("ria")
    model, memory = algo.policy(start(algo)[0]), algo.init_memory(TASK, 2)

    @jax.jit
    def act(model, seen):
        step = TimeStep(seen, jnp.zeros((2, 1)), None, jnp.zeros(2, bool), None, None)
        return algo.act(model, memory, step, KEY, True)[0]

    one, other = (act(model, np.float32([[1, 0, 1], [1, 0, spin]])) for spin in (-5, 5))
    assert (one == other).ravel().tolist() == [True, False]
    broken = dataclasses.replace(model, members=jax.tree.map(lambda x: x * np.nan, model.members))
    assert (abs(act(broken, np.ones((2, 3), np.float32))) <= 1).all()


@pytest.mark.learns
@pytest.mark.every(4)
def test_the_search_swings_the_true_pendulum_up():
    twin = VariedPendulum(TASK.observations, TASK.actions, 200)
    starts = jax.vmap(twin.reset)(jax.random.split(KEY, 30))[0]
    assert returns_with_true_dynamics(ft.RIA(), starts, KEY).mean() > -400
