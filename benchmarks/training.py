"""Runs from the command line. They are kept in benchmarks/.runs, and continued, not repeated."""

import contextlib
import json
import os
import queue
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pages

from fulltilt.kernels import instructions, library
from fulltilt.system.cache import private_cache

RUNS = pages.ROOT / "benchmarks" / ".runs"
RESULTS = pages.ROOT / "benchmarks" / "results"
DATA = Path(os.environ.get("FULLTILT_DATA", ".")).resolve()


@contextlib.contextmanager
def cold() -> Iterator[Path]:
    """An empty compile cache for child processes, and a folder for their runs.

    The native kernels stay, since a machine builds them once for all programs.
    """
    (kernels := private_cache() / "kernels").mkdir(exist_ok=True)
    for name in instructions.runnable()[:1]:
        library.load(name)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=scratch),
    ):
        (private_cache() / "kernels").symlink_to(kernels)
        yield Path(scratch)


def fulltilt(*arguments: object) -> str:
    command = [sys.executable, "-m", "fulltilt", *map(str, arguments)]
    # From there, an example's environment can be named as `module:Id`.
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=pages.ROOT / "examples")
    return done.stdout.decode()


def summary(folder: Path) -> dict:
    return json.loads((folder / "summary.json").read_text())


def words(command: str) -> list[str]:
    return [str(DATA / word) if word.endswith(".h5") else word for word in command.split()]


def trained(name: str, command: str, *more: object) -> Path:
    folder = RUNS / name
    if not folder.exists():
        fulltilt("train", *words(command), *more, "--out", folder)
    elif summary(folder)["status"] not in ("finished", "reached the return"):
        fulltilt("resume", folder)
    return folder


def recorded(study: str, method: str, seed: int, measure: Callable[[], dict]) -> dict:
    """A run's line of results/STUDY.jsonl, which is measured if it is missing.

    These files are the data behind the long studies' tables. Delete one to measure it again.
    """
    path = RESULTS / f"{study}.jsonl"
    for line in path.read_text().splitlines() if path.exists() else []:
        if (found := json.loads(line))["method"] == method and found["seed"] == seed:
            return found
    found = {"method": method, "seed": seed, "machine": pages.machine(), **measure()}
    with path.open("a") as file:
        file.write(json.dumps(found, separators=(",", ":")) + "\n")
    return found


def score(folder: Path, env: str | None, episodes: int = 100) -> float:
    """The final policy's mean return. The seed is no run's, so these episodes are new to it."""
    result = folder / "score.json"
    if not result.exists():
        flags = [f"--episodes={episodes}", "--seed=1000", *([f"--env={env}"] if env else [])]
        result.write_text(fulltilt("eval", folder, *flags, "--json"))
    return json.loads(result.read_text())["mean"]


def one_to_a_core(run: Callable, methods: Iterable[str], seeds: Sequence[int]) -> dict[str, list]:
    """`run(method, seed)` for all of them, with each run on a core of its own."""
    cores = queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    # A thread's children inherit its core.
    with ThreadPoolExecutor(
        cores.qsize(), initializer=lambda: os.sched_setaffinity(0, {cores.get()})
    ) as pool:
        runs = {method: [pool.submit(run, method, seed) for seed in seeds] for method in methods}
    return {method: [future.result() for future in futures] for method, futures in runs.items()}
