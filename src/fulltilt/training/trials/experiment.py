"""Profiling a run that has not been started, and forecasting the effect of changes to it."""

import contextlib
import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fulltilt.data.dataset import Dataset
from fulltilt.envs.environment import Environment
from fulltilt.profiling import shares
from fulltilt.profiling.hot_lines import HotLine
from fulltilt.profiling.profile import EnvTiming, Profile
from fulltilt.system import backend
from fulltilt.training.autotune import timings
from fulltilt.training.request import RunRequest
from fulltilt.training.setup import sources
from fulltilt.training.trials import forecast, probes, trial, workload
from fulltilt.training.trials.downscale import Downscaling
from fulltilt.training.trials.trial import Trial


class Forecast(NamedTuple):
    """A whole run's wall time, and whether it fits in memory."""

    seconds: float
    fits: bool


class _Prepared(NamedTuple):
    """What is known before any trial."""

    # With its steps, its dataset loaded, and its algorithm fitted to the source.
    request: RunRequest
    downscaling: Downscaling
    training_env: EnvTiming | None
    eval_env: EnvTiming | None
    has_jax_port: bool
    loading_seconds: float
    env_lines: list[HotLine]


class Experiment:
    """A trial of a run as it was asked for, which is the baseline for trials of changes to it."""

    def __init__(self, request: RunRequest, seconds: float) -> None:
        """Tries the baseline for `seconds`."""
        backend.use_compile_cache()
        self._prepared = prepared = _prepare(request)
        self.baseline = trial.run(
            prepared.request, prepared.downscaling, seconds, prepared.eval_env
        )
        self.has_jax_port = prepared.has_jax_port
        self._disk_rate = forecast.disk_rate()

    def profile(self) -> Profile:
        """The forecast of the whole run, as it was asked for."""
        baseline, config = self.baseline, self.baseline.config
        seconds, options, platform = (
            self._seconds(baseline),
            config.options,
            baseline.placement.platform,
        )
        # A fused loop steps the JAX port, of which the real environment's timing says nothing.
        env = None if config.loop == "compiled" else self._prepared.training_env
        if env and options.workers:
            seconds = _with_time_inside_workers(seconds, env, baseline.episode_length)
        refusal = baseline.why_refused()
        profile = Profile(
            description=baseline.description,
            status="refused" if refusal else "forecast",
            seconds=seconds,
            steps=config.steps,
            peak_memory_bytes=forecast.memory_bytes(baseline),
            platform=platform,
            load=baseline.load,
            cores_in_use=sum(baseline.load.cores) - baseline.load.others,
            env_timing=env,
            env_lines=self._prepared.env_lines if env else [],
            env_cpu_fraction=env.cpu_fraction if env else 1.0,
            peak_flops_per_second=timings.peak_flops(platform, options.precision) * options.devices,
            notes=[f"The run would be refused. {refusal}"] if refusal else [],
        )
        return workload.with_workload(profile, config, baseline.program, config.steps)

    @property
    def request(self) -> RunRequest:
        """With its steps, its dataset loaded, and its algorithm fitted to the source."""
        return self._prepared.request

    def steps_per_second(self) -> float:
        """The baseline's, while it both acts and learns."""
        return forecast.steps_per_second(self.baseline)

    def forecasts(
        self, changes: Sequence[Mapping[str, object]], seconds: float, deadline: float
    ) -> list[Forecast]:
        """Tries the run with each of `changes`, until `deadline` and for at least `seconds`."""
        requests = [self._prepared.request.changed(**change) for change in changes]
        trials = trial.interleaved(requests, self._prepared.downscaling, seconds, deadline)
        return [Forecast(shares.total(self._seconds(x)), x.why_refused() is None) for x in trials]

    def _seconds(self, tried: Trial) -> dict[str, float]:
        # Whether the compile cache has a trial's program is chance, so all are charged alike.
        compiling = {"compile": self.baseline.start.seconds["compile"]}
        start = tried.start._replace(seconds=tried.start.seconds | compiling)
        tried = dataclasses.replace(tried, start=start)
        seconds = forecast.seconds(tried, self.baseline.evaluation, self._disk_rate)
        return seconds | {"overhead": seconds["overhead"] + self._prepared.loading_seconds}


def _prepare(request: RunRequest) -> _Prepared:
    options = request.options
    with contextlib.ExitStack() as stack:
        started = time.perf_counter()
        given_source, given_env = sources.with_arguments(request)
        source = sources.open_source(given_source, options.atari)
        loading_seconds = time.perf_counter() - started
        if isinstance(source, Dataset):
            request = dataclasses.replace(request, source=source)
        else:
            stack.callback(source.close)
        sources.apply_options(options, source)
        algo = sources.adapt_to_source(request.algo, source, lambda _: None)
        request = dataclasses.replace(request, algo=algo, steps=request.steps or algo.plan().steps)

        training_env, has_jax_port, step_seconds, env_lines = None, False, 0.0, []
        if isinstance(source, Environment):
            training_env = probes.environment(source, algo)
            has_jax_port = source.compiled(True) is not None
            step_seconds = 0 if source.compiled(options.twin) else training_env.step_seconds
            env_lines = probes.environment_lines(source) if step_seconds else []
        eval_env = training_env
        if given_env is not None:
            env = stack.enter_context(contextlib.closing(Environment(given_env, options.atari)))
            sources.apply_options(options, env)
            eval_env = probes.environment(env, algo)
        device = backend.find_devices(options.device)[0]
        peak = timings.peak_flops(
            device.platform, "tf32" if backend.has_tf32(device) else "float32"
        )
        downscaling = Downscaling.of(algo, source, options, step_seconds, peak)
    return _Prepared(
        request, downscaling, training_env, eval_env, has_jax_port, loading_seconds, env_lines
    )


def _with_time_inside_workers(
    seconds: dict[str, float], env: EnvTiming, episode_length: float | None
) -> dict[str, float]:
    """The clock sees only the wait for workers, so that is divided as one copy's time was."""
    seconds = dict(seconds)
    if episode_length:
        episode_seconds = env.reset_seconds + episode_length * env.step_seconds
        seconds["reset_seconds"] = seconds["environment"] * env.reset_seconds / episode_seconds
    compiling = env.compile_fraction * (seconds["environment"] - seconds["reset_seconds"])
    seconds["environment"] -= compiling
    seconds["compile"] += compiling
    seconds["recompile_seconds"] += compiling
    return seconds
