"""Workers on this machine, with no learner."""

import contextlib
import functools
import threading

import gymnasium as gym
import numpy as np
import psutil
import pytest
from plain_envs import Faulty, Ticker, WithoutJax
from toys import Tally, train

import fulltilt as ft
from fulltilt.core.errors import WorkerError
from fulltilt.envs.environment import Environment
from fulltilt.envs.episodes import EpisodeTracker
from fulltilt.envs.workers import sizing
from fulltilt.envs.workers.pool import WorkerConfig
from fulltilt.envs.workers.processes import ProcessPool
from fulltilt.envs.workers.synchronous import SynchronousWorkers


@contextlib.contextmanager
def episodes_of(source, envs, workers, warn=pytest.fail, restarts=1, timeout=60):
    env, before = Environment(source), psutil.Process().children(recursive=True)
    with contextlib.ExitStack() as stack:
        batch = None if workers else env.open_batch(envs)
        if workers:
            pool = ProcessPool(
                env.worker_factory(), WorkerConfig(envs, workers, timeout, restarts, warn)
            )
            batch = SynchronousWorkers(stack.enter_context(contextlib.closing(pool)))
        episodes = EpisodeTracker("it", batch, 0)
        episodes.begin()
        yield episodes
    assert psutil.Process().children(recursive=True) == before


def played(episodes, steps):
    actions = np.random.default_rng(0).integers(2, size=(steps, episodes.batch.count))
    rows = [(*episodes.observation, *(x := episodes.step(a))[0], *x[1:4]) for a in actions]
    return [np.stack(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize(("source", "steps"), [(Ticker, 30), ("ALE/Breakout-v5", 40)])
def test_workers_give_what_one_process_does(source, steps):
    with episodes_of(source, 3, 0) as alone, episodes_of(source, 3, 2) as shared:
        for got, wanted in zip(played(shared, steps), played(alone, steps), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_worker_loads_no_jax_and_makes_an_id_that_only_the_learner_registered(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Local-v0", WithoutJax, max_episode_steps=2)
    monkeypatch.setitem(gym.registry, "Local-v0", spec)
    with episodes_of("Local-v0", 1, 1) as episodes:
        assert played(episodes, 4)[4][:, 0].tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("raise", r"raised ZeroDivisionError.*in fail.*the simulator broke"),
        ("exit", "exited with status 7"),
        ("crash", "ended by signal 11.*in fail"),
        ("freeze", r"no answer for 1 s.*in fail"),
    ],
)
@pytest.mark.fault("dead or hung worker")
def test_a_failed_worker_is_named_and_restarted_so_many_times(how, said):
    warnings, source = [], functools.partial(Faulty, how)
    with episodes_of(source, 2, 1, warnings.append, timeout=1) as episodes:
        observation, next_observation, reward, terminated, truncated = (
            x[9] for x in played(episodes, 19)
        )
        assert (
            (observation == next_observation).all()
            and truncated.all()
            and not (reward.any() or terminated.any())
        )
        with pytest.raises(WorkerError, match=rf"(?s)Worker 0 \(environments 0 to 1\).*{said}"):
            played(episodes, 1)
    assert len(warnings) == 1
    assert "Restart 1 of 1" in warnings[0]


def test_an_observation_that_does_not_fit_is_bad_input_and_no_cause_for_a_restart():
    def misdeclared():
        env = Ticker()
        env.observation_space = gym.spaces.Box(0, 1, (3,))
        return env

    with (
        pytest.raises(ft.InputError, match=r"Worker 0.*observation_space"),
        episodes_of(misdeclared, 1, 1),
    ):
        pass


@pytest.mark.parametrize(
    ("wall", "busy", "envs", "cores", "steps", "best"),
    [
        (5e-3, 5e-5, 32, 2, 10**5, 32),
        (5e-3, 5e-5, 32, 2, 100, 0),
        (1e-3, 1e-3, 32, 8, 10**6, 8),
        (1e-3, 1e-3, 32, 1, 10**6, 0),
        (1e-5, 1e-5, 16, 64, 10**6, 0),
    ],
)
def test_the_number_of_workers_follows_from_the_time_of_a_step(
    wall, busy, envs, cores, steps, best
):
    assert sizing.best_count(sizing.StepTime(wall, busy), envs, cores, steps) == best


def test_waiting_is_trained_on_from_working():
    step = sizing.time_and_close(
        Environment(functools.partial(Ticker, 0.01)).worker_factory().open_batch(1)
    )
    assert step.wall > 0.005
    assert step.busy < step.wall / 5


def test_an_emulators_own_thread_counts_as_working():
    step = sizing.time_and_close(Environment("ALE/Pong-v5").worker_factory().open_batch(1))
    assert step.busy > step.wall / 2


def test_what_cannot_reach_a_worker_is_refused():
    lock = threading.Lock()
    with pytest.raises(ft.InputError, match="cannot be sent to a worker"):
        train(Tally(), lambda: lock and Ticker(), 10, workers=1)
    with pytest.raises(ft.InputError, match="an id, or a function"):
        train(Tally(), Ticker(), 10, workers=1)
