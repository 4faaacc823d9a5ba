"""What a worker does, wherever it runs: it makes environments, resets them and steps them."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from fulltilt.core.actions import ActionSpec
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec
from fulltilt.envs.adapters import atari
from fulltilt.envs.simulators import EnvList, Simulators
from fulltilt.envs.workers.shared_buffers import NO_SEED, Board
from fulltilt.system import memory

# RESET starts an episode wherever there is a seed. STEP steps, and does so where an episode ended.
RESET, STEP = b"r", b"s"


@dataclass(frozen=True)
class Recipe:
    """All that another process needs to make copies of an environment."""

    make: Callable[[], gym.Env] | atari.Game
    observations: ObservationSpec
    actions: ActionSpec

    def simulators(self, count: int) -> Simulators:
        if isinstance(self.make, atari.Game):
            return atari.Emulators(self.make, count, num_threads=1)
        return EnvList(memory.copies(self.make, count), self.observations)

    def board(self, count: int, buffer: object = None) -> Board:
        layout = (self.observations, self.actions, count)
        return Board.over(
            np.zeros(Board.size(*layout), "uint8") if buffer is None else buffer, *layout
        )


class Failure(NamedTuple):
    # What the worker did, as the rest of a sentence, and its traceback if there is one.
    what: str
    details: str = ""
    # Such as an observation of the wrong shape. A restart would not help.
    bad_input: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, InputError):
            return cls("refused its input", str(error), bad_input=True)
        return cls(f"raised {type(error).__name__}", "".join(traceback.format_exception(error)))


class Worker:
    def __init__(self, recipe: Recipe, board: Board) -> None:
        self.recipe, self.board = recipe, board
        self._simulators: Simulators | None = None

    def execute(self, command: bytes) -> Failure | None:
        """After a failure the environments are made anew."""
        board = self.board
        try:
            self._simulators = self._simulators or self.recipe.simulators(len(board.seed))
            if command == RESET or self._step(self._simulators):
                due = board.seed != NO_SEED
                due &= (board.terminated | board.truncated) if command == STEP else True
                self._reset(self._simulators, np.flatnonzero(due))
        except (Exception, SystemExit) as error:
            self._simulators = None
            return Failure.of(error)
        return None

    def close(self) -> None:
        if isinstance(self._simulators, EnvList):
            for env in self._simulators.envs:
                env.close()

    def _step(self, simulators: Simulators) -> bool:
        board, outcome = self.board, simulators.step(self.board.action)
        for stored, part in zip(board.observation, outcome.observation, strict=True):
            stored[:] = part
        board.reward[:], board.terminated[:], board.truncated[:] = outcome[1:4]
        board.told_reward[:], board.told_terminated[:] = outcome.told or outcome[1:3]
        return outcome.any_ended

    def _reset(self, simulators: Simulators, envs: np.ndarray) -> None:
        if len(envs):
            seeds = dict(zip(envs.tolist(), self.board.seed[envs].tolist(), strict=True))
            for stored, part in zip(self.board.fresh, simulators.reset(seeds), strict=True):
                stored[envs] = part[envs]
