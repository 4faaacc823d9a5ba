"""What is chosen where there is a GPU. The card is a stand-in, and nothing runs on it."""

import logging
import os
import types

import jax
import numpy as np
import pytest
from toys import box, small, train

import fulltilt as ft
from fulltilt.core.actions import ActionSpec
from fulltilt.core.algorithm import Task
from fulltilt.core.errors import InputError
from fulltilt.core.spaces import ObservationSpec
from fulltilt.kernels import library
from fulltilt.runs.auto.problem import Problem
from fulltilt.runs.auto.recipes import recipe_for
from fulltilt.runs.options import Options
from fulltilt.sweeps.executors.ray_tasks import gpu_request
from fulltilt.system import backend, cuda
from fulltilt.training.autotune import tuning
from fulltilt.training.setup import sources
from fulltilt.training.setup.resolve import configure


@pytest.fixture
def chosen(monkeypatch):
    """The options for a run, where an update and a step of acting take the given seconds."""
    card = types.SimpleNamespace(
        platform="gpu",
        compute_capability="9.0",
        memory_stats=lambda: {"bytes_limit": 12e9, "bytes_in_use": 0},
    )
    cpus = jax.devices("cpu")
    monkeypatch.setattr(backend, "find_devices", lambda name: cpus if name == "cpu" else [card])

    def chosen(algo, source, update=None, acting=None, capability="9.0", steps=10**6, **options):
        def timing(seconds):
            def measure(program, *rest):
                name = "graphs" if program.gpu.loops_in_graphs else rest[-1].platform
                if isinstance(found := (seconds or {}).get(name, 1e-9), Exception):
                    raise found
                return found

            return measure

        card.compute_capability = capability
        monkeypatch.setattr(tuning, "_update_seconds", timing(update))
        monkeypatch.setattr(tuning, "_fused_acting_seconds", timing(acting))
        source = sources.open_source(source)
        task = Task(*sources.spaces_of(source), steps)
        return configure(algo, task, source, None, 0, Options(**options), print).options

    return chosen


def test_a_gpu_that_updates_faster_but_acts_slower_is_not_chosen(chosen):
    update = {"cpu": 2, "gpu": 1, "graphs": 1}
    assert chosen(ft.PPO(), "CartPole-v1", update).device == "auto"
    # An update of PPO follows 6.4 steps.
    assert chosen(ft.PPO(), "CartPole-v1", update, {"gpu": 0.2}).device == "cpu"


@pytest.mark.parametrize(
    ("graphs", "options", "expected"),
    [
        (0.5, {}, True),
        (0.99, {}, False),
        (jax.errors.JaxRuntimeError("not supported"), {}, False),
        (0.5, {"steps": 5000}, False),
        (0.5, {"reproducible": True}, False),
        (2.0, {"loops_in_graphs": True}, True),
    ],
)
def test_loops_are_cuda_graphs_where_a_timing_favours_that(graphs, options, expected, chosen):
    found = chosen(ft.SAC(), "Pendulum-v1", {"gpu": 1, "graphs": graphs}, device="gpu", **options)
    assert found.loops_in_graphs is expected


def test_precision_follows_the_card_and_no_kernels_are_built_for_it(chosen, monkeypatch):
    monkeypatch.setattr(library, "load", lambda *_: pytest.fail("The kernels were loaded."))

    def precision(**given):
        return chosen(ft.SAC(), "Pendulum-v1", device="gpu", **given).precision

    assert (precision(), precision(capability="7.5")) == ("tf32", "float32")
    assert [precision(precision=x) for x in ("float32", "bfloat16")] == ["float32", "bfloat16"]
    with pytest.raises(InputError, match="Ampere"):
        precision(capability="7.5", precision="tf32")


def test_a_cpu_refuses_tf32():
    with pytest.raises(InputError, match="Use float32 or bfloat16"):
        train(small("sac"), "Pendulum-v1", 1, precision="tf32")


@pytest.mark.parametrize(("buffer_size", "compress"), [(50_000, False), (200_000, True)])
def test_a_replay_of_images_stays_on_the_card_if_it_fits(buffer_size, compress, chosen):
    algo = ft.DQN.preset("atari", buffer_size=buffer_size)
    assert chosen(algo, "ALE/Pong-v5", device="gpu", act_on="cpu").compress is compress


@pytest.mark.parametrize(
    ("facts", "preset"),
    [
        ({"is_compiled": True}, "fast-gpu"),
        ({"is_compiled": True, "has_gpu": False}, "fast"),
        ({"is_compiled": True, "steps": 50_000}, "fast"),
        ({"is_compiled": True, "fixed_copies": 8}, "fast"),
        ({}, "fast"),
        ({"rows": 1_000_000}, "fast-gpu"),
        ({"rows": 5_000}, "fast"),
    ],
)
def test_auto_fills_a_gpu_where_the_source_can_and_says_that_is_untimed(facts, preset):
    spaces = ObservationSpec.of(box(3)), ActionSpec.of(box(1, -1, 1))
    recipe = recipe_for(Problem(*spaces, cores=2, **{"has_gpu": True} | facts))
    assert (recipe.preset, "untimed" in recipe.reason) == (preset, preset == "fast-gpu")


def test_runs_on_ray_share_the_cards_and_their_memory(monkeypatch):
    assert gpu_request("auto", 0, 6) == gpu_request("cpu", 2, 6) == {}
    request = gpu_request("auto", 2, 6)
    assert request["num_gpus"] == 0.3333
    assert request["runtime_env"]["env_vars"] == {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.2500"}
    with pytest.raises(InputError, match="the cluster has none"):
        gpu_request("gpu", 0, 6)
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.1")
    assert cuda.memory_share(3) == {}


def test_a_cuda_plugin_that_finds_no_gpu_is_one_line(caplog):
    error = RuntimeError("jaxlib/cuda/versions.cc:135: operation cuInit(0) failed: NO_DEVICE")
    logging.getLogger("jax._src.xla_bridge").error(
        "Exception when calling %s.initialize()", "jax_plugins.xla_cuda13", exc_info=error
    )
    (record,) = caplog.records
    assert (record.name, record.exc_info) == ("fulltilt", None)
    assert "the CPU is used (NO_DEVICE)" in record.getMessage()


@pytest.mark.every(3)
def test_a_run_is_evaluated_where_jax_has_no_cpu_backend(monkeypatch):
    devices = jax.devices

    def without_cpu(platform=None):
        if platform == "cpu":
            raise RuntimeError("Unknown backend cpu. Available backends are ['cuda']")
        return devices()

    monkeypatch.setattr(jax, "devices", without_cpu)
    run = train(small("dqn"), "CartPole-v1", 30, eval_every=30, eval_episodes=1)
    assert run.policy(np.zeros(4, np.float32)) in (0, 1)
