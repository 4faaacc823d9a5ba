"""Drawing a stage's batch from a ring: uniformly or by priority, with replacement.

`pick` decides everything and reads only rewards and flags. `gather` then reads the large columns,
with NumPy or JAX alike, so that data on the host gives the very same batches.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from fulltilt.core.algorithm import FromEpisodes, FromReplay
from fulltilt.core.experience import Excerpts, Transitions
from fulltilt.maths.returns import n_step_return
from fulltilt.replay.ring import Ring, Rows


class Picks(NamedTuple):
    env: Int[Array, "batch 1"]
    # The rows whose observations are shown, oldest first.
    shown: Int[Array, "batch step"]
    # For excerpts, which of those are not padding. For transitions, whether the episode goes on.
    real: Array
    # The rest is for transitions: the history at the last step that each spans, and the row after.
    at_last: Any = None
    after: Any = None
    reward: Any = None
    discount: Any = None
    priority: Any = None


def _read(columns: Any, rows: Any, env: Any) -> Any:
    def read(column: Any) -> Any:
        if isinstance(column, np.ndarray):
            return column[rows, env]
        return column.at[rows, env].get(mode="promise_in_bounds")

    return jax.tree.map(read, columns)


def _unbroken(stops: Bool[Array, "batch step"]) -> Int[Array, "batch step+1"]:
    """0, 1, 2 and so on, until the count meets a stop and stays there."""
    going = jnp.cumsum(stops, axis=1) == 0
    return jnp.pad(jnp.cumsum(going, axis=1), ((0, 0), (1, 0)))


def pick(ring: Ring, stage: FromReplay, history: int, size: int, key: PRNGKeyArray) -> Picks:
    """Nothing reaches across an episode's end, or across the place where the ring is written."""
    capacity, envs = ring.rows.reward.shape
    slots, priority = jax.random.randint(key, (size,), 0, ring.filled * envs), None
    if stage.prioritised and ring.priorities:
        slots = ring.priorities.draw(size, key)
        priority = ring.priorities.of(slots)
    row, env = jnp.divmod(slots[:, None], envs)

    def cut(rows: Array) -> Array:
        return _read(ring.rows.truncated, rows, env) | (rows == (ring.head - 1) % capacity)

    def ends(rows: Array) -> Array:
        return cut(rows) | _read(ring.rows.terminated, rows, env)

    def history_at(row: Array) -> Array:
        if history == 1:
            return row
        before = (row - jnp.arange(1, history)[None]) % capacity
        back = _unbroken(ends(before) | (before >= ring.filled))
        return (row - back[:, ::-1]) % capacity

    if isinstance(stage, FromEpisodes):
        steps = jnp.arange(stage.length)[None]
        forward = _unbroken(ends((row + steps[:, :-1]) % capacity))
        return Picks(env, (row + forward) % capacity, forward == steps)
    span = (row + jnp.arange(stage.n_step)[None]) % capacity
    reward, terminated = _read((ring.rows.reward, ring.rows.terminated), span, env)
    total, discount, last = n_step_return(reward.T, terminated.T, cut(span).T, gamma=stage.gamma)
    last = (row + last[:, None]) % capacity
    goes_on = ~ends(last)
    after = (last + goes_on) % capacity
    return Picks(
        env, history_at(row), goes_on[:, 0], history_at(last), after, total, discount, priority
    )


def gather(rows: Rows, picks: Picks, stage: FromReplay) -> Any:
    """Observations are as stored, with an axis for the steps shown. Picks may be stacked."""
    env, shown, step_axis = picks.env, picks.shown, picks.shown.ndim - 1
    observation = _read(rows.observation, shown, env)
    if isinstance(stage, FromEpisodes):
        rest = _read((rows.action, rows.return_to_go, rows.time), shown, env)
        return Excerpts(observation, *rest, valid=picks.real)  # type: ignore[misc]
    next_observation = _read(rows.next_observation, picks.at_last[..., -1:], env)
    if shown.shape[-1] > 1:
        earlier = _read(rows.observation, picks.at_last[..., 1:], env)
        next_observation = tuple(
            old.__array_namespace__().concat([old, new], axis=step_axis)
            for old, new in zip(earlier, next_observation, strict=True)
        )
    row, env = shown[..., -1], env[..., 0]
    action = _read(rows.action, row, env)
    batch = Transitions(observation, action, picks.reward, picks.discount, next_observation)
    batch = batch._replace(priority=picks.priority)
    if stage.next_action:
        next_action = _read(rows.action, picks.after[..., 0], env)
        batch = batch._replace(next_action=next_action, has_next_action=picks.real)
    if stage.return_to_go:
        known = _read(rows.return_to_go, row, env)
        unknown = np.full(row.shape, -np.inf, np.float32)
        batch = batch._replace(return_to_go=unknown if known is None else known)
    return batch


def sample(
    ring: Ring, stage: FromReplay, history: int, size: int, key: PRNGKeyArray
) -> tuple[Any, Array]:
    """A batch, and the slots that it came from."""
    picks = pick(ring, stage, history, size, key)
    slots = picks.shown[:, -1] * ring.rows.reward.shape[1] + picks.env[:, 0]
    return gather(ring.rows, picks, stage), slots
