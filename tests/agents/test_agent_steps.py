"""The rectangle of steps, against a list of each agent's own."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.core.errors import InputError
from fulltilt.engine.collectors import agent_steps
from fulltilt.engine.collectors.agent_steps import AgentSteps

SEATS, LENGTH = 3, 4
# A step is its episode, its number in that, and whether it was the last.
COLUMNS = [np.zeros(SEATS, int), np.zeros(SEATS, int), np.zeros(SEATS, bool)]


def played(acting, ending, ticks, seed=0, restore_at=None):
    """Returns the columns of all the rollouts, the steps played, and the most that ever waited."""
    steps, random = AgentSteps(COLUMNS, LENGTH), np.random.default_rng(seed)
    episode, number, rollouts, count, most = np.arange(SEATS), np.zeros(SEATS, int), [], 0, 0
    for tick in range(ticks):
        seats = np.flatnonzero(random.random(SEATS) < acting)
        steps.start(seats, [episode, number])
        if tick == restore_at:
            saved, steps = steps.snapshot(), AgentSteps(COLUMNS, LENGTH)
            steps.restore(saved)
        ended = np.isin(np.arange(SEATS), seats) & ending(random, number)
        steps.finish(seats, [ended], ended)
        number[seats] += 1
        episode[ended], number[ended], count = episode[ended] + SEATS, 0, count + len(seats)
        while rollout := steps.take():
            rollouts.append(rollout)
        most = max(most, steps.waiting)
    return [np.concatenate(x) for x in zip(*rollouts, strict=True)], count - steps.waiting, most


@given(st.lists(st.sampled_from([0.1, 0.5, 1]), min_size=3, max_size=3), st.integers(0, 99))
def test_every_step_is_taken_once_and_a_column_leaves_an_episode_only_at_its_end(acting, seed):
    def ending(random, number):
        return (random.random(SEATS) < 0.2) | (number == 5)

    (episode, number, ended), taken, most = played(acting, ending, 400, seed)
    assert len(set(zip(episode.ravel(), number.ravel(), strict=True))) == episode.size == taken
    assert ((episode[1:] == episode[:-1]) == ~ended[:-1]).all()
    assert (number[1:] == np.where(ended[:-1], 0, number[:-1] + 1)).all()
    # The slowest agent's longest episodes last about a hundred ticks.
    assert most < 300
    again = played(acting, ending, 400, seed, restore_at=200)[0]
    np.testing.assert_array_equal(again, (episode, number, ended))


@pytest.mark.parametrize("length", [1, 3, 10**9])
def test_agents_that_always_act_leave_nothing_over(length):
    _, taken, most = played(1, lambda _, number: number == length - 1, 40)
    assert (taken, most) == (40 * SEATS, (LENGTH - 1) * SEATS)


def test_an_agent_that_never_acts_in_an_endless_episode_is_explained(monkeypatch):
    monkeypatch.setattr(agent_steps, "_MOST_WAITING_BYTES", 1000)
    with pytest.raises(InputError, match="time limit"):
        played([1, 1, 0], lambda _, number: number < 0, 400)
