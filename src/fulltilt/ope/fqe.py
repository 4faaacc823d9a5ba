"""Fitted Q evaluation (Le et al., 2019, arXiv:1903.08738), several times over.

Each member is fitted on a random half of the episodes. Their spread is then the standard error of
their mean, and every episode has members that never saw it, as the doubly robust estimate needs.
"""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fulltilt.core.algorithm import Task
from fulltilt.core.errors import counted
from fulltilt.core.settings import LARGEST_COUNT
from fulltilt.data import episodes, storage
from fulltilt.data.statistics import statistics
from fulltilt.engine.rng import key_for
from fulltilt.maths.distributions import pick
from fulltilt.maths.returns import returns_to_go
from fulltilt.nets.encoders.builder import Builder
from fulltilt.nets.mlp import MLP
from fulltilt.nets.normalisers import Scaler
from fulltilt.ope.importance_sampling import Model
from fulltilt.ope.logged_steps import Columns, Decisions
from fulltilt.optim.train_state import Trained, track
from fulltilt.system import backend, memory, processor, trees

MEMBERS = 10
_BATCH, _LEARNING_RATE, _TAU = 128, 2e-3, 0.1
# With fewer episodes than this, the halves are made of stretches of time.
_FEWEST_GROUPS = 10
_NARROWER = "Lower hidden."


class Fit(NamedTuple):
    # Each member's mean value of the episodes' first states.
    values: np.ndarray
    model: Model


def default_steps(gamma: float, horizon: int) -> int:
    """Reward travels back by about one step in each 1 / tau updates."""
    reach = min(horizon or np.inf, 5 / max(1 - gamma, 1e-9))
    return int(np.clip(5 * reach / _TAU, 2000, 50_000))


