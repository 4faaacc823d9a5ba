"""Playing the policy in models of the log's dynamics. MOPO and COMBO learn the same kind."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from fulltilt.control_flow.loops import scan
from fulltilt.core.algorithm import Task
from fulltilt.core.experience import Transitions
from fulltilt.core.spaces import ObservationSpec, Part, Parts
from fulltilt.data.statistics import statistics
from fulltilt.deploy.policy import Policy
from fulltilt.engine.rng import key_for
from fulltilt.nets.dynamics_ensemble import DynamicsEnsemble
from fulltilt.ope.logged_steps import LoggedSteps, StepArrays
from fulltilt.ope.members import Members
from fulltilt.ope.returns import Return
from fulltilt.optim.adam import Adam

MEMBERS = 6
_HIDDEN, _BATCH, _LEARNING_RATE = (128, 128), 256, 4e-3
# A member keeps the weights that did best on its other half, at one of so many looks.
_LOOKS, _ROWS_LOOKED_AT = 10, 2048
# About so many steps are played by each member, and an episode has at most so many.
_STEPS_PLAYED, _LONGEST_EPISODE = 100_000, 5_000
# A step is unfamiliar if the members differ on it more than on this share of the logged steps.
_FAMILIAR = 0.99


class Played(NamedTuple):
    # Each member's mean return.
    values: np.ndarray
    # The discounted share of the policy's steps that are unlike the logged ones.
    unfamiliar: float


def is_possible(logged_steps: LoggedSteps, target: Return) -> bool:
    """The models predict neither images, nor `info`, nor action masks."""
    policy = logged_steps.policy
    needs_more = policy.task.observations.has_image or policy.required_info or logged_steps.masks
    return not needs_more and target.reach <= _LONGEST_EPISODE


class Models:
    """The fitted models. They serve every policy that has the same spaces and history."""

    def __init__(self, logged_steps: LoggedSteps, target: Return, seed: int) -> None:
        data, history = logged_steps.data, logged_steps.history
        self._spec, self._actions, self._history = data.observation_spec, data.action_spec, history
        self._return = target
        # The models' observation is the stack of the policy's, and then two features of the time.
        found = statistics(data)
        mean, std = (
            np.append(np.tile(x, history), [y, y]) for x, y in ((found.mean, 0), (found.std, 1))
        )
        spec = ObservationSpec((*history * self._spec.parts, Part((), "real", (2,))))
        self._task = Task(spec, data.action_spec, 1, found._replace(mean=mean, std=std))
        pairs = zip(self._spec.parts, logged_steps.columns.observation, strict=True)
        whole = [np.resize((x.reshape(len(x), -1) % 1 == 0).all(0), part.size) for part, x in pairs]
        pixels = [np.full(part.size, part.kind == "pixels") for part in self._spec.parts]
        self._is_whole = np.tile(np.concatenate(whole) & ~np.concatenate(pixels), history)
        self._updates = _LOOKS * int(np.clip(len(data) // 100, 100, 400))
        self._columns = logged_steps.columns._replace(policy_output=None, next_policy_output=None)
        self._members = members = Members(MEMBERS, self._columns, data._ended, seed)
        fit = members.compiled(self._fit)

        def fit_one(member: int) -> DynamicsEnsemble:
            own, others = (
                members.rows(x) for x in (members.halves[member], ~members.halves[member])
            )
            return fit(member, members.columns[member], own, others, members.seed(member))

        self._models = members.map(fit_one)

    def play(self, policy: Policy, *, sample: bool, epsilon: float) -> Played:
        members, is_first = self._members, np.asarray(self._columns.time) == 0
        weights = jax.device_get(policy.weights)

        def act(weights: list[Array], features: Array, key: PRNGKeyArray) -> Array:
            window, spec = self._window(features), self._actions
            if spec.kind == "continuous":
                return policy.decide(weights, window, None)
            keys, shape = jax.random.split(key, 3), (len(features),)
            if sample:
                choice = jax.random.categorical(keys[0], policy._logits(weights, window))
            else:
                choice = spec.to_choice(policy.decide(weights, window, None))
            at_random = jax.random.randint(keys[1], shape, 0, spec.choices)
            explores = jax.random.bernoulli(keys[2], float(epsilon), shape)
            return spec.from_choice(jnp.where(explores, at_random, choice))

        def episodes(
            model: DynamicsEnsemble,
            weights: list[Array],
            columns: StepArrays,
            rows: Array,
            seed: Array,
        ) -> tuple[Array, tuple[Array, ...]]:
            def step(carry: tuple[Array, Array], time: Array) -> tuple[tuple[Array, Array], tuple]:
                features, discount = carry
                action_key, step_key = jax.random.split(key_for(seed, 2, time))
                observation = self._with_time(features, jnp.full(len(features), time))
                action = act(weights, features, action_key)
                drawn = model.sample(observation, action, step_key)
                features = drawn.next_observation[:, :-2]
                features = jnp.where(self._is_whole[None], features.round(), features)
                seen = tuple(x[:kept] for x in (observation, action, discount))
                carry = (features, discount * self._return.gamma * ~drawn.terminated)
                return carry, (jnp.mean(discount * drawn.reward), seen)

            start = self._spec.encode_history(columns.windows(rows)[0])
            times = jnp.arange(self._return.reach)
            rewards, seen = scan(step, (start, jnp.ones(len(rows))), times)[1]
            return rewards.sum(), tuple(x.reshape(-1, *x.shape[2:]) for x in seen)

        count = int(np.clip(_STEPS_PLAYED // self._return.reach, 256, 16_384))
        kept = 1 + _ROWS_LOOKED_AT // self._return.reach
        run = members.compiled(episodes)

        def play_one(member: int) -> tuple[Array, tuple[Array, ...]]:
            own = is_first & members.halves[member]
            rows = np.random.default_rng(member).permutation(
                np.flatnonzero(own if own.any() else is_first)
            )
            given = (self._models[member], weights, members.columns[member])
            rows = np.resize(rows, count).astype(np.int32)
            return jax.device_get(run(member, *given, rows, members.seed(member)))

        values, seen = zip(*members.map(play_one), strict=True)
        return Played(
            np.array(values, float), self._unfamiliar(*map(np.concatenate, zip(*seen, strict=True)))
        )

    def _unfamiliar(self, observation: np.ndarray, action: np.ndarray, weight: np.ndarray) -> float:
        members = self._members
        rows = np.random.default_rng(0).integers(len(self._columns.reward), size=len(weight))

        def means(
            model: DynamicsEnsemble, columns: StepArrays, rows: Array, *played: Array
        ) -> Array:
            logged = self._batch(columns, rows)
            return jnp.concatenate(
                [model.means(logged.observation, logged.action), model.means(*played)]
            )

        run = members.compiled(means)
        given = (rows.astype(np.int32), observation, action)
        found = members.map(lambda i: run(i, self._models[i], members.columns[i], *given))
        on_logged, on_played = np.array(found).var(0).sum(-1)
        return float(np.average(on_played > np.quantile(on_logged, _FAMILIAR), weights=weight))

    def _fit(
        self,
        columns: StepArrays,
        own: tuple[Array, Array],
        others: tuple[Array, Array],
        seed: Array,
    ) -> DynamicsEnsemble:
        def batch(rows: tuple[Array, Array], size: int, key: PRNGKeyArray) -> Transitions:
            return self._batch(columns, rows[0][jax.random.randint(key, (size,), 0, rows[1])])

        def update(model: DynamicsEnsemble, _: None) -> tuple[DynamicsEnsemble, None]:
            step = model.members.steps
            optimiser = Adam(_LEARNING_RATE * (1 - step / self._updates))
            return model.fit(batch(own, _BATCH, key_for(seed, 1, step)), optimiser)[0], None

        def look(carry: tuple, _: None) -> tuple[tuple, None]:
            model, best, lowest = carry
            model = scan(update, model, length=self._updates // _LOOKS)[0]
            error = sum(model.fit(held_out, Adam(0.0))[1].values())
            best = jax.tree.map(lambda new, old: jnp.where(error < lowest, new, old), model, best)
            return (model, best, jnp.minimum(error, lowest)), None

        held_out = batch(others, _ROWS_LOOKED_AT, key_for(seed, 3))
        start = DynamicsEnsemble.of(self._task, _HIDDEN, members=1, key=key_for(seed, 0))
        return scan(look, (start, start, jnp.float32(jnp.inf)), length=_LOOKS)[0][1]

    def _batch(self, columns: StepArrays, rows: Array) -> Transitions:
        before, after = map(self._spec.encode_history, columns.windows(rows))
        action, time = columns.action[rows], jnp.asarray(columns.time[rows])
        return Transitions(
            observation=self._with_time(before, time),
            action=jnp.asarray(
                action if self._actions.continuous_size else self._actions.from_choice(action)
            ),
            reward=jnp.asarray(columns.reward[rows]),
            discount=jnp.asarray(columns.not_terminated[rows], float),
            # The time needs no predicting.
            next_observation=self._with_time(after, time),
        )

    def _with_time(self, features: Array, time: Array) -> Array:
        if not self._return.keeps_time:
            return jnp.pad(features, ((0, 0), (0, 2)))
        steps_left = jnp.maximum(self._return.horizon - time[:, None], 1)
        return jnp.hstack(
            [features, 4 * steps_left / self._return.horizon - 2, 4.0 * (steps_left == 1)]
        )

    def _window(self, features: Array) -> Parts:
        """The inverse of `encode_history`."""
        features = features.reshape(len(features), self._history, -1)
        edges = np.cumsum([part.size for part in self._spec.parts])[:-1]
        window = []
        for part, own in zip(self._spec.parts, jnp.split(features, edges, axis=-1), strict=True):
            if part.kind == "discrete":
                values = jnp.split(own, np.cumsum(part.sizes)[:-1], axis=-1)
                own = jnp.stack(
                    [x.argmax(-1) + s for x, s in zip(values, part.starts, strict=True)], -1
                )
            elif part.kind == "pixels":
                own = jnp.round(255 * own)
            window.append(own.astype(part.dtype).reshape(*features.shape[:2], *part.shape))
        return tuple(window)
