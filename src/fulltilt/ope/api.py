"""`estimate`."""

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
from fulltilt.ope.behaviour_policy import Behaviour
from fulltilt.ope.importance_sampling import Draws, Model, Weighted
from fulltilt.ope.logged_steps import Decisions
from fulltilt.ope.results import Estimate, Estimating, Report
from fulltilt.runs.run import Run, as_run
from fulltilt.system import backend

RunOrPath = Run | str | os.PathLike[str]


class _Judged(NamedTuple):
    report: Report
    draws: dict[str, Draws]


def estimate(
    runs: RunOrPath | Sequence[RunOrPath], data: Dataset | str | os.PathLike[str], **settings: Any
) -> Any:
    """A policy's discounted return from the log's first states, in the reward's own units.

    Gives a `Report`. For a list of runs it gives a list, in which each also has its differences
    from the first. The keywords are the flags of `fulltilt ope --help`.
    """
    how, single = from_keywords(Estimating, settings), isinstance(runs, Run | str | os.PathLike)
    listed: Any = [runs] if single else runs
    opened = [as_run(run) for run in listed]
    if not opened:
        raise InputError("There is no run to judge. Give at least one.")
    for run in opened:
        run.policy.require_no_memory("Only a feed-forward policy can be judged from a log.")
        if (how.sample or how.epsilon) and run.policy.task.actions.kind == "continuous":
            raise InputError("sample and epsilon are for discrete actions. Leave them out.")
    data = data if isinstance(data, Dataset) else _read_as_in_training(data, opened[0])
    if len(data) < 2:
        raise InputError("One transition cannot support an estimate. Give a longer log.")
    backend.use_compile_cache()
    how = _settled(how, opened[0], data)
    first, *others = (_judge(run, data, how) for run in opened)
    if single:
        return first.report
    reports = [first.report]
    for report, draws in others:
        differences = {
            name: _interval(name, Draws(value - base.value, resampled - base.resampled))
            for name, (value, resampled) in draws.items()
            if (base := first.draws.get(name))
        }
        reports.append(dataclasses.replace(report, differences=differences))
    return reports


def _read_as_in_training(path: str | os.PathLike[str], run: Run) -> Dataset:
    """The run's own flags come first, but they may not suit a file of another kind."""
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


def _settled(how: Estimating, run: Run, data: Dataset) -> Estimating:
    gamma = getattr(run.algo, "gamma", 0.99) if how.gamma is None else how.gamma
    horizon, longest = how.horizon, int(episodes.lengths(data._ended).max())
    if horizon is None:
        horizon = longest if data.truncations.any() or gamma == 1 else 0
    elif horizon == 0 and gamma == 1:
        raise InputError("With no horizon, the return needs a discount. Set gamma below 1.")
    reach = horizon or (0 if data.truncations.any() else 10 * longest)
    steps = how.steps or fqe.default_steps(gamma, reach)
    return dataclasses.replace(how, gamma=gamma, horizon=horizon, steps=steps)


def _judge(run: Run, data: Dataset, how: Estimating) -> _Judged:
    gamma, horizon, steps, seed = how.gamma, how.horizon, how.steps, how.seed
    assert gamma is not None and horizon is not None and steps is not None
    decisions = Decisions(run.policy, data, sample=how.sample, epsilon=how.epsilon)
    behaviour = Behaviour(decisions, seed)
    fit = fqe.Evaluation(decisions, gamma, horizon, how.hidden, steps).fit(seed)
    draws = {"fqe": Draws(float(fit.values.mean()), fit.values)}

    times = episodes.times(data._ended)
    within = times < (horizon or np.inf)
    rewards, ended = data.rewards[within], (data._ended | (times == horizon - 1))[within]
    logged = episodes.returns(gamma ** times[within] * rewards, ended)
    weighted = None
    if not decisions.continuous and len(logged) > 1:
        known = data.log_probabilities
        with np.errstate(divide="ignore"):
            ratios = np.log(decisions.of_logged_action(decisions.columns.chosen))
        ratios -= behaviour.log_probabilities() if known is None else known
        weighted = Weighted(ratios[within], rewards, ended, gamma)
        if weighted.effective_episodes:
            draws["per_decision_is"] = weighted.per_decision(seed)
            draws["self_normalised_is"] = weighted.self_normalised(seed)
        draws["doubly_robust"] = weighted.doubly_robust(
            Model(*(x[within] for x in fit.model)), seed
        )
    draws = {name: found for name, found in draws.items() if np.isfinite(found.value)}
    report = Report(
        run=str(run.path or run),
        estimates={name: _interval(name, found) for name, found in draws.items()},
        logged_return=float(logged.mean()),
        gamma=gamma,
        horizon=horizon,
        episodes=len(logged),
        effective_sample_size=weighted.effective_episodes if weighted else None,
    )
    warnings = reliability.about(report, run, data, weighted, behaviour.unsupported_share())
    return _Judged(dataclasses.replace(report, warnings=list(warnings)), draws)


def _interval(name: str, draws: Draws) -> Estimate:
    value, resampled = draws
    if name == "fqe":
        half = stats.t.ppf(0.975, len(resampled) - 1) * resampled.std(ddof=1)
        return Estimate(value, float(value - half), float(value + half))
    low, high = np.nanquantile(np.append(resampled, value), [0.025, 0.975]).tolist()
    return Estimate(value, min(low, value), max(high, value))
