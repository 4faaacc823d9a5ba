"""The measurements of gpu.py. Each runs in a process of its own, and prints one line of JSON."""

import dataclasses
import hashlib
import json
import os
import sys
import time
from typing import Any
from unittest import mock

import jax
import numpy as np
from gpu_cases import DEFAULTS, LOG, PONG, Case, compiled_loop

import fulltilt as ft
from fulltilt.core import settings
from fulltilt.engine import flops
from fulltilt.engine.loops.base import Loop
from fulltilt.profiling.gpus import Gpus
from fulltilt.system import backend, jax_internals, target, trees
from fulltilt.training.autotune import timings

TIMED = {
    "TD3+BC, batch 1024": Case("td3bc", LOG, settings={"batch_size": 1024}),
    "SAC, Pendulum": DEFAULTS["sac"],
    "Rainbow, Pong": Case(
        "rainbow", PONG, "canonical", {"learning_starts": 200, "buffer_size": 20_000}
    ),
    "PPO, fast-gpu": DEFAULTS["ppo"]._replace(preset="fast-gpu"),
    "SAC, fast-gpu": DEFAULTS["sac"]._replace(preset="fast-gpu"),
}
# For the comparison with a CPU, so that it compiles quickly. Each algorithm takes those it has.
SMALL = {
    "hidden": (32, 32),
    "critic_hidden": (32, 32),
    "num_envs": 8,
    "batch_size": 8,
    "minibatch_size": 32,
    "buffer_size": 2000,
    "learning_starts": 64,
    "epochs": 2,
    "autoencoder_hidden": (32, 32),
    "model_hidden": (32, 32),
    "phi_steps": 2,
    "layers": 1,
    "updates_per_iteration": 8,
    # With the usual damping, conjugate gradient on so few rows magnifies any rounding.
    "cg_damping": 1.0,
}
SECONDS, BLOCK_SECONDS = 2.0, 0.2


def machine() -> dict[str, Any]:
    device = jax.devices()[0]
    return {"platform": device.platform, "name": device.device_kind, "jax": jax.__version__}


def speed(name: str, device: str, options: dict[str, Any], timed: bool) -> dict[str, Any]:
    """Without `timed`, this only fills the cache of compiled programs."""
    with compiled_loop(TIMED[name], 100_000_000, device=device, **options) as loop, Gpus() as gpus:
        loop.begin(0)
        if not timed:
            return {}
        program, schedule, length = loop.program, loop.program.schedule, 1
        loop.advance(schedule.first_replay_iteration + 1)
        while _seconds(loop.advance, length) < BLOCK_SECONDS:
            length *= 2
        first, seconds = loop.iteration, 0.0
        while seconds < SECONDS:
            seconds += _seconds(loop.advance, length)
            # NVML averages over up to a second, so earlier readings would include the start.
            if seconds > 1:
                gpus.sample()
        steps = [n * schedule.steps_per_iteration for n in (first, loop.iteration)]
        work = flops.of_run(program.plain, steps[1]) - flops.of_run(program.plain, steps[0])
        return {
            "steps": (steps[1] - steps[0]) / seconds,
            "precision": program.precision,
            "busy": gpus.read()[0].busy if device == "gpu" and gpus.read() else None,
            "of_peak": work / seconds / timings.peak_flops(device, program.precision),
        }


def _seconds(work: Any, *arguments: Any) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def small(name: str) -> Case:
    case = DEFAULTS[name]
    known = {field.name for field in settings.fields(type(case.algo()))}
    changes = {key: value for key, value in SMALL.items() if key in known}
    if case.algo().plan().rollout_length > 1:
        changes["rollout_length"] = 8
    return case._replace(settings=changes)


def difference_from_cpu(name: str, device: str) -> float:
    """How far the first updates' change to the weights is from a CPU's, relative to that change."""

    def change(**options: Any) -> np.ndarray:
        with compiled_loop(small(name), 1, precision="float32", threads=1, **options) as loop:
            loop.begin(0)
            before, schedule = _trained_weights(loop), loop.program.schedule
            while schedule.updates_after(loop.iteration) < 4:
                loop.advance(1)
            return _trained_weights(loop) - before

    expected = change(device="cpu", kernels="plain")
    with _in_gpu_form():
        found = change(device=device)
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _trained_weights(loop: Loop) -> np.ndarray:
    arrays = trees.to_arrays(loop.learner.state)
    return np.concatenate([x.ravel() for name, x in arrays.items() if ".net." in f".{name}."])


def policy_digest(name: str, device: str, reproducible: bool, out: str, part: str) -> str:
    """A digest of the policy after the "whole" of a run, its "first" half, or the "rest"."""
    with _in_gpu_form():
        if part == "rest":
            run = ft.resume(out, quiet=True)
        else:
            case = small(name)
            run = ft.train(
                dataclasses.replace(case.algo(), num_envs=1),
                case.opened_source(),
                steps=600,
                out=out,
                device=device,
                reproducible=reproducible,
                eval_episodes=1,
                callback=lambda row: part == "first" and row["steps"] >= 300,
                quiet=True,
            )
    assert (run.summary["steps"] == 600) == (part != "first")
    return hashlib.sha256(b"".join(x.tobytes() for x in run.policy.arrays.values())).hexdigest()


def vectorised_seeds(device: str, out: str) -> int:
    case = small("ddpg")
    with _in_gpu_form():
        group = ft.sweep(
            case.algo(),
            case.source,
            steps=400,
            seeds=4,
            eval_every=0,
            vectorise=True,
            device=device,
            out=out,
        )
    assert not group.failures, group.failures
    return len(group.runs())


def ria_forecast(device: str) -> float:
    found = ft.doctor(ft.RIA.preset("paper"), "VariedPendulum-v0", device=device, seconds=10)
    return found.seconds


def _in_gpu_form() -> Any:
    """With no GPU, the CPU runs a GPU's programs. With one, this changes nothing."""
    emulated = backend.find_devices("auto")[0].platform == "cpu"
    return mock.patch.dict(os.environ, {target.EMULATION: str(int(emulated))})


if __name__ == "__main__":
    function, *arguments = json.loads(sys.argv[1])
    if function not in ("speed", "ria_forecast"):
        # A check takes a few steps, so a CPU would spend its time on optimising them.
        jax_internals.CPU_OPTIONS = jax_internals.QUICK_CPU_OPTIONS
    print(json.dumps(globals()[function](*arguments)))
