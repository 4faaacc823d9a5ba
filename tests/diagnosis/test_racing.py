"""Judging a remedy by its time to a return, and looking inside a run's slow phase."""

import math
import time

import pytest
from toys import Counter, small

import fulltilt as ft
from fulltilt.diagnosis import racing
from fulltilt.diagnosis.racing import Curve
from fulltilt.diagnosis.remedies import Remedy
from fulltilt.envs.environment import Environment
from fulltilt.system import processor
from fulltilt.training.request import RunRequest
from fulltilt.training.trials import probes


def curves(*returns):
    return [Curve(list(range(1, len(x) + 1)), list(x)) for x in returns]


def test_the_mark_is_near_what_every_seed_held_and_absent_without_progress():
    rising = curves([0, 50, 100, 100], [0, 100, 200, 200], [0, 900, 100, 120])
    assert racing.mark_for(rising) == 90
    assert [curve.time_to(90) for curve in rising] == [3, 2, 2]
    assert racing.mark_for(curves([0, 9, 9], [10, 12, 11], [5, 20, 20])) is None


@pytest.mark.parametrize(
    ("times", "verdict", "speedup"),
    [
        ([4, 5, 7], "faster", 2),
        ([4, 5, 9], "cannot tell", 2),
        ([13, math.inf, math.inf], "slower", None),
        ([math.nan] * 3, "cannot tell", None),
    ],
)
def test_a_verdict_needs_every_seed(times, verdict, speedup):
    race = racing.judged(-200, [8, 10, 12], times)
    assert (race.verdict, race.speedup) == (verdict, speedup)
    assert verdict in str(race)


@pytest.mark.learns
@pytest.mark.every(8)
def test_a_remedy_that_stops_the_learning_does_not_win(monkeypatch):
    monkeypatch.setattr(racing, "mark_for", lambda curves: min(max(x.returns) for x in curves))
    request = RunRequest.of(ft.PPO.preset("fast"), "CartPole-v1", {"steps": 25_600})
    remedy = Remedy({"learning_rate": 1e-9}, changes_learning=True)
    outcome = racing.run(request, [remedy], [1e6, 1e6], time.perf_counter() + 600, print)
    assert outcome.races[0].seconds == [None] * 3
    assert outcome.races[0].verdict == "slower"


class Dawdling(Counter):
    def step(self, action):
        time.sleep(0.003)
        return super().step(action)


def test_a_slow_environments_own_line_is_found():
    env = Environment(Dawdling)
    probes.environment(env, ft.PPO())
    assert probes.environment_lines(env)[0].text == "time.sleep(0.003)"
    env.close()


@pytest.mark.parametrize(("queued", "works"), [(0, False), (0.9, True)])
def test_waiting_for_a_core_is_not_waiting_for_input(queued, works, monkeypatch):
    monkeypatch.setattr(processor, "queued_seconds", lambda: queued * time.perf_counter())
    env = Environment(Dawdling)
    assert (probes.environment(env, ft.PPO()).cpu_fraction > 0.5) == works
    env.close()


@pytest.mark.every(6)
def test_a_folder_of_seeds_shows_the_phases_of_its_fused_loop():
    ft.sweep(
        small("dqn"), "CartPole-v1", steps=400, seeds=2, vectorise=True, out="seeds", quiet=True
    )
    found = ft.doctor("seeds")
    assert min(found.shares[x] for x in ("environment", "learner")) > 0
    assert "2 runs together" in found.findings[0]
