"""Warnings that the data cannot support an estimate."""

from collections.abc import Iterator

import numpy as np

from fulltilt.core.figures import figure
from fulltilt.data import episodes
from fulltilt.data.dataset import Dataset
from fulltilt.ope.importance_sampling import ImportanceSampling
from fulltilt.ope.logged_steps import LoggedSteps
from fulltilt.ope.results import Report
from fulltilt.runs.run import Run

_MIN_EPISODES = 30


def about(
    report: Report, run: Run, data: Dataset, sampling: ImportanceSampling | None, unsupported: float
) -> Iterator[str]:
    """Every warning about a report. `unsupported` is the fraction of actions the data lacks."""
    if unsupported > 0.05:
        yield (
            f"The data cannot support an answer: {unsupported:.0%} of the policy's decisions are "
            "ones that the log hardly ever makes in such states, so their results are guesses."
        )
    if report.episodes < _MIN_EPISODES:
        yield f"The log has only {report.episodes} episodes, so the intervals are too narrow."
    if sampling:
        yield from _about_weights(report, data, sampling)
    elif data.action_spec.kind == "continuous":
        yield (
            "A continuous policy never repeats a logged action, so only FQE applies. Its interval "
            "leaves out the error of its network, and nothing here checks it."
        )
    yield from _about_fqe(report, data)
    if run._config.source.checksum == data.checksum():
        yield "The policy learned from this data, which flatters it. Use other episodes."


def about_masks(run: Run, logged_steps: LoggedSteps) -> Iterator[str]:
    """A warning, if the policy was evaluated with masks and learned without, or the reverse."""
    if run.policy.task.masked and not logged_steps.masks:
        yield (
            "The policy learned with action masks and the log has none, so this is the return of a "
            "policy that may choose any action. Add the masks to the log."
        )
    elif logged_steps.masks and not run.policy.task.masked:
        yield (
            "The policy learned without action masks, and was given the log's. It earns this "
            "return only if you pass it mask= too."
        )


def _about_weights(report: Report, data: Dataset, sampling: ImportanceSampling) -> Iterator[str]:
    effective, mean = sampling.effective_episodes, sampling.last_weights.mean()
    if data.log_probabilities is None:
        yield (
            "The log has no probabilities of its actions, so they were estimated by cloning it. "
            "The intervals leave that error out."
        )
    elif not data.log_probabilities.any() and mean < 1:
        yield "The log never chose at random, so its weights can evaluate no other policy."
    if not effective:
        yield (
            "No support for importance sampling: no logged episode follows the policy to its end. "
            "Doubly robust then rests on FQE, and its interval is too narrow."
        )
    elif effective < _MIN_EPISODES:
        yield (
            f"The data cannot support importance sampling: the effective sample size is "
            f"{effective:.1f} episodes. Do not trust those estimates, nor doubly robust's interval."
        )
    elif not 0.5 < mean < 2:
        yield (
            f"The weights average {mean:.2g}, not 1, so the log lacks much of what the policy "
            "does, or its probabilities are wrong. Do not trust importance sampling."
        )
    lengths = episodes.lengths(data._ended)[data.truncations[data._ended]]
    if effective and np.sum(lengths < (report.horizon or np.inf)) > max(1, report.episodes / 20):
        yield (
            "Episodes are cut before the horizon. Importance sampling and the logged return count "
            "only the logged steps, while FQE and doubly robust go on."
        )


def _about_fqe(report: Report, data: Dataset) -> Iterator[str]:
    gamma, horizon, fitted = report.gamma, report.horizon or np.inf, report.estimates.get("fqe")
    steps = horizon if gamma == 1 else (1 - gamma**horizon) / (1 - gamma)
    low, high = steps * min(data.rewards.min(), 0), steps * max(data.rewards.max(), 0)
    slack = 0.05 * (high - low) + 0.01
    if fitted is None or not low - slack <= fitted.value <= high + slack:
        yield (
            f"FQE diverged: the logged rewards allow only {figure(low)} to {figure(high)}. Ignore "
            "it and doubly robust, or try a shorter horizon."
        )
    sampled = report.estimates.get("self_normalised_is")
    trusted = (report.effective_sample_size or 0) >= _MIN_EPISODES
    if fitted and sampled and trusted and (fitted.low > sampled.high or fitted.high < sampled.low):
        yield (
            "FQE and importance sampling disagree beyond their intervals. Try more --steps, and "
            "check that the observation holds all that decides rewards and endings."
        )
