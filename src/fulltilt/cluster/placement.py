"""Which host a process goes to. Each tier is spread over the hosts in proportion to their CPUs."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from fulltilt.cluster.launcher import Host

Tier = Literal["server", "shard", "learner"]
_ROUNDING = 1e-6


class Placed(NamedTuple):
    tier: Tier
    host: Host
    gpus: float


def best_host(
    tier: Tier, gpus: float, hosts: Sequence[Host], placed: Sequence[Placed]
) -> Host | None:
    """The least loaded host with so many GPUs free."""

    def fits(host: Host) -> bool:
        free = host.gpus - sum(other.gpus for other in placed if other.host.id == host.id)
        has_cpus = host.cpus > 0 or (tier == "learner" and gpus > 0)
        return has_cpus and gpus <= free + _ROUNDING

    return min(
        filter(fits, hosts), key=lambda host: _load(tier, host, placed, added=1), default=None
    )


def to_move(hosts: Sequence[Host], placed: Sequence[Placed]) -> int | None:
    """The index of a server that would have more CPUs on another host, such as a new one."""
    servers = [index for index, x in enumerate(placed) if x.tier == "server"]
    if not servers:
        return None
    index = max(servers, key=lambda index: _load("server", placed[index].host, placed))
    target = best_host("server", placed[index].gpus, hosts, placed)
    now = _load("server", placed[index].host, placed)
    return index if target and _load("server", target, placed, added=1) < now else None


def _load(tier: Tier, host: Host, placed: Sequence[Placed], added: int = 0) -> float:
    count = added + sum(other.tier == tier and other.host.id == host.id for other in placed)
    # Shards are alike in size and learners wait for each other, so a larger host takes no more.
    return count / host.cpus if tier == "server" else count
