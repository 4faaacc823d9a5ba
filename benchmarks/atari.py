"""Data-efficient Rainbow's scores and the size of its replay, and the memory of a full buffer.

Name games to train only those, or `memory` for the full buffer alone.
"""

import json
import statistics
import sys
from pathlib import Path

import pages
from training import score, trained

from fulltilt.envs.atari import Game, Rules
from fulltilt.envs.atari_scores import RANDOM_AND_HUMAN

# The score of van Hasselt et al. (2019), and the mark at which a game counts as learned.
GAMES = {
    "KungFuMaster": (14_346.1, 4_000),
    "RoadRunner": (9_600.0, 2_500),
    "MsPacman": (1_204.1, 700),
    "Qbert": (1_152.9, 450),
}
SEEDS, EPISODES = 3, 20


def summary(run: Path) -> dict:
    return json.loads((run / "summary.json").read_text())


def learn(title: str) -> None:
    env = f"ALE/{title}-v5"
    command = f"rainbow {env} --preset data-efficient --steps 100000 --eval-every 0"
    runs = [trained(f"{title}-{seed}", command, "--seed", seed) for seed in range(SEEDS)]
    scores, game = [score(run, env, EPISODES) for run in runs], Game(env, Rules())
    mean, size = statistics.mean(scores), max(summary(run)["replay_bytes"] for run in runs)
    row = [
        title,
        "; ".join(f"{x:,.0f}" for x in scores),
        f"**{mean:,.0f}**",
        f"{game.normalised(mean):.2f}",
    ]
    row += [f"{x:,.0f}" for x in (RANDOM_AND_HUMAN[game.rom][0], *GAMES[title], size / 100_000)]
    header = [
        "Game",
        "Seeds 0, 1, 2",
        "Mean",
        "Normalised",
        "Random",
        "Paper",
        "Mark",
        "Bytes a step",
    ]
    pages.publish("benchmarks.md", "atari", header, [row], list(GAMES))


def fill() -> None:
    """Random play fills the buffer, and then the run learns, evaluates and saves."""
    flags = "--preset canonical --num-envs 4 --learning-starts 1000000 --steps 1002000"
    found = summary(trained("full-buffer", f"rainbow ALE/MsPacman-v5 {flags} --eval-every 1002000"))
    sizes = [f"{found[name] / 1e9:.2f} GB" for name in ("replay_bytes", "peak_memory_bytes")]
    header = ["Replay of 1M steps", "The whole process at its peak", "Machine"]
    pages.publish("benchmarks.md", "atari-memory", header, [[*sizes, pages.machine()]])


if __name__ == "__main__":
    for name in sys.argv[1:] or [*GAMES, "memory"]:
        fill() if name == "memory" else learn(name)
