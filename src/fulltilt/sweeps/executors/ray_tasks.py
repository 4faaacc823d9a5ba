"""A Ray task for each run. The group's folder must be one that every node can write to."""

from collections.abc import Sequence
from typing import Any

from fulltilt.core.errors import counted
from fulltilt.sweeps.executors.processes import SECONDS_BETWEEN_LOOKS, Outcomes
from fulltilt.sweeps.job import Failure, Job, Share, run_packed, stop_sign
from fulltilt.training.autotune.worker_count import Note


def run(jobs: Sequence[Job], cores: int, at_once: int | None, note: Note) -> Outcomes:
    """Ray is connected, and has so many `cores`."""
    import ray

    options, waiting = jobs[0].request.options, list(jobs)
    share = Share(options.threads or 1, None)
    count = min(len(jobs), at_once or max(1, cores // share.cores))
    note(f"{counted(len(jobs), 'run')}, {count} at once on Ray (--at-once N).")
    # A run that is tried again, because its node was lost, goes on from its checkpoint.
    remote: Any = ray.remote(num_cpus=share.cores, num_gpus=int(options.device == "gpu"))
    task, running = remote(run_packed), dict[Any, str]()

    def outcome(call: Any) -> Failure | None:
        try:
            return ray.get(call)
        except ray.exceptions.RayError as error:
            return Failure(f"Its task was lost: {error}")

    try:
        while waiting or running:
            while waiting and len(running) < count:
                job = waiting.pop(0)
                running[task.remote(job.packed(share))] = job.name
            ended = ray.wait(list(running), timeout=SECONDS_BETWEEN_LOOKS)[0]
            yield {running.pop(call): outcome(call) for call in ended}
            waiting = [] if stop_sign(jobs[0].group).exists() else waiting
    finally:
        for call in running:
            ray.cancel(call, force=True)
