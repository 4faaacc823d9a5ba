"""One member's work, in a form that can be sent to another process or machine."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable, Iterator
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
from fulltilt.runs.progress import Notes
from fulltilt.system import memory, processor, streams
from fulltilt.training.interrupts import Interrupts
from fulltilt.training.request import Request, Resumption
from fulltilt.training.setup import starting
from fulltilt.training.setup.call import Call
from fulltilt.training.trainer import Session


class Failure(NamedTuple):
    message: str
    # Whether it was refused as bad input, before its first step.
    before_training: bool = False


class Share(NamedTuple):
    """Of the machine, for one process."""

    cores: int
    memory: int | None


@dataclass(frozen=True)
class Job:
    group: Path
    name: str
    request: Request
    # What `resume` changes.
    total: int | None
    device: Device | None
    kernels: Kernels | None
    # Whether the algorithm is the user's, as against the one that a run recorded.
    brings_algo: bool
    limits: Limits
    # Whether it says what the engine chose. One run says that for all.
    speaks: bool

    def call(self, fused: type[FusedLoop] | None = None) -> Call:
        folder = RunFolder(self.group / self.name)
        return Call(folder, Notes(quiet=not self.speaks), self.limits, fused=fused)

    def session(self, call: Call) -> Session:
        assert call.folder is not None
        files: dict[str, Any] = {
            name: x.load() for name, x in vars(self.request).items() if isinstance(x, Origin)
        }
        asked = dataclasses.replace(self.request, **files)
        if not call.folder.has_begun:
            return starting.begin(call, asked, self.total)
        algo = asked.algo if self.brings_algo else None
        given = Resumption(
            self.total,
            asked.source,
            asked.env,
            algo,
            asked.offline_data,
            self.device,
            kernels=self.kernels,
        )
        return starting.reopen(call, given)

    def packed(self, share: Share) -> bytes:
        """With the ids that it names, which a script may have registered."""
        ids = [x for x in (self.request.source, self.request.env) if isinstance(x, str)]
        specs = [gym.registry[x] for x in ids if x in gym.registry and not atari.names_a_game(x)]
        try:
            return cloudpickle.dumps((self, share, [registry.sendable(spec) for spec in specs]))
        except Exception as error:
            raise InputError(
                f"The source or the algorithm cannot be sent to another process ({error}). Give "
                "an id, or a function that makes the environment and opens what it needs."
            ) from error


def stop_sign(group: Path) -> Path:
    """While this file exists, runs save and end. It reaches other machines, unlike a signal."""
    return group / ".stop"


def run_packed(packed: bytes, orphaned: Callable[[], bool] = lambda: False) -> Failure | None:
    """In the process that `packed` was sent to. It never comes from a file."""
    failures, session = list[Failure](), None
    with Interrupts() as interrupts, noting(failures), contextlib.ExitStack() as stack:
        with noting(failures, early=True):
            job = _unpacked(packed)
            if not stop_sign(job.group).exists():
                session = job.session(stack.enter_context(job.call()))
        with noting(failures):
            for _ in session.blocks(interrupts) if session else ():
                interrupts.received |= stop_sign(job.group).exists() or orphaned()
    if session and interrupts.received and not stop_sign(job.group).exists():
        failures.append(Failure("It was stopped by a signal, and is saved."))
    return failures[0] if failures else None


def _unpacked(packed: bytes) -> Job:
    job, share, specs = cloudpickle.loads(packed)
    if not RunFolder(job.group).group.exists():
        raise InputError(
            f"A node of the cluster cannot see {job.group}. Choose a folder that every node has at "
            "the same path."
        )
    processor.limit(share.cores)
    if share.memory:
        memory.limit(share.memory)
    for spec in specs:
        gym.registry.setdefault(spec.id, spec)
    return job


@contextlib.contextmanager
def noting(failures: list[Failure], *, early: bool = False) -> Iterator[None]:
    """Whatever goes wrong in one run must not end the others."""
    try:
        yield
    except Interrupted:
        pass
    except InputError as error:
        failures.append(Failure(str(error), before_training=early))
    except Exception as error:
        traceback.print_exc(file=streams.standard_error())
        failures.append(Failure(f"{type(error).__name__}: {error}"))
