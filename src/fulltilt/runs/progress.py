"""Progress on standard error: a bar in a terminal, plain lines anywhere else.

A notebook gets a bar of its own, in the output of the cell.
"""

import contextvars
import datetime
import logging
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from fulltilt.core.context import Scope, holding
from fulltilt.core.figures import figure
from fulltilt.profiling.clock import in_a_line
from fulltilt.runs.metrics import EVAL_INFO, INFO
from fulltilt.system import messages, notebooks, streams

# Tells the user something, as `Display.note` and `Display.warn` do.
Note = Callable[[str], None]

_SECONDS_BETWEEN_LINES = 10
_BLOCKS_IN_RATE = 20
_MOST_INFO_KEYS = 3

_shows_time_summary = contextvars.ContextVar("shows_time_summary", default=True)


def without_time_summary() -> Scope:
    """For a caller that prints where the time went itself."""
    return holding(_shows_time_summary, False)


class Display:
    """Shows a run's progress, notes and warnings. A quiet one shows only warnings."""

    def __init__(self, *, quiet: bool) -> None:
        self._quiet, self._stream = quiet, streams.standard_error()
        self._output = sys.stdout
        self._bar: Progress | None = None
        self._cell: notebooks.ProgressBar | None = None
        # The time and the step count after each of the latest blocks.
        self._recent: deque[tuple[float, int]] = deque(maxlen=_BLOCKS_IN_RATE)
        self._returns: dict[str, float] = {}
        self._info: dict[str, dict[str, float]] = {EVAL_INFO: {}, INFO: {}}

    @property
    def lost_its_reader(self) -> bool:
        """Whether a pipe has closed, which by convention asks the writing program to stop."""
        return any(map(streams.lost_its_reader, (self._stream, self._output)))

    def note(self, text: str) -> None:
        messages.log(logging.DEBUG if self._quiet else logging.INFO, text, self._print)

    def warn(self, text: str) -> None:
        messages.log(logging.WARNING, text, self._print)

    def start(self, steps: int, total: int, unit: str, seconds: float = math.inf) -> None:
        """`seconds` is the time until a limit ends the run."""
        self._total, self._unit, self._printed = total, unit, time.perf_counter()
        self._deadline = self._printed + seconds
        self._recent.append((time.perf_counter(), steps))
        if not self._quiet and notebooks.is_running():
            self._cell = notebooks.ProgressBar(steps, total)
        elif not self._quiet and self._stream.isatty():
            columns = (BarColumn(bar_width=None), TextColumn("{task.description}", markup=False))
            console = Console(file=cast(TextIO, self._stream))
            self._bar = Progress(*columns, console=console, refresh_per_second=4)
            self._bar.add_task("", total=total, completed=steps)
            self._bar.start()

    def record(self, row: Mapping[str, float]) -> None:
        """Keeps the returns and `info` in a row of metrics, to show beside the progress."""
        labels = {"episode_return": "return", "eval_return": "eval"}
        self._returns |= {label: row[name] for name, label in labels.items() if name in row}
        for prefix, found in self._info.items():
            found |= {k.removeprefix(prefix): v for k, v in row.items() if k.startswith(prefix)}

    def update(self, steps: int) -> None:
        now = time.perf_counter()
        self._recent.append((now, steps))
        then, steps_then = self._recent[0]
        if steps <= steps_then:
            return
        rate = (steps - steps_then) / (now - then)
        seconds = min((self._total - steps) / rate, max(0, self._deadline - now))
        left = datetime.timedelta(seconds=round(seconds))
        # An evaluation's `info` stands in where training has none, as on a dataset.
        info = list((self._info[EVAL_INFO] | self._info[INFO]).items())[:_MOST_INFO_KEYS]
        shown = [*self._returns.items(), *info]
        returns = "".join(f"  {label} {figure(value)}" for label, value in shown)
        line = f"{steps:,}/{self._total:,}  {rate:,.0f} {self._unit}/s  {left} left{returns}"
        if self._cell:
            self._cell.update(steps, line)
        elif self._bar:
            self._bar.update(TaskID(0), completed=steps, description=line)
        elif now - self._printed >= _SECONDS_BETWEEN_LINES or steps == self._total:
            self._printed = now
            self.note(line)

    def finish(self, phases: Mapping[str, float]) -> None:
        self.close()
        if _shows_time_summary.get():
            self.note(in_a_line(phases))

    def close(self) -> None:
        if self._cell:
            self._cell.close()
            self._cell = None
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _print(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(text, markup=False, highlight=False)
        else:
            print(text, file=self._stream, flush=True)


class NotesOnly(Display):
    """A display with no progress, for a run that is one of several."""

    @property
    def lost_its_reader(self) -> bool:
        """Never, since the sweep decides when its runs stop."""
        return False

    def start(self, steps: int, total: int, unit: str, seconds: float = math.inf) -> None: ...

    def update(self, steps: int) -> None: ...