class Evaluation:
    """Q(observation, action, steps left). With a horizon of 0, the steps left do not matter."""

    def __init__(
        self, decisions: Decisions, gamma: float, horizon: int, hidden: tuple[int, ...], steps: int
    ) -> None:
        data = decisions.data
        self._decisions, self._gamma, self._horizon, self._steps = decisions, gamma, horizon, steps
        task = Task(data.observation_spec, data.action_spec, steps, statistics(data))
        self._task, self._build = task, Builder(task, hidden, decisions.history)
        self._continuous = task.actions.kind == "continuous"
        logged = np.asarray(
            jax.jit(functools.partial(returns_to_go, gamma=gamma))(data.rewards, data._ended),
            np.float64,
        )
        # The network works in units of the logged returns, and starts at their mean.
        self._unit = float(np.sqrt(np.mean(logged**2))) or 1.0
        self._start = float(logged.mean()) / self._unit

    def fit(self, seed: int) -> Fit:
        data, times = self._decisions.data, episodes.times(self._decisions.data._ended)
        halves = _halves(data._ended, seed)
        sums, values = np.zeros((3, len(data))), np.zeros(MEMBERS)
        on_cpu = jax.default_backend() == "cpu"
        workers = min(processor.cores(), MEMBERS) if on_cpu else 1
        # Networks this small run best with a core each.
        devices = [
            backend.cpu(1, f"member {i}") if on_cpu else jax.devices()[0] for i in range(workers)
        ]
        size = trees.size_in_bytes(self._decisions.columns)
        memory.require(
            size, backend.available_bytes(devices[0]), "The dataset", "Use fewer episodes."
        )

        networks = trees.size_in_bytes(
            jax.eval_shape(lambda: Trained.of(self._network(jnp.uint32(0))))
        )
        what = f"Fitting {counted(workers, 'network')} at once"
        memory.require(workers * networks, backend.available_bytes(devices[0]), what, _NARROWER)

        def work(worker: int) -> list[tuple[int, np.ndarray]]:
            columns = jax.device_put(self._decisions.columns, devices[worker])
            shapes = (columns, np.arange(len(data), dtype=np.int32), np.int32(0), np.uint32(0))
            with memory.advising(_NARROWER):
                train = backend.compile_for(devices[worker], self._train, *shapes)
            read, results = jax.jit(self._read), []
            for member in range(worker, MEMBERS, workers):
                own = np.flatnonzero(halves[member]).astype(np.int32)
                member_seed = np.uint32((seed * MEMBERS + member) % 2**32)
                net = train(columns, np.resize(own, len(data)), np.int32(len(own)), member_seed)
                pieces = storage.pieces((len(data), 256 + self._task.observations.size))
                rows = (np.arange(len(data))[piece] for piece in pieces)
                outputs = [read(net, columns, r, self._horizon - times[r]) for r in rows]
                results.append((member, np.concatenate(outputs, axis=1).astype(np.float32)))
            return results

        with ThreadPoolExecutor(workers) as pool:
            fitted = dict(itertools.chain.from_iterable(pool.map(work, range(workers))))
            for member, outputs in sorted(fitted.items()):
                values[member] = self._unit * outputs[1, times == 0].mean(dtype=np.float64)
                sums += outputs * ~halves[member]
        return Fit(values, Model(*(self._unit * sums / (MEMBERS // 2))))

    def _network(self, seed: Array) -> MLP:
        actions = self._task.actions
        outputs, extra = (1, actions.size) if self._continuous else (actions.choices, 0)
        return self._build.mlp(outputs, key_for(seed, 0), extra=extra + 2)

    def _train(self, columns: Columns, own: Array, count: Array, seed: Array) -> MLP:
        first = self._network(seed)

        def update(step: Array, state: tuple[Trained[MLP], MLP]) -> tuple[Trained[MLP], MLP]:
            (net, target), (row_key, left_key) = state, jax.random.split(key_for(seed, 1, step))
            rows = own[jax.random.randint(row_key, (_BATCH,), 0, count)]
            left = self._draw_steps_left(left_key)
            seen, next_seen = self._seen(columns, rows)
            following = self._value(target, next_seen, columns.next_chosen[rows], left - 1)
            goal = (
                columns.reward[rows] / self._unit + self._gamma * columns.goes_on[rows] * following
            )

            def loss(net: MLP) -> tuple[Array, None]:
                return jnp.mean((self._q(net, seen, columns.action[rows], left) - goal) ** 2), None

            net = net.descend(loss, _LEARNING_RATE * (1 - step / self._steps))[0]
            return net, track(target, net.net, _TAU)

        return jax.lax.fori_loop(0, self._steps, update, (Trained.of(first), first))[1]

    def _draw_steps_left(self, key: PRNGKeyArray) -> Array:
        """A transition is as true with any number of steps left, so each teaches them all."""
        if not self._horizon:
            return jnp.ones(_BATCH)
        # Far beyond the discount's reach, all numbers are the same.
        most = min(self._horizon, int(5 / max(1 - self._gamma, 1e-9)), LARGEST_COUNT - 1)
        return jax.random.randint(key, (_BATCH,), 1, most + 1).astype(float)

    def _read(self, net: MLP, columns: Columns, rows: Array, left: Array) -> Array:
        (seen, next_seen), left = self._seen(columns, rows), left.astype(float)
        following = self._value(net, next_seen, columns.next_chosen[rows], left - 1)
        here = self._value(net, seen, columns.chosen[rows], left)
        logged = self._q(net, seen, columns.action[rows], left)
        return jnp.stack([logged, here, columns.goes_on[rows] * following])

    def _seen(self, columns: Columns, rows: Array) -> list[Array]:
        scaler = Scaler.of(self._task, self._decisions.history)
        return [scaler(self._task.observations.encode_history(x)) for x in columns.windows(rows)]

    def _q(self, net: MLP, seen: Array, action: Array, left: Array) -> Array:
        if self._continuous:
            return self._outputs(net, seen, left, action)[:, 0]
        return pick(self._outputs(net, seen, left), action)

    def _value(self, net: MLP, seen: Array, chosen: Array, left: Array) -> Array:
        if self._continuous:
            return self._q(net, seen, chosen, left)
        return jnp.sum(chosen * self._outputs(net, seen, left), axis=1)

    def _outputs(self, net: MLP, seen: Array, left: Array, *action: Array) -> Array:
        """Scaled by the share of the horizon's discounts that is left, which is 0 at its end."""
        share, near = jnp.ones((len(left), 1)), jnp.zeros((len(left), 1))
        if self._horizon:
            left, gamma = jnp.maximum(left, 0)[:, None], self._gamma
            share = (
                left / self._horizon
                if gamma == 1
                else (1 - gamma**left) / (1 - gamma**self._horizon)
            )
            near = 1 / jnp.maximum(left, 1)
        extras = jnp.concatenate([2 * share - 1, near, *action], axis=1)
        return share * (self._start + net(seen, extras))


def _halves(ended: np.ndarray, seed: int) -> list[np.ndarray]:
    """For each member, the rows that it learns from. Members come in complementary pairs."""
    sizes = episodes.lengths(ended)
    group = np.repeat(np.arange(len(sizes)), sizes)
    if len(sizes) < _FEWEST_GROUPS:
        stretches = min(4 * _FEWEST_GROUPS, len(ended))
        group = np.arange(len(ended)) * stretches // len(ended)
    random, halves = np.random.default_rng(seed), []
    for _ in range(MEMBERS // 2):
        half = (random.permutation(group[-1] + 1) % 2 == 0)[group]
        halves += [half, ~half]
    return halves
