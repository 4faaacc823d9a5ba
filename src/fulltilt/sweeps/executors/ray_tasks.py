"""A Ray task for each run. The group's folder must be one that every node can write to."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from fulltilt.core.errors import InputError, counted
from fulltilt.runs.progress import Note
from fulltilt.sweeps.job import POLL_SECONDS, Failure, Job, Outcomes, Quota, run_packed, stop_file
from fulltilt.system import cuda


def run(jobs: Sequence[Job], cores: int, max_parallel: int | None, note: Note) -> Outcomes:
    """Runs the jobs on a cluster that is already connected, and has `cores` in all."""
    import ray

    options, waiting = jobs[0].request.options, list(jobs)
    quota = Quota(jobs[0].cores, None)
    count = min(len(jobs), max_parallel or max(1, cores // quota.cores))
    request = gpu_request(options.device, int(ray.cluster_resources().get("GPU", 0)), count)
    each = f", each with {request['num_gpus']:.2g} of a GPU" if request else ""
    note(f"{counted(len(jobs), 'run')}, {count} at once on Ray (--max-parallel N){each}.")
    # A run that is tried again, because its node was lost, goes on from its checkpoint.
    remote: Any = ray.remote(num_cpus=quota.cores, **request)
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


def gpu_request(device: str, gpus: int, at_once: int) -> dict[str, Any]:
    """What each task asks of Ray, so that the runs share the cluster's GPUs evenly.

    Ray shows a task only the card that it was given, and does not limit its memory there.
    """
    if device == "gpu" and not gpus:
        raise InputError("device is gpu, and the cluster has none. Add one, or use --device cpu.")
    if device == "cpu" or not gpus:
        return {}
    on_each = math.ceil(at_once / gpus)
    # Ray counts in ten-thousandths, and a share that was rounded up would leave a run out.
    share = (10_000 // on_each) / 10_000
    return {"num_gpus": share, "runtime_env": {"env_vars": cuda.memory_share(on_each)}}
