"""A group's folder: group.json, and a run folder for each member."""

import contextlib
import os
from typing import TYPE_CHECKING, Any

from fulltilt.core.errors import InputError
from fulltilt.groups import ranking
from fulltilt.groups.grid import Grid, Member
from fulltilt.runs import files, metrics
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import Device, Limits

if TYPE_CHECKING:
    from fulltilt.core.algorithm import Algorithm
    from fulltilt.runs.run import Run


class Group:
    """The runs that `sweep`, `--seeds` or `--sweep` made in a folder."""

    def __init__(self, path: str | os.PathLike[str], *, algo: "Algorithm | None" = None) -> None:
        """A group of an algorithm from outside the package needs `algo` again."""
        self._folder, self._algo = RunFolder(path), algo
        self.path = self._folder.path
        if not self._folder.group.is_file():
            raise InputError(
                f"{self.path} holds no group: it has no group.json. Open one run with ft.load."
            )
        self._record = files.read_json(self._folder.group)
        with files.reading(self._folder.group):
            self._members = Grid(**self._record["grid"]).members
            # Why each run that failed did, by the name of its folder.
            self.failures: dict[str, str] = dict(self._record["failures"])

    def __repr__(self) -> str:
        return f"Group({len(self._members):,} runs in {self.path})"

    def runs(self) -> "dict[str, Run]":
        """Those that have been saved, by the name of their folder."""
        from fulltilt.groups.design import changed_settings
        from fulltilt.runs.run import load

        return {
            x.name: load(self._of(x).path, algo=changed_settings(self._algo, x))
            for x in self._members
            if self._of(x).summary.exists()
        }

    def ranking(self) -> list[ranking.Standing]:
        """The settings, best first."""
        return ranking.rank(
            [(same[0].changes, [self._curve(x) for x in same]) for same in self._settings()]
        )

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
    ) -> "Group":
        """Continue every run, and begin those that had not begun. See `ft.resume`."""
        from fulltilt.engine.request import Resumption
        from fulltilt.groups import api

        given = Resumption(steps, source, env, self._algo, offline_data, device, cluster)
        limits = Limits(stop_at_return=stop_at_return, max_seconds=max_seconds)
        return api.resume(self._folder, given, limits, at_once, quiet=quiet)

    def _of(self, member: Member) -> RunFolder:
        return RunFolder(self.path / member.name)

    def _settings(self) -> list[list[Member]]:
        alike: dict[str, list[Member]] = {}
        for member in self._members:
            alike.setdefault(member.label, []).append(member)
        return list(alike.values())

    def _curve(self, member: Member) -> metrics.Rows:
        path = self._of(member).metrics
        return metrics.read(path) if path.exists() and member.name not in self.failures else []


def latest_summary(folder: RunFolder) -> dict[str, Any]:
    with contextlib.suppress(InputError):
        return folder.read_summary()
    return {"steps": 0, "status": "not begun"}
