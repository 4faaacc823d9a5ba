"""Every algorithm with discrete actions obeys masks: in acting, in its targets and in its loss."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from single_updates import KEY, batch_of, giving, start
from toys import box, small

import fulltilt as ft
from fulltilt import algos
from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Task
from fulltilt.core.spaces import ObservationSpec
from fulltilt.engine.program import Observed, Program
from fulltilt.extend import Categorical, epsilon_greedy, masked
from fulltilt.training.setup.loop_choice import schedule_of

THREE = spaces.Discrete(3)
DISCRETE = [
    name
    for name in algos.CLASSES
    if "discrete" in algos.named(name).action_kinds and algos.named(name).supports_action_masks
]


def with_masks(batch, now, then):
    return batch._replace(
        info={"action_mask": jnp.array([now] * 4)}, next_info={"action_mask": jnp.array([then] * 4)}
    )


def test_a_forbidden_choice_has_no_probability_entropy_or_gradient():
    mask = jnp.array([[True, False, True]])

    def entropy(logits):
        return Categorical(masked(logits, mask)).entropy().sum()

    value, gradient = jax.value_and_grad(entropy)(jnp.array([[0.0, 50.0, 0.0]]))
    assert value == pytest.approx(math.log(2))
    np.testing.assert_allclose(gradient, 0, atol=1e-7)


def test_epsilon_greedy_is_uniform_over_the_allowed_choices():
    q, mask = jnp.tile(jnp.arange(4.0), (6000, 1)), jnp.tile(jnp.array([1, 0, 1, 0]) > 0, (6000, 1))
    shares = np.bincount(epsilon_greedy(q, 0.5, KEY, mask), minlength=4) / 6000
    np.testing.assert_allclose(shares, [0.25, 0, 0.75, 0], atol=0.02)
    assert shares[1] == shares[3] == 0


@pytest.mark.every(4)
@pytest.mark.parametrize("name", DISCRETE)
def test_warm_up_exploration_and_greedy_actions_are_allowed(name):
    algo, count = small(name), 64
    if hasattr(algo, "num_envs"):
        algo = dataclasses.replace(algo, num_envs=count)
    several = "multi-discrete" in algo.action_kinds
    actions = ActionSpec.of(spaces.MultiDiscrete([3, 4]) if several else spaces.Discrete(7))
    task = Task(ObservationSpec.of(box(2)), actions, 1000, masked=True)
    plan = dataclasses.replace(algo.plan(), num_envs=count)
    program = Program(algo, task, schedule_of(plan, "compiled"), "float32")
    random = np.random.default_rng(0)
    mask = random.random((count, 7)) < 0.3
    mask[np.arange(count), random.integers(0, 3, count)] = True
    mask[np.arange(count), random.integers(3, 7, count)] = True
    seen = (random.normal(size=(count, 2)).astype("float32"), mask.astype("uint8"))
    observed = Observed(seen, actions.empty(count), jnp.zeros(count), jnp.ones(count, bool))

    @jax.jit
    def choices():
        policy, memory = algo.policy(algo.init(KEY, task)), program.init_memory()
        step = program.time_step(observed, 0)
        step = step._replace(observation=seen[0], info={"action_mask": seen[1]})
        explored = [program.act(policy, memory, observed, jnp.int32(t), KEY)[0] for t in (0, 5)]
        return *explored, algo.act(policy, memory, step, KEY, False)[0]

    for action in choices():
        assert actions.allows(mask, np.asarray(action)).all()


@pytest.mark.parametrize("double", [True, False])
def test_dqn_bootstraps_from_the_best_allowed_action(double):
    algo = ft.DQN(hidden=(4,), duelling=False, double=double)
    state = start(algo, THREE)
    q = eqx.tree_at(lambda net: net.mlp, state.target, giving(state.target.mlp, 2, 100, 6))
    state = dataclasses.replace(state, online=state.online.replace(net=q), target=q)
    _, metrics = algo.update(state, with_masks(batch_of(0), [1, 1, 1], [1, 0, 1]), KEY)
    # The target is 1 + 0.5 * 6, and Q is 2.
    assert metrics["critic_loss"] == pytest.approx(0.5 * 2**2)


def test_cql_penalises_and_bootstraps_from_allowed_actions_only():
    algo = ft.CQL(hidden=(4,), num_critics=1)
    state = start(algo, THREE)
    (member,) = state.target_critics.members
    q = eqx.tree_at(lambda net: net.members, state.target_critics, (giving(member, 2, 100, 2),))
    state = dataclasses.replace(state, critics=state.critics.replace(net=q), target_critics=q)
    _, metrics = algo.update(state, with_masks(batch_of(0), [1, 0, 1], [1, 0, 0]), KEY)
    assert metrics["gap"] == pytest.approx(math.log(2))
    assert metrics["critic_loss"] == pytest.approx(0)


def test_discrete_sac_sums_over_the_allowed_actions():
    algo = ft.SAC(hidden=(4,), initial_temperature=0.5, target_entropy_fraction=0.9)
    state = start(algo, THREE)
    uniform = eqx.tree_at(lambda a: a.mlp, state.actor.net, giving(state.actor.net.mlp, 0, 0, 0))

    def ensemble(*tables):
        members = (giving(net, *q) for net, q in zip(state.target_critics.members, tables))  # noqa: B905
        return eqx.tree_at(lambda net: net.members, state.target_critics, tuple(members))

    state = state._replace(
        actor=state.actor.replace(net=uniform),
        critics=state.critics.replace(net=ensemble((1, 0, 0), (1, 0, 0))),
        target_critics=ensemble((2, 100, 8), (4, 100, 6)),
    )
    after, metrics = algo.update(state, with_masks(batch_of(0), [1, 1, 0], [1, 0, 1]), KEY)
    target = 1 + 0.5 * ((2 + 6) / 2 + 0.5 * math.log(2))
    assert metrics["critic_loss"] == pytest.approx(2 * (target - 1) ** 2)
    assert metrics["entropy"] == pytest.approx(math.log(2))
    # That is above 0.9 * log(2), and would be below 0.9 * log(3).
    assert after.log_temperature.net < state.log_temperature.net


def test_a_subclass_that_replaces_act_must_say_that_it_obeys_masks():
    class OwnActing(ft.DQN):
        def act(self, *arguments): ...

    class OwnUpdate(ft.DQN):
        def update(self, *arguments): ...

    assert not OwnActing.supports_action_masks
    assert OwnUpdate.supports_action_masks
