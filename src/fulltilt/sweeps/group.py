"""The runs of a sweep, as the user holds them."""

import os
from typing import TYPE_CHECKING

from fulltilt.core.keywords import checking_keywords
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import Device, Kernels, Limits
from fulltilt.sweeps import ranking
from fulltilt.sweeps.folder import GroupFolder
from fulltilt.sweeps.grid import MAX_PARALLEL

if TYPE_CHECKING:
    from fulltilt.envs.adapters.selection import EnvLike
    from fulltilt.runs.config import GivenAlgorithm
    from fulltilt.runs.run import Run
    from fulltilt.training.request import DataLike


class Group:
    """The runs that `sweep`, `--seeds` or `--sweep` made in a folder.

    Args:
        path: The sweep's folder.
        algo: The algorithm again, or its class, if it is your own or holds code.

    Attributes:
        path: The sweep's folder.
        failures: Why each run that failed did, by the name of its folder.

    Example:
        >>> group = ft.Group("runs/rates")
        >>> best = group.ranking()[0]
        >>> best.settings, best.score
    """

    def __init__(self, path: str | os.PathLike[str], *, algo: "GivenAlgorithm" = None) -> None:
        self._folder, self._algo = GroupFolder(RunFolder(path)), algo
        self.path = self._folder.root.path
        self.failures = self._folder.failures

    def __repr__(self) -> str:
        return f"Group({len(self._folder.members):,} runs in {self.path})"

    def runs(self) -> "dict[str, Run]":
        """Loads every run that has been saved, by the name of its folder, such as "seed-0"."""
        from fulltilt.runs.run import load
        from fulltilt.sweeps.specification import changed_settings

        return {
            x.name: load(self._folder.of(x).path, algo=changed_settings(self._algo, x))
            for x in self._folder.members
            if self._folder.of(x).summary.exists()
        }

    def ranking(self) -> list[ranking.RankEntry]:
        """Each combination of settings with its score over the seeds, best first."""
        return self._folder.ranking()

    @checking_keywords(at_once=MAX_PARALLEL.aliases)
    def resume(
        self,
        *,
        steps: int | None = None,
        source: "EnvLike | DataLike | None" = None,
        env: "EnvLike | None" = None,
        offline_data: "DataLike | None" = None,
        quiet: bool = False,
        stop_at_return: float | None = None,
        max_seconds: float | None = None,
        device: Device | None = None,
        cluster: str | None = None,
        at_once: int | None = None,
        kernels: Kernels | None = None,
    ) -> "Group":
        """Continues every run, and starts those that had not begun.

        Args:
            at_once: Also `max_parallel`. Runs that train at one time. The other arguments are
                those of `ft.resume`, and hold for each run.

        Example:
            >>> ft.Group("runs/rates").resume(steps=200_000)
        """
        from fulltilt.sweeps import api
        from fulltilt.training.request import ResumeRequest

        given = ResumeRequest(
            steps=steps,
            source=source,
            env=env,
            algo=self._algo,
            offline_data=offline_data,
            device=device,
            cluster=cluster,
            kernels=kernels,
        )
        limits = Limits(stop_at_return=stop_at_return, max_seconds=max_seconds)
        return api.resume(self._folder.root, given, limits, at_once, quiet=quiet)
