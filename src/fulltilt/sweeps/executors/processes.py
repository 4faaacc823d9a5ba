"""Running a sweep in local processes. Each takes one run after another, and so imports JAX once.

A general process pool would not do: when one of its processes dies, it fails every other task.

Run as a module, this file is such a process: jobs come on its input, and outcomes go to its output.
"""

import contextlib
import json
import os
import queue
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO

from fulltilt.core.errors import counted
from fulltilt.runs.progress import Note
from fulltilt.sweeps.job import POLL_SECONDS, Failure, Job, Outcomes, Quota, run_packed, stop_file
from fulltilt.system import backend, cuda, memory, processor, streams

_LENGTH_BYTES = 8
# About the least that a process takes once it has loaded JAX and compiled a small run.
_PROCESS_BYTES = 300_000_000


def run(jobs: Sequence[Job], max_parallel: int | None, note: Note) -> Outcomes:
    cores, available = processor.cores(), memory.available_bytes()
    fitting = max(1, available // _PROCESS_BYTES)
    count = min(len(jobs), max_parallel or max(1, min(cores // jobs[0].cores, fitting)))
    if count > fitting:
        what, remedy = (
            f"Training {count:,} runs at once",
            f"Lower max_parallel to {fitting:,} or less.",
        )
        memory.require(count * _PROCESS_BYTES, available, what, remedy)
    quota = Quota(max(1, cores // count), available // count)
    note(
        f"{counted(len(jobs), 'run')}, {count} at once (--max-parallel N), each with "
        f"{counted(quota.cores, 'core')} and up to {memory.readable(available // count)}."
    )
    waiting, ended = queue.SimpleQueue[Job](), queue.SimpleQueue[tuple[str, Failure | None]]()
    for job in jobs:
        waiting.put(job)
    # Where this process found no GPU, the others need not look for one, and say so again.
    found_none = cuda.is_installed() and backend.find_devices("auto")[0].platform == "cpu"
    gpu_share = {"JAX_PLATFORMS": "cpu"} if found_none else cuda.memory_share(count)
    children = [_Child(quota, gpu_share) for _ in range(count)]

    def serve(child: _Child) -> None:
        with contextlib.closing(child), contextlib.suppress(queue.Empty):
            while not (child.killed or stop_file(jobs[0].group).exists()):
                job = waiting.get_nowait()
                ended.put((job.name, child.run(job)))

    with ThreadPoolExecutor(count, "fulltilt-sweep") as pool:
        serving = [pool.submit(serve, child) for child in children]
        try:
            while not (all(future.done() for future in serving) and ended.empty()):
                yield dict(_next_ended(ended))
        finally:
            for child in children:
                child.kill()
    for future in serving:
        future.result()


def _next_ended(ended: queue.SimpleQueue) -> Iterator[tuple[str, Failure | None]]:
    with contextlib.suppress(queue.Empty):
        yield ended.get(timeout=POLL_SECONDS)


class _Child:
    """A process that trains one job at a time. If it dies, the next job starts another."""

    def __init__(self, quota: Quota, gpu_share: dict[str, str]) -> None:
        self._quota, self._gpu_share, self.killed = quota, gpu_share, False
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, job: Job) -> Failure | None:
        packed = job.packed(self._quota)
        process = self._process = self._process or self._start()
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(len(packed).to_bytes(_LENGTH_BYTES) + packed)
            process.stdin.flush()
        if line := process.stdout.readline():
            reply = json.loads(line)
            return None if reply is None else Failure(*reply)
        self.close()
        if (code := process.returncode) >= 0:
            return Failure(f"Its process exited with status {code}.")
        return Failure(
            f"Its process was ended by signal {-code}. If memory ran out, lower max_parallel."
        )

    def close(self) -> None:
        if self._process:
            self._process.communicate()
            self._process = None

    def kill(self) -> None:
        self.killed = True
        if process := self._process:
            process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(self._quota.cores))
        defaults = {**threads, **self._gpu_share}
        # In a session of its own, it is out of the reach of a terminal's Ctrl-C.
        return subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**defaults, **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,
        )


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    parent = os.getppid()
    while length := int.from_bytes(requests.read(_LENGTH_BYTES)):
        failure = run_packed(requests.read(length), orphaned=lambda: os.getppid() != parent)
        with contextlib.suppress(BrokenPipeError):
            replies.write(json.dumps(failure).encode() + b"\n")


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb", buffering=0) as output, streams.forgiving():
        # What an environment prints must not be taken for a reply.
        os.dup2(2, 1)
        _serve(sys.stdin.buffer, output)
