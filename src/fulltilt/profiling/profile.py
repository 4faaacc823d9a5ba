"""What is known of where a program's time goes, in terms that fit any RL program."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fulltilt.profiling import shares
from fulltilt.profiling.hot_lines import HotLine
from fulltilt.profiling.load import Load


class EnvTiming(NamedTuple):
    """One copy of an environment, timed alone."""

    step_seconds: float
    reset_seconds: float
    # The fractions of a step that use a core or queue for one, that JAX spends compiling, and that
    # only queue.
    cpu_fraction: float
    compile_fraction: float
    queued_fraction: float = 0.0


class UpdateCost(NamedTuple):
    """One gradient step of the update that does the most work."""

    flops: float
    batch_size: int


class ActingCost(NamedTuple):
    """Choosing the action of one environment."""

    flops: float
    # The environments that are served in one call.
    num_envs: int
    # Whether a call's fixed cost outweighs its arithmetic.
    overhead_bound: bool
    # Whether an action comes from a search, and not from one pass of a network.
    searches: bool


class Tiers(NamedTuple):
    """The numbers of processes in a run that has inference servers or several learners."""

    workers: int
    servers: int
    shards: int
    learners: int


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A run's time, memory and load, measured or forecast. What is not known is None.

    The doctor names the bottleneck from this alone, whatever produced it.
    """

    description: str
    # A run's own status, or "forecast", or "refused" for one that would not fit in memory.
    status: str
    # On the critical path, by phase, with the details that `shares.on_critical_path` gives.
    seconds: dict[str, float]
    # The length of the whole run, and the forecast for the part that `seconds` does not cover.
    steps: int
    remaining_seconds: float = 0.0
    peak_memory_bytes: int
    # The learner's: "cpu" or "gpu".
    platform: str
    load: Load
    # The mean number of cores that the run itself keeps busy while it trains.
    cores_in_use: float | None = None

    env_timing: EnvTiming | None = None
    # The fraction of the environment's time in which it uses a core, or queues for one.
    env_cpu_fraction: float | None = None
    env_lines: list[HotLine] = field(default_factory=list)
    update: UpdateCost | None = None
    acting: ActingCost | None = None
    tiers: Tiers | None = None
    # All the FLOPs within `seconds`, and the FLOP/s of a large matmul on the same hardware.
    flops: float | None = None
    peak_flops_per_second: float | None = None
    # What the producer noticed that the numbers do not show.
    notes: list[str] = field(default_factory=list)

    @property
    def wall_seconds(self) -> float:
        return shares.total(self.seconds)

    @property
    def lasting_seconds(self) -> dict[str, float]:
        """`seconds` without the first compilation, which a longer run would not pay again."""
        return self.seconds | {"compile": self.seconds["recompile_seconds"]}

    @property
    def flops_per_second(self) -> float | None:
        """The rate while training, which leaves out compiling and evaluation."""
        training = self.wall_seconds - self.seconds["compile"] - self.seconds["evaluation"]
        return None if self.flops is None else self.flops / training
