"""Workers on this machine. Their shared memory has no name, so none can be left behind."""

import contextlib
import mmap
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection, Pipe
from typing import IO, NamedTuple

import cloudpickle

from fulltilt.core.errors import WorkerError
from fulltilt.envs.workers import fork_server
from fulltilt.envs.workers.pool import Pool, WorkerConfig
from fulltilt.envs.workers.shared_buffers import SharedBuffers
from fulltilt.envs.workers.worker import EnvFactory, Reply, WorkerFailure

# Each worker has a core at most. An environment that does use JAX must leave the GPU alone.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
_SECONDS_TO_CLOSE, _SECONDS_FOR_STACK = 2.0, 0.2
# The selector rounds a wait up to this.
_SHORTEST_WAIT = 1e-3


class _WorkerProcess(NamedTuple):
    pid: int
    connection: Connection
    stack: IO[bytes]


class ProcessPool(Pool):
    """Workers that a fork server starts, each at its first command."""

    def __init__(self, factory: EnvFactory, config: WorkerConfig) -> None:
        super().__init__(factory, config)
        self._memory, layout = (
            _anonymous_file(),
            (factory.spec, factory.logged_columns, config.envs),
        )
        self._memory.truncate(SharedBuffers.size(*layout))
        shared_memory = mmap.mmap(self._memory.fileno(), 0)
        self.buffers = SharedBuffers.over(shared_memory, *layout)
        self._selector, self._children = selectors.DefaultSelector(), dict[int, _WorkerProcess]()
        self._requests, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, it is out of the reach of a terminal's Ctrl-C.
            self._fork_server = subprocess.Popen(
                [sys.executable, "-m", fork_server.__name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={
                    **os.environ,
                    **ENVIRONMENT,
                    "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
                },
                start_new_session=True,
            )

    def close(self) -> None:
        try:
            for worker in self._children:
                self._send(worker, b"")
            deadline = time.monotonic() + _SECONDS_TO_CLOSE
            for child in self._children.values():
                with contextlib.suppress(EOFError, OSError):
                    while child.connection.poll(max(0, deadline - time.monotonic())):
                        child.connection.recv_bytes()
        finally:
            self._requests.close()
            self._fork_server.wait()
            for child in self._children.values():
                child.connection.close()
                child.stack.close()
            self._selector.close()
            self._memory.close()

    def _send(self, worker: int, command: bytes) -> None:
        child = self._children.get(worker) or self._fork(worker)
        # The next poll finds a worker that is dead.
        with contextlib.suppress(ConnectionError):
            child.connection.send_bytes(command)

    def _poll(self, seconds: float) -> dict[int, Reply]:
        if seconds < _SHORTEST_WAIT:
            time.sleep(seconds)
            seconds = 0
        ready = (key.data for key, _ in self._selector.select(seconds))
        return {worker: self._reply(worker) for worker in ready}

    def _reply(self, worker: int) -> Reply:
        try:
            reply = self._children[worker].connection.recv_bytes()
        except (EOFError, ConnectionError):
            details, code = self._read_stack(worker), self._end(worker)
            what = f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"
            return WorkerFailure(what, details)
        return cloudpickle.loads(reply) if reply else None

    def _stack(self, worker: int) -> str:
        os.kill(self._children[worker].pid, signal.SIGUSR1)
        time.sleep(_SECONDS_FOR_STACK)
        return self._read_stack(worker)

    def _restart(self, worker: int) -> None:
        if worker in self._children:
            self._end(worker)

    def _fork(self, worker: int) -> _WorkerProcess:
        (ours, theirs), stack = Pipe(), _anonymous_file()
        with theirs:
            pid = self._ask_server(0, [theirs.fileno(), self._memory.fileno(), stack.fileno()])
        self._children[worker] = _WorkerProcess(pid, ours, stack)
        self._selector.register(ours, selectors.EVENT_READ, worker)
        self._send(
            worker,
            cloudpickle.dumps((self._factory_of(worker), self.config.envs, self.groups[worker])),
        )
        return self._children[worker]

    def _end(self, worker: int) -> int:
        child = self._children.pop(worker)
        self._selector.unregister(child.connection)
        with child.connection, child.stack:
            return self._ask_server(child.pid, [])

    def _read_stack(self, worker: int) -> str:
        """The stack trace that a worker wrote when it crashed, or was asked for one."""
        return os.pread(self._children[worker].stack.fileno(), 100_000, 0).decode(errors="replace")

    def _ask_server(self, number: int, descriptors: list[int]) -> int:
        """Sends the fork server a request, and returns the new pid or the exit code."""
        try:
            socket.send_fds(self._requests, [fork_server.line(number)], descriptors)
            return int(self._requests.recv(fork_server.LINE, socket.MSG_WAITALL))
        except (ConnectionError, ValueError) as error:
            raise WorkerError(
                f"The process that starts workers ended with status {self._fork_server.wait()}. "
                "Use --workers 0 to step the environments in the training process."
            ) from error


def _anonymous_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("fulltilt"), "r+b")
    return tempfile.TemporaryFile()
