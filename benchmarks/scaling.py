"""That the rate does not depend on the buffer's size, nor memory on the run's length.

The networks are small, so that replay is as large a share of the work as it gets.
"""

import multiprocessing
import statistics
import sys
import tempfile
from pathlib import Path

import pages
import psutil

import fulltilt as ft

sys.path.append(str(Path(__file__).parent / "runners"))
from common import Stopwatch

SMALL, LARGE = 5_000, 500_000
LOOPS = {"fused": True, "stepped": False}


def rate(twin: bool, size: int) -> float:
    """With the buffer full: the run fills it with random actions before it is timed."""
    updates = 20_000 if twin else 12_000
    algo = ft.DDPG(hidden=(64, 64), batch_size=64, buffer_size=size, learning_starts=size)
    watch = Stopwatch(updates)
    ft.train(
        algo,
        "Pendulum-v1",
        steps=size + updates,
        twin=twin,
        eval_every=0,
        log_every=2_000,
        callback=lambda row: watch.tick(row["updates"]),
        quiet=True,
    )
    return watch.rate()


def memory(twin: bool) -> tuple[float, float]:
    """Resident megabytes after a tenth of a run and at its end, with evaluation and saving on."""
    algo, seen = ft.DDPG(hidden=(64, 64), batch_size=64, buffer_size=SMALL), []
    with tempfile.TemporaryDirectory() as folder:
        ft.train(
            algo,
            "Pendulum-v1",
            steps=200_000,
            twin=twin,
            out=folder,
            eval_every=5_000,
            log_every=1_000,
            checkpoint_seconds=1,
            callback=lambda row: seen.append(psutil.Process().memory_info().rss / 1e6),
            quiet=True,
        )
    return max(seen[: len(seen) // 10]), max(seen)


def main() -> None:
    rows = []
    for name, twin in LOOPS.items():
        turns = [[rate(twin, size) for size in (SMALL, LARGE)] for _ in range(3)]
        small, large = map(statistics.median, zip(*turns, strict=True))
        # A process of its own, so that the runs above leave it nothing to reuse.
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            early, late = pool.apply(memory, (twin,))
        change = f"{large:,.0f} ({large / small - 1:+.1%})"
        rows.append([name, f"{small:,.0f}", change, f"{early:,.0f} MB", f"{late:,.0f} MB"])
    header = ["Loop", f"Steps/s, buffer of {SMALL:,}", f"Buffer of {LARGE:,}"]
    header += ["Peak memory by 20,000 steps", "By 200,000", "Machine"]
    pages.publish("benchmarks.md", "scaling", header, [[*row, pages.machine()] for row in rows])


if __name__ == "__main__":
    main()
