"""A group of runs, as the user holds it."""

import os
from typing import TYPE_CHECKING, Any

from fulltilt.core.keywords import checking_keywords
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import Device, Kernels, Limits
from fulltilt.sweeps import ranking
from fulltilt.sweeps.folder import GroupFolder
from fulltilt.sweeps.grid import AT_ONCE

if TYPE_CHECKING:
    from fulltilt.runs.config import GivenAlgorithm
    from fulltilt.runs.run import Run


class Group:
    """The runs that `sweep`, `--seeds` or `--sweep` made in a folder."""

    def __init__(self, path: str | os.PathLike[str], *, algo: "GivenAlgorithm" = None) -> None:
        """A group of an algorithm from outside the package needs `algo` again."""
        self._folder, self._algo = GroupFolder(RunFolder(path)), algo
        self.path = self._folder.root.path
        # Why each run that failed did, by the name of its folder.
        self.failures = self._folder.failures

    def __repr__(self) -> str:
        return f"Group({len(self._folder.members):,} runs in {self.path})"

    def runs(self) -> "dict[str, Run]":
        """Those that have been saved, by the name of their folder."""
        from fulltilt.runs.run import load
        from fulltilt.sweeps.specification import changed_settings

        return {
            x.name: load(self._folder.of(x).path, algo=changed_settings(self._algo, x))
            for x in self._folder.members
            if self._folder.of(x).summary.exists()
        }

    def ranking(self) -> list[ranking.RankEntry]:
        """The settings, best first."""
        return self._folder.ranking()

    @checking_keywords(at_once=AT_ONCE.aliases)
    def resume(
        self,
        *,
        steps: int | None = None,
        source: Any = None,
        env: Any = None,
        offline_data: Any = None,
        quiet: bool = False,
        stop_at_return: float | None = None,
        max_seconds: float | None = None,
        device: Device | None = None,
        cluster: str | None = None,
        at_once: int | None = None,
        kernels: Kernels | None = None,
    ) -> "Group":
        """Continue every run, and begin those that had not begun. See `ft.resume`."""
        from fulltilt.sweeps import api
        from fulltilt.training.request import Resumption

        given = Resumption(steps, source, env, self._algo, offline_data, device, cluster, kernels)
        limits = Limits(stop_at_return=stop_at_return, max_seconds=max_seconds)
        return api.resume(self._folder.root, given, limits, at_once, quiet=quiet)
