"""What the doctor returns."""

from dataclasses import dataclass

from fulltilt.profiling.gpus import Gpu


@dataclass(frozen=True)
class Recommendation:
    flags: list[str]
    # Of the whole run, for the same number of steps.
    speedup: float
    changes_learning: bool


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    run: str
    # A phase, a finer name for it, and the same in a sentence.
    bottleneck: str
    cause: str
    explanation: str
    shares: dict[str, float]
    # The work that ran beside the phases and so cost no time, as a share of the wall time.
    overlapped: float
    # For the whole run. Those of a finished one are measured, and others are forecasts.
    steps: int
    seconds: float
    peak_memory_bytes: int
    # That of a run, or else `forecast`, or `refused` for one that would not fit in memory.
    status: str
    # Busy shares of each core, if the run is going. For one that is not, the mean number in use.
    cores: list[float]
    cores_in_use: float | None
    gpus: list[Gpu]
    # In operations a second: what the run reaches, and what a large matrix product does.
    flops: float | None
    peak_flops: float | None
    # The best first. Then come the flags that were tried and did not help, and those not tried.
    advice: list[Recommendation]
    no_help: list[list[str]]
    untried: list[list[str]]
    findings: list[str]
