"""Naming the bottleneck of a `Profile`."""

from typing import NamedTuple

from fulltilt.core.errors import counted
from fulltilt.profiling import shares
from fulltilt.profiling.profile import ActingCost, Profile, Tiers, UpdateCost

# FLOPs in an update, below which its fixed costs outweigh its arithmetic.
_TINY_UPDATE = {"cpu": 5e7, "gpu": 5e9}
# The phases that have only one cause.
_CAUSES = {
    "replay": ("slow replay", "Storing experience and sampling batches takes the longest."),
    "transfer": ("transfer", "Copying batches to the learner's device takes the longest."),
    "evaluation": ("evaluation", "Playing the episodes of evaluations takes longer than training."),
    "checkpoint": ("checkpoints", "Writing checkpoints takes the longest."),
    "overhead": (
        "overhead",
        "The work between training steps, such as logs and callbacks, takes the longest.",
    ),
    "compile": (
        "recompiling",
        "The environment makes JAX compile again and again. Call jax.jit once, outside step, and "
        "keep the shapes of its arguments fixed.",
    ),
}


class Cause(NamedTuple):
    """The phase that takes longest, a finer name for why, and the same in a sentence."""

    phase: str
    name: str
    sentence: str


def bottleneck(profile: Profile) -> Cause:
    """What limits the run. The first compilation does not count, as a longer run pays it once."""
    phase = max(shares.ALL, key=profile.lasting_seconds.__getitem__)
    if profile.tiers and (tier := _limiting_tier(profile.tiers, phase)):
        return Cause(phase, *tier)
    if phase == "environment":
        return Cause(phase, *_of_environment(profile))
    if phase == "learner":
        return Cause(phase, *_of_learner(profile.update, profile.platform))
    if phase == "inference":
        return Cause(phase, *_of_inference(profile.acting))
    return Cause(phase, *_CAUSES[phase])


def findings(profile: Profile) -> list[str]:
    """Remarks on compiling, if that takes much of the time."""
    wall, again, found = profile.wall_seconds, profile.seconds["recompile_seconds"], []
    if again > 0.02 * wall:
        found.append(f"Compiling in the middle of training takes {again / wall:.0%} of the time.")
    if profile.seconds["compile"] - again > 0.3 * wall:
        found.append("Much of so short a run is compiling, which is cached for the next one.")
    return found


def _limiting_tier(tiers: Tiers, phase: str) -> tuple[str, str] | None:
    """In a cluster, a phase is the time spent waiting for one tier. This says what to add."""
    found = {
        "environment": (
            "workers",
            f"The workers limit the run: the servers mostly wait for the {tiers.workers:,} that "
            "there are. Raise --workers, with --num-envs, and add hosts if the cores are busy.",
        ),
        "inference": (
            "servers",
            f"The inference servers limit the run: workers wait for the {tiers.servers:,} that "
            "there are. Raise --servers, or add hosts with GPUs for them to act on.",
        ),
        "transfer": (
            "network",
            "The network limits the run: servers wait for weights, or are being started again. "
            "Use fewer --servers, put the hosts closer together, or raise --rollout-length or "
            "--max-policy-lag.",
        ),
        "replay": (
            "shards",
            f"Replay limits the run: the learner waits for {counted(tiers.shards, 'shard')}. "
            "Raise --shards, or give them the memory that they now spill to disk.",
        ),
        "learner": (
            "learners",
            f"Learning limits the run, on {counted(tiers.learners, 'host')}. Add GPUs to those, or "
            "for large batches, more such hosts (--learners). More servers would only wait.",
        ),
        "overhead": (
            "coordinator",
            "The training process limits the run, with the messages that it passes on, its logs "
            "and its callback. Raise --rollout-length or --batch-size, so that there are fewer.",
        ),
    }
    return found.get(phase) if tiers.servers or phase == "learner" else None


def _of_environment(profile: Profile) -> tuple[str, str]:
    seconds, env = profile.seconds, profile.env_timing
    if (resets := seconds["reset_seconds"] / seconds["environment"]) > 0.5:
        each = f", at {_duration(env.reset_seconds)} each" if env else ""
        return "slow resets", f"Resets take {min(1, resets):.0%} of the environment's time{each}."
    step = f" A step takes {_duration(env.step_seconds)}." if env else ""
    if profile.env_cpu_fraction is None:
        return "slow environment", "Stepping the environment takes the longest."
    if profile.env_cpu_fraction < 0.5:
        return "waiting environment", (
            f"The environment mostly waits for input, as from a server or a device.{step}"
        )
    if env and env.queued_fraction > 0.25:
        step += f" It waits for a core for {env.queued_fraction:.0%} of that, as others use them."
    return "computing environment", f"The environment's own computing takes the longest.{step}"


def _of_learner(update: UpdateCost | None, platform: str) -> tuple[str, str]:
    if update is None:
        return "learner", "The updates take the longest."
    size = f"{update.flops / 1e6:,.1f} MFLOPs on a batch of {update.batch_size:,}"
    if update.flops < _TINY_UPDATE.get(platform, _TINY_UPDATE["gpu"]):
        return "tiny updates", (
            f"The updates are too small to fill the hardware ({size}), so the fixed cost of each "
            "sets the pace."
        )
    return "large network", f"The arithmetic of the updates sets the pace: each is {size}."


def _of_inference(acting: ActingCost | None) -> tuple[str, str]:
    if acting is None:
        return "inference", "Choosing actions takes the longest."
    if acting.overhead_bound:
        return "frequent inference", (
            f"Actions are chosen {acting.num_envs} at a time, so the fixed cost of a call sets the "
            "pace."
        )
    work = "Planning" if acting.searches else "Choosing actions"
    return "heavy inference", (
        f"{work} sets the pace, at {acting.flops / 1e6:,.1f} MFLOPs for each action."
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
