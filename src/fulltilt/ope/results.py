"""The options and the results of off-policy evaluation."""

from dataclasses import dataclass, field
from typing import Annotated

from fulltilt.core.settings import Count, Setting, validate


@dataclass(frozen=True, kw_only=True)
class OPEOptions:
    """The keywords of `estimate`, and the flags of `fulltilt ope`."""

    gamma: Annotated[
        float | None, Setting("The discount (default: the first run's, or 0.99).", high=1)
    ] = None
    horizon: Annotated[
        int | None,
        Count("Steps that count; 0: all (default: the longest episode, if any is truncated)."),
    ] = None
    sample: Annotated[
        bool, Setting("Evaluate the stochastic policy, not the greedy one (discrete actions).")
    ] = False
    epsilon: Annotated[
        float, Setting("Evaluate the epsilon-greedy policy (discrete actions).", high=1)
    ] = 0.0
    steps: Annotated[
        int | None, Count("Updates of each of FQE's networks (default: from the horizon).", 1)
    ] = None
    hidden: Annotated[tuple[int, ...], Count("Widths of FQE's hidden layers.", low=1)] = (64, 64)
    seed: Annotated[int, Setting("The random seed.", high=2**32 - 1)] = 0

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Report:
    """The result of off-policy evaluation for one run, which `estimate` returns."""

    run: str
    # An estimator that the data cannot support is absent, and a warning says why.
    estimates: dict[str, Estimate]
    # The log's own mean return, with the same discount and horizon.
    logged_return: float
    gamma: float
    horizon: int
    episodes: int
    # In episodes. None where there are no importance weights.
    effective_sample_size: float | None
    warnings: list[str] = field(default_factory=list)
    # This run's estimates minus the first run's, on the same resamples.
    differences: dict[str, Estimate] = field(default_factory=dict)
