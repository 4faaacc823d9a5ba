"""Starting processes on a run's hosts. On one machine that needs no Ray."""

import contextlib
import json
import os
import subprocess
import sys
from abc import ABC, abstractmethod
from typing import NamedTuple

from fulltilt.cluster.messages import Invitation
from fulltilt.system import memory, processor

LOOPBACK = "127.0.0.1"


class Host(NamedTuple):
    id: str
    address: str
    cpus: float
    gpus: float
    memory: int


class Ending(NamedTuple):
    # As the rest of a sentence.
    what: str
    details: str = ""


class Process(ABC):
    @abstractmethod
    def ending(self) -> Ending | None:
        """None if it has not ended."""

    @abstractmethod
    def kill(self) -> None: ...


class Launcher(ABC):
    # This machine's address, as the hosts reach it, and its id among them.
    address: str
    own_host: str
    doubted: frozenset[str] = frozenset()

    @abstractmethod
    def hosts(self) -> list[Host]:
        """Those that can be used now. It does not wait."""

    @abstractmethod
    def start(self, host: Host, gpus: float, invitation: Invitation) -> Process: ...

    def doubt(self, host: Host) -> None:  # noqa: B027
        """Puts a host that has lost a process among the `doubted`, until it shows that it is up."""


class LocalLauncher(Launcher):
    """Child processes. With `share_gpu`, they may use this machine's first GPU."""

    address = own_host = LOOPBACK

    def __init__(self, *, share_gpu: bool = False) -> None:
        self._host = Host(
            LOOPBACK, LOOPBACK, processor.cores(), share_gpu, memory.available_bytes()
        )

    def hosts(self) -> list[Host]:
        return [self._host]

    def start(self, host: Host, gpus: float, invitation: Invitation) -> Process:
        return _Child(invitation)


class _Child(Process):
    def __init__(self, invitation: Invitation) -> None:
        paths = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        self._child = subprocess.Popen(
            [sys.executable, "-m", "fulltilt.cluster.process"],
            stdin=subprocess.PIPE,
            env={**os.environ, **invitation.environment, **paths},
            # Out of the reach of a terminal's Ctrl-C.
            start_new_session=True,
        )
        assert self._child.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._child.stdin as pipe:
            pipe.write(json.dumps(invitation).encode())

    def ending(self) -> Ending | None:
        if (code := self._child.poll()) is None:
            return None
        return Ending(f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}")

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()
