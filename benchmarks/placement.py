"""The default placement beside every other, and beside plain JAX, on the workloads of speed.py.

Name some for only those. A run is planned for a million steps, and timed for its first few seconds.
"""

import itertools
import statistics
import sys
import tempfile
from pathlib import Path

import pages
from speed import CORES, TURNS, WORK

import fulltilt as ft
from fulltilt.runs import files

sys.path.append(str(Path(__file__).parent / "runners"))
from common import Stopwatch
from run_fulltilt import workload

CHOICES = ("threads", "workers", "act_on")
PLAIN = {"kernels": "plain"}


def timed(name: str, placed: dict, steps: int) -> tuple[float, dict]:
    """The steady rate, and the run's configuration."""
    watch = Stopwatch(steps)

    def tick(row: dict) -> bool:
        watch.tick(row["steps"])
        return row["steps"] >= steps

    with tempfile.TemporaryDirectory() as scratch:
        options = {"log_every": steps // 4, "callback": tick, "out": scratch, **placed}
        ft.train(**workload(name), steps=1_000_000, **options)
        return watch.rate(), files.read_json(Path(scratch, "config.json"))


def by_hand(name: str, config: dict) -> list[dict]:
    plan, on_host = workload(name)["algo"].plan(), config["loop"] in ("stepped", "actors")
    workers = {0, 1, CORES} if on_host and plan.num_envs > 1 else {0}
    places = [(threads, "cpu") for threads in {1, CORES}]
    places += [(CORES, "learner")] * (on_host and "ALE/" in config["source"]["name"])
    return [
        {"threads": threads, "workers": count, "act_on": side}
        for (threads, side), count in itertools.product(places, workers)
    ]


def described(placed: dict) -> str:
    words = [f"--threads {placed['threads']}"]
    words += [f"--workers {placed['workers']}"] * bool(placed["workers"])
    return f"`{' '.join(words + ['--act-on learner'] * (placed['act_on'] != 'cpu'))}`"


def measure(name: str) -> tuple[list[str], list[str]]:
    """After one turn of all, the default, the best other one and plain JAX take the rest."""
    steps = WORK[name].short_steps
    rate, config = timed(name, {}, steps)
    default = {choice: config["options"][choice] for choice in CHOICES}
    others = [(timed(name, x, steps)[0], x) for x in by_hand(name, config) if x != default]
    first, other = max(others, key=lambda pair: pair[0])
    turns = [[rate, first, timed(name, PLAIN, steps)[0]]]
    turns += [[timed(name, x, steps)[0] for x in ({}, other, PLAIN)] for _ in range(TURNS - 1)]
    print(name, turns, file=sys.stderr)
    ours, theirs, plain = map(statistics.median, zip(*turns, strict=True))
    gain = [
        config["options"]["kernels"],
        f"{plain:,.0f}",
        f"{ours:,.0f}",
        f"**{ours / plain:.2f}x**",
    ]
    return [described(default), described(other), f"**{ours / theirs:.2f}**"], gain


if __name__ == "__main__":
    headers = {
        "placement": ["The default", "The best other", "Default over other"],
        "kernels": ["Its kernels", "Plain, steps/s", "The default", "Gain"],
    }
    titles = [x.title for x in WORK.values()]
    for name in sys.argv[1:] or WORK:
        for (table, header), cells in zip(headers.items(), measure(name), strict=True):
            row = [WORK[name].title, *cells, pages.machine()]
            pages.publish("benchmarks.md", table, ["Work", *header, "Machine"], [row], titles)
