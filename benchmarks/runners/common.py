"""What every runner shares: its arguments, its stopwatch and the synthetic dataset.

A runner trains one library on one workload in a process of its own, and prints one line of JSON.
It runs in the peer's virtual environment, so this file needs only NumPy.
"""

import argparse
import json
import time

import numpy as np

# The steady rate leaves out this share of a run, which holds the warm-up and any compiling.
WARM_SHARE = 0.25


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("work")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--variant", default="")
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def report(steps_per_second: float) -> None:
    print(json.dumps({"rate": steps_per_second}))


class Stopwatch:
    """The rate between the first tick after the warm share of a run and the last tick."""

    def __init__(self, steps: int) -> None:
        self.warm_steps = steps * WARM_SHARE
        self.ticks: list[tuple[int, float]] = []

    def tick(self, step: int) -> None:
        if step >= self.warm_steps:
            self.ticks[1:] = [(step, time.perf_counter())]

    def rate(self) -> float:
        (first_step, start), (last_step, end) = self.ticks
        return (last_step - first_step) / (end - start)


def synthetic_log(discrete: bool = False, rows: int = 100_000) -> dict[str, np.ndarray]:
    """Random transitions of HalfCheetah's size. The cost of an update does not depend on values."""
    rng = np.random.default_rng(0)
    actions = rng.uniform(-1, 1, size=(rows, 6)).astype(np.float32)
    return {
        "observations": rng.normal(size=(rows, 17)).astype(np.float32),
        "actions": actions.argmax(1) if discrete else actions,
        "rewards": rng.normal(size=rows).astype(np.float32),
        "terminations": np.zeros(rows, bool),
        "truncations": np.arange(1, rows + 1) % 1000 == 0,
    }
