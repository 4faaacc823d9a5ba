"""A run's learners, as its loop sees them: a thread here, or processes on several hosts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from fulltilt.cluster.coordinator import Coordinator, Member
from fulltilt.cluster.learner import Batch, Outcome, UnrollLearner, Work
from fulltilt.cluster.learner_host import DECODERS, LearnerRole, Listening, Load, Report
from fulltilt.cluster.messages import Role
from fulltilt.engine.program import LearnerState, Program
from fulltilt.replay.buffer import ReplayBuffer
from fulltilt.system import backend


class Learners(ABC):
    """The learners hold the state during each block, and do their work in the order submitted."""

    # How many pieces of work to keep submitted, so that the learners never wait for the next.
    depth: int

    @abstractmethod
    def begin_block(self, state: LearnerState) -> None: ...

    @abstractmethod
    def submit(self, work: Work) -> Future[Outcome]: ...

    @abstractmethod
    def end_block(self) -> LearnerState:
        """Waits for all the work, and gives the state back."""

    @abstractmethod
    def abandon_block(self) -> tuple[LearnerState, bool] | None:
        """After an error: any sound state, and whether that has had the block's work."""

    def close(self) -> None:  # noqa: B027
        """Stops any threads."""


class OwnLearner(Learners):
    """The learner in this process. `wake` is called as each piece of work ends."""

    depth = 2

    def __init__(self, program: Program, device: jax.Device | Sharding, wake: Callable) -> None:
        self._learner, self._wake = UnrollLearner(program, device), wake
        self._decoders = ThreadPoolExecutor(DECODERS, "fulltilt-decoder")
        self._thread, self._failed = ThreadPoolExecutor(1, "fulltilt-learner"), False

    def begin_block(self, state: LearnerState) -> None:
        self._learner.state = state

    def submit(self, work: Any) -> Future[Outcome]:
        learning = self._thread.submit(
            self._learn, self._decoders.submit(self._learner.prepare, work)
        )
        learning.add_done_callback(self._wake)
        return learning

    def end_block(self) -> LearnerState:
        return self._thread.submit(lambda: self._learner.state).result()

    def abandon_block(self) -> tuple[LearnerState, bool] | None:
        state = self.end_block()
        return None if self._failed else (state, True)

    def close(self) -> None:
        for pool in (self._thread, self._decoders):
            pool.shutdown(cancel_futures=True)

    def _learn(self, prepared: Future) -> Outcome:
        try:
            return self._learner.learn(prepared.result())
        except BaseException:
            self._failed = True
            raise


class LearnerHosts(Learners):
    """Learners in processes of their own.

    A mesh cannot outlive any of its hosts. So when one learner is lost, all are started again and
    repeat the block, from the state and the commands that are kept here. No update is lost.

    Args:
        coordinator: Keeps their processes running.
        program: With no mesh and no kernels.
        device: Where this process keeps the state between blocks.
        data: The dataset, if they learn from one.
        count: The number of learners.
        gpus: The GPUs that each asks for.
    """

    depth = 4

    def __init__(
        self,
        coordinator: Coordinator,
        program: Program,
        device: jax.Device | Sharding,
        data: ReplayBuffer | None,
        count: int,
        gpus: float,
    ) -> None:
        self.coordinator, self.program, self._device, self.data = coordinator, program, device, data
        self.members = [_LearnerHost(self, rank, gpus) for rank in range(count)]
        # The block's commands after its `Load`, with the future of each answer.
        self._commands: list[tuple[Work | Report, Future]] = []
        self._start: LearnerState | None = None
        # The algorithm's state that their own is a copy of, and the answers that have come.
        self._held: object = None
        self._answered, self._are_joined = 0, False
        for member in self.members:
            coordinator.add(member)

    def begin_block(self, state: LearnerState) -> None:
        self._start, self._commands = state, []
        if self._are_joined:
            self._send_block()

    def submit(self, work: Work | Report) -> Future:
        self._commands.append((work, Future()))
        if self._are_joined:
            self._send(work)
        return self._commands[-1][1]

    def end_block(self) -> LearnerState:
        report = self.submit(Report())
        self.coordinator.wait_until(report.done)
        state = jax.tree.unflatten(jax.tree.structure(self._start), report.result())
        state = backend.place(state, self._device)
        self._start, self._commands = None, []
        # If they have been started again since they answered, they hold nothing.
        self._held = state.state if self._are_joined else None
        return state

    def abandon_block(self) -> tuple[LearnerState, bool] | None:
        return None if self._start is None else (self._start, False)

    def join_if_ready(self) -> None:
        if all(member.listening for member in self.members):
            for member in self.members:
                self.coordinator.send(member, self.members[0].listening)
            self._are_joined = True
            if self._start is not None:
                self._send_block()

    def take_answer(self, answer: object) -> None:
        # The first is to the `Load`.
        if self._answered and not (future := self._commands[self._answered - 1][1]).done():
            future.set_result(answer)
            for member in self.members:
                member.failures = 0
        self._answered += 1

    def disband(self) -> None:
        if self._are_joined:
            self._are_joined, self._held = False, None
            for member in self.members:
                self.coordinator.replace(member)

    def _send_block(self) -> None:
        assert self._start is not None
        state, rest = self._start.state, self._start._replace(state=None)
        load = Load(None if state is self._held else _leaves(state), _leaves(rest))
        self._answered = 0
        for member in self.members:
            self.coordinator.send(member, load)
        for command, _ in self._commands:
            self._send(command)

    def _send(self, command: Work | Report) -> None:
        for member in self.members:
            count = len(self.members)
            own = command.share(member.index, count) if isinstance(command, Batch) else command
            self.coordinator.send(member, own)


def _leaves(tree: object) -> list[np.ndarray]:
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]


class _LearnerHost(Member):
    tier = "learner"

    def __init__(self, learners: LearnerHosts, rank: int, gpus: float) -> None:
        self._learners, self.index, self.gpus = learners, rank, (gpus,)
        self.listening: Listening | None = None

    def role(self) -> Role:
        learners = self._learners
        place = learners.coordinator.place_of(self)
        count, address = len(learners.members), place.host.address
        return LearnerRole(
            learners.program, learners.data, self.index, count, address, place.gpus > 0
        )

    def receive(self, message: Any) -> None:
        if isinstance(message, Listening):
            self.listening = message
            self._learners.join_if_ready()
        else:
            self._learners.take_answer(message)

    def on_loss(self) -> None:
        self.listening = None
        self._learners.disband()
