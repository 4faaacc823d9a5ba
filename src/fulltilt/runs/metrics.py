"""Learning curves on disk: metrics.csv, and the same values for TensorBoard."""

import contextlib
import csv
import io
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from fulltilt.core.errors import InputError
from fulltilt.system import files

Rows = list[dict[str, float]]

# The columns that every run has.
COLUMNS = (
    *("steps", "updates", "wall_seconds", "steps_per_second"),
    *("episode_return", "episode_length", "eval_return", "eval_return_std"),
)
# What comes before a key of the environment's `info`, in training and in evaluation.
INFO, EVAL_INFO = "info/", "eval_info/"


def read(path: Path) -> Rows:
    """The rows, without their empty cells, and without a last line that a crash cut short."""
    with files.reading(path, "Correct it, or delete it to go on without the earlier rows."):
        text = path.read_text(encoding="utf-8-sig")
        reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
        if "steps" not in (reader.fieldnames or ()):
            raise InputError(
                f"The first line of {path} has no column 'steps'. If a spreadsheet saved the file, "
                "save it again with commas, and with the column names first."
            )
        rows = [{name: float(cell) for name, cell in row.items() if cell} for row in reader]
        if not all("steps" in row and math.isfinite(sum(row.values())) for row in rows if row):
            raise ValueError("a row has no steps, or a value that is not finite")
        return [row for row in rows if row]


def latest(rows: Rows) -> dict[str, float]:
    """The last value that each metric had."""
    return {name: value for row in rows for name, value in row.items()}


class MetricsWriter:
    """Appends rows to metrics.csv and to TensorBoard's event file."""

    def __init__(self, path: Path, columns: Sequence[str], steps: int) -> None:
        """Continues from `steps`. Later rows are dropped, as the checkpoint lacks their work."""
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self.path, self.columns = path, columns
        self.rows = [row for row in read(path) if row["steps"] <= steps] if path.exists() else []
        self._write_all()
        with files.writing(path.parent):
            # This writer has no thread of its own, so a full disk is noticed here.
            self._events = EventsWriter(str(path.parent / "events"), f".{time.time_ns()}")
            restart = SessionLog(status=SessionLog.START)
            self._events.write_event(Event(step=steps + 1, session_log=restart))

    def write(self, row: Mapping[str, float]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        values = [Summary.Value(tag=k, simple_value=v) for k, v in row.items() if k != "steps"]
        event = Event(wall_time=time.time(), step=int(row["steps"]), summary=Summary(value=values))
        self.rows.append(dict(row))
        with files.writing(self.path):
            if row.keys() <= set(self.columns):
                with self.path.open("a", encoding="utf-8", newline="") as file:
                    file.write(_line(self._cells(row)))
            else:
                self._write_all()
            self._events.write_event(event)
            self._events.flush()

    def close(self) -> None:
        # Each row was flushed as it was written, so an error here has been reported already.
        with contextlib.suppress(OSError):
            self._events.close()

    def _write_all(self) -> None:
        """Writes the file anew, with a column for any metric that first appeared along the way."""
        self.columns = list(dict.fromkeys(itertools.chain(self.columns, *self.rows)))
        with files.replacing(self.path) as temporary:
            lines = [self.columns, *map(self._cells, self.rows)]
            temporary.write_text("".join(map(_line, lines)), encoding="utf-8", newline="")

    def _cells(self, row: Mapping[str, float]) -> list[str]:
        def cell(value: float) -> str:
            return f"{value:.0f}" if value == round(value) and abs(value) < 1e15 else f"{value:.7g}"

        return [cell(row[name]) if name in row else "" for name in self.columns]


def _line(cells: Sequence[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(cells)
    return line.getvalue()
