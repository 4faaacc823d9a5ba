"""Naming what limits a run."""

from collections.abc import Mapping
from typing import NamedTuple

from fulltilt.diagnosis import shares
from fulltilt.diagnosis.probes import Simulator
from fulltilt.engine import flops
from fulltilt.engine.collectors import policy_runner
from fulltilt.engine.program import Program

# Operations in an update, below which its fixed costs outweigh its arithmetic.
_TINY = {"cpu": 5e7, "gpu": 5e9}
_PLAIN = {
    "replay": ("slow replay", "Storing experience and drawing batches from it takes the longest."),
    "transfer": ("transfer", "Copying batches to the learner's device takes the longest."),
    "evaluation": ("evaluation", "Playing the episodes of evaluations takes longer than training."),
    "checkpoint": ("checkpoints", "Writing checkpoints takes the longest."),
    "overhead": (
        "overhead",
        "The work between blocks, such as logs and callbacks, takes the longest.",
    ),
    "compile": (
        "recompiling",
        "The environment makes JAX compile again and again. Call jax.jit once, outside step, and "
        "keep the shapes of its arguments fixed.",
    ),
}


class Cause(NamedTuple):
    phase: str
    name: str
    sentence: str


def name(
    seconds: Mapping[str, float],
    program: Program | None,
    platform: str,
    env: Simulator | None,
    *,
    computing: float | None = None,
) -> Cause:
    """The first compiling is left aside, since a longer run pays no more for it.

    Without the timings of `env`, `computing` is the share of its time that keeps a core busy.
    """
    lasting = {**seconds, "compile": seconds["recompile_seconds"]}
    phase = max(shares.ALL, key=lasting.__getitem__)
    if phase == "environment":
        return Cause(phase, *_of_environment(seconds, env, env.computing if env else computing))
    if phase == "learner":
        return Cause(phase, *_of_learner(program, platform))
    if phase == "inference":
        return Cause(phase, *_of_inference(program))
    return Cause(phase, *_PLAIN[phase])


def findings(seconds: Mapping[str, float]) -> list[str]:
    wall, again, found = shares.total(seconds), seconds["recompile_seconds"], []
    if again > 0.02 * wall:
        found.append(f"Compiling in the middle of training takes {again / wall:.0%} of the time.")
    if seconds["compile"] - again > 0.3 * wall:
        found.append("Much of so short a run is compiling, which is cached for the next one.")
    return found


def _of_environment(
    seconds: Mapping[str, float], env: Simulator | None, computing: float | None
) -> tuple[str, str]:
    if (resets := seconds["reset_seconds"] / seconds["environment"]) > 0.5:
        each = f", at {_duration(env.reset)} each" if env else ""
        return "slow resets", f"Resets take {min(1, resets):.0%} of the environment's time{each}."
    step = f" A step takes {_duration(env.step)}." if env else ""
    if computing is None:
        return "slow environment", "Stepping the environment takes the longest."
    if computing < 0.5:
        return "waiting environment", (
            f"The environment mostly waits, as for a server or a device, and the cores idle.{step}"
        )
    return "computing environment", f"The environment's own computing takes the longest.{step}"


def _of_learner(program: Program | None, platform: str) -> tuple[str, str]:
    if program is None:
        return "learner", "The updates take the longest."
    stage = program.schedule.busiest
    each = flops.of_stage(program, program.schedule.stages.index(stage))
    each /= stage.gradient_steps
    size = f"{each / 1e6:,.1f} million operations on {program.schedule.rows(stage):,} rows"
    if each < _TINY.get(platform, _TINY["gpu"]):
        return "tiny updates", (
            f"The updates are too small to fill the hardware ({size}), so the fixed cost of each "
            "sets the pace."
        )
    return "large network", f"The arithmetic of the updates sets the pace: each is {size}."


def _of_inference(program: Program | None) -> tuple[str, str]:
    if program is None:
        return "inference", "Choosing actions takes the longest."
    plan = program.schedule.plan
    if not plan.expensive_acting and policy_runner.is_light(program, 4 * plan.num_envs):
        return "frequent inference", (
            f"Actions are chosen {plan.num_envs} at a time, so the fixed cost of a call sets the "
            "pace."
        )
    each = flops.of_acting(program) / plan.num_envs
    return "heavy inference", (
        f"{'Planning' if plan.expensive_acting else 'Choosing actions'} sets the pace, at "
        f"{each / 1e6:,.1f} million operations for each action."
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
