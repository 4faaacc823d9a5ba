"""The rate limiter, in a simulation whose servers and learner move in any order."""

import contextlib
import random
from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fulltilt as ft
from fulltilt.cluster import rate_limiter
from fulltilt.cluster.rate_limiter import Arrival
from fulltilt.engine.schedule import UpdateSchedule


def limiter_for(algo, sizes, lag):
    return rate_limiter.for_plan(UpdateSchedule(algo.plan(), False, actors=True), sizes, lag)


def simulate(limiter, seed, iterations=40, learner_speed=0.3):
    """Returns each batch, as (server, version) for each unroll, and the most that were pending."""
    chance, sizes, schedule = random.Random(seed), limiter.sizes, limiter.schedule
    # The first server is far slower than the rest.
    speeds = [0.05, *[1] * (len(sizes) - 1)]
    playing, batches, learned, pending, most = [deque() for _ in sizes], [], 0, 0, 0
    for server in range(len(sizes)):
        limiter.join(server)
    while len(batches) < iterations:
        version = schedule.updates_after(learned)
        for server in limiter.grants(len(batches), version):
            playing[server].append(version)
            pending += sizes[server]
        most = max(most, pending)
        if len(batches) - learned < 2 and (batch := limiter.take(len(batches))):
            batches.append([(unroll.packed, unroll.mean_version) for unroll in batch])
            pending -= len(batch)
            continue
        busy = [server for server, rounds in enumerate(playing) if rounds]
        assert busy or learned < len(batches), "Everything waits for something else."
        if learned < len(batches) and (not busy or chance.random() < learner_speed):
            learned += 1
            continue
        (server,) = chance.choices(busy, [speeds[x] for x in busy])
        if chance.random() < 0.03:
            assert limiter.lose(server)
            pending -= sizes[server] * len(playing[server])
            playing[server].clear()
            limiter.join(server)
        else:
            limiter.deliver(server, [Arrival(server, 1, playing[server].popleft())] * sizes[server])
    return batches, most


def largest_lag(limiter, batches):
    after = limiter.schedule.updates_after
    return max(after(n) - version for n, batch in enumerate(batches) for _, version in batch)


@settings(max_examples=80)
@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=4),
    st.integers(1, 7),
    st.sampled_from([None, 0, 0, 1, 3]),
    st.booleans(),
    st.integers(0, 99),
)
def test_the_lag_and_the_queue_stay_bounded_and_nothing_deadlocks(
    sizes, width, extra, replay, seed
):
    shape = {"num_envs": sum(sizes), "batch_size": width}
    algo = ft.R2D2(**shape, learning_starts=100) if replay else ft.VTrace(**shape)
    limiter = limiter_for(algo, sizes, None)
    if extra is not None:
        # The least bound that is accepted, or a little more.
        for lag in range(1000):
            with contextlib.suppress(ft.InputError):
                limiter_for(algo, sizes, lag)
                break
        limiter = limiter_for(algo, sizes, lag + extra)
    batches, most = simulate(limiter, seed)
    assert {len(batch) for batch in batches} == {limiter.schedule.width}
    assert most < 2 * sum(sizes) + width
    if extra is not None:
        assert largest_lag(limiter, batches) <= limiter.max_lag


def test_with_no_bound_a_slow_server_holds_nobody_up():
    limiter = limiter_for(ft.VTrace(num_envs=12, batch_size=4), [4, 4, 4], None)
    batches, _ = simulate(limiter, 0, 200, learner_speed=1)
    assert 0 < sum(batch[0][0] == 0 for batch in batches) < 40
    assert largest_lag(limiter, batches) > 10


@pytest.mark.parametrize("lag", [None, 20])
def test_ppo_gets_one_rollout_of_every_environment_in_their_order(lag):
    algo = ft.PPO(num_envs=5, rollout_length=8, minibatch_size=20)
    limiter = limiter_for(algo, [2, 3], lag)
    batches, _ = simulate(limiter, 0)
    assert all([server for server, _ in batch] == [0, 0, 1, 1, 1] for batch in batches)
    assert largest_lag(limiter, batches) == (lag or 0)


def test_a_bound_that_cannot_be_kept_is_refused_with_one_that_can():
    with pytest.raises(ft.InputError, match="Use at least 3"):
        limiter_for(ft.VTrace(num_envs=16, batch_size=4), [16], 2)
