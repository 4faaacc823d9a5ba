"""Unrolls as a server gathers and packs them, against lists of whole steps."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fulltilt.core.experience import Rollout, TimeStep
from fulltilt.core.plan import Plan, Stage
from fulltilt.core.spaces import Part
from fulltilt.core.step_spec import StepSpec
from fulltilt.engine.distributed.unroll_queue import UnrollQueue
from fulltilt.replay.sequence_buffer import Unrolls
from fulltilt.replay.unrolls import UnrollFormat
from fulltilt.samplers.sequences import SequenceSampler, as_batch

LENGTH, STACK = 3, (4, 36, 36)
PARTS = (Part(("image",), "pixels", STACK), Part(("vector",), "real", (100,)))
ENVS = st.lists(st.integers(0, 2), min_size=1, max_size=3, unique=True).map(sorted)
EVENTS = st.lists(
    st.tuples(ENVS, st.sampled_from(["step"] * 6 + ["end", "end", "jump", "fail"])),
    min_size=10,
    max_size=50,
)


class Player:
    """Random steps of one environment, whose images are stacks of its latest frames."""

    def __init__(self, env):
        self.env, self.random = env, np.random.default_rng(env)
        self.reset()

    def reset(self):
        self.observation, self.first = (self.frames(4), self.numbers(100)), True

    def frames(self, count):
        return self.random.integers(0, 256, (count, *STACK[1:]), np.uint8)

    def numbers(self, *shape):
        return self.random.random(shape, np.float32)

    def step(self, event="step"):
        moved = np.concatenate([self.observation[0][1:], self.frames(1)])
        after = (self.frames(4) if event == "jump" else moved, self.numbers(100))
        number, no = self.numbers, np.False_
        seen = TimeStep(
            self.observation, number(), number(), np.bool_(self.first), np.int32(self.env), number()
        )
        row = Rollout(
            seen, number(2), number(), number(), number(), np.bool_(event == "end"), no, after
        )
        self.observation, self.first = after, False
        if event == "end":
            self.reset()
        return row


def stacked(rows):
    return jax.tree.map(lambda *x: np.stack(x), *rows)


def sampler_with(burn_in, length=LENGTH):
    return SequenceSampler(2, length, burn_in, lambda rollout: rollout.reward[0])


@functools.cache
def layout_for(burn_in, length=LENGTH):
    plan = Plan((Stage(None, sampler_with(burn_in, length)),), 3, length)
    return UnrollFormat(stacked([Player(0).step()]), PARTS, plan)


def write(queue, envs, rows):
    leaves = jax.tree.leaves(stacked(rows))
    queue.start_rows(np.array(envs), leaves[:-5], version=0)
    queue.finish_rows(np.array(envs), leaves[-5:])


def assert_equal_trees(left, right):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), left, right)


@pytest.mark.parametrize("burn_in", [0, 2, 7])
@given(EVENTS)
def test_each_step_is_in_one_unroll_and_a_failure_loses_only_an_open_one(burn_in, events):
    layout, players = layout_for(burn_in), list(map(Player, range(3)))
    queue, played, expected = UnrollQueue(layout, 3, burn_in), [[], [], []], []
    for envs, event in events:
        if event == "fail":
            assert queue.discard(np.array(envs)) == sum(len(played[env]) % LENGTH for env in envs)
            for env in envs:
                played[env].clear()
                players[env].reset()
            continue
        for env in envs:
            played[env].append(players[env].step(event))
            if len(played[env]) % LENGTH == 0:
                padded = played[env][:1] * burn_in + played[env]
                expected.append(stacked(padded[-burn_in - LENGTH :]))
        write(queue, envs, [played[env][-1] for env in envs])

    assert len(queue) == len(expected)
    for finished, rows in zip(queue.finished, expected, strict=True):
        rows = jax.tree.map(lambda column: column[:, None], rows)
        assert_equal_trees(layout.stacked(*layout.batch([finished.unroll])), rows)
        packed = layout.pack(finished.unroll)
        sent = layout.stacked(*layout.batch([layout.unpack(packed)], layout.room_for([packed])))
        unsent = {"memory": None, "extras": None}
        assert_equal_trees(sent._replace(**unsent), rows._replace(**unsent))
        assert_equal_trees(sent.memory[0], rows.memory[0])


def test_a_packed_unroll_holds_each_frame_and_each_vector_once():
    layout, player = layout_for(0, 50), Player(0)
    queue = UnrollQueue(layout, 1)
    for _ in range(50):
        write(queue, [0], [player.step()])
    # Random bytes do not compress.
    once = (50 + 4) * 36 * 36 + (50 + 1) * 400
    assert 0.9 * once < len(layout.pack(queue.finished[0].unroll)) < 1.03 * once


@pytest.mark.parametrize("burn_in", [2, 4])
def test_a_batch_of_packed_unrolls_is_the_one_that_the_buffer_on_a_device_gives(burn_in):
    layout, sampler, player = layout_for(burn_in), sampler_with(burn_in), Player(0)
    queue, spec = UnrollQueue(layout, 1, burn_in), StepSpec(None, None)
    rows = [player.step("end" if time == 7 else "step") for time in range(4 * LENGTH)]
    for row in rows:
        write(queue, [0], [row])
    steps = sampler.to_store(jax.tree.map(lambda x: x[:, None], stacked(rows)), spec)
    shapes = jax.tree.map(
        lambda x: np.zeros((len(x) + burn_in, *x.shape[1:]), x.dtype),
        steps._replace(env=None, memory=None, extras=None),
    )
    buffer = sampler.empty_buffer(shapes, np.zeros((1, 2), np.float32), True)
    add = jax.jit(sampler.add)
    for start in range(0, len(rows), LENGTH):
        buffer = add(buffer, jax.tree.map(lambda x, t=start: x[t : t + LENGTH], steps))
    expected, slots = jax.jit(lambda x: sampler.sample(x, spec, 16, jax.random.key(0)))(buffer)
    assert len(set(slots.tolist())) >= 3

    packed = [layout.pack(queue.finished[slot].unroll) for slot in slots.tolist()]
    sent = layout.batch(list(map(layout.unpack, packed)), layout.room_for(packed))
    unrolls = sampler.to_store(jax.jit(layout.stacked)(*sent), spec)
    batch = as_batch(unrolls, burn_in, expected.priority)
    assert isinstance(batch, Unrolls)
    # A burn-in that reaches back before the first step begins an episode, which clears its memory.
    used = ~np.asarray(expected.first[0])
    assert_equal_trees(batch.memory[used], expected.memory[used])
    assert_equal_trees(batch._replace(memory=None), expected._replace(memory=None))
