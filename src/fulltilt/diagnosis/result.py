"""What the doctor returns."""

import datetime
import shlex
from dataclasses import dataclass, field

from fulltilt.core.figures import figure
from fulltilt.profiling.gpus import Gpu
from fulltilt.profiling.hot_lines import HotLine
from fulltilt.system import tables
from fulltilt.system.memory import readable


@dataclass(frozen=True)
class Race:
    """A change and the run as it is, each trained on several seeds to the same return.

    Attributes:
        mark: That return.
        original_seconds: For each seed, the seconds of training that the run as it is took.
        seconds: The same with the change, or None for a seed that did not get there in time.
        speedup: The ratio of the medians, if the change's median seed got there.
        verdict: "faster" or "slower" if that holds between all seeds, and else "cannot tell".
    """

    mark: float
    original_seconds: list[float]
    seconds: list[float | None]
    speedup: float | None
    verdict: str

    def __str__(self) -> str:
        ours, theirs = (
            ", ".join("never" if x is None else f"{x:.1f}" for x in each)
            for each in (self.seconds, self.original_seconds)
        )
        verdict = f"it is {self.verdict}"
        if self.verdict == "cannot tell":
            verdict = "the race cannot tell which is faster"
        elif self.verdict == "faster":
            verdict = f"it is {self.speedup:.1f}x faster"
        return f"To a return of {figure(self.mark)}, {verdict}: {ours} s, against {theirs} s."


@dataclass(frozen=True)
class Equivalent:
    """The command of fulltilt that matches a script.

    Attributes:
        command: The command.
        speedup: Its steps a second over the script's, while training, if it was timed.
        differences: What it does otherwise than the script.
    """

    command: str
    speedup: float | None
    differences: list[str]


@dataclass(frozen=True)
class Recommendation:
    """A change that was tried and helped.

    Attributes:
        flags: The change, as words to add to `fulltilt train`.
        speedup: Of the whole run, for the same number of steps.
        changes_learning: Whether the run then learns something else, as with a smaller batch.
        edits: For a script, which has no flags: the lines to change.
        race: Its time to a return, if it changes what is learned and there was time to race it.
    """

    flags: list[str]
    speedup: float
    changes_learning: bool
    edits: list[str] = field(default_factory=list)
    race: Race | None = None


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Where a run's time goes, why, and what helps.

    Attributes:
        run: The run, in a sentence.
        bottleneck: The phase that takes longest, such as "environment".
        cause: A finer name for why, such as "slow resets".
        explanation: The same, in a sentence.
        shares: Each phase's fraction of the wall time.
        overlapped: The work that ran concurrently and cost no time, as a fraction of the wall time.
        steps: The length of the whole run.
        seconds: Its wall time: measured if the run has ended, and otherwise a forecast.
        peak_memory_bytes: Its memory, measured or forecast.
        status: The run's status, or "forecast", or "refused" if it would not fit in memory. A
            script's is "forecast", "finished", "crashed", or "stopped" if its length is unknown.
        cores: The busy fraction of each core, if the run is training.
        cores_in_use: The mean number of cores that the run keeps busy.
        gpus: The name, load and memory of each GPU.
        flops: The FLOP/s that the run reaches.
        peak_flops: The FLOP/s of a large matmul on the same hardware.
        advice: The changes that helped, best first.
        no_help: The flags that were tried and did not help.
        untried: The flags that may help and were not tried.
        findings: Anything else that was noticed, in sentences.
        lines: The hottest lines of the bottleneck, for a script or a slow environment.
        unexplained_lines: Those of the time that a script's phases do not explain.
        steps_per_second: A script's environment steps.
        updates_per_second: A script's updates.
        equivalent: The command of fulltilt that matches a script, if its settings could be read.
    """

    run: str
    bottleneck: str
    cause: str
    explanation: str
    shares: dict[str, float]
    overlapped: float
    steps: int
    seconds: float
    peak_memory_bytes: int
    status: str
    cores: list[float]
    cores_in_use: float | None
    gpus: list[Gpu]
    flops: float | None
    peak_flops: float | None
    advice: list[Recommendation]
    no_help: list[list[str]]
    untried: list[list[str]]
    findings: list[str]
    lines: list[HotLine] = field(default_factory=list)
    unexplained_lines: list[HotLine] = field(default_factory=list)
    steps_per_second: float | None = None
    updates_per_second: float | None = None
    equivalent: Equivalent | None = None

    def __repr__(self) -> str:
        return f"{self.run}\n{tables.as_text(self._rows())}"

    def _repr_html_(self) -> str:
        return tables.as_html(self._rows(), caption=self.run)

    def _rows(self) -> list[list[str]]:
        shares = sorted(self.shares.items(), key=lambda item: -item[1])
        took = datetime.timedelta(seconds=round(self.seconds))
        rows = [
            ["Bottleneck", f"{self.bottleneck}. {self.explanation}"],
            *([f"{x.share:.0%} of that", f"{x.file}:{x.line}: {x.text}"] for x in self.lines),
            ["Time", ", ".join(f"{name} {share:.0%}" for name, share in shares if share >= 0.005)],
            [self.status.capitalize(), f"{took} for {self.steps:,} steps"],
            ["Memory", readable(self.peak_memory_bytes)],
        ]
        for change in self.advice:
            effect = "changes what is learned" if change.changes_learning else "learns the same"
            what = " ".join(change.edits) or shlex.join(change.flags)
            rows.append([f"{change.speedup:.1f}x faster", f"{what} ({effect})"])
            rows += [["Raced", str(change.race)]] if change.race else []
        if self.equivalent:
            rows.append(["In fulltilt", self.equivalent.command])
        for title, tried in (("No help", self.no_help), ("Not tried", self.untried)):
            if tried:
                rows.append([title, "; ".join(map(shlex.join, tried))])
        return rows + [["Also", finding] for finding in self.findings]
