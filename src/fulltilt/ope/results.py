"""The options and the results of off-policy evaluation."""

import math
from dataclasses import dataclass, field
from typing import Annotated

from fulltilt.core.settings import Count, Setting, validate
from fulltilt.data.action_histograms import Histogram

TITLES = {
    "fqe": "Fitted Q evaluation",
    "model_based": "Model-based",
    "per_decision_is": "Per-decision sampling",
    "self_normalised_is": "Self-normalised sampling",
    "doubly_robust": "Doubly robust",
}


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
        int | None, Count("Updates of each of FQE's networks (default: until they settle).", 1)
    ] = None
    hidden: Annotated[tuple[int, ...], Count("Widths of FQE's hidden layers.", low=1)] = (64, 64)
    held_out: Annotated[
        bool, Setting("Use only the episodes that --validation kept from each run.")
    ] = False
    seed: Annotated[int, Setting("The random seed.", high=2**32 - 1)] = 0

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float


_UNKNOWN = Estimate(math.nan, math.nan, math.nan)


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
    # The estimate to go by, the estimators that it is made of, and it minus `logged_return`.
    recommended: Estimate = _UNKNOWN
    recommended_from: list[str] = field(default_factory=list)
    improvement: Estimate = _UNKNOWN
    # Whether that passed every check, and what it means, in a sentence or two.
    trusted: bool = False
    verdict: str = ""
    # For each estimator that failed a check of its own, why.
    doubts: dict[str, list[str]] = field(default_factory=dict)
    # The share of the logged discrete actions that the policy would also take, or the mean squared
    # distance of its continuous ones from the log's.
    action_match: float | None = None
    action_error: float | None = None
    # The run's own Q in the first states, if it learned one. It is no estimate of the return.
    initial_value: float | None = None
    # The policy's actions beside the log's, for `plot`.
    actions: list[Histogram] = field(default_factory=list, repr=False)

    @property
    def rank_key(self) -> tuple[bool, float]:
        """Sorts the best first. An estimate that is not trusted comes after all that are."""
        return not self.trusted, -self.recommended.value
