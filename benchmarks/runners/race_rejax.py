"""Rejax in the race. Its compiled loop is cut into pieces, so that it can stop at the mark."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import rejax
from racing import Referee, instructions

race = instructions()
algo = getattr(rejax, race.algorithm).create(env=race.env, **race.settings)
steps_per_iteration = algo.num_envs * getattr(algo, "num_steps", 1)
iterations = max(1, 100 // steps_per_iteration)


@jax.jit
def advance(state: Any) -> Any:
    return jax.lax.fori_loop(0, iterations, lambda _, state: algo.train_iteration(state), state)


@jax.jit
def best_action(state: Any, observations: np.ndarray) -> jax.Array:
    """Rejax's own policies sample, which scores lower."""
    if algo.normalize_observations:
        observations = algo.normalize_obs(state.obs_rms_state, observations)
    mode = algo.actor.apply(state.actor_ts.params, observations, method="_action_dist").mode()
    if race.algorithm == "PPO":
        return mode
    return algo.actor.action_loc + algo.actor.action_scale * jnp.tanh(mode)


state, referee = jax.jit(algo.init_state)(jax.random.PRNGKey(race.seed)), Referee(race, 500)
# With weak types the second call would compile again.
state = jax.tree.map(np.asarray, state)
while True:
    state = advance(state)
    steps = int(state.global_step)
    if steps >= algo.total_timesteps:
        race.limit = 0
    referee.look(steps, lambda seen, state=state: best_action(state, seen))
