import forks
import gymnasium as gym
import numpy as np
import pytest
from toys import (
    Bandit,
    Counter,
    JaxCounter,
    Tally,
    actions_of,
    assert_same_arrays,
    box,
    small,
    train,
)

import fulltilt as ft
from fulltilt.envs.environment import Environment
from fulltilt.evaluation import evaluator


def peaked():
    """Tally does best here after 20 updates."""
    return Bandit(box(1, -1, 1), lambda _, action: -abs(1000 * action[0] - 20))


def test_the_best_policy_is_kept_beside_the_latest():
    trained = train(Tally(), peaked, 50, eval_every=10, out="run")
    resumed = ft.resume("run", steps=60, source=peaked, algo=Tally(), quiet=True)
    assert ft.evaluate(resumed, peaked).mean == pytest.approx(-40)
    for run in (trained, resumed, ft.load("run", algo=Tally())):
        assert run.summary["best_steps"] == 20
        assert ft.evaluate(run.best(), peaked).mean == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(
    ("options", "status", "steps"),
    [
        ({"stop_at_return": -1}, "reached the return", 20),
        ({"callback": lambda row: row["steps"] >= 30}, "stopped by the callback", 30),
        ({"callback": lambda row: np.greater(row["steps"], 29)}, "stopped by the callback", 30),
        ({"max_seconds": 0}, "out of time", 1),
    ],
)
def test_stopping_early(options, status, steps):
    train(Tally(), peaked, 1000, eval_every=10, out="run", **options)
    summary = ft.load("run", algo=Tally()).summary
    assert (summary["status"], summary["steps"]) == (status, steps)


@pytest.mark.fault("endless episode")
def test_an_episode_that_never_ends_is_capped(monkeypatch):
    monkeypatch.setattr(evaluator, "STEP_CAP", 70)
    run = train(Tally(), Counter, 1)
    endless = ft.evaluate(run, Counter(length=-1), episodes=2)
    assert (endless.returns, endless.capped) == ([70, 70], 2)
    assert ft.evaluate(run, Counter(length=-1), max_steps=9).mean == 9
    assert ft.evaluate(run, Counter(), max_steps=5).capped == 0
    assert ft.evaluate(run, JaxCounter(7), episodes=3).lengths == [7, 7, 7]


def test_returns_do_not_depend_on_how_many_episodes_are_played_at_once():
    run = train(Tally(), "CartPole-v1", 1)
    vector = gym.make_vec("CartPole-v1", 3, vectorization_mode="sync")
    results = [
        ft.evaluate(run, env, episodes=20) for env in (None, gym.make("CartPole-v1"), vector)
    ]
    assert results[0] == results[1] == results[2]
    assert results[0].std == pytest.approx(np.std(results[0].returns))
    assert ft.evaluate(run, episodes=20, seed=1).returns != results[0].returns


def test_evaluating_in_the_only_environment_leaves_training_as_it_was():
    plain, evaluated = (train(Tally(), Counter(), 30, eval_every=every) for every in (None, 7))
    assert (plain.summary["best_return"], evaluated.summary["best_return"]) == (None, 5)
    assert evaluated.dataset().checksum() == plain.dataset().checksum()


class Robot(Counter):
    """Allows one instance, ignores its seed, and counts its steps. Episode n lasts n + 2 steps."""

    action_space, connected, steps = gym.spaces.Discrete(2), False, 0

    def __init__(self):
        if Robot.connected:
            raise OSError("the robot is in use")
        Robot.connected, self.ending, self.length = True, "terminated", 2

    def reset(self, *, seed=None, options=None):
        self.count, self.length = 0, self.length + 1
        self.mark = self.length
        return self.observe(), {}

    def step(self, action):
        Robot.steps += 1
        return super().step(action)

    def close(self):
        Robot.connected = False


gym.register("Robot-v0", Robot)


def test_an_id_a_function_and_an_object_give_one_answer_and_get_no_other_steps():
    run, results = train(small("dqn"), "Robot-v0", 1), []
    for source in ("Robot-v0", Robot, None):
        Robot.steps = 0
        results.append(ft.evaluate(run, source, episodes=3))
        assert Robot.steps == 3 + 4 + 5
    with Robot() as robot:
        assert results == [ft.evaluate(run, robot, episodes=3)] * 3
    first_states = np.float32([[0, 3], [0, 4], [0, 5]])
    assert results[0].returns == [3, 4, 5]
    assert results[0].mean_q == pytest.approx(run.q_values(first_states).max(1).mean(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "env"),
    [("sac", "Pendulum-v1"), pytest.param("cadm", "VariedPendulum-v0", marks=pytest.mark.dear)],
)
@pytest.mark.optimised
def test_episodes_side_by_side_are_exactly_those_of_one_copy(name, env):
    run = train(small(name), env, 16)
    many, one = (ft.evaluate(run, x, episodes=3, max_steps=20) for x in (env, gym.make(env)))
    assert many.returns == one.returns


def test_a_copy_gets_no_step_after_its_episode_or_without_one():
    env = gym.vector.SyncVectorEnv([lambda n=n: Counter(n) for n in (2, 6, 4)])
    run = train(Tally(), Counter, 1)
    # Counter refuses a step after its end, and has no count before its first reset.
    assert ft.evaluate(run, env, episodes=2).lengths == [2, 6]
    assert [getattr(copy, "count", None) for copy in env.envs] == [2, 6, None]


