"""Workers that all take each step together, and so give what one process would."""

from collections.abc import Iterable, Mapping

import numpy as np

from fulltilt.core.spaces import Parts
from fulltilt.envs.simulators import Outcome, where_rows
from fulltilt.envs.workers.pool import Pool
from fulltilt.envs.workers.shared_buffers import NO_SEED
from fulltilt.envs.workers.worker import RESET, STEP


class Lockstep:
    """The step that a failed worker lost changes nothing and pays nothing, and is a truncation."""

    takes_seeds = True
    resetting: np.ndarray | None = None

    def __init__(self, pool: Pool) -> None:
        self._pool, self.count = pool, pool.terms.envs
        self._latest = tuple(map(np.zeros_like, pool.board.observation))
        # Workers that were restarted under episodes which the caller takes to be open.
        self._broken: set[int] = set()

    def reset(self, seeds: Mapping[int, int]) -> Parts:
        board, groups = self._pool.board, self._pool.groups
        board.seed[:] = NO_SEED
        board.seed[list(seeds)] = list(seeds.values())
        asked = board.seed != NO_SEED
        workers = [worker for worker, group in enumerate(groups) if asked[group].any()]
        while workers := self._run(RESET, workers):
            self._broken.update(workers)
        self._broken = {worker for worker in self._broken if not asked[groups[worker]].all()}
        pairs = zip(board.fresh, self._latest, strict=True)
        self._latest = tuple(where_rows(asked, new, old) for new, old in pairs)
        return self._latest

    def step(self, actions: np.ndarray) -> Outcome:
        board, groups = self._pool.board, self._pool.groups
        board.action[:], board.seed[:] = actions, NO_SEED
        sound = [worker for worker in range(len(groups)) if worker not in self._broken]
        self._broken.update(self._run(STEP, sound))
        for worker in self._broken:
            lost = board.rows(groups[worker])
            lost.reward[:] = lost.told_reward[:] = lost.terminated[:] = lost.told_terminated[:] = 0
            lost.truncated[:] = True
            for stored, part in zip(lost.observation, self._latest, strict=True):
                stored[:] = part[groups[worker]]
        self._latest = tuple(part.copy() for part in board.observation)
        terminated, truncated = board.terminated.copy(), board.truncated.copy()
        told, ended = (
            (board.told_reward.copy(), board.told_terminated.copy()),
            terminated | truncated,
        )
        return Outcome(self._latest, board.reward.copy(), terminated, truncated, ended.any(), told)

    def _run(self, command: bytes, workers: Iterable[int]) -> list[int]:
        """Gives the workers that failed."""
        waiting, failures = set(workers), []
        for worker in waiting:
            self._pool.send(worker, command)
        while waiting:
            done, failed = self._pool.receive()
            waiting -= {*done, *failed}
            failures += failed
        return failures
