"""The runs of a sweep, as the user holds them."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from fulltilt.core.errors import InputError
from fulltilt.core.keywords import checking_keywords
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import Device, Kernels, Limits
from fulltilt.sweeps import ranking
from fulltilt.sweeps.folder import GroupFolder
from fulltilt.sweeps.grid import MAX_PARALLEL
from fulltilt.system import tables

if TYPE_CHECKING:
    from fulltilt.envs.adapters.selection import EnvLike
    from fulltilt.envs.recipe import WrapperLike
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

    def _repr_html_(self) -> str:
        try:
            scores = tables.as_html(self.ranking().table(), caption=repr(self), has_header=True)
        except InputError as error:
            scores = tables.as_html([["Ranking", str(error)]], caption=repr(self))
        failures = [[name, why] for name, why in self.failures.items()]
        return scores + (tables.as_html(failures, caption="Failed") if failures else "")

    def runs(self) -> "dict[str, Run]":
        """Loads every run that has been saved, by the name of its folder, such as "seed-0"."""
        from fulltilt.runs.run import load
        from fulltilt.sweeps.specification import changed_settings

        return {
            x.name: load(self._folder.of(x).path, algo=changed_settings(self._algo, x))
            for x in self._folder.members
            if self._folder.of(x).summary.exists()
        }

    @checking_keywords(metric=("rank_by",))
    def ranking(
        self, metric: str | None = None, *, lower_is_better: bool | None = None
    ) -> ranking.Ranking:
        """A list of each combination of settings with its score over the seeds, best first.

        Args:
            metric: Any column of metrics.csv. The default is the sweep's `rank_by`, or the return.
            lower_is_better: Put the lowest first. The default is to do so for a validation error.

        Example:
            >>> group.ranking("eval_info/cost", lower_is_better=True)[0].settings
        """
        return self._folder.ranking(metric, lower_is_better=lower_is_better)

    @checking_keywords(at_once=MAX_PARALLEL.aliases)
    def resume(
        self,
        *,
        steps: int | None = None,
        source: "EnvLike | DataLike | None" = None,
        env: "EnvLike | None" = None,
        env_kwargs: Mapping[str, object] | None = None,
        wrappers: "Sequence[WrapperLike] | None" = None,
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
            env_kwargs=env_kwargs,
            wrappers=wrappers,
            algo=self._algo,
            offline_data=offline_data,
            device=device,
            cluster=cluster,
            kernels=kernels,
        )
        limits = Limits(stop_at_return=stop_at_return, max_seconds=max_seconds)
        return api.resume(self._folder.root, given, limits, at_once, quiet=quiet)
