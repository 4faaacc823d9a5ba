"""The workloads that the GPU benchmarks share. None needs a file or a network."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import fulltilt as ft
from fulltilt import algos
from fulltilt.core.algorithm import Algorithm
from fulltilt.engine.loops.base import Loop
from fulltilt.runs.options import Options
from fulltilt.runs.progress import Display
from fulltilt.training.request import RunRequest
from fulltilt.training.setup.build_loop import build_loop
from fulltilt.training.setup.context import RunContext
from fulltilt.training.setup.resolve import resolve

PONG, LOG, DISCRETE_LOG = "ALE/Pong-v5", "a log", "a log of discrete actions"
_ALGORITHMS_FOR = {
    LOG: "td3bc bc iql cql calql awac rebrac bear crr plas prdc mopo combo dt",
    DISCRETE_LOG: "bcq",
    "Pendulum-v1": "sac td3 ddpg tqc crossq vmpo vpg trpo qprop ipg stein",
    "CartPole-v1": "ppo mappo dqn rainbow pqn vtrace r2d2",
    "VariedPendulum-v0": "cadm tmcl ria",
}


class Case(NamedTuple):
    algorithm: str
    source: str
    preset: str | None = None
    settings: dict[str, Any] = {}  # noqa: RUF012
    options: dict[str, Any] = {}  # noqa: RUF012

    def algo(self) -> Algorithm:
        kind = algos.named(self.algorithm)
        return kind.preset(self.preset, **self.settings) if self.preset else kind(**self.settings)

    def opened_source(self) -> Any:
        return (
            _log(self.source == DISCRETE_LOG) if self.source in (LOG, DISCRETE_LOG) else self.source
        )


# Every algorithm, with its default settings.
DEFAULTS = {
    name: Case(name, source) for source, names in _ALGORITHMS_FOR.items() for name in names.split()
}
assert DEFAULTS.keys() == algos.CLASSES.keys(), "Give each algorithm a source in gpu_cases.py."


def _log(discrete: bool) -> ft.Dataset:
    """Random numbers in the shapes of a HalfCheetah log."""
    draw, rows = np.random.default_rng(0), 100_000
    return ft.Dataset.from_arrays(
        observations=draw.normal(size=(rows, 17)),
        actions=draw.integers(6, size=rows) if discrete else draw.uniform(-1, 1, (rows, 6)),
        rewards=draw.normal(size=rows),
        terminations=np.arange(rows) % 1000 == 999,
    )


@contextlib.contextmanager
def compiled_loop(case: Case, steps: int | None = None, **options: Any) -> Iterator[Loop]:
    """The loop that `train` would build, before it has a state."""
    chosen = Options(**{"eval_every": 0, "workers": 0, **case.options, **options})
    request = RunRequest(case.algo(), case.opened_source(), options=chosen, steps=steps)
    with RunContext(None, Display(quiet=True)) as context:
        loop = build_loop(resolve(context, request), context.clock)
        context.callback(loop.close)
        yield loop
