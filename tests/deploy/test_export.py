import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from toys import Bandit, box, small, train

import fulltilt as ft

UNEVEN = spaces.Box(np.float32([0, -10]), np.float32([5, 30]))
THREE, GRID = spaces.Discrete(3, start=-1), spaces.MultiDiscrete([[2, 3], [4, 2]])
FAR = box(3, 990, 1010)
NESTED = spaces.Dict(
    image=spaces.Box(0, 255, (10, 10, 3), np.uint8),
    rest=spaces.Tuple([spaces.MultiBinary(2), THREE]),
)


def exported(run):
    ft.export(run, "policy.onnx")
    return onnxruntime.InferenceSession("policy.onnx")


@pytest.mark.parametrize(
    ("algo", "observation_space", "action_space"),
    [
        (small("td3bc"), FAR, UNEVEN),
        *[(small(name), box(3), THREE) for name in ("ppo", "cql", "dqn")],
        *[(small(name), box(3), GRID) for name in ("ppo", "bc", "bcq")],
        (small("ppo", normalise_observations=True), FAR, UNEVEN),
        (small("r2d2", memory="none", num_envs=1), box(3), THREE),
        (small("vtrace", torso="resnet", num_envs=1), NESTED, GRID),
        (small("rainbow", torso="data-efficient"), spaces.Box(0, 255, (2, 50, 50), "uint8"), THREE),
        (small("bc"), NESTED, UNEVEN),
        (small("bc", history=2), FAR, UNEVEN),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.every(3)
@pytest.mark.fault("export")
def test_onnxruntime_gives_the_librarys_actions(algo, observation_space, action_space):
    source, history = Bandit(action_space, lambda *_: 1.0, observation_space), algo.plan().history
    if observation_space in (FAR, NESTED) or algo.needs_dataset:
        source = (
            source if algo.plan().on_policy else ft.collect("random", source, steps=20, out="log")
        )
    run = train(algo, source, 16)
    session = exported(run)
    for size in (1, 7):
        batches = batch_space(
            batch_space(observation_space, history) if history > 1 else observation_space, size
        )
        batches.seed(size)
        batch = batches.sample()
        inputs = {"observation": batch}
        if observation_space is NESTED:
            inputs = {
                "observation.image": batch["image"],
                "observation.rest.0": batch["rest"][0].astype(np.uint8),
                "observation.rest.1": batch["rest"][1],
            }
        (actions,) = session.run(["action"], inputs)
        assert all(map(action_space.contains, actions))
        np.testing.assert_allclose(actions, run.policy(batch), atol=1e-3)


@pytest.mark.parametrize("labels", [("shut", "open"), (0, 250)])
def test_a_policy_takes_and_returns_what_the_table_held(labels):
    rows = [f"{level},{7 - level},{labels[level > 4]},1,1" for level in range(10)]
    Path("log.csv").write_text("\n".join(["Level,flow,action,reward,terminated", *rows]))
    train(small("bc", learning_rate=0.03), "log.csv", 100, out="run")
    run = ft.load("run")
    assert run.policy({"flow": [7, -2], "level": [0, 9], "other": 0}).tolist() == list(labels)
    session = exported(run)
    assert session.run(None, {"observation": np.float32([[0, 7], [9, -2]])})[0].tolist() == list(
        labels
    )
    facts = session.get_modelmeta().custom_metadata_map
    assert json.loads(facts["observation_columns"]) == ["Level", "flow"]


@pytest.mark.parametrize(
    "algo",
    [
        small("dt"),
        small("r2d2", num_envs=1, batch_size=1),
        small("ppo", memory="lstm", sequence_length=8),
    ],
    ids=["dt", "r2d2", "ppo"],
)
@pytest.mark.every(3)
def test_a_policy_with_memory_acts_as_its_actor_and_starts_again_from_zeros(algo):
    env = Bandit(THREE if isinstance(algo, ft.R2D2) else UNEVEN, lambda *_: 1.0, box(3, -9, 9))
    run = train(
        algo, ft.collect("random", env, steps=30, out="log") if algo.needs_dataset else env, 1
    )
    session, actor, random = exported(run), run.actor(), np.random.default_rng(0)
    for _ in range(2):
        state = np.zeros((30, session.get_inputs()[-1].shape[1]), np.float32)
        actor.reset()
        for _ in range(5):
            seen, reward = (np.float32(random.normal(0, 3, shape)) for shape in ((30, 3), 30))
            actions, state = session.run(
                None, {"observation": seen, "reward": reward, "state": state}
            )
            np.testing.assert_allclose(actions, actor.step(seen, reward), atol=1e-4)


def test_the_model_fails_on_what_the_policy_refuses():
    space = spaces.Dict(level=box(2, -1, 1), mode=THREE)
    run = train(small("dqn"), Bandit(THREE, lambda *_: 1.0, space), 1)
    session = exported(run)

    def act(level, mode):
        levels, modes = np.float32([[0, 0], [0, level]]), np.int64([-1, mode])
        return session.run(None, {"observation.level": levels, "observation.mode": modes})[0]

    assert act(0.5, 1)[1] == run.policy({"level": [0, 0.5], "mode": 1})
    for level, mode in [(np.nan, 0), (np.inf, 0), (0, 2), (0, -2), (0, 2**32)]:
        with pytest.raises(Exception, match="NaN, infinite or out of range"):
            act(level, mode)
