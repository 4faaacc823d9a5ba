"""Diagnosing a run from its folder. Nothing is tried, which would disturb a run in progress."""

import contextlib
import time

import psutil

from fulltilt.core.errors import InputError
from fulltilt.diagnosis import causes, remedies, report
from fulltilt.diagnosis.result import Diagnosis
from fulltilt.profiling import shares
from fulltilt.profiling.clock import DETAILS
from fulltilt.profiling.load import Load, LoadMeter
from fulltilt.profiling.profile import Profile
from fulltilt.runs.folder import RunFolder, Summary
from fulltilt.runs.run import read_config
from fulltilt.system import files
from fulltilt.training.trials import workload

_SAMPLES, _SECONDS_BETWEEN_SAMPLES = 4, 0.25


def diagnose(folder: RunFolder) -> Diagnosis:
    folder.read_config()
    summary = folder.read_progress()
    profile = _recorded_profile(folder, summary)
    try:
        config = read_config(folder, None)
    except InputError:
        # Without the class of a user's own algorithm, the phases can still be read.
        return report.of(profile)
    if program := workload.program_of(config):
        profile = workload.with_workload(profile, config, program, summary["steps"])
    untried = remedies.candidates(config, causes.bottleneck(profile), shares.of(profile.seconds))
    return report.of(profile, untried=[remedy.flags for remedy in untried])


def _recorded_profile(folder: RunFolder, summary: Summary) -> Profile:
    """What the folder's JSON files say, and the present load if the run is training."""
    record = folder.read_config()
    with files.reading(folder.summary):
        details = dict.fromkeys(DETAILS, 0.0) | summary.get("time_details", {})
        seconds = shares.on_critical_path(details | summary["phase_seconds"])
        done, total, status = summary["steps"], record["steps"], summary["status"]
        description = f"{record['algorithm']} on {record['source']['name']}, in {folder.path}."
        has_workers = bool(record["options"].get("workers"))
        platform = "cpu" if record["options"]["device"] == "cpu" else "gpu"
    if not done:
        raise InputError(f"The run in {folder.path} has recorded no steps yet. Ask again later.")

    training = status == "running" and folder.is_locked()
    remaining_seconds = 0.0
    if training:
        lasting = shares.total(seconds) - seconds["compile"] + seconds["recompile_seconds"]
        remaining_seconds = lasting * max(0, total / done - 1)
    # The recorded CPU time is the main process's, which says nothing of workers.
    cores_in_use = env_cpu_fraction = None
    if seconds["block_seconds"] and not has_workers:
        cores_in_use = seconds["block_cpu_seconds"] / seconds["block_seconds"]
        env_cpu_fraction = _env_cpu_fraction(seconds)
    notes = []
    if record.get("loop") == "compiled":
        notes.append("A fused loop's records count its environment and acting as the learner.")
    return Profile(
        description=description,
        status="killed" if status == "running" and not training else status,
        seconds=seconds,
        steps=max(total, done) if training else done,
        remaining_seconds=remaining_seconds,
        peak_memory_bytes=summary["peak_memory_bytes"],
        platform=platform,
        load=_load_of(summary) if training else _gpus_only(),
        cores_in_use=cores_in_use,
        env_cpu_fraction=env_cpu_fraction,
        notes=notes,
    )


def _env_cpu_fraction(seconds: dict[str, float]) -> float | None:
    """The environment's part of the CPU time, if every other phase keeps one core busy."""
    if not seconds["environment"]:
        return None
    other_phases = seconds["block_seconds"] - seconds["environment"] + seconds["hidden_seconds"]
    return (seconds["block_cpu_seconds"] - other_phases) / seconds["environment"]


def _load_of(summary: Summary) -> Load:
    process = None
    with contextlib.suppress(KeyError, TypeError, ValueError, psutil.Error):
        process = psutil.Process(summary["process"])
    with LoadMeter(process) as meter:
        for _ in range(_SAMPLES):
            time.sleep(_SECONDS_BETWEEN_SAMPLES)
            meter.sample()
        return meter.load()


def _gpus_only() -> Load:
    with LoadMeter() as meter:
        return Load([], 0, meter.read(), meter.problems)
