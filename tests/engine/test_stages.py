"""When stages run: `start`, `stop` and `every`, in every kind of loop."""

from dataclasses import dataclass

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from toys import Counter, JaxCounter, assert_same_arrays, box, checkpoint, train

import fulltilt as ft
from fulltilt.extend import (
    Algorithm,
    Plan,
    RolloutSampler,
    SequenceSampler,
    Stage,
    TransitionSampler,
)

BATCHES = TransitionSampler(2, 0.9)


@dataclass(frozen=True, kw_only=True)
class Phases(Algorithm):
    """Each call of a stage appends that stage's digit to a list in the state."""

    on_policy: bool = False

    def plan(self):
        periodic = RolloutSampler() if self.on_policy else BATCHES
        stages = (
            Stage(self.appending(1), BATCHES, stop=3),
            Stage(self.appending(2), periodic, start=3, every=4),
            Stage(self.appending(3), BATCHES, start=3, stop=9),
        )
        return Plan(stages, buffer_size=16)

    def appending(self, digit):
        def update(state, batch, key):
            calls = state["calls"].at[state["count"]].set(digit)
            return {"calls": calls, "count": state["count"] + 1}, {f"digit_{digit}": digit}

        return update

    def init(self, key, task):
        return {"calls": jnp.zeros(14, jnp.int32), "count": 0}

    def act(self, policy, memory, step, key, explore):
        return jnp.zeros((len(step.first), 1)), memory, ()


def dataset():
    zeros = np.zeros((8, 1))
    return ft.Dataset.from_arrays(
        observations=zeros,
        actions=np.linspace(-1, 1, 8),
        rewards=zeros[:, 0],
        terminations=np.arange(8) % 4 == 3,
    )


@pytest.mark.parametrize(
    ("algo", "source", "options"),
    [
        (Phases(), dataset, {}),
        (Phases(), dataset, {"stream": True}),
        (Phases(on_policy=True), JaxCounter, {}),
        (Phases(), lambda: Counter, {"workers": 0}),
    ],
    ids=["fused on a dataset", "streamed", "fused in an environment", "host"],
)
def test_one_stage_runs_first_and_another_then_runs_periodically(algo, source, options):
    source = source()
    run = train(algo, source, 12, out="whole", **options)
    calls = checkpoint("whole")["learner.state.calls"].tolist()
    assert calls == [1, 1, 1, 2, 3, 3, 3, 3, 2, 3, 3, 2, 0, 0]
    assert run.summary["updates"] == 6

    train(algo, source, 5, out="parts", **options)
    ft.resume("parts", source=source, steps=12, algo=Phases, quiet=True)
    whole, parts = (
        {name: x for name, x in checkpoint(folder).items() if name.startswith("learner.state")}
        for folder in ("whole", "parts")
    )
    assert_same_arrays(whole, parts)


@pytest.mark.parametrize(
    "timing", [{"every": 0}, {"start": -1}, {"start": 5, "stop": 5}, {"every": 2.5}]
)
def test_timing_that_means_nothing_is_refused(timing):
    with pytest.raises(ft.InputError, match="0 <= start < stop and every >= 1"):
        Stage(print, BATCHES, **timing)


def test_samplers_that_need_different_buffers_are_refused():
    with pytest.raises(ft.InputError, match="one replay buffer"):
        Plan((Stage(print, BATCHES), Stage(print, SequenceSampler(2, 4, 0, print))))


@dataclass(frozen=True, kw_only=True)
class LateAndHeavy(Algorithm):
    """A stage that costs nothing, and one with a large product that starts at `start`."""

    validation_metric = "error"

    start: int = 0
    width: int = 2

    def plan(self):
        return Plan((Stage(self.light, BATCHES), Stage(self.heavy, BATCHES, start=self.start)))

    def init(self, key, task):
        return jnp.eye(self.width)

    def act(self, policy, memory, step, key, explore):
        return jnp.zeros((len(step.first), 1)), memory, ()

    def light(self, state, batch, key):
        return state, {}

    def heavy(self, state, batch, key):
        return state @ state, {"error": state[0, 0]}


def test_patience_waits_for_the_last_stage_to_start():
    options = {"validation": 0.5, "patience": 2, "eval_every": 5}
    assert train(LateAndHeavy(start=30), dataset(), 100, **options).summary["steps"] == 40


@pytest.mark.every(3)
def test_the_doctor_forecasts_a_stage_that_starts_after_its_trial():
    def learning_seconds(start):
        algo = LateAndHeavy(start=start, width=256)
        found = ft.doctor(algo, dataset(), steps=2_000_000, seconds=1, quiet=True)
        return found.shares["learner"] * found.seconds

    # The true ratio is a half. Without the late stage, it would be under a hundredth.
    assert 0.1 < learning_seconds(1_000_000) / learning_seconds(0) < 2.5


class Masked(gym.Env):
    """Allows one action at each step, and refuses any other."""

    observation_space, action_space = box(1), gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.shown()

    def step(self, action):
        assert action == self.allowed
        observation, info = self.shown()
        return observation, 1.0, self.allowed == 0, False, info

    def shown(self):
        self.allowed = int(self.np_random.integers(5))
        return np.zeros(1, np.float32), {"mask": np.arange(5) == self.allowed}


@dataclass(frozen=True, kw_only=True)
class Obedient(LateAndHeavy):
    def info_spaces(self, task):
        return {"mask": gym.spaces.MultiBinary(5)}

    def plan(self):
        return Plan((Stage(self.light, BATCHES),), num_envs=2, buffer_size=16)

    def act(self, policy, memory, step, key, explore):
        return step.info["mask"].argmax(-1), memory, ()


def test_timing_an_environment_keeps_to_a_declared_mask():
    assert train(Obedient(), Masked, 20).summary["steps"] == 20
    assert ft.doctor(Obedient(), Masked, steps=100, seconds=1, quiet=True).bottleneck
