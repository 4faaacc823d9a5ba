"""What the doctor returns."""

import datetime
import shlex
from dataclasses import dataclass

from fulltilt.profiling.gpus import Gpu
from fulltilt.system import tables
from fulltilt.system.memory import readable


@dataclass(frozen=True)
class Recommendation:
    """A change that was tried and helped.

    Attributes:
        flags: The change, as words to add to `fulltilt train`.
        speedup: Of the whole run, for the same number of steps.
        changes_learning: Whether the run then learns something else, as with a smaller batch.
    """

    flags: list[str]
    speedup: float
    changes_learning: bool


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
        status: The run's status, or "forecast", or "refused" if it would not fit in memory.
        cores: The busy fraction of each core, if the run is training.
        cores_in_use: The mean number of cores that the run keeps busy.
        gpus: The name, load and memory of each GPU.
        flops: The FLOP/s that the run reaches.
        peak_flops: The FLOP/s of a large matmul on the same hardware.
        advice: The changes that helped, best first.
        no_help: The flags that were tried and did not help.
        untried: The flags that may help and were not tried.
        findings: Anything else that was noticed, in sentences.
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

    def __repr__(self) -> str:
        return f"{self.run}\n{tables.as_text(self._rows())}"

    def _repr_html_(self) -> str:
        return tables.as_html(self._rows(), caption=self.run)

    def _rows(self) -> list[list[str]]:
        shares = sorted(self.shares.items(), key=lambda item: -item[1])
        took = datetime.timedelta(seconds=round(self.seconds))
        rows = [
            ["Bottleneck", f"{self.bottleneck}. {self.explanation}"],
            ["Time", ", ".join(f"{name} {share:.0%}" for name, share in shares if share >= 0.005)],
            [self.status.capitalize(), f"{took} for {self.steps:,} steps"],
            ["Memory", readable(self.peak_memory_bytes)],
        ]
        for change in self.advice:
            effect = "changes what is learned" if change.changes_learning else "learns the same"
            rows.append([f"{change.speedup:.1f}x faster", f"{shlex.join(change.flags)} ({effect})"])
        for title, tried in (("No help", self.no_help), ("Not tried", self.untried)):
            if tried:
                rows.append([title, "; ".join(map(shlex.join, tried))])
        return rows + [["Also", finding] for finding in self.findings]
