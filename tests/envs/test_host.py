"""What reaches replay from environments on the host."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from toys import Counter, JaxCounter, Tally, assert_same_arrays, box, train

import fulltilt as ft
from fulltilt.envs import episodes
from fulltilt.envs.environment import Environment

MAKERS = [functools.partial(Counter, 3), functools.partial(Counter, 5)]


def assert_counts_up(data, steps):
    assert len(data) == steps
    np.testing.assert_array_equal(data.next_observations, data.observations + np.float32([1, 0]))
    going = ~(data.terminations | data.truncations)[:-1]
    np.testing.assert_array_equal(data.next_observations[:-1][going], data.observations[1:][going])


@pytest.mark.parametrize("wrap", [lambda env: env, VectorWrapper], ids=["plain", "wrapped"])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.fault("autoreset")
def test_a_reset_is_never_learned_from(mode, wrap):
    run = train(Tally(), wrap(SyncVectorEnv(MAKERS, autoreset_mode=mode)), 120)
    data = run.dataset()
    assert run.algo.num_envs == 2
    assert_counts_up(data, 120)
    assert data.episode_returns.tolist() == [3] * 20 + [5] * 12


def test_worker_processes_give_what_one_process_gives():
    env = AsyncVectorEnv(MAKERS, context="spawn")
    apart, together = (train(Tally(), e, 120).dataset() for e in (env, SyncVectorEnv(MAKERS)))
    env.close()
    assert apart.checksum() == together.checksum()


def test_an_environment_that_gets_far_ahead_is_cut_not_spliced():
    env = VectorWrapper(SyncVectorEnv([lambda: Counter(1), lambda: Counter(10_000)]))
    data = train(Tally(), env, 600).dataset()
    assert_counts_up(data, 600)
    assert data.truncations[300:-1].any()


def test_a_natively_vectorised_environment():
    data = train(Tally(), gym.make_vec("CartPole-v1", 3), 300).dataset()
    moved = data.observations[:, 0] + 0.02 * data.observations[:, 1]
    np.testing.assert_allclose(data.next_observations[:, 0], moved, atol=1e-6)
    assert data.terminations.sum() > 20
    assert (data.rewards == 1).all()


@pytest.mark.fault("autoreset")
def test_an_unknown_way_of_resetting_is_refused():
    env = gym.make_vec("CartPole-v1", 2)
    env.metadata = {}
    with pytest.raises(ft.InputError, match="autoreset_mode"):
        train(Tally(), env, 10)


class Reusing(Counter):
    def __init__(self):
        super().__init__()
        self.array = np.zeros(2, np.float32)

    def observe(self):
        self.array[:] = super().observe()
        return self.array


@pytest.mark.parametrize(
    "wrap", [lambda make: make(), lambda make: SyncVectorEnv([make], copy=False)]
)
@pytest.mark.fault("reused array")
def test_an_environment_may_reuse_its_array(wrap):
    reused, fresh = (train(Tally(), wrap(make), 40).dataset() for make in (Reusing, Counter))
    assert_counts_up(reused, 40)
    assert reused.checksum() == fresh.checksum()


@pytest.mark.parametrize("source", [Counter, JaxCounter], ids=["stepped", "fused"])
@pytest.mark.fault("repeated seeds")
def test_starts_differ_between_environments_and_episodes(source):
    data = train(Tally(num_envs=4), source, 80).dataset()
    assert_counts_up(data, 80)
    assert len(set(data.observations[:, 1])) == 16


def test_an_observation_of_the_wrong_size_is_refused():
    env = Counter()
    env.observation_space = box(3)
    with pytest.raises(ft.InputError, match=r"shape is \(2,\). Correct its observation_space"):
        train(Tally(), env, 10)


def test_a_function_must_make_new_environments():
    env = Counter()
    with pytest.raises(ft.InputError, match="same environment twice"):
        train(Tally(num_envs=2), lambda: env, 10)


@pytest.mark.fault("memory growth")
def test_an_endless_episode_takes_bounded_memory_and_is_begun_anew(monkeypatch):
    monkeypatch.setattr(episodes, "LONGEST_REPLAYED", 10)

    def after(steps):
        env = Environment(Counter(length=-1))
        made = episodes.EpisodeTracker("it", env.open_batch(1), 0)
        made.begin()
        for _ in range(steps):
            made.step(np.zeros((1, 1), np.float32))
        return made

    short, restored = after(10).snapshot(), after(0)
    assert restored.restore(short)
    assert_same_arrays(restored.snapshot(), short)
    long = after(500).snapshot()
    assert len(long["actions"]) <= 10
    assert not restored.restore(long)
    assert restored.first.all()


@pytest.mark.parametrize(("noisy", "steps_sent"), [("reward", 4), ("observation", 1), (None, 4)])
def test_an_episode_that_goes_differently_is_not_taken_up_again(noisy, steps_sent):
    class Unseeded(Counter):
        steps = 0

        def step(self, action):
            observation, reward, *rest = super().step(action)
            self.steps += 1
            observation[1] += self.steps * (noisy == "observation")
            return observation, reward + self.steps * (noisy == "reward"), *rest

    env = Environment(robot := Unseeded())
    made = episodes.EpisodeTracker("it", env.open_batch(1), 0)
    made.begin()
    for _ in range(4):
        made.step(np.zeros((1, 1), np.float32))
    assert made.restore(made.snapshot()) == (noisy is None)
    assert robot.steps == 4 + steps_sent


def test_copies_that_share_one_environment_are_refused():
    env = Counter()
    for source in (SyncVectorEnv([lambda: env] * 2), lambda: gym.Wrapper(env)):
        with pytest.raises(ft.InputError, match="same environment twice"):
            Environment(source).open_batch(2)


def test_an_environment_that_a_function_only_wraps_stays_open():
    closed = []

    class Closing(Counter):
        def close(self):
            closed.append(self)

    env = Closing()
    for source in (env, lambda: gym.Wrapper(env), functools.partial(gym.Wrapper, env), Closing):
        Environment(source).close()
    assert len(closed) == 1
    assert env not in closed
