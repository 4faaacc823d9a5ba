"""Changes that may help, the likeliest first. None is recommended until it has been tried."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from fulltilt.diagnosis.causes import Cause
from fulltilt.engine.loops import host_frames
from fulltilt.engine.program import Program
from fulltilt.engine.schedule import DEFAULT_LAG
from fulltilt.kernels import instructions
from fulltilt.runs.config import Config
from fulltilt.system import backend, processor
from fulltilt.training.setup import memory_budget

Changes = dict[str, Any]
# A phase with less than this share cannot repay a trial.
_WORTH_TRYING = 0.15
_MOST_WORKERS = 16


class Remedy(NamedTuple):
    changes: Changes
    changes_learning: bool

    @property
    def flags(self) -> list[str]:
        words = []
        for name, value in self.changes.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{'no-' * (not value)}{flag}")
            else:
                words += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
        return words


def candidates(
    config: Config, cause: Cause, shares: Mapping[str, float], *, has_twin: bool = False
) -> list[Remedy]:
    """The two kinds take turns, so that both are tried if time runs short."""
    ranked = sorted(shares, key=lambda phase: (phase != cause.phase, -shares[phase]))
    phases = [phase for phase in ranked if shares[phase] >= _WORTH_TRYING]
    kinds = (
        [x for phase in phases for x in _neutral(phase, config, cause, has_twin=has_twin)],
        [x for phase in phases for x in _changing(phase, config, cause)],
    )
    found: list[Remedy] = []
    for index in range(max(map(len, kinds))):
        for kind, changes in enumerate(kinds):
            remedy = Remedy(
                _new(changes[index], config) if index < len(changes) else {}, bool(kind)
            )
            if remedy.changes and remedy not in found:
                found.append(remedy)
    return found


def to_fit(config: Config, program: Program, available: int) -> list[Remedy]:
    """For a replay that is larger than the memory."""
    plan, found = program.schedule.plan, []
    if not program.compress and host_frames.suits(plan, program.task.observations):
        found.append(Remedy({"compress": True}, changes_learning=False))
    if plan.uses_replay and hasattr(config.algo, "buffer_size"):
        size = memory_budget.buffer_that_fits(program, available)
        found.append(Remedy({"buffer_size": size}, changes_learning=True))
    return found


def _new(changes: Changes, config: Config) -> Changes:
    now = vars(config.algo) | vars(config.options)
    if changes.keys() - now.keys():
        return {}
    new = {name: value for name, value in changes.items() if now[name] != value}
    # With workers, these algorithms would leave lockstep, which changes what they learn.
    stays = new.get("workers") and config.algo.plan().unrolls and config.loop == "stepped"
    return new | {"lag": config.options.lag} if stays else new


def _neutral(phase: str, config: Config, cause: Cause, *, has_twin: bool) -> Iterator[Changes]:
    options, envs = config.options, config.algo.plan().num_envs
    on_host, cores = config.loop in ("stepped", "actors"), processor.cores()
    if phase in ("environment", "inference", "overhead") and on_host and has_twin:
        yield {"twin": True, "workers": 0}
    if phase in ("environment", "compile") and on_host and envs > 1:
        counts = [min(envs, _MOST_WORKERS), min(envs, cores), 0]
        for count in counts if cause.name != "computing environment" else counts[1:]:
            yield {"workers": count}
    if phase == "learner" or (phase == "inference" and not on_host):
        if jax.default_backend() == "gpu":
            yield {"device": "gpu" if options.device == "cpu" else "cpu"}
        if options.device == "cpu":
            yield from ({"kernels": name} for name in instructions.runnable()[:1])
            yield from ({"threads": count} for count in (cores, 1))
        if on_host and has_twin:
            yield {"twin": True, "workers": 0}
    if phase == "inference" and on_host and cause.name == "heavy inference":
        yield (
            {"act_on": "cpu"}
            if options.act_on == "learner"
            else {"act_on": "learner", "threads": cores}
        )
    if phase in ("replay", "transfer"):
        yield from ({name: False} for name in ("compress", "stream") if getattr(options, name))
    if phase == "evaluation" and options.eval_every and options.eval_every < config.steps:
        yield {"eval_every": min(config.steps, 5 * options.eval_every)}
    if phase == "checkpoint":
        yield {"checkpoint_seconds": round(5 * max(options.checkpoint_seconds, 24))}


def _changing(phase: str, config: Config, cause: Cause) -> Iterator[Changes]:
    algo, options, plan = vars(config.algo), config.options, config.algo.plan()

    def scaled(**factors: float) -> Changes:
        if not all(algo.get(name) for name in factors):
            return {}
        return {
            name: algo[name] * x if isinstance(algo[name], float) else max(1, round(algo[name] * x))
            for name, x in factors.items()
        }

    narrower = {"hidden": tuple(max(1, width // 2) for width in algo.get("hidden", ()))}
    online = config.loop != "dataset"
    if plan.expensive_acting:
        if phase == "inference":
            yield from (scaled(candidates=0.5), scaled(horizon=0.5), narrower)
        elif phase == "learner":
            yield scaled(updates_per_iteration=0.5) or scaled(epochs=0.5)
    elif phase in ("environment", "inference", "compile"):
        # An on-policy batch keeps its size.
        shorter = {"rollout_length": 0.25} if plan.on_policy and not plan.unrolls else {}
        yield scaled(num_envs=4, **shorter) if cause.name != "recompiling" else {}
        yield narrower if cause.name == "heavy inference" else {}
    elif phase in ("learner", "replay"):
        if cause.name == "tiny updates":
            yield scaled(minibatch_size=4) or (
                scaled(batch_size=4, updates_per_step=0.25) if online else {}
            )
        if (
            options.device == "cpu"
            and cause.name == "large network"
            and backend.has_fast_bfloat16()
        ):
            yield {"precision": "bfloat16"}
        yield (scaled(updates_per_step=0.5) or scaled(epochs=0.5)) if online else {}
        yield scaled(batch_size=0.5) if cause.name != "tiny updates" else {}
        yield narrower if cause.name == "large network" else {}
    if config.loop == "stepped" and not (options.lag or plan.on_policy or plan.expensive_acting):
        yield {"lag": DEFAULT_LAG}
