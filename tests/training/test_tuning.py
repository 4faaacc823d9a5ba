"""Counting arithmetic, and choosing a place from timings that are given here."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import small

import fulltilt as ft
from fulltilt.core.algorithm import Task
from fulltilt.engine import flops
from fulltilt.engine.program import Program
from fulltilt.runs.options import Options
from fulltilt.system import backend, processor
from fulltilt.training.autotune import timings, tuning
from fulltilt.training.autotune.tuning import Place
from fulltilt.training.setup import loop_choice, sources


def program_of(algo, steps):
    task = Task(*sources.spaces_of(sources.open_source("Pendulum-v1")), steps)
    return Program(algo, task, loop_choice.schedule_of(algo.plan(), "stepped"), "float32")


def test_products_are_counted_through_loops_and_convolutions():
    def five_products(x):
        return jax.lax.scan(lambda x, _: (x @ jnp.ones((4, 4)), None), x, length=5)

    def convolution(x):
        return jax.lax.conv(x, jnp.ones((7, 2, 3, 3)), (1, 1), "VALID")

    assert flops.count(five_products, np.ones((3, 4))) == 5 * 2 * 3 * 4 * 4
    assert flops.count(convolution, np.ones((1, 2, 5, 5))) == 2 * (7 * 3 * 3) * (2 * 3 * 3)
    actor = 2 * (3 * 16 + 16 * 1)
    assert flops.of_acting(program_of(small("ddpg"), 1)) == actor


@pytest.mark.parametrize(
    ("platform", "seconds", "expected"),
    [
        ("cpu", {1: 8, 2: 5, 4: 4.8, 8: 1}, Place("cpu", 2)),
        ("cpu", {1: 8, 2: 4, 4: 2, 8: 1}, Place("cpu", 8)),
        ("gpu", {1: 1, 2: 1, "gpu": 3}, Place("cpu", 1)),
        ("gpu", {1: 8, 2: 8, "gpu": 3}, Place("gpu", 1)),
    ],
)
def test_hardware_is_added_while_it_pays(platform, seconds, expected, monkeypatch):
    def timed(program, index, place):
        return seconds["gpu" if place.platform == "gpu" else place.threads]

    monkeypatch.setattr(processor, "cores", lambda: 8)
    monkeypatch.setattr(
        backend, "find_devices", lambda _: [types.SimpleNamespace(platform=platform)]
    )
    monkeypatch.setattr(tuning, "_update_seconds", timed)
    said, program = [], program_of(ft.DDPG(hidden=(64, 64), batch_size=64), 10_000_000)
    assert tuning.for_learning(program, Options(), said.append) == expected
    assert said[0].endswith(f"so it runs on {expected}.")
    chosen = Options(device=platform, threads=3)
    assert tuning.for_learning(program, chosen, said.append) == Place(platform, 3)


def test_a_large_update_has_a_second_thread_whatever_a_timing_says(monkeypatch):
    monkeypatch.setattr(processor, "cores", lambda: 4)
    monkeypatch.setattr(tuning, "_update_seconds", lambda *_: 1.0)
    place = tuning.for_learning(program_of(ft.DDPG(), 1_000_000), Options(), print)
    assert place == Place("cpu", 2)


def test_a_timing_is_taken_once_for_settings_that_cost_the_same(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    algo, place = small("ddpg"), Place("cpu", 1)
    first = tuning._update_seconds(program_of(algo, 1), 0, place)
    assert first > 0
    assert tuning._action_seconds(program_of(algo, 1), place) > 0
    monkeypatch.setattr(timings, "in_a_loop", lambda *_, **__: 7.0)
    alike, larger = (dataclasses.replace(algo, **x) for x in ({"gamma": 0.5}, {"batch_size": 9}))
    assert tuning._update_seconds(program_of(alike, 1), 0, place) == first
    assert tuning._update_seconds(program_of(larger, 1), 0, place) == 7
    for path in (tmp_path / "fulltilt" / "timings").iterdir():
        path.write_text("{")
    assert tuning._update_seconds(program_of(algo, 1), 0, place) == 7
