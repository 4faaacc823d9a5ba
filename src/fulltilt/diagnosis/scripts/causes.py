"""Naming a script's bottleneck, in a sentence that says what to do about it."""

from fulltilt.diagnosis.causes import Cause
from fulltilt.diagnosis.scripts.phases import UNEXPLAINED
from fulltilt.diagnosis.scripts.timeline import Timeline

# Below this many seconds, an update or an action is mostly the fixed cost of PyTorch's calls.
_SHORT_UPDATE, _SHORT_ACTION = 0.004, 0.001
# About ten samples.
_LEAST_SECONDS = 0.05
_OF_PHASE = {
    "replay": (
        "slow replay",
        "Storing steps and sampling batches takes the longest. Keep the replay in arrays that are "
        "allocated once, and read a whole batch with one array of indices.",
    ),
    "transfer": (
        "transfer",
        "Turning data into tensors and moving it takes the longest. Move whole batches and not "
        "single values, and keep small data on the device.",
    ),
    "evaluation": (
        "evaluation",
        "Evaluating takes longer than any part of training. Evaluate less often or on fewer "
        "episodes, which does not change what is learned.",
    ),
    "logging": (
        "logging",
        "Logs and callbacks take the longest. Write every thousand steps or so, and not on each, "
        "which does not change what is learned.",
    ),
    "compile": (
        "recompiling",
        "The script compiles again and again. Make each compiled function once, outside the loop, "
        "and keep the shapes of its arguments fixed.",
    ),
    "checkpoint": ("checkpoints", "Saving the model takes the longest. Save it less often."),
    UNEXPLAINED: (
        UNEXPLAINED,
        "Most of the time is in code that the doctor cannot place in a phase. Start with the lines "
        "below.",
    ),
}


def bottleneck(training: Timeline, workers: list[Timeline]) -> Cause:
    if training.wall < _LEAST_SECONDS:
        return Cause(UNEXPLAINED, "no samples", "The script ended before any training was seen.")
    phase = max(training.seconds, key=training.seconds.__getitem__)
    if phase == "environment":
        return Cause(phase, *_of_environment(training, workers))
    if phase == "learner":
        return Cause(phase, *_of_learner(training))
    if phase == "inference":
        return Cause(phase, *_of_inference(training))
    return Cause(phase, *_OF_PHASE[phase])


def stepping_workers(others: list[Timeline]) -> list[Timeline]:
    return [other for other in others if other.seconds["environment"]]


def _of_environment(training: Timeline, others: list[Timeline]) -> tuple[str, str]:
    workers = stepping_workers(others)
    stepping = max(workers, key=lambda x: x.shares["environment"], default=training)
    share = stepping.shares["environment"]
    if share < training.shares["environment"] / 3 and len(workers) > 1:
        return "worker messages", (
            "Talking to the workers takes longer than their steps do. Step the environments in the "
            "script's own process."
        )
    if (resets := stepping.reset_seconds / stepping.seconds["environment"]) > 0.5:
        return "slow resets", (
            f"Resets take {resets:.0%} of the environment's time. Load or build what they need "
            "once, outside `reset`."
        )
    # Time in the queue for a core is not waiting for input. A simulator's own threads count too.
    running, queued, process = map(stepping.clock_share, ("running", "queued", "process"))
    if process is None:
        return "slow environment", "Stepping the environment takes the longest."
    if 1 - max(process, (running or 0) + (queued or 0)) > share / 2:
        return "waiting environment", (
            "The environment mostly waits, as for a server or a device. Step several copies side "
            "by side in worker processes, even more of them than there are cores."
        )
    remedy = "Speed up the lines below"
    remedy += "." if workers else ", or step several copies in worker processes, one for each core."
    return "computing environment", f"The environment's own computing takes the longest. {remedy}"


def _of_learner(training: Timeline) -> tuple[str, str]:
    if not training.updates:
        return "learner", "The updates take the longest. Take fewer, or make the networks smaller."
    each = training.seconds["learner"] / training.updates
    if each < _SHORT_UPDATE:
        return "tiny updates", (
            f"The updates take the longest, and at {1000 * each:.2g} ms each they are mostly the "
            "fixed cost of many small calls. Fewer updates on larger batches cost less."
        )
    return "large network", (
        f"The updates take the longest, at {1000 * each:,.0f} ms each. Fewer updates, a smaller "
        "batch or narrower networks would cost less, and so may a GPU."
    )


def _of_inference(training: Timeline) -> tuple[str, str]:
    each = training.seconds["inference"] / max(1, training.steps)
    cost = f", at {1000 * each:.2g} ms a step" if training.steps else ""
    if each < _SHORT_ACTION:
        return "frequent inference", (
            f"Choosing actions takes the longest{cost}, which is mostly the fixed cost of a call. "
            "With more copies of the environment, one call serves them all."
        )
    return "heavy inference", (
        f"Choosing actions takes the longest{cost}. Act for several copies of the environment in "
        "one call, with gradients off, or make the policy smaller."
    )
