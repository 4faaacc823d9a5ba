"""pgx's games for two players: compiled against an opponent to train, and turn by turn to score."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, PRNGKeyArray, PyTree

from fulltilt.core.step_spec import ACTION_MASK
from fulltilt.envs.ecosystems.jax_base import ForeignJaxEnv, copy_with
from fulltilt.system import backend

# In the order of their first moves. pgx itself numbers them at random in each game.
PLAYERS = ("player_0", "player_1")


class Opponent(NamedTuple):
    # What it remembers at the start of a game.
    memory: PyTree
    # From (memory, observation, mask, key) to its action and its next memory.
    act: Callable[[PyTree, Array, Array, PRNGKeyArray], tuple[Array, PyTree]]


def _at_random(memory: PyTree, seen: Array, mask: Array, key: PRNGKeyArray) -> tuple[Array, PyTree]:
    return jax.random.categorical(key, jnp.where(mask, 0.0, -jnp.inf)), memory


class DuelState(NamedTuple):
    """The field names are part of the checkpoint format."""

    game: PyTree
    # pgx's number for the player that learns, and what it has earned since its last move.
    player: Array
    reward: Array
    opponent_memory: PyTree


class Duel(ForeignJaxEnv):
    """One player's view, from a random seat. A step is its move, and the opponent's replies."""

    def __init__(self, game: Any) -> None:
        self.unwrapped = self.game = game
        self._opponent = Opponent((), _at_random)
        first = jax.eval_shape(game.init, jax.random.key(0))
        self.action_space = spaces.Discrete(first.legal_action_mask.size)
        self.observation_space = self.space_of_first_observation()

    def against(self, opponent: Opponent) -> Self:
        other = copy_with(self, _opponent=opponent)
        vars(other).pop("_later_state", None)
        return other

    def start(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree, Mapping[str, Array]]:
        game_key, seat_key, reply_key = jax.random.split(key, 3)
        player = jax.random.randint(seat_key, (), 0, 2)
        state = DuelState(self.game.init(game_key), player, jnp.zeros(()), self._opponent.memory)
        state = self._after_replies(state, reply_key)
        return state, *self._seen(state)

    def step(self, state: DuelState, action: Array, key: PRNGKeyArray) -> tuple[PyTree, ...]:
        move_key, reply_key = jax.random.split(key)
        state = self._after_replies(self._moved(state, action, move_key), reply_key)
        (observation, info), game = self._seen(state), state.game
        paid = state._replace(reward=jnp.zeros(()))
        return paid, observation, state.reward, game.terminated, game.truncated, info

    def _moved(self, state: DuelState, action: Array, key: PRNGKeyArray) -> DuelState:
        game = self.game.step(state.game, action, key)
        # pgx may start a field as one type, and make it another in a step.
        game = jax.tree.map(
            lambda new, old: jnp.asarray(new, jnp.result_type(old)), game, state.game
        )
        return state._replace(game=game, reward=state.reward + game.rewards[state.player])

    def _after_replies(self, state: DuelState, key: PRNGKeyArray) -> DuelState:
        """In some games a player moves several times in a row."""

        def is_opponents_turn(carried: tuple[DuelState, PRNGKeyArray]) -> Array:
            game, player = carried[0].game, carried[0].player
            return (game.current_player != player) & ~(game.terminated | game.truncated)

        def reply(carried: tuple[DuelState, PRNGKeyArray]) -> tuple[DuelState, PRNGKeyArray]:
            state, (key, act_key, move_key) = carried[0], jax.random.split(carried[1], 3)
            game, memory = state.game, state.opponent_memory
            action, memory = self._opponent.act(
                memory, game.observation, game.legal_action_mask, act_key
            )
            return self._moved(state._replace(opponent_memory=memory), action, move_key), key

        return jax.lax.while_loop(is_opponents_turn, reply, (state, key))[0]

    def _seen(self, state: DuelState) -> tuple[Array, dict[str, Array]]:
        """The view of whoever moves next. Only at a game's end may that be the opponent."""
        return state.game.observation, {ACTION_MASK: state.game.legal_action_mask}


class TurnByTurn:
    """The game on the host, with as much of PettingZoo's turn-based interface as fulltilt uses."""

    possible_agents = PLAYERS

    def __init__(self, duel: Duel) -> None:
        self.unwrapped, self._duel = duel.game, duel
        self._init, self._step = jax.jit(duel.game.init), jax.jit(duel.game.step)

    def observation_space(self, agent: str) -> spaces.Space:
        return self._duel.observation_space

    def action_space(self, agent: str) -> spaces.Space:
        return self._duel.action_space

    def reset(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._state = self._init(self._key())
        first = int(self._state.current_player)
        self._numbers = dict(zip(PLAYERS, (first, 1 - first), strict=True))
        self.agents, self._rewards = list(PLAYERS), np.zeros(2)

    @property
    def agent_selection(self) -> str:
        if any(self._flags):
            return self.agents[0]
        return next(x for x, n in self._numbers.items() if n == int(self._state.current_player))

    def last(self) -> tuple[Any, ...]:
        number = self._numbers[self.agent_selection]
        info = {ACTION_MASK: np.asarray(self._state.legal_action_mask)}
        return np.asarray(self._state.observation), self._rewards[number], *self._flags, info

    def step(self, action: int | None) -> None:
        if action is None:
            self.agents.pop(0)
            return
        self._rewards[self._numbers[self.agent_selection]] = 0
        self._state = self._step(self._state, np.int32(action), self._key())
        self._rewards += np.asarray(self._state.rewards)

    def close(self) -> None:
        """It holds nothing."""

    @property
    def _flags(self) -> tuple[bool, bool]:
        return bool(self._state.terminated), bool(self._state.truncated)

    def _key(self) -> Array:
        words = self._random.integers(2**32, size=2, dtype=np.uint32)
        return jax.device_put(words, backend.cpu(1, "playing"))
