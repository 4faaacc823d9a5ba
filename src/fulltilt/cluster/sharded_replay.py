"""A prioritised replay of packed unrolls, whose segments are dealt out to the shards in turn."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from fulltilt.cluster.coordinator import Coordinator, Member
from fulltilt.cluster.messages import Role
from fulltilt.cluster.shard import Drop, Put, Read, ShardRole
from fulltilt.cluster.unroll_priorities import UnrollPriorities
from fulltilt.envs import episodes
from fulltilt.replay import saved_unrolls
from fulltilt.replay.segments import Segment, Spill
from fulltilt.system.files import Arrays, Deferred

# Segments that a shard has yet to acknowledge wait in this process's memory.
_MOST_SEGMENTS_IN_FLIGHT = 4


class Archive(Protocol):
    """Where checkpoints keep segments. A run folder is one."""

    def write_segment(self, name: str, data: np.ndarray) -> None: ...

    def saved_segment(self, name: str) -> Deferred | None: ...


@dataclass
class Fetch:
    """Packed unrolls on their way from the shards."""

    numbers: np.ndarray
    priorities: np.ndarray | None
    packed: list[bytes]
    # The shards that have yet to answer, and whether one never will.
    awaited: int = 0
    failed: bool = False


@dataclass
class _Sealed:
    name: str
    size: int
    # Where to read it while no shard has it: here, or in the archive.
    source: Segment | Deferred | None


class ShardedReplay:
    """Holds the newest `capacity` unrolls.

    Args:
        coordinator: Keeps the shards' processes running.
        capacity: In unrolls.
        shards: With none, this process holds every segment.
        spill_to: A folder, on each host, for its segments.
        archive: Checkpoints write segments there, and a lost shard gets them back from there.
        seed: The run's.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        capacity: int,
        shards: int,
        spill_to: str | None,
        archive: Archive | None,
        seed: int,
    ) -> None:
        self.coordinator, self._archive, self._seed = coordinator, archive, seed
        self._priorities, self._spill = UnrollPriorities(capacity), Spill(spill_to)
        self._segment_size = saved_unrolls.segment_size(capacity)
        self._sealed: dict[int, _Sealed] = {}
        # It is sealed only when another unroll comes, so no loss ever leaves replay empty.
        self._open: list[bytes] = []
        self._reseed()
        self.lost_unrolls = 0
        self._shards = [_Shard(self, index, ShardRole(spill_to)) for index in range(shards)]
        for shard in self._shards:
            coordinator.add(shard)

    @property
    def nbytes(self) -> int:
        return sum(x.size for x in self._sealed.values()) + sum(map(len, self._open))

    @property
    def is_settled(self) -> bool:
        """Whether every shard is up, and has all of its segments."""
        return all(x.is_up and not (x.unsent or x.awaited) for x in self._shards)

    def add(self, packed: Sequence[bytes], priorities: Sequence[float]) -> None:
        for number, unroll in enumerate(packed, self._priorities.count):
            if len(self._open) == self._segment_size:
                self._seal(number // self._segment_size - 1)
            self._open.append(unroll)
        self._priorities.append(np.array(priorities))
        oldest = self._priorities.oldest // self._segment_size
        while self._sealed and (number := next(iter(self._sealed))) < oldest:
            if self._sealed.pop(number).source is None:
                self.coordinator.send(self._shard_of(number), Drop(number))

    def draw(self, size: int) -> Fetch:
        """Starts to fetch a batch. If that fails, draw another."""
        return self._fetch(*self._priorities.draw(size, self._random))

    def update(self, numbers: np.ndarray, priorities: np.ndarray) -> None:
        self._priorities.update(numbers, priorities)

    def replace_hung_shards(self) -> None:
        """One whose disk has stopped, for example, still sends heartbeats."""
        for shard in self._shards:
            if shard.awaited and time.monotonic() - shard.heard > self.coordinator.timeout:
                what = f"gave no answer for {self.coordinator.timeout:g} s (--worker-timeout)"
                self.coordinator.fail(shard, what)

    def snapshot(self) -> Arrays:
        """With an archive, each new segment is written at once, so that few are ever in memory."""
        segments: dict[int, Any] = {}
        for number in list(self._sealed):
            if (data := self._for_checkpoint(number)) is not None:
                segments[number] = data
        # A shard may have been lost meanwhile.
        named = {x.name: segments[number] for number, x in self._sealed.items()}
        priorities = self._priorities
        return named | saved_unrolls.to_arrays(priorities.count, priorities.values, self._open)

    def restore(self, arrays: Arrays) -> None:
        saved = saved_unrolls.from_arrays(arrays)
        self._priorities.restore(saved.added, saved.priorities)
        self._open = saved.open
        for number, name in saved.segment_names.items():
            source: Any = arrays[name]
            segment = Segment.of(np.asarray(source))
            is_kept = self._shards and isinstance(source, Deferred)
            self._hold(number, _Sealed(name, segment.data.nbytes, source if is_kept else segment))
        self._reseed()

    def close(self) -> None:
        self._spill.close()

    def send_unsent(self, shard: "_Shard") -> None:
        while shard.is_up and shard.unsent and shard.awaited_puts < _MOST_SEGMENTS_IN_FLIGHT:
            if sealed := self._sealed.get(number := shard.unsent.popleft()):
                shard.request(Put(number, _loaded(sealed).data), None)
                sealed.source = None

    def reload(self, shard: "_Shard") -> None:
        """After a shard's loss: its saved segments are read from the archive until it is back."""
        for number, sealed in list(self._sealed.items()):
            if self._shard_of(number) is shard and sealed.source is None:
                sealed.source = self._archive.saved_segment(sealed.name) if self._archive else None
                if sealed.source:
                    shard.unsent.append(number)
                else:
                    numbers = self._numbers_in(number)
                    self.lost_unrolls += int((numbers >= self._priorities.oldest).sum())
                    self._priorities.remove(numbers)
                    del self._sealed[number]

    def _reseed(self) -> None:
        seed = episodes.episode_seed(self._seed, episodes.SAMPLING, self._priorities.count)
        self._random = np.random.default_rng(seed)

    def _seal(self, number: int) -> None:
        segment, self._open = Segment.joining(self._open), []
        name = saved_unrolls.segment_name(number, segment)
        self._hold(number, _Sealed(name, segment.data.nbytes, segment))

    def _hold(self, number: int, sealed: _Sealed) -> None:
        self._sealed[number] = sealed
        if self._shards:
            self._shard_of(number).unsent.append(number)
            self.send_unsent(self._shard_of(number))
        else:
            sealed.source = self._spill.keep(_loaded(sealed))

    def _shard_of(self, segment: int) -> "_Shard":
        return self._shards[segment % len(self._shards)]

    def _numbers_in(self, segment: int) -> np.ndarray:
        return segment * self._segment_size + np.arange(self._segment_size)

    def _fetch(self, numbers: np.ndarray, priorities: np.ndarray | None) -> Fetch:
        fetch = Fetch(numbers, priorities, [b""] * len(numbers))
        places = [divmod(number, self._segment_size) for number in numbers.tolist()]
        remote: dict[_Shard, list[int]] = {}
        for position, (number, index) in enumerate(places):
            if (sealed := self._sealed.get(number)) is None:
                fetch.packed[position] = self._open[index]
            elif sealed.source is not None:
                fetch.packed[position] = bytes(_loaded(sealed).item(index))
            else:
                remote.setdefault(self._shard_of(number), []).append(position)
        for shard, positions in remote.items():
            fetch.awaited += 1
            shard.request(Read([places[position] for position in positions]), (fetch, positions))
        return fetch

    def _for_checkpoint(self, number: int) -> np.ndarray | Deferred | None:
        """A segment, or None if it has been lost."""
        archive = self._archive
        while sealed := self._sealed.get(number):
            if saved := archive and archive.saved_segment(sealed.name):
                return saved
            if sealed.source is not None:
                data = _loaded(sealed).data
            else:
                fetch = self._fetch(self._numbers_in(number), None)
                while fetch.awaited:
                    self.coordinator.poll()
                    self.replace_hung_shards()
                if fetch.failed:
                    continue
                data = Segment.joining(fetch.packed).data
            if archive is None:
                return data
            archive.write_segment(sealed.name, data)
        return None


def _loaded(sealed: _Sealed) -> Segment:
    source = sealed.source
    return source if isinstance(source, Segment) else Segment.of(np.asarray(source))


# A fetch, and the positions in it that an answer is for. None stands for a `Put`.
_Awaited = tuple[Fetch, list[int]] | None


class _Shard(Member):
    tier = "shard"

    def __init__(self, replay: ShardedReplay, index: int, role: ShardRole) -> None:
        self._replay, self.index, self._role = replay, index, role
        self.is_up, self.heard = False, 0.0
        # Segments that it is yet to be sent, and its answers to come, in their order.
        self.unsent: deque[int] = deque()
        self.awaited: deque[_Awaited] = deque()

    @property
    def awaited_puts(self) -> int:
        return sum(awaited is None for awaited in self.awaited)

    def role(self) -> Role:
        return self._role

    def request(self, message: Put | Read, awaited: _Awaited) -> None:
        if not self.awaited:
            self.heard = time.monotonic()
        self.awaited.append(awaited)
        self._replay.coordinator.send(self, message)

    def receive(self, message: Any) -> None:
        self.heard = time.monotonic()
        if self.is_up:
            self.failures = 0
            if awaited := self.awaited.popleft():
                fetch, positions = awaited
                fetch.awaited -= 1
                for position, packed in zip(positions, message, strict=True):
                    fetch.packed[position] = packed
        self.is_up = True
        self._replay.send_unsent(self)

    def on_loss(self) -> None:
        self.is_up = False
        for fetch, _ in filter(None, self.awaited):
            fetch.awaited, fetch.failed = fetch.awaited - 1, True
        self.awaited.clear()
        self._replay.reload(self)
