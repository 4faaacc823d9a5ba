"""One seed gives one result, however the run is cut."""

import os
import signal

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from toys import (
    SMALL,
    SMALL_PPO,
    Counter,
    JaxCounter,
    Tally,
    Witness,
    assert_same_arrays,
    checkpoint,
    small,
    train,
    untimed,
)

import fulltilt as ft


def random_log(seed=0):
    rng = np.random.default_rng(seed)
    return ft.Dataset.from_arrays(
        observations=rng.normal(size=(300, 3)),
        actions=rng.uniform(-2, 2, (300, 1)),
        rewards=rng.normal(size=300),
        terminations=rng.random(300) < 0.1,
    )


def two_counters():
    return SyncVectorEnv([lambda: Counter(7), lambda: Counter(11)])


NORMALISED = {"normalise_observations": True, "normalise_rewards": True}
CASES = {
    "sac-fused": (ft.SAC(**SMALL), "Pendulum-v1", {}),
    "dqn-fused": (ft.DQN(**SMALL, num_envs=3, updates_per_step=0.3), "CartPole-v1", {}),
    "ppo-fused": (ft.PPO(**SMALL_PPO, anneal_learning_rate=True), "Acrobot-v1", {}),
    "td3bc-dataset": (ft.TD3BC(hidden=(128, 128)), random_log(), {"precision": "bfloat16"}),
    "td3-lagged": (ft.TD3(**SMALL, num_envs=2), "Pendulum-v1", {"twin": False}),
    "ddpg-in-order": (ft.DDPG(**SMALL), "Pendulum-v1", {"twin": False, "lag": 0}),
    "ppo-mujoco": (ft.PPO(**SMALL_PPO, **NORMALISED, num_envs=2), "Hopper-v5", {}),
    "qprop-overlapped": (small("qprop", critic_first=True), "Pendulum-v1", {"twin": False}),
    "memory-vector": (Witness(), two_counters, {"lag": 30}),
    "memory-fused": (Witness(), JaxCounter(7), {}),
}


AS_FOR_USERS = dict.fromkeys(("sac-fused", "td3bc-dataset", "td3-lagged"), pytest.mark.optimised)


@pytest.mark.parametrize("case", [pytest.param(x, marks=AS_FOR_USERS.get(x, ())) for x in CASES])
@pytest.mark.every(3)
def test_an_interrupted_run_ends_bit_for_bit_as_an_unbroken_one(case):
    algo, source, options = CASES[case]

    def interrupt(row):
        if row["steps"] >= 100:
            os.kill(os.getpid(), signal.SIGINT)

    train(algo, source, 250, out="whole", log_every=37, **options)
    with pytest.raises(KeyboardInterrupt, match="saved in cut"):
        train(algo, source, 250, out="cut", log_every=37, callback=interrupt, **options)
    stopped = ft.load("cut", algo=algo).summary
    assert stopped["status"] == "interrupted"
    assert 100 <= stopped["steps"] < 200
    ft.resume("cut", algo=algo, source=None if isinstance(source, str) else source, quiet=True)
    assert_same_arrays(checkpoint("cut"), checkpoint("whole"))
    assert untimed("cut") == untimed("whole")


@pytest.mark.parametrize("twin", [True, False], ids=["fused", "stepped"])
@pytest.mark.every(2)
@pytest.mark.fault("seeding")
def test_the_seed_alone_decides_the_result(twin):
    def result(seed, **options):
        rows = []
        options |= {"seed": seed, "twin": twin, "callback": rows.append, "eval_episodes": 2}
        run = train(ft.SAC(**SMALL), "Pendulum-v1", 300, **options)
        return rows[-1]["eval_return"], run.dataset().checksum(), run.policy(np.ones(3)).tolist()

    first = result(0, eval_every=300, log_every=300)
    assert result(0, eval_every=70, log_every=7) == first
    assert all(a != b for a, b in zip(result(1, eval_every=300), first, strict=True))


@pytest.mark.every(3)
def test_an_extended_run_equals_a_longer_one_and_keeps_its_planned_length():
    algo = ft.TD3(**SMALL, num_envs=2)
    longer = train(algo, "Pendulum-v1", 400, twin=False)
    train(algo, "Pendulum-v1", 150, twin=False, out="run")
    extended = ft.resume("run", steps=400, quiet=True)
    assert_same_arrays(extended.policy.arrays, longer.policy.arrays)
    assert (extended.summary["steps"], ft.load("run").policy.task.steps) == (400, 150)
    with pytest.raises(ft.InputError, match="new total"):
        ft.resume("run", steps=100)


class Unseeded(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int.from_bytes(os.urandom(4)))


def test_episodes_that_cannot_be_played_again_are_cut_and_the_run_says_so(capsys):
    train(Tally(), Unseeded, 7, out="run")
    data = ft.resume("run", steps=12, source=Unseeded, algo=Tally()).dataset()
    assert "new ones begin" in capsys.readouterr().err
    assert data.episode_returns.tolist() == [5, 2, 5]


def test_a_folder_never_names_code_to_run():
    train(ft.DDPG(**SMALL), "toys:Counter-v0", 30, out="run")
    with pytest.raises(ft.InputError, match="--source"):
        ft.resume("run", steps=40)
    with pytest.raises(ft.InputError, match="--env"):
        ft.evaluate("run")
    assert ft.resume("run", steps=40, source="toys:Counter-v0", quiet=True).summary["steps"] == 40
    train(Tally(), Counter, 5, out="own")
    with pytest.raises(ft.InputError, match=r"toys\.Tally.*algo="):
        ft.load("own")


def test_other_data_is_refused():
    train(Tally(), random_log(0), 5, out="run")
    with pytest.raises(ft.InputError, match="differs"):
        ft.resume("run", steps=9, source=random_log(1), algo=Tally())
