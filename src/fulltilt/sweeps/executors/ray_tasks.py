"""A Ray task for each run. The group's folder must be one that every node can write to."""

from collections.abc import Hashable, Sequence
from typing import Any

from fulltilt.core.errors import counted
from fulltilt.runs.progress import Note
from fulltilt.sweeps.job import POLL_SECONDS, Failure, Job, Outcomes, Quota, run_packed, stop_file


def run(jobs: Sequence[Job], cores: int, max_parallel: int | None, note: Note) -> Outcomes:
    """Runs the jobs on a cluster that is already connected, and has `cores` in all."""
    import ray

    options, waiting = jobs[0].request.options, list(jobs)
    quota = Quota(jobs[0].cores, None)
    count = min(len(jobs), max_parallel or max(1, cores // quota.cores))
    note(f"{counted(len(jobs), 'run')}, {count} at once on Ray (--max-parallel N).")
    # A run that is tried again, because its node was lost, goes on from its checkpoint.
    remote: Any = ray.remote(num_cpus=quota.cores, num_gpus=int(options.device == "gpu"))
    task, running = remote(run_packed), dict[Hashable, str]()

    def outcome(call: Any) -> Failure | None:
        try:
            return ray.get(call)
        except ray.exceptions.RayError as error:
            return Failure(f"Its task was lost: {error}")

    try:
        while waiting or running:
            while waiting and len(running) < count:
                job = waiting.pop(0)
                running[task.remote(job.packed(quota))] = job.name
            ended = ray.wait(list(running), timeout=POLL_SECONDS)[0]
            yield {running.pop(call): outcome(call) for call in ended}
            if stop_file(jobs[0].group).exists():
                waiting.clear()
    finally:
        for call in running:
            ray.cancel(call, force=True)
