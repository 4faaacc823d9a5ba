"""Each algorithm, through the engine, on a task whose answer is known."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from toys import Bandit, Constant, box, make_loop, train

import fulltilt as ft

pytestmark = pytest.mark.learns

QUICK = {"hidden": (32,), "batch_size": 32, "learning_starts": 200, "learning_rate": 3e-3}
QUICK_PPO = {"hidden": (32,), "rollout_length": 128, "minibatch_size": 32, "learning_rate": 3e-3}
STEADY = {**QUICK, "gamma": 0.9, "buffer_size": 1000}
NO_ENTROPY = {"initial_temperature": 1e-9, "target_entropy": -99}
QUICK_PQN = QUICK_PPO | {"num_envs": 4, "rollout_length": 8}


@pytest.mark.parametrize(
    ("algo", "action_space"),
    [
        (ft.SAC(**STEADY, **NO_ENTROPY, tau=0.1), box(1, -1, 1)),
        (ft.TQC(**STEADY, **NO_ENTROPY, tau=0.1, quantiles=5), box(1, -1, 1)),
        (ft.PQN(**QUICK_PQN, gamma=0.9), spaces.Discrete(2)),
        (ft.TD3(**STEADY, tau=0.1, n_step=3), box(1, -1, 1)),
        (ft.DQN(**STEADY, target_period=10), spaces.Discrete(2)),
    ],
    ids=["sac", "tqc", "pqn", "td3", "dqn"],
)
@pytest.mark.fault("time limit")
@pytest.mark.every(6)
def test_a_time_limit_is_not_an_ending(algo, action_space):
    rows = []
    train(algo, Constant(action_space), 4000, callback=rows.append)
    assert rows[-1]["q"] == pytest.approx(10, abs=0.2)


@pytest.mark.fault("both end flags")
def test_a_step_with_both_flags_is_an_ending():
    rows = []
    env = Constant(box(1, -1, 1), terminates=True)
    train(ft.DDPG(**STEADY, tau=0.1), env, 4000, callback=rows.append, log_every=1000)
    # One step in five terminates, so q = 1 + 0.8 * 0.9 * q.
    assert rows[-1]["q"] == pytest.approx(1 / 0.28, abs=0.3)


@pytest.mark.fault("time limit")
def test_ppo_values_a_time_limit_by_what_would_follow():
    loop = make_loop(ft.PPO(**QUICK_PPO, gamma=0.9), Constant(spaces.Discrete(2)))
    loop.advance(60)
    critic = jax.device_get(loop.learner.state.nets.net.critic)
    assert critic(jnp.ones((1, 1)))[0, 0] == pytest.approx(10, abs=0.2)


@pytest.mark.parametrize(
    "algo",
    [
        ft.SAC(**QUICK),
        ft.SAC(**QUICK, policy_delay=2, layer_norm=True, normalise_rewards=True),
        ft.TQC(**QUICK, quantiles=5),
        ft.CrossQ(**QUICK, critic_hidden=(32,)),
        ft.TD3(**QUICK),
        ft.DDPG(**QUICK),
        ft.PPO(**QUICK_PPO),
    ],
    ids=["sac", "delayed-sac", "tqc", "crossq", "td3", "ddpg", "ppo"],
)
@pytest.mark.fault("uneven bounds")
@pytest.mark.every(7)
def test_the_best_action_is_found_within_uneven_float64_bounds(algo):
    low, high, best = np.array([0.0, -10]), np.array([1.0, 30]), np.array([0.2, -4])
    env = Bandit(
        spaces.Box(low, high, dtype=np.float64),
        lambda _, action: -10 * np.abs((action - best) / (high - low)).sum(),
        spaces.Box(1, 1.001, (1,), np.float64),
    )
    action = train(algo, env, 6000).policy(np.ones(1))
    assert np.abs((action - best) / (high - low)).max() < 0.07


@pytest.mark.parametrize(
    "algo",
    [
        ft.DQN(**QUICK),
        ft.DQN(**QUICK, double=False, duelling=False, n_step=1),
        ft.PPO(**QUICK_PPO),
        ft.PPO.preset("a2c", hidden=(32,), learning_rate=0.01),
        ft.SAC(**QUICK),
        ft.PQN(**QUICK_PQN),
    ],
    ids=["dqn", "plain-dqn", "ppo", "a2c", "sac", "pqn"],
)
@pytest.mark.fault("discrete start")
@pytest.mark.every(4)
def test_discrete_spaces_that_start_below_zero(algo):
    three = spaces.Discrete(3, start=-1)
    run = train(algo, lambda: Bandit(three, lambda seen, x: float(x == -seen), three), 1500)
    assert run.policy([-1, 0, 1]).tolist() == [1, 0, -1]
    assert run.policy(1) == -1


@pytest.mark.parametrize("best", [[1, 3], [[1, 0], [3, 2]]])
@pytest.mark.fault("multi-discrete")
@pytest.mark.every(4)
def test_ppo_chooses_each_value_of_a_multi_discrete_action(best):
    space = spaces.MultiDiscrete([2, 5] if np.ndim(best) == 1 else [[2, 3], [4, 5]])
    run = train(ft.PPO(**QUICK_PPO), Bandit(space, lambda _, action: np.sum(action == best)), 2000)
    assert run.policy([1.0]).tolist() == best


MIXED = spaces.Dict(
    amount=spaces.Box(0, 10, (1,)), item=spaces.Discrete(3, start=1), flags=spaces.MultiBinary(2)
)


def pay_for_mixed(_, action):
    right = (action["item"] == 2) + np.sum(action["flags"] == [1, 0])
    return float(right - abs(action["amount"][0] - 7) / 2)


@pytest.mark.parametrize(
    "algo",
    [
        ft.PPO(**QUICK_PPO),
        ft.PPO(**QUICK_PPO, memory="lstm", memory_size=4, sequence_length=4),
        ft.VPG(hidden=(16,), num_envs=4, rollout_length=8, learning_rate=0.02),
        ft.TRPO(hidden=(16,), num_envs=4, rollout_length=64, max_kl=0.03),
        ft.VTrace(hidden=(16,), num_envs=8, batch_size=8, rollout_length=2, learning_rate=0.01),
        ft.VMPO(hidden=(16,), num_envs=8, rollout_length=2, target_period=2, learning_rate=0.01),
        ft.BC(hidden=(16,), batch_size=32),
    ],
    ids=["ppo", "ppo-lstm", "vpg", "trpo", "vtrace", "vmpo", "bc"],
)
@pytest.mark.every(7)
def test_each_part_of_a_hybrid_action_is_learned(algo):
    source = functools.partial(Bandit, MIXED, pay_for_mixed)
    if algo.needs_dataset:
        logged = {"amount": np.full((9, 1), 7.0), "item": np.full(9, 2), "flags": [[1, 0]] * 9}
        ones = np.ones((9, 1))
        source = ft.Dataset.from_arrays(
            observations=ones, actions=logged, rewards=ones, terminations=ones, action_space=MIXED
        )
    # TRPO's steps keep their size at the optimum, so its mean settles only as its noise shrinks.
    steps = 16_000 if isinstance(algo, ft.TRPO) else 4000
    action = train(algo, source, steps).actor().step(np.ones(1))
    assert (action["item"], action["flags"].tolist()) == (2, [1, 0])
    assert action["amount"][0] == pytest.approx(7, abs=0.7)


@pytest.mark.fault("dtypes")
def test_every_kind_of_observation_is_read_and_images_stay_bytes():
    seen = spaces.Dict(
        {
            "image": spaces.Box(0, 255, (2, 2, 1), np.uint8),
            "rest": spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])]),
        }
    )
    env = Bandit(spaces.Discrete(2), lambda x, action: float(action == x["rest"][0][1]), seen)
    run = train(ft.DQN(**QUICK), env, 1500)
    assert ft.evaluate(run, env, episodes=50).mean == 1
    images = run.dataset().observations["image"]
    assert (images.dtype, images.shape, images.max()) == (np.uint8, (1500, 2, 2, 1), 255)


@pytest.mark.every(4)
def test_td3bc_beats_a_random_log_and_clones_it_when_alpha_is_zero():
    rng = np.random.default_rng(0)
    side, actions = rng.choice([-1.0, 1.0], (2000, 1)), rng.uniform(10, 20, (2000, 1))
    data = ft.Dataset.from_arrays(
        observations=1000 + side,
        actions=actions,
        rewards=-np.abs(actions - 15 - 3 * side),
        terminations=np.ones(2000),
    )
    for alpha, expected in [(2.5, [12, 18]), (0, [15, 15])]:
        algo = ft.TD3BC(hidden=(32, 32), batch_size=64, learning_rate=1e-3, alpha=alpha)
        run = train(algo, data, 3000)
        assert run.policy([[999], [1001]])[:, 0] == pytest.approx(expected, abs=0.6)
