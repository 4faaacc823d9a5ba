"""Whatever trains must also predict, save, load and export, for spaces that nobody chose."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from toys import Bandit, box, small, train

import fulltilt as ft
from fulltilt.core.spaces import ObservationSpec

IMAGES = [
    *[(0, 255, shape, "uint8") for shape in [(8, 9), (9, 8, 3), (2, 8, 8), (2, 8, 9, 3)]],
    *[(0, 1, shape, "float32") for shape in [(32, 32), (32, 33, 1), (2, 3, 32, 32)]],
]
ALGORITHMS = {
    spaces.Box: ("ppo", "sac", "td3", "bc", "iql"),
    spaces.Discrete: ("ppo", "dqn", "rainbow", "cql", "bc"),
    spaces.MultiDiscrete: ("ppo", "bc", "bcq"),
}


def pick(random, options):
    return options[random.integers(len(options))]


def some_shape(random, fewest_axes=0):
    return tuple(random.integers(1, 4, random.integers(fewest_axes, 3)).tolist())


def discrete(random):
    start, shape = int(random.integers(-2, 3)), some_shape(random, 1)
    if random.random() < 0.5:
        return spaces.Discrete(int(random.integers(1, 5)), start=start)
    return spaces.MultiDiscrete(random.integers(1, 3, shape), start=np.full(shape, start))


def observation_space(random, depth=0):
    kind = pick(
        random, ["box", "image", "discrete", "binary", "dict", "tuple"][: 6 - 2 * (depth > 1)]
    )
    if kind == "box":
        dtype = pick(random, ["float32", "float64", "float16", "int64", "int8", "uint8", "bool"])
        return spaces.Box(0, 1 if dtype == "bool" else 9, some_shape(random), dtype)
    if kind == "image":
        return spaces.Box(*pick(random, IMAGES))
    if kind == "discrete":
        return discrete(random)
    if kind == "binary":
        return spaces.MultiBinary(list(some_shape(random, 1)))
    parts = [observation_space(random, depth + 1) for _ in range(random.integers(1, 3))]
    if kind == "tuple":
        return spaces.Tuple(parts)
    keys = random.permutation(["goal", "a b", "x.y", "0", "größe"]).tolist()
    return spaces.Dict(list(zip(keys, parts, strict=False)))


def action_space(random):
    if random.random() < 0.6:
        return discrete(random)
    dtype, shape = pick(random, ["float32", "float64"]), some_shape(random)
    low = np.asarray(random.uniform(-3, 3, shape), dtype)
    return spaces.Box(low, np.asarray(low + 2), shape, dtype)


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.every(20)
@pytest.mark.fault("export")
def test_whatever_trains_predicts_loads_and_exports(seed):
    random = np.random.default_rng(seed)
    seen, taken = observation_space(random), action_space(random)
    algo = small(pick(random, ALGORITHMS[type(taken)]))
    env = source = Bandit(taken, lambda *_: 1.0, seen)
    if algo.needs_dataset or isinstance(algo, ft.IQL | ft.CQL | ft.BCQ):
        source = ft.collect("random", env, steps=24, out="log")
    trained, loaded = train(algo, source, 32, out="run"), ft.load("run")

    batches = batch_space(seen, 3)
    batches.seed(seed)
    batch = batches.sample()
    actions = trained.policy(batch)
    assert all(taken.contains(np.asarray(action)) for action in actions)
    assert taken.contains(np.asarray(loaded.actor().step(seen.sample())))
    np.testing.assert_array_equal(loaded.policy(batch), actions)
    assert ft.evaluate(loaded, env, episodes=2).mean == 1

    ft.export(loaded, "policy.onnx")
    session, spec = onnxruntime.InferenceSession("policy.onnx"), ObservationSpec.of(seen)
    inputs = {
        given.name: np.asarray(value, np.int64 if part.kind == "discrete" else part.dtype)
        for given, part, value in zip(
            session.get_inputs(), spec.parts, spec.split(batch), strict=True
        )
    }
    np.testing.assert_allclose(session.run(None, inputs)[0], actions, atol=1e-4)
    operators = {node.op_type for node in onnx.load("policy.onnx").graph.node}
    assert ("Conv" in operators) == any(max(part.shape, default=0) >= 8 for part in spec.parts)


@pytest.mark.parametrize(
    ("space", "convolved"),
    [
        ((0, 255, (4, 84, 84, 3), "uint8"), True),
        ((0, 255, (4, 3, 84, 84), "uint8"), True),
        ((0, 1, (4, 84, 84), "float32"), True),
        ((-1, 1, (64, 64, 3), "float64"), True),
        ((0, 255, (64, 64, 3), "float32"), False),
        ((-1, 1, (30, 10), "float32"), False),
        ((0, 1, (40, 40, 40), "float32"), False),
    ],
)
def test_which_boxes_are_images(space, convolved):
    (part,) = ObservationSpec.of(spaces.Box(*space)).parts
    assert (part.is_image, part.looks_like_image) == (convolved, True)


@pytest.mark.parametrize(
    ("name", "space", "reason"),
    [
        ("ppo", (0, 255, (7, 7, 3), "uint8"), "at least 8x8"),
        ("vpg", (0, 1, (32, 32), "float32"), "VPG has no network for images"),
    ],
)
@pytest.mark.every(2)
def test_a_run_says_when_it_flattens_an_image(name, space, reason, capsys):
    env = Bandit(box(1, -1, 1), lambda *_: 1.0, spaces.Box(*space))
    train(small(name, num_envs=1), env, 16, quiet=False)
    said = capsys.readouterr().err
    assert "flattened, not convolved" in said
    assert reason in said


@pytest.mark.dear
def test_a_folder_that_flattened_its_images_keeps_its_networks(monkeypatch):
    env = Bandit(spaces.Discrete(2), lambda *_: 1.0, spaces.Box(0, 255, (2, 8, 8, 3), "uint8"))
    with monkeypatch.context() as patch:
        patch.setattr("fulltilt.core.spaces._holds_frames", lambda *_: False)
        flattened = train(small("dqn"), env, 30, out="run")
    config = json.loads(Path("run/config.json").read_text())
    del config["observations"]["parts"][0]["stacked_or_float_image"]
    Path("run/config.json").write_text(json.dumps(config))
    image = env.observation_space.sample()
    np.testing.assert_array_equal(ft.load("run").q_values(image), flattened.q_values(image))
    resumed = ft.resume("run", steps=40, source=env, quiet=True)
    tuned = train(small("dqn"), env, 10, start_from="run")
    assert (
        resumed.policy.arrays.keys() == tuned.policy.arrays.keys() == flattened.policy.arrays.keys()
    )


def test_fine_tuning_says_that_it_keeps_the_earlier_actions(capsys):
    narrow, wide = (Bandit(spaces.Discrete(n), lambda *_: 1.0) for n in (2, 4))
    earlier = train(small("dqn"), narrow, 1)
    train(small("dqn"), narrow, 1, start_from=earlier)
    assert not capsys.readouterr().err
    train(small("dqn"), wide, 1, start_from=earlier)
    assert "Discrete(4), but the run keeps the choices [0, 1]" in capsys.readouterr().err


def test_fine_tuning_on_a_log_with_more_actions_does_not_advise_dropping_rows():
    def log(count):
        steps = {"observations": np.ones((8, 1)), "rewards": np.ones(8)}
        ends = np.ones(8, bool)
        return ft.Dataset.from_arrays(**steps, actions=np.arange(8) % count, terminations=ends)

    with pytest.raises(ft.InputError, match=r"only the actions \[0, 1\]\. Train a new run"):
        train(small("bc"), log(4), 1, start_from=train(small("bc"), log(2), 1))


@pytest.mark.dear
def test_numbered_keys_an_empty_part_and_large_categories():
    far = 2**24 + 1
    seen = spaces.Dict({1: box(0), 5: spaces.Discrete(2, start=far)})
    run = train(small("dqn"), Bandit(spaces.Discrete(2), lambda *_: 1.0, seen), 30)
    assert run.policy.task.observations.join(("empty", "far")) == {1: "empty", 5: "far"}
    ft.export(run, "policy.onnx")
    inputs = {"observation.1": np.zeros((1, 0), "f"), "observation.5": np.int64([far])}
    exported = onnxruntime.InferenceSession("policy.onnx").run(None, inputs)[0]
    assert exported.tolist() == [run.policy({1: [], 5: far})]
    with pytest.raises(ft.InputError, match="cannot hold the observation's key 1"):
        ft.collect(run, steps=2, out="log")
