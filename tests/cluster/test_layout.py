"""The numbers of each tier, and the hosts that they go to."""

from unittest import mock

import pytest
from toys import Counter, small, train

import fulltilt as ft
from fulltilt.cluster import placement, versions
from fulltilt.cluster.coordinator import Coordinator
from fulltilt.cluster.launcher import Host, LocalLauncher
from fulltilt.cluster.messages import Hello
from fulltilt.cluster.placement import Placed
from fulltilt.envs.environment import Environment
from fulltilt.runs.options import Options
from fulltilt.training.setup import cluster_layout


def hosts_of(*sizes):
    return [Host(str(n), f"192.0.2.{n}", cpus, gpus, 10**9) for n, (cpus, gpus) in enumerate(sizes)]


def tiers(algo, hosts, source=None, **options):
    source = Environment(Counter) if source is None else source
    options = Options(cluster="head:1" if hosts else None, **options)
    chosen = cluster_layout.with_tiers(options, algo.plan(), source, hosts, print)
    return chosen.servers, chosen.shards, chosen.learners


CPUS, GPUS = hosts_of((32, 0), (32, 0), (4, 0)), hosts_of((8, 2), (8, 2), (8, 2), (16, 0))


@pytest.mark.parametrize(
    ("algo", "hosts", "options", "expected"),
    [
        (ft.R2D2(), CPUS, {}, (9, 3, 1)),
        (ft.R2D2(), CPUS, {"workers": 4}, (4, 3, 1)),
        (ft.VTrace(), CPUS, {"servers": 0}, (0, 0, 1)),
        # The six GPUs of three learners cannot share 16 unrolls.
        (ft.VTrace(), GPUS, {}, (5, 0, 2)),
        (ft.VTrace(), GPUS, {"device": "cpu"}, (5, 0, 1)),
        (ft.PPO(num_envs=4), CPUS, {}, (4, 0, 1)),
        (ft.PPO(num_envs=4), CPUS[:1], {}, (0, 0, 1)),
        (ft.SAC(num_envs=4), GPUS, {}, (0, 0, 1)),
        (ft.R2D2(), [], {}, (0, 0, 1)),
        (ft.R2D2(), [], {"shards": 2}, (1, 2, 1)),
    ],
)
def test_the_numbers_come_from_the_cluster(algo, hosts, options, expected):
    assert tiers(algo, hosts, **options) == expected


def test_a_dataset_has_a_learner_on_each_host_with_gpus():
    data = ft.collect("random", Counter, steps=10, out="log")
    assert tiers(ft.IQL(), GPUS, data) == (0, 0, 3)
    assert tiers(ft.IQL(), CPUS, data) == (0, 0, 1)


def test_servers_share_the_gpus_that_the_learners_leave():
    launcher = LocalLauncher()
    launcher.hosts, launcher.own_host = lambda: GPUS, "0"
    options = {"cluster": "head:1", "servers": 5, "act_on": "learner"}
    assert cluster_layout.learner_gpus(Options(learners=2), GPUS) == 2
    assert cluster_layout.server_gpus(Options(learners=2, **options), launcher) == 0.3333
    assert cluster_layout.server_gpus(Options(learners=1, **options), launcher) == 0.5
    assert cluster_layout.server_gpus(Options(learners=3, **options), launcher) == 0


def test_servers_spread_by_cpus_and_one_moves_to_a_host_that_joins():
    hosts, placed = hosts_of((8, 0), (16, 0), (0, 1), (8, 0)), []
    for _ in range(6):
        placed.append(Placed("server", placement.best_host("server", 0, hosts[:3], placed), 0))
    assert sorted(x.host.id for x in placed) == ["0", "0", "1", "1", "1", "1"]
    assert placement.to_move(hosts[:3], placed) is None
    placed[placement.to_move(hosts, placed)] = Placed("server", hosts[3], 0)
    assert placement.to_move(hosts, placed) is None
    assert placement.best_host("shard", 0, hosts, [Placed("shard", hosts[0], 0)]) is hosts[1]
    assert placement.best_host("learner", 1, hosts, placed) is hosts[2]
    assert placement.best_host("learner", 1, hosts, [Placed("learner", hosts[2], 1)]) is None


def test_a_server_moves_to_a_new_host_and_not_to_a_dead_one_that_is_still_listed(monkeypatch):
    dead, busy, new = hosts_of((1, 0), (1, 0), (1, 0))
    launcher, said = mock.Mock(address="127.0.0.1", doubted=frozenset({dead.id})), []
    launcher.hosts.return_value = [busy]
    coordinator = Coordinator(launcher, 60, 3, said.append, said.append)
    monkeypatch.setattr(coordinator, "_send", lambda *_: None)
    monkeypatch.setattr(coordinator, "send", lambda *_: None)
    servers = [mock.Mock(tier="server", gpus=(0,)) for _ in range(2)]
    for server in servers:
        coordinator.add(server)
        coordinator._deliver(coordinator._running[server], Hello())
    launcher.hosts.return_value = [dead, busy, new]
    coordinator.poll(0)
    found = [coordinator.place_of(server).host for server in servers]
    coordinator._running.clear()
    coordinator.close()
    assert found == [new, busy]
    assert said[0].endswith(f"moves to {new.address}.")


def test_each_version_that_differs_is_named():
    ours = versions.reader()()
    assert versions.difference(ours, ours, "192.0.2.2") is None
    message = versions.difference(ours, ours | {"jax": "0.1", "optax": "none"}, "192.0.2.2")
    assert "192.0.2.2" in message
    assert f"jax is 0.1 there and {ours['jax']} here; optax is none there" in message


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sac", {"servers": 2}, "replays single steps"),
        ("vtrace", {"servers": 5}, "num_envs is 4"),
        ("vtrace", {"servers": 2, "workers": 1}, "workers is 1"),
        ("vtrace", {"servers": 2, "workers": 0}, "Leave workers=0 out"),
        ("vtrace", {"learners": 2, "servers": 0}, "Leave servers=0 out"),
        ("vtrace", {"shards": 1}, "has none"),
        ("vtrace", {"learners": 3}, "batch of 4"),
        ("vtrace", {"learners": 2, "device": "gpu"}, "0 GPUs|no GPU"),
        ("vtrace", {"spill_to": "there"}, "has neither"),
    ],
)
def test_what_cannot_work_is_refused_with_a_remedy(name, options, message):
    with pytest.raises(ft.InputError, match=message):
        train(small(name), Counter, 10, **options)
