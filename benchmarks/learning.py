"""Trains each algorithm from the command line, and scores its final policy on 100 real episodes.

Runs are kept in benchmarks/.runs, and one that is already there is continued, not repeated.
Name cases to train only those.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pages

RUNS = pages.ROOT / "benchmarks" / ".runs"
DATA = Path(os.environ.get("FULLTILT_DATA", "."))


class Case(NamedTuple):
    command: str
    mark: float
    seeds: int = 3
    env: str | None = None


CASES = {
    "ppo-cartpole": Case("ppo CartPole-v1 --steps 100000", 475),
    "dqn-cartpole": Case("dqn CartPole-v1 --steps 100000", 475),
    "sac-pendulum": Case("sac Pendulum-v1 --steps 20000", -200),
    "td3-pendulum": Case("td3 Pendulum-v1 --steps 20000", -200),
    "ddpg-pendulum": Case("ddpg Pendulum-v1 --steps 20000", -200),
    **{
        f"{name}-pendulum": Case(
            f"{name} d3rlpy_pendulum.h5 --steps 10000", -200, env="Pendulum-v1"
        )
        for name in ("td3bc", "iql", "awac", "rebrac", "cql")
    },
    "cql-cartpole": Case("cql d3rlpy_cartpole.h5 --steps 20000", 450, env="CartPole-v1"),
    "sac-halfcheetah": Case("sac HalfCheetah-v5 --steps 1000000", 8000, seeds=1),
    "ppo-halfcheetah": Case(
        "ppo HalfCheetah-v5 --steps 1000000 --preset zoo-halfcheetah", 4000, seeds=1
    ),
}


def fulltilt(*arguments: object) -> str:
    command = [sys.executable, "-m", "fulltilt", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def score(name: str, seed: int) -> float:
    case, folder = CASES[name], RUNS / f"{name}-{seed}"
    result = folder / "score.json"
    if not result.exists():
        if folder.exists():
            fulltilt("resume", folder)
        else:
            words = [DATA / word if word.endswith(".h5") else word for word in case.command.split()]
            fulltilt("train", *words, "--seed", seed, "--out", folder)
        env = ["--env", case.env] if case.env else []
        # The seed is none of the runs', so these episodes were not seen in periodic evaluation.
        result.write_text(fulltilt("eval", folder, *env, "--episodes=100", "--seed=1000", "--json"))
    return json.loads(result.read_text())["mean"]


def main(names: list[str]) -> None:
    header = ["`fulltilt train ...`", "Seeds 0, 1, 2", "Median", "Mark", "Machine"]
    order = [f"`{case.command}`" for case in CASES.values()]
    for name in names or CASES:
        case = CASES[name]
        scores = [score(name, seed) for seed in range(case.seeds)]
        each = "; ".join(f"{value:,.1f}" for value in scores)
        median = f"**{statistics.median(scores):,.1f}**"
        row = [f"`{case.command}`", each, median, f"{case.mark:,}", pages.machine()]
        pages.publish("benchmarks.md", "learning", header, [row], order)


if __name__ == "__main__":
    main(sys.argv[1:])
