"""Declared `info` keys, observations as trees, and stored extras, through every collector."""

import functools
import json

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList
from info_toys import (
    BatchedJaxReporter,
    InfoAuditor,
    JaxReporter,
    NestedJaxReporter,
    TreeAuditor,
    rows_of,
)
from plain_envs import BatchedReporterAdapter, NestedReporter, Reporter, ReporterAdapter, report
from toys import Counter, Tally, assert_same_arrays, checkpoint, train

import fulltilt as ft
from fulltilt.core.algorithm import Task
from fulltilt.core.step_spec import InfoPart
from fulltilt.deploy.info_use import info_read_by_act
from fulltilt.engine.collectors.policy_runner import PolicyRunner
from fulltilt.envs.environment import Environment

MAKERS = [Reporter, functools.partial(Reporter, 3)]


def audited(algo, source, steps=96, **options):
    rows = []
    run = train(algo, source, steps, callback=rows.append, **options)
    assert sum(row.get("ended_count", 0) for row in rows) >= steps // 6
    for name in ("wrong_count", *["wrong_in_replay_count"] * algo.replays):
        assert {row[name] for row in rows if name in row} == {0}
    return run


@pytest.mark.parametrize(
    "source",
    [Reporter, JaxReporter(), BatchedJaxReporter(), ReporterAdapter(), BatchedReporterAdapter()],
    ids=lambda source: getattr(source, "__name__", type(source).__name__),
)
def test_info_reaches_acting_rollouts_replay_and_evaluation(source):
    run = audited(InfoAuditor(), source, workers=0)
    assert ft.evaluate(run, episodes=1).returns == [2]


@pytest.mark.parametrize("wrap", [lambda env: env, VectorWrapper, DictInfoToList])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_info_is_that_of_the_step_in_each_autoreset_mode(mode, wrap):
    run = audited(InfoAuditor(), wrap(SyncVectorEnv(MAKERS, autoreset_mode=mode)))
    assert ft.evaluate(run, episodes=4).returns == [2, 1, 2, 1]


@pytest.mark.every(2)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_info_comes_from_an_async_vector_environment(mode):
    env = AsyncVectorEnv(MAKERS, context="spawn", autoreset_mode=mode)
    audited(InfoAuditor(), env)
    env.close()


@pytest.mark.parametrize(
    ("unrolls", "replays", "loop"),
    [(0, True, "stepped"), (2, False, "actors"), (2, True, "stepped")],
)
def test_info_and_trees_cross_shared_memory(unrolls, replays, loop):
    algo = TreeAuditor(unrolls=unrolls, replays=replays, history=2)
    run = audited(algo, NestedReporter, workers=2, out="run")
    assert json.loads((run.path / "config.json").read_text())["loop"] == loop


@pytest.mark.parametrize("source", [NestedReporter, NestedJaxReporter()], ids=["host", "compiled"])
@pytest.mark.parametrize("history", [1, 3])
def test_a_tree_is_learned_from_acted_on_and_exported(source, history):
    run = audited(TreeAuditor(history=history, reads_info=False), source, workers=0)
    assert ft.evaluate(run, episodes=2).returns == [2, 2]
    times = np.array([[0, 1, 2], [1, 2, 3]]) if history > 1 else np.array([2, 3])
    image = np.broadcast_to(times[..., None, None], (*times.shape, 2, 2)).astype(np.uint8)
    batch = {"time": times[..., None].astype(np.float32), "more": (times, image)}
    assert run.policy(batch).tolist() == [0, 1]
    ft.export(run, "policy.onnx")
    inputs = {"time": batch["time"], "more.0": times, "more.1": image}
    (action,) = onnxruntime.InferenceSession("policy.onnx").run(
        None, {f"observation.{name}": array for name, array in inputs.items()}
    )
    assert action.tolist() == [0, 1]


class NumPyTree(TreeAuditor):
    """Uses only operations that have a NumPy form."""

    def time_of(self, observation):
        time = observation["time"]
        return jnp.reshape(time.max(axis=1) if self.history > 1 else time, time.shape[:1])


@pytest.mark.parametrize("history", [1, 2])
def test_a_small_policy_acts_on_info_and_trees_in_numpy(history, monkeypatch):
    translated, translate = [], PolicyRunner._in_numpy

    def spy(*arguments):
        translated.append(translate(*arguments))
        return translated[-1]

    monkeypatch.setattr(PolicyRunner, "_in_numpy", spy)
    audited(NumPyTree(history=history), NestedReporter, workers=0)
    assert translated and all(translated)


@pytest.mark.parametrize("source", [Reporter, JaxReporter(), BatchedJaxReporter()])
def test_a_run_with_info_resumes_exactly_in_the_middle_of_an_episode(source):
    train(InfoAuditor(), source, 48, out="whole", workers=0)
    train(InfoAuditor(), source, 48, out="cut", workers=0, callback=lambda row: row["steps"] == 24)
    ft.resume("cut", algo=InfoAuditor, source=source, quiet=True)
    assert_same_arrays(checkpoint("whole"), checkpoint("cut"))


