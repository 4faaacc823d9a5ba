"""What a worker does, wherever it runs: it makes environments, resets them and steps them."""

import traceback
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fulltilt.core.errors import InputError
from fulltilt.core.step_spec import StepSpec
from fulltilt.envs.adapters.base import MakeBatch
from fulltilt.envs.batch import EnvBatch
from fulltilt.envs.workers.shared_buffers import NO_SEED, SharedBuffers

# RESET starts an episode wherever there is a seed. STEP steps, and does so where an episode ended.
RESET, STEP = b"r", b"s"


@dataclass(frozen=True)
class EnvFactory:
    """All that another process needs to make copies of an environment."""

    make: MakeBatch
    spec: StepSpec

    def open_batch(self, count: int) -> EnvBatch:
        return self.make(count, self.spec)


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


class Worker:
    """Carries out commands on its own copies, with its rows of the buffers for input and output."""

    def __init__(self, factory: EnvFactory, buffers: SharedBuffers) -> None:
        self.factory, self.buffers = factory, buffers
        self._batch: EnvBatch | None = None

    def execute(self, command: bytes) -> WorkerFailure | None:
        """Runs RESET or STEP. After a failure, the next command makes the environments anew."""
        buffers = self.buffers
        try:
            self._batch = batch = self._batch or self.factory.open_batch(len(buffers.seed))
            if command == RESET:
                self._reset(batch, buffers.seed != NO_SEED)
            elif self._step(batch):
                ended = buffers.terminated | buffers.truncated
                self._reset(batch, ended & (buffers.seed != NO_SEED))
        except (Exception, SystemExit) as error:
            self._batch = None
            return WorkerFailure.of(error)
        return None

    def close(self) -> None:
        if self._batch:
            self._batch.close()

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
