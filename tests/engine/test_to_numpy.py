import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from plain_envs import Picky
from toys import Bandit, box

import fulltilt as ft
from fulltilt.core.algorithm import Task
from fulltilt.engine.collectors import to_numpy
from fulltilt.engine.collectors.synchronous import SynchronousCollector
from fulltilt.engine.program import Program
from fulltilt.engine.schedule import UpdateSchedule
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import EpisodeTracker
from fulltilt.profiling.clock import Clock

MIXED = spaces.Dict({"image": spaces.Box(0, 255, (2, 3), np.uint8), "speed": box(2, -1, 1)})


@pytest.mark.parametrize(
    ("algo", "action_space"),
    [
        (ft.SAC(learning_starts=9), box(2, -1, 1)),
        (ft.TD3(learning_starts=9), box(2, -1, 1)),
        (ft.DQN(learning_starts=9), spaces.Discrete(4)),
        (ft.PPO(normalise_observations=True), box(2)),
        (ft.PPO(), spaces.MultiDiscrete([3, 4])),
    ],
)
@pytest.mark.every(2)
def test_numpy_acts_as_the_compiled_policy_does(algo, action_space):
    algo = type(algo)(**{**vars(algo), "num_envs": 3, "hidden": (8, 8)})
    env = Environment(lambda: Bandit(action_space, None, MIXED))
    task = Task(env.observations, env.actions, 100)
    program = Program(algo, task, UpdateSchedule(algo.plan(), False), "float32")
    episodes = EpisodeTracker("it", env.open_batch(3), 7)
    acting = SynchronousCollector(program, episodes, Clock(), 4, 1).acting
    assert acting.split is not None
    policy = jax.device_get(jax.tree.leaves(algo.policy(algo.init(jax.random.key(0), task))))
    compiled = jax.jit(acting.act)
    for tick in range(10):
        episodes.begin()
        inputs = [*episodes.observation, episodes.last_action, episodes.last_reward, episodes.first]
        expected = compiled([*acting.constants, *policy], np.uint32(tick), inputs)
        for got, wanted in zip(acting(policy, tick, inputs), expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


HYBRID = spaces.Dict(gear=spaces.Discrete(3), pedals=box(2, -1, 1), lights=spaces.MultiBinary(2))


@pytest.mark.parametrize(
    ("algo", "action_space", "masked"),
    [
        (ft.DQN(learning_starts=9), spaces.Discrete(4), True),
        (ft.SAC(learning_starts=9), spaces.Discrete(4), True),
        (ft.PPO(), spaces.MultiDiscrete([3, 4]), True),
        (ft.PPO(), HYBRID, True),
        (ft.PPO(), HYBRID, False),
    ],
)
@pytest.mark.every(5)
def test_masked_and_hybrid_policies_act_in_numpy(algo, action_space, masked):
    algo = type(algo)(**{**vars(algo), "num_envs": 3, "hidden": (8, 8)})
    env = Environment(lambda: Picky(action_space))
    task = Task(env.observations, env.actions, 100, masked=masked)
    program = Program(algo, task, UpdateSchedule(algo.plan(), False), "float32")
    env.info, env.use_masks = program.env_spec.info, masked
    episodes = EpisodeTracker("it", env.open_batch(3), 7)
    acting = SynchronousCollector(program, episodes, Clock(), 4, 1).acting
    assert acting.split is not None
    policy = jax.device_get(jax.tree.leaves(algo.policy(algo.init(jax.random.key(0), task))))
    compiled = jax.jit(acting.act)
    for tick in range(10):
        episodes.begin()
        inputs = [*episodes.observation, episodes.last_action, episodes.last_reward, episodes.first]
        got = acting(policy, tick, inputs)
        for ours, wanted in zip(
            got, compiled([*acting.constants, *policy], np.uint32(tick), inputs), strict=True
        ):
            np.testing.assert_allclose(ours, wanted, atol=1e-5, strict=True)
        assert not masked or env.actions.allows(episodes.observation[-1], got[0]).all()


@pytest.mark.parametrize(
    "function",
    [
        *(getattr(jnp, name) for name in ("exp", "log", "log1p", "sqrt", "square", "negative")),
        jax.nn.sigmoid,
        lambda x: 0.4**x,
        lambda x: jnp.abs(x - 1),
        lambda x: jnp.stack([x < 1, x <= 1, x > 1, x >= 1, x == 1, x != 1], axis=1),
        lambda x: jax.nn.log_softmax(x),
        lambda x: jnp.broadcast_to(x[:, None, 1:], (2, 4, 2)),
        lambda x: jnp.einsum("ri,ro->io", x, x),
        lambda x: (x > 1).sum(0),
        lambda x: (x > 0.5).astype(int).cumsum(1),
    ],
)
def test_each_operation(function):
    x = np.float32([[0.5, 1, 2], [3, 1, 0.25]])
    split = to_numpy.Split(lambda weights, counter, inputs: [function(inputs[0])], [], [x])
    got = split.step(*jax.device_get(split.ahead([], np.zeros(1, np.uint32))), 0, [x])[0]
    np.testing.assert_allclose(got, function(jnp.asarray(x)), rtol=1e-6, strict=True)


@pytest.mark.parametrize("function", [jnp.sort, lambda x: x.astype(int) // 2, lambda x: x[:, ::2]])
def test_anything_else_is_left_to_the_compiler(function):
    with pytest.raises(to_numpy.UntranslatableError):
        to_numpy.Split(lambda w, c, inputs: [function(inputs[0])], [], [np.ones((2, 4), "float32")])
