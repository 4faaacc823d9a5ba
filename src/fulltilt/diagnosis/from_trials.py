"""Diagnosing a run that has not been started, by trying it and its remedies."""

import dataclasses
import time

from fulltilt.diagnosis import causes, remedies, report, trial_budget
from fulltilt.diagnosis.remedies import Remedy
from fulltilt.diagnosis.result import Diagnosis, Recommendation
from fulltilt.profiling import shares
from fulltilt.runs.progress import Note
from fulltilt.training.request import RunRequest
from fulltilt.training.trials.experiment import Experiment, Forecast

# The fractions of the time allowed that go to timing the run itself, and each remedy.
_BASELINE_TIME, _REMEDY_TIME = 0.07, 0.045
_LEAST_SPEEDUP = 1.1


def diagnose(request: RunRequest, seconds: float, note: Note) -> Diagnosis:
    deadline = time.perf_counter() + seconds
    note("Trying the run as it is.")
    experiment = Experiment(request, _BASELINE_TIME * seconds)
    profile, config = experiment.profile(), experiment.baseline.config
    refused = profile.status == "refused"
    if refused:
        candidates = remedies.to_fit(experiment.baseline)
    else:
        candidates = remedies.candidates(
            config,
            causes.bottleneck(profile),
            shares.of(profile.lasting_seconds),
            has_jax_port=experiment.has_jax_port,
        )

    def attempt(tried: list[Remedy], until: float) -> list[Forecast]:
        return experiment.forecasts([x.changes for x in tried], _REMEDY_TIME * seconds, until)

    results = trial_budget.spend(profile.wall_seconds, candidates, attempt, deadline, note)
    helping = [x for x in results.tried if x.fits and (refused or x.speedup >= _LEAST_SPEEDUP)]
    # The baseline may have been timed again, for longer.
    scale = results.baseline_seconds / profile.wall_seconds
    rescaled = {name: scale * value for name, value in profile.seconds.items()}
    return report.of(
        dataclasses.replace(profile, seconds=rescaled),
        advice=[
            Recommendation(x.remedy.flags, x.speedup, x.remedy.changes_learning) for x in helping
        ],
        no_help=[x.remedy.flags for x in results.tried if x not in helping],
        untried=[remedy.flags for remedy in results.untried],
    )
