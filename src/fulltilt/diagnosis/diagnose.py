"""Diagnosing a run that has not been started, by trying it and its remedies."""

import contextlib
import dataclasses
import time
from dataclasses import dataclass

from fulltilt.core.errors import InputError
from fulltilt.data.dataset import Dataset
from fulltilt.diagnosis import (
    causes,
    forecast,
    machine,
    probes,
    remedies,
    shares,
    trial,
    trial_budget,
)
from fulltilt.diagnosis.downscale import Reduction
from fulltilt.diagnosis.remedies import Remedy
from fulltilt.diagnosis.result import Diagnosis, Recommendation
from fulltilt.diagnosis.trial import Trial
from fulltilt.diagnosis.trial_budget import Forecast
from fulltilt.engine import flops
from fulltilt.envs.environment import Environment
from fulltilt.system import backend
from fulltilt.training.autotune import placement
from fulltilt.training.autotune.worker_count import Note
from fulltilt.training.request import Request
from fulltilt.training.setup import assembly, memory_budget, sources

# Shares of the time allowed: the measuring of the run itself, and of each remedy.
_FIRST, _EACH = 0.07, 0.045
_WORTH_SAYING = 1.1


@dataclass(frozen=True)
class _Subject:
    """The run that was asked for, and what is known before it is tried."""

    request: Request
    source: sources.Source
    reduction: Reduction
    trained_in: probes.Simulator | None
    evaluated_in: probes.Simulator | None
    has_twin: bool
    loading_seconds: float


def diagnose(request: Request, allowed: float, note: Note) -> Diagnosis:
    backend.use_compile_cache()
    deadline, subject = time.perf_counter() + allowed, _subject(request)
    note("Trying the run as it is.")
    base = trial.run(subject.request, subject.reduction, _FIRST * allowed, subject.evaluated_in)
    disk_rate, options, program = forecast.disk_rate(), base.config.options, base.program

    def whole(tried: Trial) -> dict[str, float]:
        # Whether the compile cache has a trial's program is chance, so all are charged alike.
        compiling = {"compile": base.start.seconds["compile"]}
        start = tried.start._replace(seconds=tried.start.seconds | compiling)
        found = forecast.seconds(
            dataclasses.replace(tried, start=start), base.evaluating, disk_rate
        )
        return found | {"overhead": found["overhead"] + subject.loading_seconds}

    seconds, env = whole(base), subject.trained_in if base.config.loop != "compiled" else None
    if env and options.workers:
        _look_into_workers(seconds, env, base.episode_length)
    device = placement.place(options).learners[0]
    cause = causes.name(seconds, program, device.platform, env, computing=1)
    split = shares.of({**seconds, "compile": seconds["recompile_seconds"]})
    candidates = remedies.candidates(base.config, cause, split, has_twin=subject.has_twin)
    if refusal := _too_large(base):
        candidates = remedies.to_fit(base.config, program, backend.available_bytes(device))

    def attempt(tried: list[Remedy], until: float) -> list[Forecast]:
        requests = [subject.request.changed(**remedy.changes) for remedy in tried]
        found = trial.in_turns(requests, subject.reduction, _EACH * allowed, until)
        return [Forecast(shares.total(whole(x)), not _too_large(x)) for x in found]

    first = shares.total(seconds)
    outcome = trial_budget.hold(first, candidates, attempt, deadline, note)
    helping = [x for x in outcome.tried if x.fits and (refusal or x.gain >= _WORTH_SAYING)]
    seconds = {name: x * outcome.seconds / first for name, x in seconds.items()}
    work = flops.of_run(program, base.config.steps)
    return Diagnosis(
        run=assembly.describe(base.config, subject.source),
        bottleneck=cause.phase,
        cause=cause.name,
        explanation=cause.sentence,
        shares=shares.of(seconds),
        overlapped=seconds["hidden_seconds"] / shares.total(seconds),
        steps=base.config.steps,
        seconds=shares.total(seconds),
        peak_memory_bytes=forecast.memory_bytes(base),
        status="refused" if refusal else "forecast",
        cores=base.load.cores,
        cores_in_use=sum(base.load.cores) - base.load.others,
        gpus=base.load.gpus,
        flops=work / (shares.total(seconds) - seconds["compile"] - seconds["evaluation"]),
        peak_flops=machine.peak(device.platform, options.precision) * (options.devices or 1),
        advice=[Recommendation(x.remedy.flags, x.gain, x.remedy.changes_learning) for x in helping],
        no_help=[x.remedy.flags for x in outcome.tried if x not in helping],
        untried=[remedy.flags for remedy in outcome.untried],
        findings=[
            *refusal,
            *machine.findings(base.load),
            *machine.kernel_findings(base.config, program),
            *causes.findings(seconds),
        ],
    )


def _subject(request: Request) -> _Subject:
    with contextlib.ExitStack() as stack:
        started = time.perf_counter()
        source = sources.open_source(request.source, request.options.atari)
        loading, trained_in, has_twin = time.perf_counter() - started, None, False
        if isinstance(source, Dataset):
            request = dataclasses.replace(request, source=source)
        else:
            stack.callback(source.close)
        algo = sources.fit(request.algo, source, lambda _: None)
        request = dataclasses.replace(request, algo=algo, steps=request.steps or algo.plan().steps)
        step = 0.0
        if isinstance(source, Environment):
            trained_in, has_twin = probes.simulator(source), source.compiled(True) is not None
            step = 0 if source.compiled(request.options.twin) else trained_in.step
        evaluated_in = trained_in
        if request.env is not None:
            env = Environment(request.env, request.options.atari)
            evaluated_in = probes.simulator(stack.enter_context(contextlib.closing(env)))
        platform = backend.find_devices(request.options.device)[0].platform
        reduction = Reduction.of(
            algo, source, request.options, step, machine.peak(platform, "float32")
        )
    return _Subject(request, source, reduction, trained_in, evaluated_in, has_twin, loading)


def _look_into_workers(
    seconds: dict[str, float], env: probes.Simulator, length: float | None
) -> None:
    """The clock sees only the wait for them, so it is divided as one copy's time was."""
    if length:
        seconds["reset_seconds"] = (
            seconds["environment"] * env.reset / (env.reset + length * env.step)
        )
    compiling = env.compiling * (seconds["environment"] - seconds["reset_seconds"])
    seconds["environment"] -= compiling
    seconds["compile"] += compiling
    seconds["recompile_seconds"] += compiling


def _too_large(tried: Trial) -> list[str]:
    """A trial has a small replay, so it is not refused as the run would be."""
    try:
        device = placement.place(tried.config.options).learners[0]
        memory_budget.require_memory(tried.program, None, backend.available_bytes(device))
    except InputError as error:
        return [f"The run would be refused. {error}"]
    return []
