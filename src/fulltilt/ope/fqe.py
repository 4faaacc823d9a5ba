"""Fitted Q evaluation (Le et al., 2019, arXiv:1903.08738), with an ensemble.

Each member is fitted on a random half of the episodes. Their standard deviation is then the
standard error of their mean, and every episode has members that never saw it, as the doubly robust
estimate needs.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fulltilt.control_flow.loops import scan
from fulltilt.core.algorithm import Task
from fulltilt.core.errors import counted
from fulltilt.core.settings import LARGEST_COUNT
from fulltilt.data import episodes, storage
from fulltilt.data.statistics import statistics
from fulltilt.engine.rng import key_for
from fulltilt.maths.distributions import pick
from fulltilt.maths.returns import dataset_returns_to_go
from fulltilt.nets.encoders.builder import NetworkBuilder
from fulltilt.nets.mlp import MLP
from fulltilt.nets.normalisers import Scaler
from fulltilt.ope.importance_sampling import ValuePredictions
from fulltilt.ope.logged_steps import LoggedSteps, StepArrays
from fulltilt.optim.adam import Adam
from fulltilt.optim.targets import polyak_update
from fulltilt.optim.train_state import TrainState
from fulltilt.system import backend, memory, processor, trees

MEMBERS = 10
_BATCH, _LEARNING_RATE, _TAU = 128, 2e-3, 0.1
# With fewer episodes than this, the halves are made of stretches of time.
_MIN_EPISODES = 10
_MEMORY_REMEDY = "Lower hidden."


class FitResult(NamedTuple):
    # Each member's mean value of the episodes' first states.
    values: np.ndarray
    model: ValuePredictions


def default_steps(gamma: float, horizon: int) -> int:
    """Enough updates for reward to propagate, which moves about a step per 1 / tau updates."""
    reach = min(horizon or np.inf, 5 / max(1 - gamma, 1e-9))
    return int(np.clip(5 * reach / _TAU, 2000, 50_000))


class FittedQEvaluation:
    """Fits the policy's Q(observation, action, steps left) to `r + gamma * Q'(s', pi(s'))`.

    With a horizon of 0 the return is unbounded in time, and the steps left do not matter.
    """

    def __init__(
        self,
        logged_steps: LoggedSteps,
        gamma: float,
        horizon: int,
        hidden: tuple[int, ...],
        steps: int,
    ) -> None:
        data = logged_steps.data
        self._logged_steps, self._gamma, self._horizon, self._steps = (
            logged_steps,
            gamma,
            horizon,
            steps,
        )
        task = Task(data.observation_spec, data.action_spec, steps, statistics(data))
        self._task, self._build = task, NetworkBuilder(task, hidden, logged_steps.history)
        self._continuous = task.actions.kind == "continuous"
        logged = dataset_returns_to_go(data.rewards, data._ended, gamma).astype(np.float64)
        # The network works in units of the logged returns, and starts at their mean.
        self._return_scale = float(np.sqrt(np.mean(logged**2))) or 1.0
        self._mean_return = float(logged.mean()) / self._return_scale

    def fit(self, seed: int) -> FitResult:
        """Trains every member, and averages each row's predictions over those that never saw it."""
        data, times = self._logged_steps.data, episodes.times(self._logged_steps.data._ended)
        halves = _halves(data._ended, seed)
        sums, values = np.zeros((3, len(data))), np.zeros(MEMBERS)
        default = backend.find_devices("auto")[0]
        on_cpu = default.platform == "cpu"
        workers = min(processor.cores(), MEMBERS) if on_cpu else 1
        # Networks this small run best with a core each.
        devices = [backend.cpu(1, f"member {i}") if on_cpu else default for i in range(workers)]
        size = trees.size_in_bytes(self._logged_steps.columns)
        memory.require(
            size, backend.available_bytes(devices[0]), "The dataset", "Use fewer episodes."
        )

        networks = trees.size_in_bytes(
            jax.eval_shape(lambda: TrainState.of(self._network(jnp.uint32(0))))
        )
        what = f"Fitting {counted(workers, 'network')} at once"
        memory.require(
            workers * networks, backend.available_bytes(devices[0]), what, _MEMORY_REMEDY
        )

        def fit_members(worker: int) -> list[tuple[int, np.ndarray]]:
            columns = jax.device_put(self._logged_steps.columns, devices[worker])
            shapes = (columns, np.arange(len(data), dtype=np.int32), np.int32(0), np.uint32(0))
            with memory.advising(_MEMORY_REMEDY):
                train = backend.compile_for(devices[worker], self._train, *shapes)
            predict, results = jax.jit(self._predict), []
            for member in range(worker, MEMBERS, workers):
                own_rows = np.flatnonzero(halves[member]).astype(np.int32)
                member_seed = np.uint32((seed * MEMBERS + member) % 2**32)
                net = train(
                    columns, np.resize(own_rows, len(data)), np.int32(len(own_rows)), member_seed
                )
                row_chunks = storage.row_chunks((len(data), 256 + self._task.observations.size))
                rows = (np.arange(len(data))[chunk] for chunk in row_chunks)
                outputs = [predict(net, columns, r, self._horizon - times[r]) for r in rows]
                results.append((member, np.concatenate(outputs, axis=1).astype(np.float32)))
            return results

        with ThreadPoolExecutor(workers) as pool:
            fitted = dict(itertools.chain.from_iterable(pool.map(fit_members, range(workers))))
            for member, outputs in sorted(fitted.items()):
                values[member] = self._return_scale * outputs[1, times == 0].mean(dtype=np.float64)
                sums += outputs * ~halves[member]
        return FitResult(values, ValuePredictions(*(self._return_scale * sums / (MEMBERS // 2))))

    def _network(self, seed: Array) -> MLP:
        actions = self._task.actions
        outputs, extra = (1, actions.size) if self._continuous else (actions.choices, 0)
        return self._build.mlp(outputs, key_for(seed, 0), extra=extra + 2)

    def _train(self, columns: StepArrays, own_rows: Array, count: Array, seed: Array) -> MLP:
        """One member's target network, after training on the first `count` of `own_rows`."""
        initial = self._network(seed)

        def update(step: Array, state: tuple[TrainState[MLP], MLP]) -> tuple[TrainState[MLP], MLP]:
            (net, target), (row_key, horizon_key) = state, jax.random.split(key_for(seed, 1, step))
            rows = own_rows[jax.random.randint(row_key, (_BATCH,), 0, count)]
            steps_left = self._draw_steps_left(horizon_key)
            features, next_features = self._features(columns, rows)
            next_value = self._value(
                target, next_features, columns.next_policy_output[rows], steps_left - 1
            )
            td_target = (
                columns.reward[rows] / self._return_scale
                + self._gamma * columns.not_terminated[rows] * next_value
            )

            def loss(net: MLP) -> tuple[Array, None]:
                return jnp.mean(
                    (self._q(net, features, columns.action[rows], steps_left) - td_target) ** 2
                ), None

            net = net.minimise(loss, Adam(_LEARNING_RATE * (1 - step / self._steps)))[0]
            return net, polyak_update(target, net.net, _TAU)

        start = (TrainState.of(initial), initial)
        return scan(
            lambda state, _: (update(state[0].steps, state), None), start, length=self._steps
        )[0][1]

    def _draw_steps_left(self, key: PRNGKeyArray) -> Array:
        """Samples the steps left. A transition holds for any number, so each can teach them all."""
        if not self._horizon:
            return jnp.ones(_BATCH)
        # Far beyond the discount's reach, all numbers are the same.
        longest = min(self._horizon, int(5 / max(1 - self._gamma, 1e-9)), LARGEST_COUNT - 1)
        return jax.random.randint(key, (_BATCH,), 1, longest + 1).astype(float)

    def _predict(self, net: MLP, columns: StepArrays, rows: Array, steps_left: Array) -> Array:
        """The three rows of `ValuePredictions`, in the network's units."""
        (features, next_features), steps_left = (
            self._features(columns, rows),
            steps_left.astype(float),
        )
        next_value = self._value(
            net, next_features, columns.next_policy_output[rows], steps_left - 1
        )
        value = self._value(net, features, columns.policy_output[rows], steps_left)
        logged = self._q(net, features, columns.action[rows], steps_left)
        return jnp.stack([logged, value, columns.not_terminated[rows] * next_value])

    def _features(self, columns: StepArrays, rows: Array) -> list[Array]:
        scaler = Scaler.of(self._task, self._logged_steps.history)
        return [scaler(self._task.observations.encode_history(x)) for x in columns.windows(rows)]

    def _q(self, net: MLP, features: Array, action: Array, steps_left: Array) -> Array:
        if self._continuous:
            return self._outputs(net, features, steps_left, action)[:, 0]
        return pick(self._outputs(net, features, steps_left), action)

    def _value(self, net: MLP, features: Array, policy_output: Array, steps_left: Array) -> Array:
        """The state value under the policy: Q of its action, or the expectation over choices."""
        if self._continuous:
            return self._q(net, features, policy_output, steps_left)
        return jnp.sum(policy_output * self._outputs(net, features, steps_left), axis=1)

    def _outputs(self, net: MLP, features: Array, steps_left: Array, *action: Array) -> Array:
        """The Q-values, scaled by the fraction of the horizon's discounts that is left."""
        scale, nearness = jnp.ones((len(steps_left), 1)), jnp.zeros((len(steps_left), 1))
        if self._horizon:
            steps_left, gamma = jnp.maximum(steps_left, 0)[:, None], self._gamma
            scale = (
                steps_left / self._horizon
                if gamma == 1
                else (1 - gamma**steps_left) / (1 - gamma**self._horizon)
            )
            nearness = 1 / jnp.maximum(steps_left, 1)
        extras = jnp.concatenate([2 * scale - 1, nearness, *action], axis=1)
        return scale * (self._mean_return + net(features, extras))


def _halves(ended: np.ndarray, seed: int) -> list[np.ndarray]:
    """For each member, the rows that it learns from. Members come in complementary pairs."""
    sizes = episodes.lengths(ended)
    group = np.repeat(np.arange(len(sizes)), sizes)
    if len(sizes) < _MIN_EPISODES:
        stretches = min(4 * _MIN_EPISODES, len(ended))
        group = np.arange(len(ended)) * stretches // len(ended)
    random, halves = np.random.default_rng(seed), []
    for _ in range(MEMBERS // 2):
        half = (random.permutation(group[-1] + 1) % 2 == 0)[group]
        halves += [half, ~half]
    return halves