@pytest.mark.parametrize("kind", [Reporter, JaxReporter])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda info: {"text": "", "pair": info["pair"]}, r"\['cost'\].*only the keys 'text', 'pa"),
        (lambda info: info | {"pair": 1.0}, r"shape .* as its info\['pair'\]"),
        (lambda info: info | {"cost": np.nan}, r"NaN.*info\['cost'\]"),
        (lambda info: info | {"cost": "high"}, r"info\['cost'\]"),
        (lambda info: info | {"turn": 2}, r"outside its space as the info\['turn'\]"),
        (lambda info: info | {"turn": 0.5}, r"as its info\['turn'\]"),
    ],
)
def test_a_missing_or_bad_value_is_refused_by_name(kind, change, message):
    with pytest.raises(ft.InputError, match=message):
        train(InfoAuditor(), lambda: kind(change=change), 16, workers=0)


def test_a_same_step_environment_must_give_the_final_info():
    class Forgetful(VectorWrapper):
        def step(self, actions):
            *values, info = super().step(actions)
            return *values, {key: value for key, value in info.items() if key != "final_info"}

    env = Forgetful(SyncVectorEnv(MAKERS, autoreset_mode=AutoresetMode.SAME_STEP))
    with pytest.raises(ft.InputError, match=r"last info\['cost'\].*info\['final_info'\]"):
        train(InfoAuditor(), env, 16)


def test_a_jax_port_does_not_stand_in_for_an_environment_whose_info_is_read():
    with pytest.raises(ft.InputError, match=r"info that CartPoleEnv.step returned has no keys"):
        train(InfoAuditor(), "CartPole-v1", 16)


def test_a_category_that_a_reset_leaves_out_is_the_one_nearest_to_zero():
    space = spaces.MultiDiscrete([3, 3, 3], start=[-5, -1, 4])
    assert InfoPart.of("key", space).default.tolist() == [-3, 0, 4]


def test_atari_reports_lives():
    env = Environment("ALE/Breakout-v5")
    env.info = (InfoPart.of("episode_frame_number", spaces.Box(0, np.inf, ())),)
    env.info += (InfoPart.of("lives", spaces.Discrete(6)),)
    batch = env.open_batch(2)
    _, before, lives = batch.reset({0: 0, 1: 1})
    _, after, _ = batch.step(np.zeros(2, int)).observation
    assert (lives.tolist(), (after - before).tolist()) == ([5, 5], [4, 4])


@pytest.fixture(scope="module")
def reading():
    return train(InfoAuditor(), Reporter, 8, workers=0)


def test_a_policy_takes_the_keys_that_it_reads(reading):
    assert reading.policy([0], info={"turn": 1}) == 1
    assert reading.policy(np.zeros((3, 1)), info={"turn": [1, 0, 1]}).tolist() == [1, 0, 1]
    actor = reading.actor()
    assert [actor.step([0], info={}), actor.step([0], info=report(1))] == [0, 1]
    batch = reading.actor().step(np.zeros((3, 1)), info={"turn": [1, 0, 1]})
    assert batch.tolist() == [1, 0, 1]
    for info, message in [
        (None, r"reads info\['turn'\]. Pass .* info="),
        ({"cost": 1}, r"only the keys \['cost'\]"),
        ({"turn": [1, 0]}, "cannot read"),
        ({"turn": 2}, "out of range"),
    ]:
        for act in (reading.policy, actor.step):
            with pytest.raises(ft.InputError, match=message):
                act([0], info=info)


def test_a_key_that_a_policy_reads_is_an_input_of_its_export(reading):
    ft.export(reading, "policy.onnx")
    inputs = {"observation": np.zeros((2, 1), np.float32), "info.turn": np.array([1, 0])}
    assert onnxruntime.InferenceSession("policy.onnx").run(None, inputs)[0].tolist() == [1, 0]


def test_a_policy_that_reads_no_info_acts_and_is_evaluated_without_it():
    silent = functools.partial(Reporter, change=lambda info: {})
    run = train(InfoAuditor(reads_info=False), Reporter, 8, workers=0, env=silent, eval_every=8)
    assert run.summary["best_return"] == 2
    assert (run.policy([3]), run.actor().step([3]), ft.evaluate(run).mean) == (1, 1, 2)


def test_a_key_that_only_passes_through_a_nested_jit_or_reaches_memory_is_told_apart():
    class Remembering(InfoAuditor):
        def act(self, policy, memory, step, key, explore):
            action = jax.jit(lambda step: step.env_index)(step)
            return action, step.info["pair"], step.info["cost"]

    env = Environment(Reporter)
    read = info_read_by_act(Remembering(), Task(env.observations, env.actions, 1))
    assert [part.key for part in read] == ["pair"]


@pytest.mark.parametrize("sample", [False, True])
def test_collect_records_every_declared_key(reading, sample):
    data = ft.collect(reading, steps=7, sample=sample, out="data")
    times = [0, 1, 2, 3, 4, 0, 1]
    assert data.actions.tolist() == [time % 2 for time in times]
    np.testing.assert_equal(dict(data.infos), rows_of(times))
    np.testing.assert_equal(dict(data.next_infos), rows_of(np.add(times, 1)))


def test_watch_gives_the_policy_its_info(reading):
    class Drawing(Reporter):
        render_mode = "rgb_array"

        def render(self):
            return np.full((8, 8), 200, np.uint8)

    assert ft.watch(reading, Drawing(), out="video.gif") == 2


def test_info_that_is_not_declared_is_never_read():
    class Odd(gym.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], None

    assert train(Tally(), Odd(Counter()), 10).summary["steps"] == 10
