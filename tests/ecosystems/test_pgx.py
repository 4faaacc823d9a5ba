import jax
import numpy as np
import pgx
import pytest
from toys import assert_same_arrays, checkpoint, small, train

import fulltilt as ft
from fulltilt.envs.environment import Environment


def test_a_game_of_more_than_two_players_is_refused():
    with pytest.raises(ft.InputError, match="sparrow_mahjong has 3 players"):
        Environment(pgx.make("sparrow_mahjong"))


@pytest.mark.every(3)
def test_self_play_makes_only_legal_moves_from_both_seats_and_resumes_exactly():
    game, algo = pgx.make("tic_tac_toe"), small("dqn", num_envs=4, buffer_size=800)
    data = train(algo, game, 800, out="whole").dataset()
    marks = data.observations.sum((1, 2))
    assert set(marks[:, 1] - marks[:, 0]) == {0, 1}
    assert data.infos["action_mask"][np.arange(len(data)), data.actions].all()
    # An illegal move of the opponent's would end a game with no line and no full board.
    last = (x[data.terminations] for x in (data.observations, data.next_observations, data.rewards))
    for before, board, reward in zip(*last, strict=True):
        diagonals = [np.trace(board), np.trace(board[::-1])]
        has_line = (np.concatenate([board.sum(0), board.sum(1), diagonals]) == 3).any()
        moved_last = board.sum() == before.sum() + 1
        assert reward == has_line * (1 if moved_last else -1)
        assert reward or board.sum() == 9
    pool = [x for name, x in checkpoint("whole").items() if name.startswith("world.opponents")]
    assert len(np.unique(max(pool, key=np.size), axis=0)) == 16

    train(algo, game, 800, out="cut", log_every=400, callback=lambda row: True)
    run = ft.resume("cut", source=game, quiet=True)
    assert_same_arrays(checkpoint("whole"), checkpoint("cut"))
    assert ft.evaluate(run, game, episodes=4).returns == [0] * 4
    assert min(ft.evaluate(run, game, episodes=8, opponent="whole").lengths) >= 5


def test_the_legal_moves_are_the_mask_and_minatar_needs_none():
    assert Environment(pgx.make("2048")).action_mask_source == "info['action_mask']"
    breakout = Environment(lambda: pgx.make("minatar-breakout"))
    assert (breakout.name, breakout.actions.counts) == ("MinAtarBreakout", (3,))
    assert not breakout.has_action_masks()


def test_a_truncated_game_is_not_terminated():
    class Brief(type(pgx.make("minatar-breakout"))):
        def _step(self, state, action, key):
            return super()._step(state, action, key).replace(truncated=state._step_count == 2)

    env = Environment(Brief()).compiled(use_port=False)
    state = jax.jit(env.reset)(jax.random.key(0))[0]
    step, flags = jax.jit(env.step), []
    for _ in range(2):
        state, _, _, terminated, truncated, _ = step(state, 0, jax.random.key(1))
        flags.append((bool(terminated), bool(truncated)))
    assert flags == [(False, False), (False, True)]


@pytest.mark.every(4)
def test_2048_never_gets_an_illegal_move_and_resumes_exactly():
    # pgx ends a game with a reward of -1 on an illegal move, and no other reward is negative.
    game, algo = pgx.make("2048"), small("dqn")
    run = train(algo, game, 192, out="whole")
    assert run.dataset().rewards.min() == 0
    assert not run.dataset().infos["action_mask"].all()
    train(algo, game, 192, out="cut", log_every=96, callback=lambda row: True)
    ft.resume("cut", source=lambda: pgx.make("2048"), quiet=True)
    assert_same_arrays(checkpoint("whole"), checkpoint("cut"))
    assert ft.collect(run, steps=300, epsilon=0.5, out="data").rewards.min() == 0
    assert np.min(ft.evaluate(run, episodes=2).lengths) > 30
