"""Self-play inside the compiled program, for a game of two players."""

import copy
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.core import frame_stack
from fulltilt.core.experience import Rollout, TimeStep
from fulltilt.engine.collectors.compiled import CompiledCollector, EnvState
from fulltilt.engine.collectors.opponents import POOL_SIZE, iterations_between_copies
from fulltilt.engine.program import LearnerState, Program
from fulltilt.engine.rng import Stream, key_for
from fulltilt.envs.ecosystems.pgx_duel import Duel, Opponent
from fulltilt.envs.reader import Reading


class SelfPlayCollector(CompiledCollector):
    """Each rollout has one opponent: from the pool with probability `share`, or else the policy."""

    def __init__(
        self,
        name: str,
        duel: Duel,
        program: Program,
        reading: Reading,
        warn: Callable[[str], None],
        share: float,
    ) -> None:
        self._duel, self._share = duel, share
        self._policy_shapes = program.algo.policy(program.state_shapes)
        # Only a game that is in progress when the run begins has an opening move by this one.
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self._policy_shapes)
        super().__init__(name, duel.against(_opponent(program, blank, 0)), program, reading, warn)

    def init(self, seed: Array) -> EnvState:
        pool = jax.tree.map(
            lambda x: jnp.zeros((POOL_SIZE, *x.shape), x.dtype), self._policy_shapes
        )
        return super().init(seed)._replace(opponents=pool)

    def collect(self, state: EnvState, learner: LearnerState) -> tuple[EnvState, Rollout]:
        program = self.program.with_coefficients(learner.coefficients)
        policy = program.algo.policy(learner.state)
        number, since = jnp.divmod(learner.iteration, iterations_between_copies(self.program))
        slot = number % POOL_SIZE

        def with_copy(stored: Array, new: Array) -> Array:
            return stored.at[slot].set(jnp.where(since == 0, new, stored[slot]))

        pool = jax.tree.map(with_copy, state.opponents, policy)
        # Counting down, so that these keys are not those that the first games began with.
        key = key_for(learner.seed, Stream.START, ~learner.iteration)
        share_key, choice_key = jax.random.split(key)
        from_pool = jax.random.bernoulli(share_key, self._share)
        choice = jax.random.randint(choice_key, (), 0, jnp.minimum(number + 1, POOL_SIZE))
        weights = jax.tree.map(
            lambda old, new: jnp.where(from_pool, old[choice], new), pool, policy
        )

        playing, batch = copy.copy(self), copy.copy(self.batched)
        tick = learner.iteration * program.schedule.plan.rollout_length
        batch.env, playing.batched = self._duel.against(_opponent(program, weights, tick)), batch
        state, rollout = CompiledCollector.collect(playing, state._replace(opponents=None), learner)
        return state._replace(opponents=pool), rollout


def _opponent(program: Program, policy: PyTree, tick: Array | int) -> Opponent:
    """It explores as the learner does, and has a recurrent state of its own."""
    spec, envs = program.env_spec, program.schedule.plan.num_envs
    no_action, own = spec.actions.empty(1), frame_stack.init_memory(program.algo, program.task, 1)

    def act(memory: PyTree, seen: Array, mask: Array, key: PRNGKeyArray) -> tuple[Array, PyTree]:
        own, last_action, first = memory
        given = (seen, mask) if spec.mask else (seen,)
        step = TimeStep(
            tuple(x[None].astype(part.dtype) for part, x in zip(spec.parts, given, strict=True)),
            last_action,
            last_reward=jnp.zeros(1),
            first=first,
            env_index=jnp.full(1, envs // 2),
            elapsed=jnp.full(1, tick * float(envs), jnp.float32),
        )
        action, own, _ = program.act(policy, own, step, jnp.asarray(tick), key)
        return action[0], (own, action, jnp.zeros(1, bool))

    return Opponent((own, jnp.asarray(no_action), jnp.ones(1, bool)), act)
