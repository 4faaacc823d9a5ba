"""Diagnosing a run from its folder. Nothing is tried, which would disturb a run in progress."""

import contextlib
import time

import psutil

from fulltilt.core.errors import InputError
from fulltilt.diagnosis import causes, machine, remedies, shares
from fulltilt.diagnosis.result import Diagnosis
from fulltilt.engine import flops
from fulltilt.engine.program import Program
from fulltilt.profiling.clock import DETAILS
from fulltilt.runs.config import Config
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.run import read_config
from fulltilt.system import files
from fulltilt.training.setup.configuration import schedule_of

_LOOKS, _SECONDS_BETWEEN_LOOKS = 4, 0.25


def diagnose(folder: RunFolder) -> Diagnosis:
    record, summary = folder.read_config(), folder.read_progress()
    config = program = None
    # Without a class of the user's own, the phases can still be read.
    with contextlib.suppress(InputError):
        config = read_config(folder, None)
        program = _program(config)
    with files.reading(folder.summary):
        details = dict.fromkeys(DETAILS, 0.0) | summary.get("time_details", {})
        seconds = shares.on_critical_path(details | summary["phase_seconds"])
        done, status, wall = summary["steps"], summary["status"], shares.total(seconds)
        name = f"{record['algorithm']} on {record['source']['name']}, in {folder.path}."
        options, steps, peak = record["options"], record["steps"], summary["peak_memory_bytes"]
        workers, on_cpu = options.get("workers"), options["device"] == "cpu"
    if not done:
        raise InputError(f"The run in {folder.path} has recorded no steps yet. Ask again later.")
    going = status == "running" and folder.is_locked()
    with machine.Meter(_process(summary) if going else None) as meter:
        for _ in range(_LOOKS * going):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            meter.sample()
        load = meter.load() if going else machine.Load([], 0, meter.read(), meter.problems)
    in_use = (
        details["block_cpu_seconds"] / details["block_seconds"]
        if details["block_seconds"]
        else None
    )
    computing = None
    if in_use is not None and not workers and seconds["environment"]:
        others = details["block_seconds"] - seconds["environment"] + seconds["hidden_seconds"]
        computing = (details["block_cpu_seconds"] - others) / seconds["environment"]
    cause = causes.name(seconds, program, "cpu" if on_cpu else "gpu", None, computing=computing)
    findings = [*machine.findings(load), *causes.findings(seconds)]
    findings += machine.kernel_findings(config, program) if config and program else []
    if record.get("loop") == "compiled":
        findings.append("A fused loop's records count its environment and acting as the learner.")
    training = wall - seconds["compile"] - seconds["evaluation"]
    left = (wall - seconds["compile"] + seconds["recompile_seconds"]) * max(0, steps / done - 1)
    untried = remedies.candidates(config, cause, shares.of(seconds)) if config else []
    return Diagnosis(
        run=name,
        bottleneck=cause.phase,
        cause=cause.name,
        explanation=cause.sentence,
        shares=shares.of(seconds),
        overlapped=seconds["hidden_seconds"] / wall,
        steps=max(steps, done) if going else done,
        seconds=wall + going * left,
        peak_memory_bytes=peak,
        status="killed" if status == "running" and not going else status,
        cores=load.cores,
        cores_in_use=None if workers else in_use,
        gpus=load.gpus,
        flops=flops.of_run(program, done) / training if program else None,
        peak_flops=None,
        advice=[],
        no_help=[],
        untried=[remedy.flags for remedy in untried],
        findings=findings,
    )


def _program(config: Config) -> Program | None:
    """A planner cannot be traced without its environment's reward."""
    if config.task.planning and not config.task.planning.reward:
        return None
    schedule = schedule_of(config.algo.plan(), config.loop)
    return Program(config.algo, config.task, schedule, config.options.precision)


def _process(summary: dict) -> psutil.Process | None:
    with contextlib.suppress(KeyError, TypeError, ValueError, psutil.Error):
        return psutil.Process(summary["process"])
    return None
