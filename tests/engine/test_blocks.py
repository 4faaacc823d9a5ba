"""That a CPU's blocks dispatch little, and copy nothing. test_gpu_form.py has a GPU's."""

import collections

import jax
import numpy as np
import pytest
from toys import PLANNERS, SMALL, make_loop, small

import fulltilt as ft
from fulltilt.system import backend

LOG = ft.Dataset.from_arrays(
    observations=np.eye(9), actions=np.eye(9), rewards=np.ones(9), terminations=np.ones(9)
)


def loop_of(name, **options):
    online = dict.fromkeys(["sac", "td3", "ddpg", "ppo", "calql", "vmpo"], "Pendulum-v1")
    online |= dict.fromkeys(["vpg", "trpo", "qprop", "ipg", "stein", "mappo"], "Pendulum-v1")
    online |= dict.fromkeys(["dqn", "rainbow", "pqn", "bcq", "vtrace", "r2d2"], "CartPole-v1")
    online |= dict.fromkeys(PLANNERS, "VariedPendulum-v0")
    return make_loop(small(name), online.get(name, LOG), **options)


def traced(work, folder):
    """How often the runtime's own trace shows each event."""
    with jax.profiler.trace(folder):
        work()
    trace = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    lines = (line for plane in trace.planes for line in plane.lines)
    return collections.Counter(event.name for line in lines for event in line.events)


def dispatches(events):
    return sum(n for name, n in events.items() if name.endswith("ExecuteHelperOnSingleDevice"))


def transfers(events):
    return sum(n for name, n in events.items() if name.startswith("DevicePut"))


@pytest.mark.parametrize("name", ["sac", "ppo", "td3bc"])
@pytest.mark.optimised
@pytest.mark.every(3)
def test_a_fused_block_is_one_dispatch_and_only_its_metrics_come_back(name, tmp_path, monkeypatch):
    loop, fetched, device_get = loop_of(name), [], jax.device_get
    loop.advance(50)
    monkeypatch.setattr(jax, "device_get", lambda tree: fetched.append(tree) or device_get(tree))
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        events = traced(lambda: loop.advance(50), tmp_path)
    assert (dispatches(events), transfers(events), len(fetched)) == (1, 0, 1)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(fetched)) <= 64
    # A count of zero means something only while the trace has that name for a transfer.
    control = traced(lambda: jax.device_put(np.ones(9), loop.device), tmp_path / "control")
    assert transfers(control) > 0


def test_the_stepped_loop_dispatches_for_each_round_and_not_for_each_step(tmp_path):
    loop = loop_of("sac", twin=False)
    # One call to the learner, and one for the random numbers of acting.
    assert dispatches(traced(lambda: loop.advance(4 * 32), tmp_path)) == 4 * 2
    loop.close()


@pytest.mark.parametrize("twin", [True, False], ids=["fused", "stepped"])
@pytest.mark.parametrize("rollout_length", [1, 5])
@pytest.mark.optimised
@pytest.mark.every(3)
@pytest.mark.fault("copied buffer")
def test_replay_is_written_in_place(twin, rollout_length):
    algo = ft.TD3(**{**SMALL, "buffer_size": 400_003}, rollout_length=rollout_length, n_step=2)
    loop = make_loop(algo, "Pendulum-v1", twin=twin)
    before = [
        column.unsafe_buffer_pointer() for column in jax.tree.leaves(loop.learner.replay.rows)
    ]
    loop.advance(40)
    after = [column.unsafe_buffer_pointer() for column in jax.tree.leaves(loop.learner.replay.rows)]
    assert after == before
    # A copy of even the smallest column, inside the loop, would need this much room.
    assert loop.compiled_block.compiled.memory_analysis().temp_size_in_bytes < 400_003
    loop.close()


@pytest.mark.fault("shared memory")
def test_an_array_that_is_placed_shares_no_memory_with_numpys():
    for size in range(4096, 4112):
        placed = backend.place(host := np.zeros(size, np.float32), backend.cpu(1, "learning"))
        host[:] = 1
        assert not np.asarray(placed).any()


@pytest.mark.fault("memory growth")
def test_nothing_piles_up_over_many_blocks():
    loop = loop_of("td3bc")

    def held_after(blocks):
        for _ in range(blocks):
            loop.advance(10)
            loop.clear_totals()
        return sum(array.nbytes for array in loop.device.client.live_arrays())

    assert held_after(5) >= held_after(200) > 0
