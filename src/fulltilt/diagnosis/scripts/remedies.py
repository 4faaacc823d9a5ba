"""Changes to a script that leave what it learns alone, and trying them by running it again."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fulltilt.diagnosis.result import Recommendation
from fulltilt.diagnosis.scripts import timeline, watching
from fulltilt.diagnosis.scripts.timeline import Timeline
from fulltilt.runs.progress import Note
from fulltilt.system import processor

# A phase with less than this fraction of the time is not worth a trial.
_WORTH_TRYING, _LEAST_SPEEDUP = 0.1, 1.1
# Remedies that keep this fraction of the speed are tried together, in turns with the script.
_CLEARLY_SLOWER, _TURNS = 0.85, 2
_AT_THE_TOP = "After importing torch, add: "


class Remedy(NamedTuple):
    # What the user would edit, in a sentence for each edit.
    edits: tuple[str, ...]
    # How the probe makes the same change, and any variables that make it.
    patches: Mapping[str, Any] = {}
    variables: Mapping[str, str] = {}


class Results(NamedTuple):
    advice: list[Recommendation]
    no_help: list[list[str]]
    findings: list[str]


def candidates(training: Timeline) -> Iterator[Remedy]:
    """Those that suit the script's libraries, and the phases that take its time."""
    facts, shares, cores = training.record.facts, training.shares, processor.cores()
    made, torch = facts.get("made", {}), facts.get("torch")
    if (vector := made.get("vector_env")) and shares["environment"] >= _WORTH_TRYING:
        yield Remedy((_vector_env_edit(vector),), {"vector_env": vector["other"]})
    modules = {function.module for function in training.functions}
    # SBX imports PyTorch, and does not compute with it.
    torch = torch if any(name.startswith("torch.nn.") for name in modules) else None
    if not torch or shares["learner"] + shares["inference"] + shares["transfer"] < _WORTH_TRYING:
        return
    if torch["uses_gpu"]:
        yield Remedy(('Train on the CPU, with device="cpu".',), {}, {"CUDA_VISIBLE_DEVICES": ""})
    elif cores > 1:
        threads = 1 if torch["threads"] > 1 else cores
        edit = f"In the place of any other such line, add: torch.set_num_threads({threads})"
        yield Remedy((edit,), {"threads": threads})
    if torch["validates"] and any(name.startswith("torch.distributions.") for name in modules):
        edit = _AT_THE_TOP + "torch.distributions.Distribution.set_default_validate_args(False)"
        yield Remedy((edit,), {"no_validation": True})
    if (adam := made.get("optimiser")) and not adam["fused"] and shares["learner"] >= _WORTH_TRYING:
        yield Remedy((_fused_adam_edit(adam),), {"fused_adam": True})


def tried(command: Sequence[str], first: Timeline, seconds: float, note: Note) -> Results:
    """Runs the script with each remedy, and then with them together and as it is, in turns."""

    def rate(remedy: Remedy) -> float | None:
        note(f"Trying: {' '.join(remedy.edits) or 'the script as it is, again.'}")
        watched = watching.watch(
            command, seconds, remedies=remedy.patches, variables=remedy.variables, is_first=False
        )
        if watched.exit_status or not watched.records:
            return None
        return _rate(timeline.of_script(watched.records)[0], like=first) or None

    remedies = list(candidates(first))
    if not remedies or not _rate(first, like=first):
        why = "The doctor knows no remedy that it can try for this script."
        return Results(
            [],
            [],
            [why if not remedies else "With no steps or updates to count, no remedy can be timed."],
        )
    rates = [(remedy, rate(remedy)) for remedy in remedies]
    baselines = [_rate(first, like=first)]
    # One run each is too noisy to pick small gains out, so only what clearly hurts is left out.
    harmless = [remedy for remedy, x in rates if x and x >= _CLEARLY_SLOWER * baselines[0]]
    together = Remedy(
        tuple(edit for remedy in harmless for edit in remedy.edits),
        {name: x for remedy in harmless for name, x in remedy.patches.items()},
        {name: x for remedy in harmless for name, x in remedy.variables.items()},
    )
    turns = []
    for _ in range(_TURNS if harmless else 0):
        turns.append(rate(together))
        baselines += filter(None, [rate(Remedy(()))])
    if turns:
        mean = statistics.mean(filter(None, turns)) if all(turns) else None
        rates = [(together, mean), *(pair for pair in rates if pair[0].edits != together.edits)]
    baseline, noise = statistics.mean(baselines), max(baselines) / min(baselines)

    results = Results([], [], [])
    for remedy, found in sorted(rates, key=lambda pair: -(pair[1] or 0)):
        # A remedy that ran only once must also stand out from the noise.
        least = _LEAST_SPEEDUP if remedy is together else max(_LEAST_SPEEDUP, noise)
        if found is None:
            results.findings.append(f"The script failed with this change. {' '.join(remedy.edits)}")
        elif found / baseline >= least:
            results.advice.append(Recommendation([], found / baseline, False, list(remedy.edits)))
        elif remedy is not together or len(harmless) == 1:
            results.no_help.append(list(remedy.edits))
    if noise > _LEAST_SPEEDUP:
        results.findings.append(
            f"Runs of the script as it is differed by {noise - 1:.0%}, so gains are that rough. "
            "A longer --seconds or a quieter machine would help."
        )
    return results


def _rate(training: Timeline, *, like: Timeline) -> float:
    """Updates a second if the first run had any, and otherwise steps."""
    return (training.updates if like.updates else training.steps) / (training.wall or 1)


def _vector_env_edit(made: Mapping[str, Any]) -> str:
    name, other = made["name"], made["other"]
    if made["direct"]:
        edit = f"At {made['line']}, use {other} in the place of {name}"
        return edit + (', with start_method="fork".' if other == "SubprocVecEnv" else ".")
    if not other.endswith("VecEnv"):
        return f"At {made['line']}, make the environments as a {other} and not a {name}."
    forking = ', vec_env_kwargs={"start_method": "fork"}' if other == "SubprocVecEnv" else ""
    return f"At {made['line']}, pass: vec_env_cls={other}{forking}"


def _fused_adam_edit(made: Mapping[str, Any]) -> str:
    kind = f"torch.optim.{made['name']}"
    if made["direct"]:
        return f"At {made['line']}, and for any other {made['name']}, pass: fused=True"
    return f"{_AT_THE_TOP}{kind}.__init__ = functools.partialmethod({kind}.__init__, fused=True)"
