"""Replay in real shard processes. An unroll here is just its own number."""

import contextlib

import jax
import numpy as np
import psutil
import pytest
import zmq
from scipy import stats

from fulltilt.cluster import messages
from fulltilt.cluster.coordinator import Coordinator
from fulltilt.cluster.launcher import LocalLauncher
from fulltilt.cluster.sharded_replay import ShardedReplay
from fulltilt.cluster.unroll_priorities import UnrollPriorities
from fulltilt.replay import saved_unrolls
from fulltilt.replay.priorities import Priorities
from fulltilt.runs.folder import RunFolder

CAPACITY = 128


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:

        def started(shards, folder=None, spill_to=None):
            coordinator = Coordinator(LocalLauncher(), 30, 3, print, print)
            stack.callback(coordinator.close)
            replay = ShardedReplay(coordinator, CAPACITY, shards, spill_to, folder, seed=0)
            stack.callback(replay.close)
            return settled(replay)

        yield started


def settled(replay):
    replay.coordinator.wait_until(lambda: replay.is_settled)
    return replay


def add(replay, numbers, priorities=None):
    replay.add(
        [b"%d" % n for n in numbers], np.ones(len(numbers)) if priorities is None else priorities
    )
    settled(replay)


def draw(replay, size):
    fetch = replay.draw(size)
    replay.coordinator.wait_until(lambda: not fetch.awaited)
    if fetch.failed:
        return draw(replay, size)
    assert list(map(int, fetch.packed)) == fetch.numbers.tolist()
    return fetch


def held(replay):
    """Stratified draws reach every unroll, if all have one priority."""
    return set(draw(replay, 4 * CAPACITY).numbers.tolist())


def test_shards_give_the_distribution_and_the_weights_of_one_buffer(start):
    replay, numbers = start(3), np.arange(CAPACITY + 30)
    # The first shard has most of the mass, which equal quotas from each would get wrong.
    priorities = np.random.default_rng(0).uniform(0.5, 2, len(numbers)).astype(np.float32)
    priorities[numbers // 4 % 3 == 0] *= 10
    add(replay, numbers, priorities)
    fetches = [draw(replay, 8) for _ in range(2500)]
    for fetch in fetches:
        np.testing.assert_array_equal(fetch.priorities, priorities[fetch.numbers])
    sharded = np.bincount(np.concatenate([x.numbers for x in fetches]) - 30, minlength=CAPACITY)

    buffer = Priorities.empty(CAPACITY).set(np.arange(CAPACITY), priorities[30:])
    keys = jax.random.split(jax.random.key(0), 2500)
    slots = jax.jit(jax.vmap(lambda key: buffer.draw(8, key)))(keys)
    single = np.bincount(np.ravel(slots), minlength=CAPACITY)
    exact = priorities[30:] / priorities[30:].sum(dtype=float)
    assert stats.chi2_contingency([sharded, single]).pvalue > 0.01
    assert stats.chisquare(sharded, exact / exact.sum() * sharded.sum()).pvalue > 0.01
    # The test can tell: it rejects what equal quotas would give.
    shard = numbers[30:] // 4 % 3
    quotas = exact / np.bincount(shard, exact)[shard]
    assert stats.chisquare(sharded, quotas / quotas.sum() * sharded.sum()).pvalue < 1e-9


def test_a_new_priority_reaches_only_the_unroll_that_was_drawn():
    priorities = UnrollPriorities(4)
    priorities.append(np.array([1, np.nan, 0, 3, 5]))
    priorities.remove(np.array([3]))
    # The first is overwritten, the second gets no number, and the fourth is lost.
    priorities.update(np.arange(4), np.array([9, np.inf, 7, 9]))
    assert priorities.values.tolist() == [5, 1, 7, 0]
    numbers, _ = priorities.draw(13, np.random.default_rng(0))
    assert np.bincount(numbers).tolist() == [0, 1, 7, 0, 5]


def test_a_lost_shard_gets_back_what_was_saved_and_a_checkpoint_fits_any_shards(start, tmp_path):
    folder, before = RunFolder("run"), set(psutil.Process().children())
    replay = start(2, folder, str(tmp_path / "spilled"))
    add(replay, range(41))
    folder.write_checkpoint(1, replay.snapshot(), {})
    add(replay, range(41, 81))
    min(set(psutil.Process().children()) - before, key=lambda child: child.pid).kill()
    # The first shard had every other segment of four.
    kept = {n for n in range(81) if n < 40 or n // 4 % 2 or n == 80}
    assert held(replay) == kept
    assert held(settled(replay)) == kept
    assert replay.lost_unrolls == 20

    add(replay, range(81, 150))
    kept = {n for n in kept | set(range(81, 150)) if n >= 150 - CAPACITY}
    folder.write_checkpoint(2, replay.snapshot(), {})
    arrays = folder.read_checkpoint(pytest.fail)[0]
    assert list(map(int, saved_unrolls.packed_unrolls(arrays))) == sorted(kept)
    for shards in (0, 1):
        restored = start(shards, folder)
        restored.restore(arrays)
        assert held(settled(restored)) == kept


@pytest.mark.parametrize("password", [None, b"wrong", "right"])
def test_nothing_is_read_from_a_peer_without_the_password(password):
    coordinator = Coordinator(LocalLauncher(), 30, 3, print, print)
    with contextlib.closing(coordinator), zmq.Context() as context:
        with messages.open_socket(context, zmq.DEALER, 10) as peer:
            if password:
                peer.plain_username = messages.USER.encode()
                right = coordinator._password.encode()
                peer.plain_password = right if password == "right" else password
            peer.connect(coordinator.address)
            peer.send(b"anything")
            came = coordinator._socket.poll(5000 if password == "right" else 300)
        assert bool(came) == (password == "right")
