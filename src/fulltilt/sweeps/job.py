"""One run of a sweep, in a form that can be sent to another process or machine."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym

from fulltilt.core.errors import InputError, Interrupted
from fulltilt.engine.loops.fused import FusedLoop
from fulltilt.envs import registry
from fulltilt.envs.adapters import atari
from fulltilt.runs.config import Origin
from fulltilt.runs.folder import RunFolder
from fulltilt.runs.options import Device, Kernels, Limits
from fulltilt.runs.progress import NotesOnly
from fulltilt.system import memory, processor, streams
from fulltilt.training.interrupts import Interrupts
from fulltilt.training.request import ResumeRequest, RunRequest
from fulltilt.training.setup import sources
from fulltilt.training.setup.build import build
from fulltilt.training.setup.context import RunContext
from fulltilt.training.setup.resolve import resolve
from fulltilt.training.setup.resume import resolve_saved
from fulltilt.training.trainer import Trainer


class Failure(NamedTuple):
    """Why a run did not finish."""

    message: str
    # Whether it was refused as bad input, before its first step.
    before_training: bool = False


# What an executor yields every so often: the runs that have just ended, each with any failure.
Outcomes = Generator[dict[str, Failure | None], None, None]
POLL_SECONDS = 0.3


class Quota(NamedTuple):
    """The cores and the bytes of memory that one process may use."""

    cores: int
    memory: int | None


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run to start, or to resume if its folder shows that it has begun."""

    group: Path
    name: str
    request: RunRequest
    # The datasets that the run reads for itself, by the field of `request` that they replace.
    files: dict[str, Origin]
    # What `resume` changes.
    total: int | None
    device: Device | None
    kernels: Kernels | None
    # Whether the algorithm is the user's, as against the one that a run recorded.
    brings_algo: bool
    limits: Limits
    # One run shows its notes for all.
    shows_notes: bool

    @property
    def cores(self) -> int:
        """The fewest cores that the run should have."""
        threads = self.request.options.threads
        return 1 if threads is None else threads

    def context(self) -> RunContext:
        return RunContext(RunFolder(self.group / self.name), NotesOnly(quiet=not self.shows_notes))

    def trainer(self, context: RunContext, fused_loop: type[FusedLoop] | None = None) -> Trainer:
        assert context.folder is not None
        loaded: dict[str, Any] = {name: origin.load() for name, origin in self.files.items()}
        request = dataclasses.replace(self.request, **loaded)
        if context.folder.has_begun:
            source, env = sources.with_arguments(request)
            resuming = ResumeRequest(
                steps=self.total,
                source=source,
                env=env,
                algo=request.algo if self.brings_algo else None,
                offline_data=request.offline_data,
                device=self.device,
                kernels=self.kernels,
            )
            run = resolve_saved(context, resuming)
        else:
            run = resolve(context, request, self.total)
        return build(context, run, self.limits, fused_loop=fused_loop)

    def packed(self, quota: Quota) -> bytes:
        """The job as bytes, with its environments' registrations, which a script may have made."""
        ids = [x for x in (self.request.source, self.request.env) if isinstance(x, str)]
        specs = [gym.registry[x] for x in ids if x in gym.registry and not atari.names_a_game(x)]
        try:
            return cloudpickle.dumps((self, quota, [registry.sendable(spec) for spec in specs]))
        except Exception as error:
            raise InputError(
                f"The source or the algorithm cannot be sent to another process ({error}). Give "
                "an id, or a function that makes the environment and opens what it needs."
            ) from error


def stop_file(group: Path) -> Path:
    """The file that tells runs to save and end. Unlike a signal, it reaches other machines."""
    return group / ".stop"


def run_packed(packed: bytes, orphaned: Callable[[], bool] = lambda: False) -> Failure | None:
    """Trains a packed job to its end. `packed` comes from the sweep's process, never from a file.

    The run is saved and stopped if `orphaned` says that the sweep's process has died.
    """
    failures, trainer = list[Failure](), None
    with Interrupts() as interrupts, recording_failure(failures), contextlib.ExitStack() as stack:
        with recording_failure(failures, before_training=True):
            job = _unpacked(packed)
            if not stop_file(job.group).exists():
                trainer = job.trainer(stack.enter_context(job.context()))
        if trainer:
            with recording_failure(failures):
                for _ in trainer.blocks(interrupts):
                    interrupts.received |= stop_file(job.group).exists() or orphaned()
    if trainer and interrupts.received and not stop_file(job.group).exists():
        failures.append(Failure("It was stopped by a signal, and is saved."))
    return failures[0] if failures else None


def _unpacked(packed: bytes) -> Job:
    job, quota, specs = cloudpickle.loads(packed)
    if not RunFolder(job.group).group.exists():
        raise InputError(
            f"A node of the cluster cannot see {job.group}. Choose a folder that every node has at "
            "the same path."
        )
    processor.limit(quota.cores)
    if quota.memory:
        memory.limit(quota.memory)
    for spec in specs:
        gym.registry.setdefault(spec.id, spec)
    return job


@contextlib.contextmanager
def recording_failure(failures: list[Failure], *, before_training: bool = False) -> Iterator[None]:
    """Appends any error to `failures`, since one run's error must not end the others."""
    try:
        yield
    except Interrupted:
        pass
    except InputError as error:
        failures.append(Failure(str(error), before_training))
    except Exception as error:
        traceback.print_exc(file=streams.standard_error())
        failures.append(Failure(f"{type(error).__name__}: {error}"))
