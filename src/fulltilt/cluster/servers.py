"""A run's inference servers, as the coordinator sees them."""

import collections
import dataclasses
import itertools
from collections.abc import Collection
from typing import Any

import cloudpickle
import numpy as np

from fulltilt.cluster import rate_limiter
from fulltilt.cluster.coordinator import Coordinator, Member
from fulltilt.cluster.messages import Role
from fulltilt.cluster.rate_limiter import Arrival
from fulltilt.cluster.server import Answer, Begin, Compiled, Grant, Question, Round, ServerRole
from fulltilt.engine.collectors.base import Weights
from fulltilt.envs import control
from fulltilt.envs.control import Changes, Request
from fulltilt.envs.logged import LoggedTotals
from fulltilt.envs.workers.pool import WorkerConfig
from fulltilt.system.files import Arrays


def divided(whole: WorkerConfig, servers: int) -> list[WorkerConfig]:
    """Each server's share of the workers, and of the environments."""
    edges = [whole.workers * index // servers for index in range(servers + 1)]
    configs = []
    for first, end in itertools.pairwise(edges):
        first_env, end_env = (whole.envs * worker // whole.workers for worker in (first, end))
        configs.append(
            dataclasses.replace(
                whole,
                first_env=first_env,
                first_worker=first,
                envs=end_env - first_env,
                workers=end - first,
            )
        )
    return configs


class Servers:
    """Starts the servers, grants them rounds, and gathers what they send.

    Args:
        coordinator: Keeps their processes running.
        whole: The role of one server that had all the workers.
        count: The number of servers.
        max_lag: For the rate limiter.
        gpus: The share of a GPU that each asks for.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        whole: ServerRole,
        count: int,
        max_lag: int | None,
        gpus: float = 0,
    ) -> None:
        self.coordinator, self.schedule = coordinator, whole.program.schedule
        configs = divided(whole.workers, count)
        self.limiter = rate_limiter.for_plan(self.schedule, [x.envs for x in configs], max_lag)
        self.members = [
            _Server(self, index, dataclasses.replace(whole, workers=config), gpus)
            for index, config in enumerate(configs)
        ]
        self.has_begun, self.episode_numbers = False, np.zeros(whole.workers.envs, np.int64)
        # Over finished episodes: their number, the sum of their returns and of their lengths.
        self.totals = np.zeros(3)
        self.logged = LoggedTotals(
            whole.env_name, whole.factory.reading.logged_keys, self.info_keys
        )
        self.sums: Any = collections.Counter()
        self._elapsed = 0
        self.changes = Changes(self, whole.workers.envs, lambda: self._elapsed)
        for member in self.members:
            coordinator.add(member)

    @property
    def are_all_up(self) -> bool:
        return all(member.is_up for member in self.members)

    def begin(self) -> None:
        """Starts a new episode in every environment, and waits for the servers to be ready."""
        self.has_begun = True
        for member in self.members:
            member.begin_if_ready()
        self.coordinator.wait_until(lambda: self.are_all_up)

    def publish(self, policy: Weights, version: int) -> None:
        self._policy, self._version = policy, version

    def grant(self, iteration: int) -> None:
        """Grants all the rounds that the rate limiter allows. A server gets weights with each."""
        self._elapsed = iteration * self.schedule.steps_per_iteration
        for index in self.limiter.grants(iteration, self._version):
            member = self.members[index]
            policy = None if member.policy is self._policy else self._policy
            member.policy = self._policy
            self.coordinator.send(member, Grant(policy, self._version, self._elapsed))

    def apply(self, request: Request) -> list[object]:
        """Carries out a callback's request. A server that is started again repeats a change."""
        parts = {member: request.within(member.envs) for member in self.members}
        answers = self._ask({member: part for member, part in parts.items() if part.copies})
        results = {
            member.envs.start + copy: result
            for member, answer in answers.items()
            for copy, result in zip(parts[member].copies, answer, strict=True)
        }
        return [results[copy] for copy in request.copies]

    def info_keys(self) -> Collection[object]:
        return set().union(*self._ask(dict.fromkeys(self.members)).values())

    def clear_totals(self) -> None:
        self.totals[:] = self.logged.sums[:] = 0
        self.sums.clear()

    def snapshot(self) -> Arrays:
        return {
            "actors.episodes": self.episode_numbers.copy(),
            "actors.calls": np.array(max(member.calls for member in self.members)),
            **self.changes.snapshot(),
        }

    def restore(self, arrays: Arrays) -> None:
        self.episode_numbers[:] = arrays["actors.episodes"]
        self.changes.load(arrays.get(control.SAVED_AS))
        for member in self.members:
            member.calls = int(arrays["actors.calls"])
        self.begin()
        self.changes.repeat()

    def _ask(self, requests: "dict[_Server, Request | None]") -> "dict[_Server, Any]":
        for member, request in requests.items():
            member.ask(Question(request))
        self.coordinator.wait_until(lambda: not any(member.question for member in requests))
        for member in requests:
            if member.answer.error:
                raise member.answer.error
        return {member: cloudpickle.loads(member.answer.pickled) for member in requests}


class _Server(Member):
    tier = "server"
    answer: Answer

    def __init__(self, servers: Servers, index: int, role: ServerRole, gpus: float) -> None:
        self._servers, self.index, self._role = servers, index, role
        self.gpus = (gpus, 0) if gpus else (0,)
        self.envs = slice(role.workers.first_env, role.workers.first_env + role.workers.envs)
        self.calls, self.is_up, self._is_compiled = 0, False, False
        # The weights that its process has.
        self.policy: Weights | None = None
        self.question: Question | None = None
        self._changes: list[Request] = []
        # Over the whole run, its seconds of waiting for workers and of serving them.
        self.seconds = {"environment": 0.0, "inference": 0.0}

    def role(self) -> Role:
        on_gpu = self._servers.coordinator.place_of(self).gpus > 0
        return dataclasses.replace(self._role, on_gpu=on_gpu)

    def receive(self, message: Any) -> None:
        if isinstance(message, Compiled):
            self._is_compiled = True
            self.begin_if_ready()
        elif isinstance(message, Round):
            self._take_round(message)
        else:
            assert self.question is not None
            request, self.question, self.answer = self.question.request, None, message
            if request and request.kind != "get" and not message.error:
                self._changes.append(request)

    def on_loss(self) -> None:
        self.is_up, self._is_compiled, self.policy = False, False, None
        if self._servers.limiter.lose(self.index):
            # How far it had got is not known, so this is the most that it can have been.
            length = self._servers.schedule.plan.rollout_length
            self._servers.sums["lost"] += self._role.workers.envs * length

    def begin_if_ready(self) -> None:
        servers = self._servers
        if servers.has_begun and self._is_compiled and not self.is_up:
            numbers = servers.episode_numbers[self.envs].copy()
            servers.coordinator.send(self, Begin(numbers, self.calls, tuple(self._changes)))
            servers.limiter.join(self.index)
            self.is_up = True
            if self.question:
                servers.coordinator.send(self, self.question)

    def ask(self, question: Question) -> None:
        try:
            # The caller may go on to change the values that it gave.
            self.question = cloudpickle.loads(cloudpickle.dumps(question))
        except Exception as error:
            raise control.unsendable(error) from error
        if self.is_up:
            self._servers.coordinator.send(self, self.question)

    def _take_round(self, played: Round) -> None:
        servers, self.calls, self.failures = self._servers, played.calls, 0
        columns = (played.packed, played.priorities.tolist(), played.mean_versions.tolist())
        servers.limiter.deliver(self.index, list(map(Arrival, *columns)))
        servers.episode_numbers[self.envs] = played.episode_numbers
        servers.sums.update(played.sums)
        if played.episode_totals[0]:
            servers.totals += played.episode_totals
            servers.logged.add_sums(played.logged_sums)
        for name in self.seconds:
            self.seconds[name] += played.sums[name]
