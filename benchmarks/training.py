"""Runs from the command line. They are kept in benchmarks/.runs, and continued, not repeated."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pages

RUNS = pages.ROOT / "benchmarks" / ".runs"
DATA = Path(os.environ.get("FULLTILT_DATA", ".")).resolve()


def fulltilt(*arguments: object) -> str:
    command = [sys.executable, "-m", "fulltilt", *map(str, arguments)]
    # From there, an example's environment can be named as `module:Id`.
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=pages.ROOT / "examples")
    return done.stdout.decode()


def summary(folder: Path) -> dict:
    return json.loads((folder / "summary.json").read_text())


def trained(name: str, command: str, *more: object) -> Path:
    folder = RUNS / name
    if not folder.exists():
        words = [DATA / word if word.endswith(".h5") else word for word in command.split()]
        fulltilt("train", *words, *more, "--out", folder)
    elif summary(folder)["status"] != "finished":
        fulltilt("resume", folder)
    return folder


def score(folder: Path, env: str | None, episodes: int = 100) -> float:
    """The final policy's mean return. The seed is no run's, so these episodes are new to it."""
    result = folder / "score.json"
    if not result.exists():
        flags = [f"--episodes={episodes}", "--seed=1000", *([f"--env={env}"] if env else [])]
        result.write_text(fulltilt("eval", folder, *flags, "--json"))
    return json.loads(result.read_text())["mean"]
