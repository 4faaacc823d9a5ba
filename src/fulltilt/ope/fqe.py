"""Fitted Q evaluation (Le et al., 2019, arXiv:1903.08738), with an ensemble."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fulltilt.control_flow.loops import scan
from fulltilt.core.algorithm import Task
from fulltilt.core.settings import LARGEST_COUNT
from fulltilt.data import storage
from fulltilt.data.statistics import statistics
from fulltilt.engine.rng import key_for
from fulltilt.maths.distributions import pick
from fulltilt.maths.returns import dataset_returns_to_go
from fulltilt.nets.encoders.builder import NetworkBuilder
from fulltilt.nets.mlp import MLP
from fulltilt.nets.normalisers import Scaler
from fulltilt.ope.importance_sampling import ValuePredictions
from fulltilt.ope.logged_steps import LoggedSteps, StepArrays
from fulltilt.ope.members import Members
from fulltilt.ope.returns import Return
from fulltilt.optim.adam import Adam
from fulltilt.optim.targets import polyak_update
from fulltilt.optim.train_state import TrainState

MEMBERS = 10
_BATCH, _LEARNING_RATE, _TAU = 128, 3e-3, 0.2
# Training goes in rounds, in each of which the learning rate falls to 0.
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 5
# It has settled once a round moves it by less than its standard error, or this share of the scale.
_SETTLED = 0.005
_MOST_FIRST_STATES = 8192

# A network and its target.
Nets = tuple[TrainState[MLP], MLP]


class FitResult(NamedTuple):
    # Each member's mean value of the episodes' first states.
    values: np.ndarray
    model: ValuePredictions
    # How far the last round of training moved the members' mean.
    drift: float
    has_settled: bool


class FittedQEvaluation:
    """Fits the policy's Q(observation, action, steps left) to `r + gamma * Q'(s', pi(s'))`.

    With a horizon of 0 the return is unbounded in time, and the steps left do not matter. `steps`
    fixes the number of updates, which is otherwise as many as it takes to settle.
    """

    def __init__(
        self, logged_steps: LoggedSteps, target: Return, hidden: tuple[int, ...], steps: int | None
    ) -> None:
        data = logged_steps.data
        self._logged_steps, self._return = logged_steps, target
        # Reward propagates by about a step in 1 / tau updates.
        self._round = int(np.clip(2 * target.reach / _TAU, 1000, 25_000))
        self._most_rounds = _MOST_ROUNDS
        if steps:
            self._round, self._most_rounds = max(1, steps // _FEWEST_ROUNDS), _FEWEST_ROUNDS
        task = Task(data.observation_spec, data.action_spec, self._round, statistics(data))
        self._task, self._build = task, NetworkBuilder(task, hidden, logged_steps.history)
        self._continuous = task.actions.kind == "continuous"
        logged = dataset_returns_to_go(data.rewards, data._ended, target.gamma).astype(np.float64)
        # The network works in units of the logged returns, and starts at their mean.
        self._return_scale = float(np.sqrt(np.mean(logged**2))) or 1.0
        self._mean_return = float(logged.mean()) / self._return_scale

    def fit(self, seed: int) -> FitResult:
        """Trains every member, and averages each row's predictions over those that never saw it."""
        data, times = self._logged_steps.data, self._logged_steps.columns.time
        members = Members(MEMBERS, self._logged_steps.columns, data._ended, seed)
        one = jax.eval_shape(self._start, np.uint32(0))
        members.require_room(one, f"Fitting {MEMBERS} networks", "Lower hidden.", MEMBERS)
        start, train = members.compiled(self._start), members.compiled(self._train)
        predict = members.compiled(self._predict)
        nets = members.map(lambda member: start(member, members.seed(member)))
        firsts = np.flatnonzero(np.asarray(times) == 0).astype(np.int32)
        some_firsts = firsts[:: 1 + len(firsts) // _MOST_FIRST_STATES]

        def train_one_round(member: int) -> float:
            columns, rows = members.columns[member], members.rows(members.halves[member])
            nets[member] = train(member, nets[member], columns, *rows, members.seed(member))
            return float(np.mean(predict(member, nets[member][1], columns, some_firsts)[1]))

        means, has_settled = list[float](), False
        while not has_settled and len(means) < self._most_rounds:
            values = np.array(members.map(train_one_round))
            means.append(values.mean())
            tolerance = max(values.std(ddof=1), _SETTLED)
            has_settled = len(means) >= _FEWEST_ROUNDS and abs(means[-1] - means[-2]) <= tolerance

        def predict_all(member: int) -> np.ndarray:
            rows = np.arange(len(data), dtype=np.int32)
            chunks = storage.row_chunks((len(data), 256 + self._task.observations.size))
            given = (member, nets[member][1], members.columns[member])
            return np.concatenate([predict(*given, rows[chunk]) for chunk in chunks], axis=1)

        sums, values = np.zeros((3, len(data))), np.zeros(MEMBERS)
        for member, outputs in enumerate(members.map(predict_all)):
            # Its own episodes' first states, so that the members differ by which those are too.
            own = firsts[members.halves[member][firsts]]
            values[member] = outputs[1, own if len(own) else firsts].mean(dtype=np.float64)
            sums += outputs * ~members.halves[member]
        return FitResult(
            values=self._return_scale * values,
            model=ValuePredictions(*(self._return_scale * sums / (MEMBERS // 2))),
            drift=self._return_scale * abs(means[-1] - means[-2]),
            has_settled=bool(has_settled),
        )

    def _start(self, seed: Array) -> Nets:
        actions = self._task.actions
        outputs, extra = (1, actions.size) if self._continuous else (actions.choices, 0)
        # Layer normalisation keeps values from growing where the log has no data.
        net = self._build.mlp(outputs, key_for(seed, 0), extra=extra + 2, layer_norm=True)
        return TrainState.of(net), net

    def _train(
        self, nets: Nets, columns: StepArrays, own_rows: Array, count: Array, seed: Array
    ) -> Nets:
        """One round, on the first `count` of `own_rows`."""

        def update(nets: Nets, _: None) -> tuple[Nets, None]:
            net, target = nets
            row_key, horizon_key = jax.random.split(key_for(seed, 1, net.steps))
            rows = own_rows[jax.random.randint(row_key, (_BATCH,), 0, count)]
            steps_left = self._steps_left(columns, rows, horizon_key)
            features, next_features = self._features(columns, rows)
            next_value = self._value(
                target, next_features, columns.next_policy_output[rows], steps_left - 1
            )
            td_target = (
                columns.reward[rows] / self._return_scale
                + self._return.gamma * columns.not_terminated[rows] * next_value
            )

            def loss(net: MLP) -> tuple[Array, None]:
                q = self._q(net, features, columns.action[rows], steps_left)
                return jnp.mean((q - td_target) ** 2), None

            rate = _LEARNING_RATE * (1 - net.steps % self._round / self._round)
            net = net.minimise(loss, Adam(rate))[0]
            return (net, polyak_update(target, net.net, _TAU)), None

        return scan(update, nets, length=self._round)[0]

    def _steps_left(
        self, columns: StepArrays, rows: Array, key: PRNGKeyArray | None = None
    ) -> Array:
        """Those of the logged rows or, with a key, any for which their transitions also hold."""
        if not self._return.horizon:
            return jnp.full(len(rows), 2.0)
        if key is None or self._return.keeps_time:
            return float(self._return.horizon) - columns.time[rows].astype(float)
        # Far beyond the discount's reach, all numbers are the same.
        longest = min(self._return.reach, LARGEST_COUNT - 1)
        return jax.random.randint(key, (len(rows),), 1, longest + 1).astype(float)

    def _predict(self, net: MLP, columns: StepArrays, rows: Array) -> Array:
        """The three rows of `ValuePredictions`, in the network's units."""
        features, next_features = self._features(columns, rows)
        steps_left = self._steps_left(columns, rows)
        next_value = self._value(
            net, next_features, columns.next_policy_output[rows], steps_left - 1
        )
        value = self._value(net, features, columns.policy_output[rows], steps_left)
        logged = self._bounded(self._q(net, features, columns.action[rows], steps_left), steps_left)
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
            value = self._q(net, features, policy_output, steps_left)
        else:
            value = jnp.sum(policy_output * self._outputs(net, features, steps_left), axis=1)
        return self._bounded(value, steps_left)

    def _bounded(self, value: Array, steps_left: Array) -> Array:
        low, high = self._return.bounds(jnp.maximum(steps_left, 0))
        return jnp.clip(value, low / self._return_scale, high / self._return_scale)

    def _outputs(self, net: MLP, features: Array, steps_left: Array, *action: Array) -> Array:
        """The Q-values, which are 0 with no steps left."""
        target, steps_left = self._return, jnp.maximum(steps_left, 0)[:, None]
        share_left = target.discounted_steps(steps_left) / target.discounted_steps(target.horizon)
        nearness = bool(target.horizon) / jnp.maximum(steps_left, 1)
        extras = jnp.concatenate([2 * share_left - 1, nearness, *action], axis=1)
        # A reward on every step makes values shrink with the steps left. An outcome does not.
        scale = steps_left > 0 if target.keeps_time else share_left
        return scale * (self._mean_return + net(features, extras))
