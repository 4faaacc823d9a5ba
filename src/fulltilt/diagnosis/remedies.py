"""Changes that may help, the likeliest first. None is recommended until it has been tried."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from fulltilt.core import settings
from fulltilt.core.algorithm import Algorithm
from fulltilt.core.spelling import as_flags
from fulltilt.diagnosis.causes import Cause
from fulltilt.kernels import instructions
from fulltilt.runs.config import HOST_LOOPS, Config
from fulltilt.runs.options import ResolvedOptions
from fulltilt.system import backend, processor
from fulltilt.training.setup.loop_choice import schedule_of
from fulltilt.training.trials.trial import Trial

# New values of options and settings, by name.
Changes = dict[str, Any]

# A phase with less than this fraction of the time is not worth a trial.
_WORTH_TRYING = 0.15
_MOST_WORKERS = 16
# With fewer, servers would only take cores from the learner and the workers.
_CORES_FOR_SERVERS = 4


class Remedy(NamedTuple):
    changes: Changes
    changes_learning: bool

    @property
    def flags(self) -> list[str]:
        """The changes as words of a command line, under the names that config.json uses."""
        return as_flags(self.changes)


def candidates(
    config: Config, cause: Cause, shares: Mapping[str, float], *, has_jax_port: bool = False
) -> list[Remedy]:
    """Remedies for the bottleneck, and then for any other phase with a large share of the time.

    Those that change what is learned alternate with those that do not, so that both kinds are
    tried if time runs short.
    """
    ranked = sorted(shares, key=lambda phase: (phase != cause.phase, -shares[phase]))
    phases = [phase for phase in ranked if shares[phase] >= _WORTH_TRYING]
    neutral = [x for phase in phases for x in _neutral(phase, config, cause, has_jax_port)]
    changing = [x for phase in phases for x in _changing_learning(phase, config, cause)]
    found: list[Remedy] = []
    for pair in itertools.zip_longest(neutral, changing):
        for changes, changes_learning in zip(pair, (False, True), strict=True):
            remedy = Remedy(_effective(changes or {}, config), changes_learning)
            if remedy.changes and remedy not in found:
                found.append(remedy)
    return found


def to_fit(trial: Trial) -> list[Remedy]:
    """Remedies for a replay buffer that is larger than the memory."""
    algo, found = trial.config.algo, []
    if trial.could_compress:
        found.append(Remedy({"compress": True}, changes_learning=False))
    if algo.plan().uses_replay and hasattr(algo, "buffer_size"):
        found.append(Remedy({"buffer_size": trial.buffer_that_fits()}, changes_learning=True))
    return found


def _effective(changes: Changes, config: Config) -> Changes:
    """The changes that differ from the run, or none if the algorithm lacks one of the settings."""
    now = vars(config.algo) | vars(config.options)
    if changes.keys() - now.keys():
        return {}
    new = {name: value for name, value in changes.items() if now[name] != value}
    # Without a lag, its workers would be asynchronous, which changes what is learned.
    if new.get("workers") and config.algo.plan().unrolls and config.loop == "stepped":
        new["lag"] = config.options.lag
    return new


def _neutral(phase: str, config: Config, cause: Cause, has_jax_port: bool) -> Iterator[Changes]:
    """Changes that may shorten `phase`, and leave what is learned as it is."""
    options, num_envs = config.options, config.algo.plan().num_envs
    on_host, cores = config.loop in HOST_LOOPS, processor.cores()
    if options.is_distributed and phase not in ("evaluation", "checkpoint"):
        yield from _more_of_a_tier(phase, options, num_envs)
        return
    if phase == "inference" and config.loop == "actors" and cores >= _CORES_FOR_SERVERS:
        yield {"servers": min(options.workers, cores // 2), "inference_device": False}
    if phase in ("environment", "inference", "overhead") and on_host and has_jax_port:
        yield {"twin": True, "workers": 0}
    agents = config.task.agents
    copies = num_envs // len(agents.groups[0].agents) if agents else num_envs
    if phase in ("environment", "compile") and on_host and copies > 1:
        if cause.name != "computing environment":
            yield {"workers": min(copies, _MOST_WORKERS)}
        yield {"workers": min(copies, cores)}
        yield {"workers": 0}
    if phase == "learner" or (phase == "inference" and not on_host):
        if jax.default_backend() == "gpu":
            yield {"device": "gpu" if options.device == "cpu" else "cpu"}
        if options.device == "cpu":
            yield from ({"kernels": name} for name in instructions.runnable()[:1])
            yield {"threads": cores}
            yield {"threads": 1}
        elif jax.default_backend() == "gpu":
            yield {"loops_in_graphs": not options.loops_in_graphs}
        if on_host and has_jax_port:
            yield {"twin": True, "workers": 0}
    if phase == "inference" and on_host and cause.name == "heavy inference":
        if options.act_on == "learner":
            yield {"act_on": "cpu"}
        else:
            yield {"act_on": "learner", "threads": cores}
    if phase in ("replay", "transfer"):
        yield from ({name: False} for name in ("compress", "stream") if getattr(options, name))
    if phase == "evaluation" and 0 < options.eval_every < config.steps:
        yield {"eval_every": min(config.steps, 5 * options.eval_every)}
    if phase == "checkpoint":
        yield {"checkpoint_seconds": round(5 * max(options.checkpoint_seconds, 24))}


def _more_of_a_tier(phase: str, options: ResolvedOptions, num_envs: int) -> Iterator[Changes]:
    if phase == "environment":
        yield {"workers": min(num_envs, 2 * options.workers)}
    elif phase == "inference":
        servers = min(num_envs, 2 * options.servers)
        yield {"servers": servers, "workers": max(servers, options.workers)}
    elif phase == "replay":
        yield {"shards": 2 * options.shards}


def _changing_learning(phase: str, config: Config, cause: Cause) -> Iterator[Changes]:
    """Changes that may shorten `phase`, at the price of learning something else."""
    algo, plan = config.algo, config.algo.plan()
    if phase == "inference":
        yield from (_scaled(algo, **{name: 0.5}) for name in settings.costing(type(algo), "acting"))
    if plan.expensive_acting:
        if phase == "inference":
            yield _narrower(algo)
        elif phase == "learner":
            yield _fewer_updates(algo)
        return
    if phase in ("environment", "inference", "compile"):
        if cause.name != "recompiling":
            # An on-policy batch keeps its size.
            shorter = {"rollout_length": 0.25} if plan.on_policy and not plan.unrolls else {}
            yield _scaled(algo, num_envs=4, **shorter)
        if cause.name == "heavy inference":
            yield _narrower(algo)
    elif phase in ("learner", "replay"):
        yield from _cheaper_learning(config, cause)
    has_groups = config.task.agents and len(config.task.agents.groups) > 1
    if config.loop == "stepped" and config.options.lag == 0 and not (plan.on_policy or has_groups):
        yield {"lag": schedule_of(plan, config.loop).default_lag()}


def _cheaper_learning(config: Config, cause: Cause) -> Iterator[Changes]:
    # On a dataset, the number of updates is the length of the run.
    algo, online = config.algo, config.loop != "dataset"
    if cause.name == "tiny updates":
        if larger_minibatches := _scaled(algo, minibatch_size=4):
            yield larger_minibatches
        elif online:
            yield _scaled(algo, batch_size=4, updates_per_step=0.25)
    large = cause.name == "large network"
    on_gpu = config.options.device != "cpu" and backend.has_tf32(backend.find_devices("auto")[0])
    if large and on_gpu and config.options.precision == "float32":
        yield {"precision": "tf32"}
    if large and (on_gpu or (config.options.device == "cpu" and backend.has_fast_bfloat16())):
        yield {"precision": "bfloat16"}
    if online:
        yield _fewer_updates(algo)
    if cause.name != "tiny updates":
        yield _scaled(algo, batch_size=0.5)
    if large:
        yield _narrower(algo)


def _fewer_updates(algo: Algorithm) -> Changes:
    """Halves the first setting in use that the time of the updates is proportional to."""
    for name in (*settings.costing(type(algo), "updates"), "updates_per_step", "epochs"):
        if changes := _scaled(algo, **{name: 0.5}):
            return changes
    return {}


def _narrower(algo: Algorithm) -> Changes:
    return {"hidden": tuple(max(1, width // 2) for width in vars(algo).get("hidden", ()))}


def _scaled(algo: Algorithm, **factors: float) -> Changes:
    """Settings multiplied by factors, or no changes if any of them is missing, None or zero."""
    changes = {}
    for name, factor in factors.items():
        value = vars(algo).get(name)
        if not value or not isinstance(value, int | float):
            return {}
        changes[name] = (
            value * factor if isinstance(value, float) else max(1, round(value * factor))
        )
    return changes
