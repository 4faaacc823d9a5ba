"""The form that programs have on a GPU, run on a CPU. `make gpu-budget` compiles it for a GPU."""

import dataclasses
import itertools
import re
import types

import jax
import numpy as np
import pytest
from toys import PLANNERS, Tally, assert_same_arrays, make_loop, small, train

import fulltilt as ft
from fulltilt import algos
from fulltilt.core.plan import Plan, Stage
from fulltilt.engine.blocks import FixedLengths
from fulltilt.engine.schedule import UpdateSchedule
from fulltilt.replay import checkpoints
from fulltilt.samplers.transitions import TransitionSampler
from fulltilt.system import backend, cuda, jax_internals, target, trace_cache

DRAW = np.random.default_rng(0)
LOG = ft.Dataset.from_arrays(
    observations=DRAW.normal(size=(50, 3)),
    actions=DRAW.uniform(-1, 1, (50, 2)),
    rewards=DRAW.normal(size=50),
    terminations=np.arange(50) % 10 == 9,
)
SOURCES = {
    **dict.fromkeys(["bc", "td3bc", "iql", "cql", "awac", "rebrac", "dt"], LOG),
    **dict.fromkeys(["bear", "crr", "plas", "prdc", "mopo", "combo"], LOG),
    **dict.fromkeys(["dqn", "rainbow", "pqn", "bcq", "vtrace", "r2d2"], "CartPole-v1"),
    **dict.fromkeys(PLANNERS, "VariedPendulum-v0"),
}
VARIANTS = {
    "sac, host loop": ("sac", {}, {"twin": False, "lag": 8}),
    "td3, several updates": ("td3", {"updates_per_step": 3.5, "policy_delay": 3}, {}),
    "td3bc, streamed": ("td3bc", {}, {"stream": True}),
    "qprop, host loop": ("qprop", {"critic_first": True}, {"twin": False}),
    "ppo, target_kl": ("ppo", {"target_kl": 1e-6}, {}),
    "tmcl, specialising": ("tmcl", {"shared_iterations": 0, "updates_per_iteration": 0}, {}),
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setenv(target.EMULATION, "1")


def after_blocks(algo, source, lengths, **options):
    loop = make_loop(algo, source, kernels="plain", **options)
    for length in lengths:
        loop.advance(length)
    arrays = {name: np.array(array) for name, array in loop.snapshot().items()}
    loop.close()
    return arrays, loop


@pytest.mark.parametrize("case", [*algos.CLASSES, *VARIANTS])
@pytest.mark.every(20)
def test_it_learns_what_the_cpus_form_does_with_no_loop_that_waits(case, monkeypatch):
    name, settings, options = VARIANTS.get(case, (case, {}, {}))
    if name in ("trpo", "qprop", "ipg"):
        # With the usual damping, conjugate gradient on so few rows magnifies any rounding.
        settings = settings | {"cg_damping": 1.0}
    algo, source = small(name, **settings), SOURCES.get(name, "Pendulum-v1")
    monkeypatch.setattr("fulltilt.engine.blocks.LONGEST", 12)
    # Rounding grows quickly where a few rows fit a whole network.
    lengths = (3, 47) if algo.plan().rollout_length == 1 else (2, 1 + (name not in PLANNERS))
    expected, _ = after_blocks(algo, source, lengths, **options)
    monkeypatch.setenv(target.EMULATION, "1")
    found, loop = after_blocks(algo, source, lengths, **options)
    assert loop.program.schedule.updates_after(loop.iteration) > 0
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_allclose(found[key], array, rtol=0.02, atol=2e-3, err_msg=key)
    for program in loop.compiled_block.programs.values():
        lines = program.as_text().splitlines()
        # JAX draws random numbers with a loop on a CPU, which has a fixed length too.
        unknown = [x for x in lines if " while(" in x and "known_trip_count" not in x]
        assert len(unknown) == (case == "tmcl, specialising")
        assert not re.search("callback|infeed|outfeed", program.as_text().partition("ENTRY")[2])


@pytest.mark.parametrize(
    "timing",
    [
        {"updates_per_step": 0.25},
        {"updates_per_step": 1.5, "delay": 2},
        {"updates_per_step": 0.37},
        {"delay": 50},
        {"start": 130, "stop": 400, "every": 3},
    ],
)
def test_the_programs_of_a_block_make_exactly_the_scheduled_calls(timing, monkeypatch):
    monkeypatch.setattr(backend, "compile_for", lambda *_, **__: None)
    stage = Stage(print, TransitionSampler(2, 0.9), **timing)
    schedule = UpdateSchedule(Plan((stage,), buffer_size=9, learning_starts=21), offline=False)
    program = types.SimpleNamespace(
        schedule=schedule,
        gpu=cuda.GpuOptions(),
        update_cost=0,
        task=types.SimpleNamespace(steps=1000),
    )
    block = FixedLengths(program, None, print, ((),), 64, None, None)
    compiled = set(block.programs)
    for first, count in [(0, 1000), (7, 300), (399, 70)]:
        lengths = list(block.lengths(first, count))
        made = [calls for length in lengths for calls in length.cycle * length.repeats]
        assert made == [schedule.calls_in(first + n) for n in range(count)]
        assert set(lengths) <= compiled
        for length, start in zip(
            lengths,
            itertools.accumulate((x.iterations for x in lengths), initial=first),
            strict=False,
        ):
            before, together = schedule.calls_by(stage, start), length.calls_of(0, stage.delay)
            due = [(before + n + 1) % stage.delay == 0 for n in range(together.number)]
            assert due == [(together.phase + n + 1) % stage.delay == 0 for n in range(len(due))]
    assert len(compiled) <= 6
    assert (len(list(block.lengths(128, 256))) < 256) == (schedule.period <= 64)


@pytest.mark.every(3)
def test_a_reproducible_run_is_the_same_however_it_is_cut_and_has_one_program(as_on_a_gpu):
    whole, loop = after_blocks(small("td3bc"), LOG, [70], reproducible=True)
    assert_same_arrays(whole, after_blocks(small("td3bc"), LOG, [1, 66, 3], reproducible=True)[0])
    assert {length.iterations for length in loop.compiled_block.programs} == {1}
    options = jax_internals.gpu_options(loop.program.gpu)
    assert options["xla_gpu_exclude_nondeterministic_ops"]


@pytest.mark.every(3)
def test_a_run_moves_between_the_two_forms_with_its_filled_rows(monkeypatch):
    monkeypatch.setattr(checkpoints, "_CHUNK_BYTES", 100)
    algo = Tally(buffer_size=50)
    expected = train(algo, "Pendulum-v1", 60).dataset()
    monkeypatch.setenv(target.EMULATION, "1")
    train(algo, "Pendulum-v1", 47, out="run")
    monkeypatch.delenv(target.EMULATION)
    found = ft.resume("run", steps=60, algo=algo, quiet=True).dataset()
    np.testing.assert_allclose(found.observations, expected.observations, atol=1e-4)
    np.testing.assert_array_equal(found.actions, expected.actions)


@pytest.mark.parametrize(("precision", "is_exact"), [("float32", True), ("tf32", False)])
def test_float32_on_a_gpu_is_not_tf32(precision, is_exact):
    loop = make_loop(small("td3bc"), LOG, begun=False)
    program = dataclasses.replace(loop.program.plain, precision=precision)

    def update(state, batch):
        return program.step(0, state, batch, np.uint32(0), 0)[0]

    with target.tracing_for("gpu"):
        traced = jax.jit(update).trace(program.state_shapes, program.batch_shapes(0))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert {"HIGHEST" in line for line in products} == {is_exact}


@pytest.mark.fault("cache key")
def test_a_stored_trace_for_a_gpu_is_one_for_cuda():
    client = types.SimpleNamespace(platform_version="PJRT C API\ncuda 13000")
    device, shapes = types.SimpleNamespace(platform="gpu", client=client), (np.float32(0),)
    stored = trace_cache.traced_once(
        "double", lambda x: 2 * x, jax.eval_shape(lambda: shapes), 0, device
    )
    assert (
        "multiply" in jax.jit(stored).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    )


@pytest.mark.every(4)
def test_the_least_of_stacked_critics_has_a_finite_gradient(as_on_a_gpu):
    """With `q.min(0)`, unoptimised code gave the actor a gradient of NaN at step 86."""
    loop = make_loop(small("sac"), "Pendulum-v1", reproducible=True)
    loop.advance(150)
    assert loop.is_finite()
