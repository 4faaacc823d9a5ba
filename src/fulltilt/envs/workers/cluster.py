"""Workers as Ray's actors. Ray places them, carries their messages and starts them again."""

import contextlib
import logging
import os
import sys
import threading
import traceback
from collections.abc import Hashable, Iterator
from types import ModuleType

import numpy as np

from fulltilt.core.errors import InputError
from fulltilt.envs.workers.pool import Pool, WorkerConfig
from fulltilt.envs.workers.processes import ENVIRONMENT
from fulltilt.envs.workers.shared_buffers import SharedBuffers
from fulltilt.envs.workers.worker import RESET, STEP, EnvFactory, Reply, Worker, WorkerFailure
from fulltilt.system import fallbacks
from fulltilt.system.extras import install_command

LOCAL = "local"
# The first release that asks for a token by default.
_OLDEST_RAY = (2, 61)
# Enough to keep workers off a node with no CPUs, and so little that a lost host's fit on the rest.
_CPUS_PER_WORKER = 0.01
_SECONDS_FOR_STACK = 2.0
# Ray reads these when it is imported. Without the last, it swaps 127.0.0.1 for an outside address.
_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0"}
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class _Connection:
    """This process's one connection to Ray, which runs in several threads share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._address: str | None = None
        self._users = 0

    @contextlib.contextmanager
    def shared(self, address: str) -> Iterator[ModuleType]:
        """Yields the `ray` module. The last user to leave closes a connection made here."""
        with self._lock:
            if self._address not in (None, address):
                raise InputError(
                    f"Another run in this process is using the cluster {self._address!r}, and Ray "
                    "joins one at a time. Give the same cluster, or use another process."
                )
            ray = _import_ray(address)
            if not ray.is_initialized():
                _join(ray, address)
                self._address = address
            self._users += 1
        try:
            yield ray
        finally:
            with self._lock:
                self._users -= 1
                if self._address and not self._users:
                    self._address = None
                    ray.shutdown()


_connection = _Connection()


@contextlib.contextmanager
def connected(address: str) -> Iterator[int]:
    """Joins a cluster, and yields its number of CPUs. A connection of the user's stays open."""
    with _connection.shared(address) as ray:
        yield int(ray.cluster_resources().get("CPU", 0))


def _import_ray(address: str) -> ModuleType:
    os.environ.update(_PRIVATE | (_LOOPBACK if address == LOCAL else {}))
    try:
        import ray
    except ImportError as error:
        raise InputError(f"A cluster needs Ray. Install it: {install_command('ray')}") from error
    # The extra's bound does not reach a Ray that was installed by itself.
    if tuple(map(int, ray.__version__.split(".")[:2])) < _OLDEST_RAY:
        raise InputError(
            f"Ray {ray.__version__} asks for no token by default, so anyone who reaches a cluster "
            f"can run code on it. Upgrade it on every machine: {install_command('ray')}"
        )
    if os.environ.get("RAY_AUTH_MODE", "").lower() == "disabled":
        fallbacks.report(
            "RAY_AUTH_MODE is disabled, so anyone who reaches the cluster's ports can run code on "
            "it. Unset it, here and where the cluster is started."
        )
    return ray


def _join(ray: ModuleType, address: str) -> None:
    own = {"_node_ip_address": "127.0.0.1", "include_dashboard": False} if address == LOCAL else {}
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(ray.shutdown)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
        except ray.exceptions.AuthenticationError as error:
            # Ray's own message says where the token is, and where to put it.
            raise InputError(f"Cannot join the Ray cluster at {address!r}. {error}") from error
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise InputError(
                f"Cannot join a Ray cluster at {address!r} ({error}). Give the HOST:PORT that "
                "`ray start --head` printed, on a machine of that cluster, or use local."
            ) from error
        on_failure.pop_all()


class _RemoteWorker:
    """A Ray actor. Its buffers are its own, and travel with each message."""

    _worker: Worker

    def execute(
        self, command: bytes, action: np.ndarray, seed: np.ndarray, factory: EnvFactory | None
    ) -> tuple[Reply, dict[str, np.ndarray]]:
        # A first command brings the factory. Ray may fail to restart an actor made with one.
        if factory:
            own = SharedBuffers.private(factory.spec, factory.logged_columns, len(seed))
            self._worker = Worker(factory, own)
        self._thread, buffers = threading.get_ident(), self._worker.buffers
        buffers.action[:], buffers.seed[:] = action, seed
        reply = self._worker.execute(command)
        if isinstance(reply, WorkerFailure) or command not in (RESET, STEP):
            return reply, {}
        began = command == RESET or (buffers.terminated | buffers.truncated).any()
        return reply, buffers.results(with_reset=bool(began))

    def stack(self) -> str:
        return "".join(traceback.format_stack(sys._current_frames()[self._thread]))

    def close(self) -> None:
        self._worker.close()


class RayPool(Pool):
    """Workers on a Ray cluster that this process has already joined."""

    def __init__(self, factory: EnvFactory, config: WorkerConfig) -> None:
        import ray

        super().__init__(factory, config)
        self._ray: ModuleType = ray
        self.buffers = SharedBuffers.private(factory.spec, factory.logged_columns, config.envs)
        self._rows = [self.buffers.rows(group) for group in self.groups]
        # The pool counts restarts, of every kind, so Ray need not.
        kind = self._ray.remote(
            num_cpus=_CPUS_PER_WORKER,
            max_restarts=-1,
            scheduling_strategy="SPREAD",
            concurrency_groups={"watch": 1},
            runtime_env={"env_vars": ENVIRONMENT},
        )(_RemoteWorker)
        self._actors = [kind.remote() for _ in self._rows]
        self._calls: dict[Hashable, int] = {}

    def close(self) -> None:
        closing = [actor.close.remote() for actor in self._actors]
        self._ray.wait(closing, num_returns=len(closing), timeout=_SECONDS_FOR_STACK)
        for actor in self._actors:
            self._ray.kill(actor)

    def _send(self, worker: int, command: bytes) -> None:
        method, rows, factory = self._actors[worker].execute, self._rows[worker], None
        if worker in self._new:
            # Its first command waits for as long as Ray takes to bring it back.
            method, factory = method.options(max_task_retries=-1), self._factory_of(worker)
        self._calls[method.remote(command, rows.action, rows.seed, factory)] = worker

    def _poll(self, seconds: float) -> dict[int, Reply]:
        calls = list(self._calls)
        self._ray.wait(calls, timeout=seconds)
        ready = self._ray.wait(calls, num_returns=len(calls), timeout=0)[0]
        workers = [self._calls.pop(call) for call in ready]
        return {
            worker: self._reply(worker, call) for worker, call in zip(workers, ready, strict=True)
        }

    def _reply(self, worker: int, call: Hashable) -> Reply:
        try:
            reply, arrays = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            return WorkerFailure("was lost", str(error))
        for name, array in arrays.items():
            self._rows[worker].arrays[name][:] = array
        return reply

    def _stack(self, worker: int) -> str:
        asked = self._actors[worker].stack.options(concurrency_group="watch").remote()
        try:
            return self._ray.get(asked, timeout=_SECONDS_FOR_STACK)
        except self._ray.exceptions.RayError:
            return "Its host may be gone, or no node with a CPU is left."

    def _restart(self, worker: int) -> None:
        """Kills a worker that hangs. Ray restarts a dead one, and one that raised can go on."""
        if worker in self._calls.values():
            self._calls = {call: other for call, other in self._calls.items() if other != worker}
            self._ray.kill(self._actors[worker], no_restart=False)
