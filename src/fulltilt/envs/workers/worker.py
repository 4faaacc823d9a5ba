"""What a worker does, wherever it runs: it makes environments, resets them and steps them."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cloudpickle
import numpy as np

from fulltilt.core.errors import InputError
from fulltilt.core.step_spec import StepSpec
from fulltilt.envs import logged
from fulltilt.envs.adapters.base import MakeBatch
from fulltilt.envs.batch import EnvBatch
from fulltilt.envs.control import Request
from fulltilt.envs.reader import Reading
from fulltilt.envs.workers.shared_buffers import NO_SEED, SharedBuffers
from fulltilt.system import messages

# RESET starts an episode wherever there is a seed. STEP steps, and does so where an episode ended.
RESET, STEP = b"r", b"s"
# ASK is followed by a pickled function, which is called with the worker's batch.
ASK = b"a"


@dataclass(frozen=True)
class EnvFactory:
    """All that another process needs to make copies of an environment."""

    make: MakeBatch
    spec: StepSpec
    reading: Reading
    # What a callback has done to the copies that these replace.
    changes: tuple[Request, ...] = ()

    @property
    def logged_columns(self) -> int:
        return len(logged.columns(self.reading.logged_keys))

    def open_batch(self, count: int, warn: Callable[[str], None] = messages.warn) -> EnvBatch:
        batch = self.make(count, self.spec)
        batch.reader.configure(self.reading, warn)
        for change in self.changes:
            batch.apply(change)
        return batch


class WorkerFailure(NamedTuple):
    """Why a worker did not carry out a command."""

    # What the worker did, as the rest of a sentence, and its traceback if there is one.
    what: str
    details: str = ""
    # Such as an observation of the wrong shape. A restart would not help.
    bad_input: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "WorkerFailure":
        if isinstance(error, InputError):
            return cls("refused its input", str(error), bad_input=True)
        return cls(f"raised {type(error).__name__}", "".join(traceback.format_exception(error)))


class Answer(NamedTuple):
    """What a worker has to say beyond its buffers. Most commands have no answer."""

    warnings: tuple[str, ...] = ()
    # For ASK: the function's pickled result, or else what it raised. That harms no episode.
    result: bytes = b""
    error: WorkerFailure | None = None


Reply = WorkerFailure | Answer | None


class Worker:
    """Carries out commands on its own copies, with its rows of the buffers for input and output."""

    def __init__(self, factory: EnvFactory, buffers: SharedBuffers) -> None:
        self.factory, self.buffers = factory, buffers
        self._batch: EnvBatch | None = None
        # Every warning so far, and how many of them have been sent.
        self._warnings, self._sent = dict[str, None](), 0

    def execute(self, command: bytes) -> Reply:
        """Runs a command. After a failure, the next command makes the environments anew."""
        buffers = self.buffers
        try:
            batch = self._batch or self.factory.open_batch(len(buffers.seed), self._warn)
            self._batch = batch
            if command == RESET:
                self._reset(batch, buffers.seed != NO_SEED)
            elif command != STEP:
                return _answer(batch, command.removeprefix(ASK))
            elif self._step(batch):
                buffers.logged[:] = np.nan if batch.logged is None else batch.logged
                ended = buffers.terminated | buffers.truncated
                self._reset(batch, ended & (buffers.seed != NO_SEED))
        except (Exception, SystemExit) as error:
            self._batch = None
            return WorkerFailure.of(error)
        if len(self._warnings) == self._sent:
            return None
        self._sent = len(self._warnings)
        return Answer(tuple(self._warnings))

    def close(self) -> None:
        if self._batch:
            self._batch.close()

    def _warn(self, message: str) -> None:
        self._warnings[message] = None

    def _step(self, batch: EnvBatch) -> bool:
        """Returns whether any episode ended."""
        buffers, result = self.buffers, batch.step(self.buffers.action)
        for stored, part in zip(buffers.after_step, result.observation, strict=True):
            stored[:] = part
        buffers.reward[:] = result.reward
        buffers.terminated[:], buffers.truncated[:] = result.terminated, result.truncated
        training = result.training or result
        buffers.training_reward[:] = training.reward
        buffers.training_terminated[:] = training.terminated
        return result.any_ended

    def _reset(self, batch: EnvBatch, mask: np.ndarray) -> None:
        if len(envs := np.flatnonzero(mask)):
            seeds = dict(zip(envs.tolist(), self.buffers.seed[envs].tolist(), strict=True))
            for stored, part in zip(self.buffers.after_reset, batch.reset(seeds), strict=True):
                stored[envs] = part[envs]


def _answer(batch: EnvBatch, question: bytes) -> Answer:
    try:
        return Answer(result=cloudpickle.dumps(cloudpickle.loads(question)(batch)))
    except Exception as error:
        return Answer(error=WorkerFailure.of(error))
