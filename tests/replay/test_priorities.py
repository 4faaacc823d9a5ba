import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from toys import box

from fulltilt.core.actions import ActionSpec
from fulltilt.core.spaces import ObservationSpec
from fulltilt.core.step_spec import Steps, StepSpec
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.replay.priorities import Priorities
from fulltilt.samplers.transitions import TransitionSampler

find, assign = jax.jit(Priorities.find), jax.jit(Priorities.set)


def holding(values, capacity=None):
    return assign(
        Priorities.empty(capacity or len(values)), np.arange(len(values)), np.float32(values)
    )


@pytest.mark.parametrize("capacity", [1000, 1023, 1024])
@pytest.mark.every(2)
def test_slots_are_drawn_in_proportion_to_their_priority(capacity):
    rng = np.random.default_rng(0)
    values = rng.uniform(0.2, 5, capacity)
    counts = np.bincount(find(holding(values), rng.random(200_000)), minlength=capacity)
    assert stats.chisquare(counts, 200_000 * values / values.sum()).pvalue > 0.01


@pytest.mark.parametrize(("filled", "capacity"), [(1, 1), (1, 300), (17, 17), (257, 5000)])
def test_draws_at_either_end_land_on_filled_slots(filled, capacity):
    tree = holding(np.full(filled, 0.1), capacity)
    assert find(tree, np.float32([0, 1, 1.0001])).tolist() == [0, filled - 1, filled - 1]


@pytest.mark.fault("priorities")
def test_no_priority_can_break_the_tree():
    tree = assign(holding([2, 2, 2, 2]), np.arange(4), np.float32([0, np.nan, np.inf, 3]))
    assert tree.of(jnp.arange(4)).tolist() == pytest.approx([1e-6, 2, 2, 3])
    assert tree.largest == 3
    assert find(holding([0, 0]), np.float32([0.25, 0.75])).tolist() == [0, 1]


def test_sums_do_not_drift():
    tree = holding(np.ones(300))
    for value in (1e12, 1):
        tree = assign(tree, np.array([7]), np.float32([value]))
    assert tree.levels[-1].sum() == 300


@pytest.mark.parametrize("size", [1, 32, 512])
@pytest.mark.fault("priorities")
@pytest.mark.every(2)
def test_sampling_returns_when_the_newest_step_holds_nearly_all_priority(size):
    spec = StepSpec(ObservationSpec.of(box(1)), ActionSpec.of(box(1)))
    shapes = ReplayBuffer.shapes(spec, 333, 1)
    sampler = TransitionSampler(size, 0.5, n_step=20, prioritised=True)

    def steps(start, end):
        value = jnp.arange(start, end, dtype=float)[:, None, None]
        never = value[..., 0] < 0
        return Steps((value,), value, value[..., 0], never, never, (value + 1,))

    @jax.jit
    def draw():
        buffer = ReplayBuffer.empty(shapes, prioritised=True).add(steps(0, 199))
        buffer = buffer._replace(priorities=buffer.priorities._replace(largest=1e6)).add(
            steps(199, 200)
        )
        return sampler.sample(buffer, spec, size, jax.random.key(0))[0]

    batch = draw()
    assert batch.action.max() == np.median(batch.action) == 199
    newest = [x[-1].item() for x in (batch.reward, batch.discount, batch.priority)]
    assert newest == [199, 0.5, 1e6]
