"""`estimate`, which runs every estimator that a dataset can support."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from fulltilt.core.errors import InputError
from fulltilt.core.settings import from_keywords
from fulltilt.data import episodes
from fulltilt.data.dataset import Dataset
from fulltilt.ope import fqe, reliability
from fulltilt.ope.behaviour_policy import BehaviourPolicy
from fulltilt.ope.importance_sampling import ImportanceSampling, Resampled, ValuePredictions
from fulltilt.ope.logged_steps import LoggedSteps
from fulltilt.ope.results import Estimate, OPEOptions, Report
from fulltilt.runs.run import Run, as_run
from fulltilt.system import backend

RunOrPath = Run | str | os.PathLike[str]


class _Evaluated(NamedTuple):
    report: Report
    estimators: dict[str, Resampled]


def estimate(
    runs: RunOrPath | Sequence[RunOrPath],
    data: Dataset | str | os.PathLike[str],
    **settings: object,
) -> Any:
    """Off-policy evaluation: estimates a policy's discounted return from a dataset alone.

    The return is in the reward's own units, from the first states of the dataset's episodes.

    Args:
        runs: A run or its folder, or a list of them.
        data: A dataset or its path. It should hold episodes that the policy did not learn from,
            and every `info` key that the policy reads. The policy obeys its action masks.
        **settings: The flags of `fulltilt ope --help`, such as `gamma` and `horizon`.

    Returns:
        A `Report`. For a list of runs, a list of reports, each with its differences from the first.

    Example:
        >>> training, held_out = ft.Dataset.load("log.csv").split(0.2)
        >>> run = ft.train(ft.IQL(), training, steps=100_000)
        >>> ft.estimate(run, held_out, gamma=0.99).estimates["fqe"]
    """
    options, single = from_keywords(OPEOptions, settings), isinstance(runs, Run | str | os.PathLike)
    listed: Any = [runs] if single else runs
    opened = [as_run(run) for run in listed]
    if not opened:
        raise InputError("There is no run to evaluate. Give at least one.")
    for run in opened:
        run.policy.require_no_memory("Only a feed-forward policy can be evaluated from a log.")
        if run.policy.task.actions.kind == "hybrid":
            raise InputError(
                "No estimator here takes actions with both discrete and continuous parts. Play the "
                "policy in an environment, with `fulltilt eval`."
            )
        if (options.sample or options.epsilon) and run.policy.task.actions.kind == "continuous":
            raise InputError("sample and epsilon are for discrete actions. Leave them out.")
        if options.sample:
            run.policy.require_no_info(
                "Its logits do not, so they are not its probabilities. Leave sample out, and use "
                "epsilon."
            )
    data = data if isinstance(data, Dataset) else _read_as_in_training(data, opened[0])
    if len(data) < 2:
        raise InputError("One transition cannot support an estimate. Give a longer log.")
    backend.use_compile_cache()
    options = _resolved(options, opened[0], data)
    first, *others = (_evaluate(run, data, options) for run in opened)
    if single:
        return first.report
    reports = [first.report]
    for report, estimators in others:
        differences = {
            name: _interval(name, Resampled(value - base.value, resampled - base.resampled))
            for name, (value, resampled) in estimators.items()
            if (base := first.estimators.get(name))
        }
        reports.append(dataclasses.replace(report, differences=differences))
    return reports


def _read_as_in_training(path: str | os.PathLike[str], run: Run) -> Dataset:
    """Loads a file with the run's own reading options or, if those do not suit it, without."""
    reading = run._config.source.reading
    try:
        return Dataset.load(path, **reading)
    except InputError as error:
        if not reading:
            raise
        try:
            data = Dataset.load(path)
            # A table still has the values that mean no reading, whatever its columns are called.
            if "missing" in reading and data.observation_spec.columns:
                return Dataset.load(path, missing=reading["missing"])
            return data
        except InputError:
            raise error from None


def _resolved(options: OPEOptions, run: Run, data: Dataset) -> OPEOptions:
    """The options with the discount, the horizon and FQE's number of updates filled in."""
    gamma = getattr(run.algo, "gamma", 0.99) if options.gamma is None else options.gamma
    horizon, longest = options.horizon, int(episodes.lengths(data._ended).max())
    if horizon is None:
        horizon = longest if data.truncations.any() or gamma == 1 else 0
    elif horizon == 0 and gamma == 1:
        raise InputError("With no horizon, the return needs a discount. Set gamma below 1.")
    reach = horizon
    if not horizon and not data.truncations.any():
        reach = 10 * longest
    steps = options.steps or fqe.default_steps(gamma, reach)
    return dataclasses.replace(options, gamma=gamma, horizon=horizon, steps=steps)


def _evaluate(run: Run, data: Dataset, options: OPEOptions) -> _Evaluated:
    gamma, horizon, steps, seed = options.gamma, options.horizon, options.steps, options.seed
    assert gamma is not None and horizon is not None and steps is not None
    logged_steps = LoggedSteps(run.policy, data, sample=options.sample, epsilon=options.epsilon)
    behaviour = BehaviourPolicy(logged_steps, seed)
    fit = fqe.FittedQEvaluation(logged_steps, gamma, horizon, options.hidden, steps).fit(seed)
    estimators = {"fqe": Resampled(float(fit.values.mean()), fit.values)}

    times = episodes.times(data._ended)
    within = times < (horizon or np.inf)
    rewards, ended = data.rewards[within], (data._ended | (times == horizon - 1))[within]
    logged_returns = episodes.returns(gamma ** times[within] * rewards, ended)
    sampling = None
    if not logged_steps.continuous and len(logged_returns) > 1:
        recorded = data.log_probabilities
        with np.errstate(divide="ignore"):
            log_ratios = np.log(logged_steps.of_logged_action(logged_steps.columns.policy_output))
        log_ratios -= behaviour.log_probabilities() if recorded is None else recorded
        sampling = ImportanceSampling(log_ratios[within], rewards, ended, gamma)
        if sampling.effective_episodes:
            estimators["per_decision_is"] = sampling.per_decision(seed)
            estimators["self_normalised_is"] = sampling.self_normalised(seed)
        estimators["doubly_robust"] = sampling.doubly_robust(
            ValuePredictions(*(x[within] for x in fit.model)), seed
        )
    estimators = {name: found for name, found in estimators.items() if np.isfinite(found.value)}
    report = Report(
        run=str(run.path or run),
        estimates={name: _interval(name, found) for name, found in estimators.items()},
        logged_return=float(logged_returns.mean()),
        gamma=gamma,
        horizon=horizon,
        episodes=len(logged_returns),
        effective_sample_size=sampling.effective_episodes if sampling else None,
    )
    warnings = reliability.about(report, run, data, sampling, behaviour.unsupported_fraction())
    about_masks = reliability.about_masks(run, logged_steps)
    return _Evaluated(dataclasses.replace(report, warnings=[*about_masks, *warnings]), estimators)


def _interval(name: str, estimator: Resampled) -> Estimate:
    """The 95% interval: Student's t over FQE's members, or else bootstrap percentiles."""
    value, resampled = estimator
    if name == "fqe":
        half = stats.t.ppf(0.975, len(resampled) - 1) * resampled.std(ddof=1)
        return Estimate(value, float(value - half), float(value + half))
    low, high = np.nanquantile(np.append(resampled, value), [0.025, 0.975]).tolist()
    return Estimate(value, min(low, value), max(high, value))
