"""Relabelled transitions, against a plain list of steps."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import pytest
from gymnasium import spaces
from toys import box

import fulltilt as ft
from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Task, step_spec
from fulltilt.core.plan import Hindsight
from fulltilt.core.spaces import ObservationSpec
from fulltilt.core.step_spec import ACTION_MASK, Steps
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.samplers.hindsight import Goals, HindsightSampler, rescore
from fulltilt.samplers.transitions import TransitionSampler

CAPACITY, ENVS, LENGTH, DRAWS, GAMMA, HISTORY = 12, 2, 3, 6_000, 0.5, 2
# A goal is a place, and the number of the step that reached it, which shows where it came from.
SPACE = spaces.Dict(achieved_goal=box(2), desired_goal=box(2), observation=box(1))
TASK = Task(ObservationSpec.of(SPACE), ActionSpec.of(spaces.Discrete(2)), 1, masked=True)
SPEC = step_spec(ft.DQN(history=HISTORY), TASK)
OWN = -1


class Step(NamedTuple):
    number: int
    episode: int
    place: int
    goal: int
    terminated: bool
    truncated: bool
    crashed: bool
    is_stuck: bool


def reached(achieved, desired):
    return achieved[0][:, 0] == desired[0][:, 0]


def reward_of(achieved, desired):
    return reached(achieved, desired).astype("float32") - 1


def play(rng, env, count, success_ends):
    steps, episode, goal = [], 0, 0
    for time in range(count):
        place, crashed, truncated = rng.integers(4), rng.random() < 0.1, rng.random() < 0.1
        crashed &= place != goal
        terminated = crashed or (success_ends and place == goal)
        is_stuck = terminated and rng.random() < 0.3
        steps.append(
            Step(100 * env + time, episode, place, goal, terminated, truncated, crashed, is_stuck)
        )
        if terminated or truncated:
            episode, goal = episode + 1, rng.integers(4)
    return steps


def as_stored(envs):
    def column(value, dtype=np.float32):
        return np.array([[value(step) for step in row] for row in zip(*envs, strict=True)], dtype)

    desired, number = column(lambda x: [x.goal, OWN]), column(lambda x: [x.number])
    mask = {ACTION_MASK: column(lambda x: [not x.is_stuck] * 2, np.uint8)}
    return Steps(
        observation=(np.zeros_like(desired), desired, number),
        action=column(lambda x: 0, np.int32),
        reward=column(lambda x: (x.place == x.goal) - 1),
        terminated=column(lambda x: x.terminated, bool),
        truncated=column(lambda x: x.truncated, bool),
        next_observation=(column(lambda x: [x.place, x.number]), desired, number),
        info=mask,
        next_info=mask,
    )


@functools.cache
def compiled(strategy, n_step, says_what_ends, in_jax):
    terminated, success_reward = (reached, None) if says_what_ends else (None, 0.0)
    goals = Goals((0,), (1,), reward_of, terminated, success_reward, in_jax)
    plain = TransitionSampler(DRAWS, GAMMA, n_step=n_step)
    sampler = HindsightSampler(plain, Hindsight(3, strategy), goals)
    sample = jax.jit(lambda buffer: sampler.sample(buffer, SPEC, DRAWS, jax.random.key(0))[0])
    return sampler, jax.jit(sampler.add), sample


def expected(episode, start, place, n_step, success_ends):
    """The return and the discount of the transition that begins with `episode[start]`."""
    total, discount = 0.0, 1.0
    for step in episode[start : start + n_step]:
        total += discount * ((step.place == place) - 1)
        discount *= GAMMA
        if step.crashed or step.is_stuck or (success_ends and step.place == place):
            return total, 0.0
    return total, discount


@pytest.mark.parametrize(
    ("strategy", "n_step", "says_what_ends", "in_jax"),
    [
        ("future", 3, False, False),
        pytest.param("future", 3, True, True, marks=pytest.mark.every(3)),
        pytest.param("final", 1, True, False, marks=pytest.mark.every(3)),
        pytest.param("episode", 2, False, True, marks=pytest.mark.every(3)),
    ],
)
def test_relabelling_matches_a_plain_reference(strategy, n_step, says_what_ends, in_jax):
    sampler, add, sample = compiled(strategy, n_step, says_what_ends, in_jax)
    # The buffer is part full, or has wrapped around, or had its episodes cut by a resume.
    for seed, (count, cut_at) in enumerate([(9, None), (30, None), (30, 24), (39, 30)]):
        success_ends, rng = says_what_ends or seed != 1, np.random.default_rng(seed)
        envs = [play(rng, env, count, success_ends) for env in range(ENVS)]
        assert any(step.place == step.goal for steps in envs for step in steps)
        buffer = sampler.empty_buffer(ReplayBuffer.shapes(SPEC, CAPACITY, ENVS), (), False)
        for start in range(0, count, LENGTH):
            buffer = buffer.cut() if start == cut_at else buffer
            buffer = add(buffer, as_stored([steps[start : start + LENGTH] for steps in envs]))
        batch = jax.device_get(sample(buffer))
        batch = batch if in_jax else rescore(batch, sampler.goals, GAMMA)

        episodes = {}
        for step in (step for steps in envs for step in steps[-CAPACITY:]):
            env, time = divmod(step.number, 100)
            episodes.setdefault((env, step.episode, time >= (cut_at or 0)), []).append(step)
        wanted = set()
        for episode in episodes.values():
            for i, step in enumerate(episode):
                sources = {"future": episode[i:], "final": episode[-1:], "episode": episode}
                for goal in [(step.goal, OWN), *((x.place, x.number) for x in sources[strategy])]:
                    last = episode[: i + n_step][-1]
                    if goal[1] == OWN:
                        total, discount = expected(episode, i, step.goal, n_step, False)
                        discount *= not last.terminated
                    else:
                        total, discount = expected(episode, i, goal[0], n_step, success_ends)
                    wanted.add((step.number, last.number, *goal, total, discount))

        (_, goal, number), (_, next_goal, last) = batch.observation, batch.next_observation
        columns = (number[:, -1], last[:, -1], goal[:, -1], batch.reward, batch.discount)
        assert set(map(tuple, np.column_stack(columns).tolist())) == wanted
        relabelled = goal[:, -1, 1] != OWN
        assert relabelled.mean() == pytest.approx(3 / 4, abs=0.02)
        # Every frame of both stacks has the one goal.
        frames = np.concatenate([goal, next_goal], axis=1)[relabelled]
        assert (frames == frames[:, :1]).all()
