"""A Ray cluster as a run's hosts. Ray knows the machines, starts processes and hands out GPUs."""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fulltilt.cluster import process, versions
from fulltilt.cluster.launcher import Host, Launcher, Process
from fulltilt.cluster.messages import Invitation
from fulltilt.core.errors import InputError

_SECONDS_BETWEEN_LOOKS, _SECONDS_FOR_VERSIONS = 1.0, 60.0


class RayLauncher(Launcher):
    """The cluster that this process has already joined.

    Args:
        warn: Is told of a machine that joins later and cannot be used.
        compare: Whether to compare each host's software with this one's.

    Raises:
        InputError: A host's software differs.
    """

    def __init__(self, warn: Callable[[str], None], *, compare: bool = True) -> None:
        import ray

        self._ray: ModuleType = ray
        self._warn, self._read_versions = warn, versions.reader()
        self._versions = self._read_versions() if compare else None
        self.address = ray.util.get_node_ip_address()
        self.own_host = ray.get_runtime_context().get_node_id()
        # For each host that has been looked at, why it cannot be used, or None if it can.
        self._refusals: dict[str, str | None] = {}
        self._hosts: list[Host] = []
        if refusals := self._look():
            raise InputError(" ".join(refusals))
        # Asking Ray takes a round trip, for which the coordinator must not wait.
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="fulltilt-hosts", daemon=True)
        self._watcher.start()

    def hosts(self) -> list[Host]:
        return self._hosts

    def start(self, host: Host, gpus: float, invitation: Invitation) -> Process:
        # It reserves no CPU, so that the processes of a lost host always fit on the rest.
        options = {"num_cpus": 0, "num_gpus": gpus, "scheduling_strategy": _on(host)}
        actor = self._ray.remote(**options)(_Actor).remote()
        return _RayProcess(self._ray, actor, actor.run.remote(invitation))

    def close(self) -> None:
        self._closing.set()
        self._watcher.join(_SECONDS_BETWEEN_LOOKS)

    def _watch(self) -> None:
        while not self._closing.wait(_SECONDS_BETWEEN_LOOKS):
            for refusal in self._look():
                self._warn(f"{refusal} Until then it is not used.")

    def _look(self) -> list[str]:
        """Updates the hosts, and returns the reasons why any new ones cannot be used."""
        alive = [_host_of(node) for node in self._ray.nodes() if node["Alive"]]
        self._hosts = [host for host in self._hosts if host in alive]
        new = [host for host in alive if host.id not in self._refusals and (host.cpus or host.gpus)]
        refusals = self._compared(new)
        self._refusals |= refusals
        self._hosts = [host for host in alive if self._refusals.get(host.id, "unknown") is None]
        return [refusal for refusal in refusals.values() if refusal]

    def _compared(self, hosts: list[Host]) -> dict[str, str | None]:
        """A host that does not answer is left out, and so is asked again at the next look."""
        if self._versions is None or not hosts:
            return dict.fromkeys(host.id for host in hosts)
        task, found = self._ray.remote(num_cpus=0)(self._read_versions), {}
        asked = {host: task.options(scheduling_strategy=_on(host)).remote() for host in hosts}
        for host, answer in asked.items():
            try:
                theirs = self._ray.get(answer, timeout=_SECONDS_FOR_VERSIONS)
            except self._ray.exceptions.RayError:
                continue
            found[host.id] = versions.difference(self._versions, theirs, host.address)
        return found


class _Actor:
    def run(self, invitation: Invitation) -> None:
        process.main(invitation)


class _RayProcess(Process):
    def __init__(self, ray: ModuleType, actor: Any, running: Any) -> None:
        self._ray, self._actor, self._running = ray, actor, running

    def ending(self) -> str | None:
        if not self._ray.wait([self._running], timeout=0)[0]:
            return None
        try:
            self._ray.get(self._running)
        except self._ray.exceptions.RayError as error:
            return f"ended ({str(error).strip().splitlines()[-1].rstrip('.')})"
        return "ended"

    def kill(self) -> None:
        self._ray.kill(self._actor)


def _host_of(node: dict[str, Any]) -> Host:
    cpus, gpus, memory = (node["Resources"].get(name, 0) for name in ("CPU", "GPU", "memory"))
    return Host(node["NodeID"], node["NodeManagerAddress"], cpus, gpus, int(memory))


def _on(host: Host) -> object:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(host.id, soft=False)
