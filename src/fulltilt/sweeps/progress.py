"""The progress of a whole sweep, read from its runs' folders wherever they train."""

import contextlib
import time
from collections.abc import Mapping, Sequence

from fulltilt.core.errors import InputError
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.progress import Display
from fulltilt.sweeps.folder import latest_summary
from fulltilt.sweeps.job import Failure, Job

_SECONDS_BETWEEN_READINGS = 1.0


class SweepProgress:
    """Shows the steps of all runs as one total, and says when each run ends."""

    def __init__(self, jobs: Sequence[Job], display: Display) -> None:
        self._display, self._read_at, self._started = display, time.perf_counter(), False
        self._open = {job.name: RunFolder(job.group / job.name) for job in jobs}
        self._totals = {
            x.name: x.total or x.request.steps or x.request.algo.plan().steps for x in jobs
        }
        self._steps = {name: latest_summary(x)["steps"] for name, x in self._open.items()}

    def update(self, ended: Mapping[str, Failure | None]) -> None:
        if not self._started:
            self._display.start(sum(self._steps.values()), sum(self._totals.values()), "steps")
            self._started = True
        for name, failure in ended.items():
            self._steps[name], summary = self._totals[name], latest_summary(self._open.pop(name))
            if failure and not failure.before_training:
                self._display.warn(f"{name} failed. {failure.message}")
            elif not failure and summary["steps"]:
                self._display.note(f"{name}: {summary['status']} at step {summary['steps']:,}.")
        is_due = time.perf_counter() - self._read_at >= _SECONDS_BETWEEN_READINGS
        if (is_due and self._open) or any(failure is None for failure in ended.values()):
            for name, folder in self._open.items():
                with contextlib.suppress(InputError):
                    self._steps[name] = min(self._totals[name], folder.read_progress()["steps"])
            self._display.update(sum(self._steps.values()))
            self._read_at = time.perf_counter()
