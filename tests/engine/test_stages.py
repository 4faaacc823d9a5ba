"""When stages run: `start`, `stop` and `every`, in every kind of loop."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
from toys import Counter, JaxCounter, assert_same_arrays, checkpoint, train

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
        terminations=np.arange(8) == 7,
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
