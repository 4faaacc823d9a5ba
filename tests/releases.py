"""A tiny run of each family. Run as a script, this writes those of a new format."""

import contextlib
import json
from pathlib import Path

import gymnasium as gym
import numpy as np
from toys import small, train

import fulltilt as ft
from fulltilt.runs.config import FORMAT

HOME = Path(__file__).parent / "released"
STEPS = 48


class Flicker(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (2, 8, 8), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.frames = [0, self.np_random.integers(200)]
        return self.step(0)[0], {}

    def step(self, action):
        self.frames.append(self.frames[-1] + action + 1)
        seen = np.uint8(self.frames[-2:])[:, None, None] * np.ones((8, 8), np.uint8)
        return seen, float(action), len(self.frames) == 9, False, {}


def log():
    steps = np.arange(30)
    return ft.Dataset.from_arrays(
        observations=np.stack([steps % 7, steps % 4], axis=1),
        actions=(steps % 5 / 4)[:, None],
        rewards=steps % 3,
        terminations=steps % 10 == 9,
    )


# The settings beyond those of `small`, the source, and the options.
RUNS = {
    "sac": ({}, "Pendulum-v1", {"eval_every": 24, "eval_episodes": 1}),
    "dqn": ({}, "CartPole-v1", {"twin": False, "eval_every": 24, "eval_episodes": 1}),
    "ppo": ({"normalise_observations": True}, "Pendulum-v1", {}),
    "iql": ({}, log(), {}),
    "dt": ({"width": 4}, log(), {}),
    "rainbow": ({"atoms": 3, "num_envs": 2}, Flicker, {}),
    "r2d2": ({}, "CartPole-v1", {}),
    "qprop": ({}, "Pendulum-v1", {}),
    "ria": ({}, "VariedPendulum-v0", {}),
}


def answers(run):
    """What a later version must make of the same folder."""
    spec, found = run.policy.task.observations, {"updates": run.summary["updates"]}
    seen = (np.arange(3 * spec.size) % 7 / 3).reshape(3, *spec.parts[0].shape)
    # A planner's actions are drawn at random.
    if not run.policy.task.planning:
        found["actions"] = run.actor().step(seen).ravel().tolist()
    with contextlib.suppress(ft.InputError):
        found["q_values"] = run.q_values(seen).ravel().tolist()
    with contextlib.suppress(ft.InputError):
        found["replay"] = str(run.dataset().checksum())
    return found


if __name__ == "__main__":
    (home := HOME / f"format-{FORMAT}").mkdir()
    expected = {}
    for name, (settings, source, options) in RUNS.items():
        algo = (
            small(name, **{"hidden": (4,)} | settings) if name != "dt" else small(name, **settings)
        )
        expected[name] = answers(
            train(algo, source, STEPS, out=home / name, log_every=24, **options)
        )
        min((home / name / "checkpoints").glob("step-*")).unlink()
    options = {"steps": STEPS, "log_every": 24, "eval_every": 0, "vectorise": True}
    ft.sweep(small("dqn", hidden=(4,)), "CartPole-v1", seeds=2, out=home / "group", **options)
    data = ft.collect("random", "CartPole-v1", steps=20, out=home / "dataset")
    expected["dataset"] = str(data.checksum())
    (home / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    # The name of an events file has the machine's in it.
    for path in [*home.rglob("events.*"), *home.rglob(".lock")]:
        path.unlink()
