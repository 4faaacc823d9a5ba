"""The process that local workers are forked from, and such a worker's main loop.

The learner cannot fork, since it has JAX's threads, and `multiprocessing` would run the user's
script again. This process has neither trouble, and pays for the imports once. It also outlives a
learner that is killed, for just long enough to end the workers.
"""

import contextlib
import faulthandler
import mmap
import os
import signal
import socket
import sys
import traceback
from multiprocessing.connection import Connection

import cloudpickle
import numpy as np

from fulltilt.envs.workers.shared_buffers import SharedBuffers
from fulltilt.envs.workers.worker import Worker
from fulltilt.system import streams

# A request is a line of digits: the id of a worker to end, or 0 with the descriptors for a new one.
LINE = 16


def line(number: int) -> bytes:
    return b"%*d" % (LINE, number)


def serve_requests(requests: socket.socket) -> None:
    """Forks and ends workers on request. When the socket closes, it ends those that are left."""
    workers: set[int] = set()
    try:
        while (request := socket.recv_fds(requests, LINE, 3))[0]:
            if pid := int(request[0]):
                workers.remove(pid)
                requests.sendall(line(_end(pid)))
                continue
            if not (pid := os.fork()):
                requests.close()
                _worker_main(*request[1])
            # A group of its own, so that a simulator's processes end with the worker.
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            workers.add(pid)
            for descriptor in request[1]:
                os.close(descriptor)
            requests.sendall(line(pid))
    finally:
        for pid in workers:
            _end(pid)


def _end(pid: int) -> int:
    """Kills a worker's process group, and returns the worker's exit code."""
    with contextlib.suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _worker_main(commands: int, memory: int, stack: int) -> None:
    """Serves commands in a forked worker, and then exits its process."""
    try:
        for descriptor in (commands, memory, stack):
            os.set_inheritable(descriptor, False)
        faulthandler.enable(stack)
        faulthandler.register(signal.SIGUSR1, stack)
        # Every fork would otherwise draw the same numbers from NumPy's global generator.
        np.random.seed()
        connection = Connection(commands)
        with contextlib.suppress(EOFError, ConnectionError):
            _serve_commands(connection, mmap.mmap(memory, 0))
        sys.stdout.flush()
    except BaseException:
        os.write(stack, traceback.format_exc().encode())
        os._exit(1)
    os._exit(0)


def _serve_commands(connection: Connection, memory: mmap.mmap) -> None:
    factory, envs, group = cloudpickle.loads(connection.recv_bytes())
    buffers = SharedBuffers.over(memory, factory.spec, factory.logged_columns, envs)
    worker = Worker(factory, buffers.rows(group))
    while command := connection.recv_bytes():
        reply = worker.execute(command)
        connection.send_bytes(cloudpickle.dumps(reply) if reply else b"")
    worker.close()


if __name__ == "__main__":
    # A scheduler may signal every process of a job, and the learner needs its workers to save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    # An environment that prints must not fail because the run's pipe or terminal has closed.
    with contextlib.suppress(ConnectionError), streams.forgiving():
        serve_requests(socket.socket(fileno=int(sys.argv[1])))