def test_one_instance_serves_training_and_evaluation(capsys):
    Robot.steps = 0
    run = ft.train(small("dqn"), "Robot-v0", steps=10, eval_every=5, eval_episodes=1)
    assert "shares the one instance" in capsys.readouterr().err
    # The first reset looks for masks, and gets no step. The second episode is cut by an evaluation
    # of 6 steps, and the last evaluation takes 9. The episode of 7 steps shows that the robot does
    # not repeat itself, and gets no step.
    data = run.dataset()
    assert data.observations[:, 1].tolist() == [4] * 4 + [5] + [8] * 5
    assert np.flatnonzero(data.terminations).tolist() == [3]
    assert data.truncations[4]
    assert Robot.steps == 10 + 6 + 9
    with pytest.raises(ft.InputError, match=r"the robot is in use.*set num_envs to 1"):
        train(small("dqn", num_envs=2), "Robot-v0", 10)


class Holder(gym.Env):
    """A wrapper that does not derive from gym.Wrapper."""

    def __init__(self, inner):
        self.inner, self.reset, self.step = inner, inner.reset, inner.step
        self.observation_space, self.action_space = inner.observation_space, inner.action_space


class Plain:
    """A wrapper that is no Gymnasium environment at all."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def normalised(env):
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))


@pytest.mark.parametrize(
    "pair",
    [
        lambda env: (env, gym.wrappers.RecordEpisodeStatistics(env)),
        lambda env: (gym.wrappers.ClipReward(env, 0, 1), lambda: Holder(Plain(env))),
        lambda env: (gym.vector.SyncVectorEnv([lambda: env]), env),
        lambda env: (lambda: env, None),
        lambda env: [normalised(env)] * 2,
    ],
    ids=["wrapped", "own wrapper", "vector", "function", "normalised"],
)
@pytest.mark.every(2)
def test_evaluation_leaves_training_as_it_was_whatever_wraps_what(pair):
    def replay(every):
        source, env = pair(Counter())
        return train(Tally(), source, 30, env=env, eval_every=every).dataset().checksum()

    assert replay(7) == replay(0)


def test_a_callback_cannot_play_in_the_training_environment():
    env, earlier = Counter(), train(Tally(), Counter, 1)
    with pytest.raises(ft.InputError, match="A run is training in this environment"):
        train(Tally(), env, 10, callback=lambda _: ft.evaluate(earlier, Holder(env)))
    assert ft.evaluate(earlier, env).mean == 5


def test_the_time_limit_is_the_one_that_the_environment_has():
    def longer(make, **arguments):
        return make("Pendulum-v1", max_episode_steps=300, **arguments)

    changed = gym.make("Pendulum-v1")
    assert changed.spec.max_episode_steps == 200
    changed._max_episode_steps = 300
    for env in (changed, longer(gym.make), longer(gym.make_vec, vectorization_mode="sync")):
        assert Environment(env).time_limit == 300


def test_a_run_remembers_the_function_that_it_trained_in():
    run = train(Tally(), lambda: Counter(4), 2, eval_every=2)
    assert ft.evaluate(run).mean == ft.evaluate(run.best()).mean == 4


def test_observations_that_the_policy_would_misread_are_refused():
    def showing(space):
        return Bandit(box(1, -1, 1), lambda *_: 0.0, space)

    run = train(Tally(), showing(gym.spaces.Box(0, 255, (2,), np.uint8)), 1)
    with pytest.raises(ft.InputError, match="values outside that space"):
        ft.evaluate(run, showing(box(2, 0, 1)))
    far = Bandit(box(1, 10, 20), None, gym.spaces.Box(0, 255, (2,), np.uint8))
    with pytest.raises(ft.InputError, match=r"in Box\(10\.0, 20\.0"):
        ft.evaluate(run, far)


@pytest.mark.fault("normaliser")
def test_a_normaliser_is_saved_frozen_and_returns_stay_raw():
    env = Bandit(
        box(1, -1, 1),
        lambda observation, a: -100 * abs(observation[0] - 1000 - a[0]),
        box(1, 999, 1001),
    )
    settings = {"rollout_length": 128, "minibatch_size": 32, "learning_rate": 3e-3}
    algo = ft.PPO(hidden=(16,), normalise_observations=True, normalise_rewards=True, **settings)
    trained, loaded = train(algo, env, 5000, out="run"), ft.load("run")
    assert -15 < ft.evaluate(loaded, env, episodes=50).mean < -0.5
    observation = np.float32([[999.5], [1000.5]])
    assert (forks.result_of(actions_of, "run", observation) == trained.policy(observation)).all()
    assert_same_arrays(loaded.policy.arrays, trained.policy.arrays)
    assert loaded.policy.arrays["observation_moments.mean"] == pytest.approx([1000], abs=0.1)
    with pytest.raises(ft.InputError, match="no replay"):
        loaded.dataset()


@pytest.mark.parametrize(
    "observation", [np.zeros(3), np.zeros((2, 2, 2)), [0, np.nan], "up", {"x": 1}]
)
def test_the_policy_refuses_what_is_not_an_observation(observation):
    with pytest.raises(ft.InputError, match=r"takes a real observation of shape \(2,\)"):
        train(Tally(), Counter, 1).policy(observation)
