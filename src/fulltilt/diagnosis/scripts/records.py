"""Reading what the probe wrote: a file for each process, with a JSON list on each line.

The first item is the kind of line. A `code` line describes a function, and a `stack` line is pairs
of a function's number and a line in it. Both are numbered in order. A `sample` refers to a stack.
`facts` are read every so often, a `turn` is a stretch with some remedies on, and `crash` is the
exception that ended the process.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Function(NamedTuple):
    file: str
    module: str
    name: str
    # If it is a method: the class of its `self`, and that one's bases, each with its module.
    classes: tuple[str, ...]
    is_of_environment: bool
    # Whether it is the user's own, and not an installed library's.
    is_own: bool


class Frame(NamedTuple):
    function: Function
    line: int


# The outermost frame is first.
Stack = tuple[Frame, ...]


class Sample(NamedTuple):
    """`time` is that of `time.monotonic`, which all processes share. The counts are so far."""

    time: float
    seconds: float
    # An index into the record's `stacks`.
    stack: int
    steps: int
    updates: int


class Turn(NamedTuple):
    """A short stretch of the run, with these remedies switched on."""

    remedies: frozenset[str]
    # For each kind of interval, such as "step to step": how many there were, and their seconds.
    intervals: dict[str, tuple[int, float]]


@dataclass
class Record:
    """One process's record, so far."""

    path: Path
    stacks: list[Stack] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    # Each with its time.
    history: list[tuple[float, dict[str, Any]]] = field(default_factory=list)
    # The latest value of every fact.
    facts: dict[str, Any] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)
    crash: str | None = None
    _functions: list[Function] = field(default_factory=list)
    _bytes_read: int = 0

    @property
    def pid(self) -> int:
        return int(self.path.name.partition("-")[0])

    def catch_up(self) -> None:
        """Reads the whole lines that have been written since the last call."""
        with self.path.open("rb") as file:
            file.seek(self._bytes_read)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._bytes_read += len(whole + newline)
        for kind, *values in map(json.loads, whole.splitlines()):
            if kind == "sample":
                self.samples.append(Sample(*values))
            elif kind == "stack":
                self.stacks.append(tuple(Frame(self._functions[i], line) for i, line in values[0]))
            elif kind == "code":
                values[3] = tuple(values[3])
                self._functions.append(Function(*values))
            elif kind == "facts":
                self.history.append((values[0], values[1]))
                self.facts |= values[1]
            elif kind == "turn":
                self.turns.append(Turn(frozenset(values[0]), values[1]))
            else:
                (self.crash,) = values

    def series(self, fact: str, start: float, end: float) -> list[tuple[float, Any]]:
        """Each reading of a fact between two times, after its time."""
        return [(t, x[fact]) for t, x in self.history if start <= t <= end and fact in x]
