"""Learning curves of the policy gradients with a critic. Name `cheetah` or `stein` for only one.

Each run has one core to itself, so that as many run at once as there are cores.
"""

import functools
import statistics
import sys
from typing import NamedTuple

import numpy as np
import pages
from matplotlib.figure import Figure
from training import one_to_a_core, summary, trained

from fulltilt.runs import metrics

SEEDS = range(5)


class Study(NamedTuple):
    env: str
    steps: int
    flags: str
    methods: dict[str, str]


STUDIES = {
    "cheetah": Study(
        "HalfCheetah-v5",
        1_000_000,
        "",
        {
            "TRPO": "trpo",
            "Q-Prop, released": "qprop --preset released",
            "Q-Prop, rescaled": "qprop --preset rescaled",
            "Q-Prop, unbiased": "qprop --preset unbiased",
            "IPG": "ipg",
            "DDPG": "ddpg --hidden 100 100 --batch-size 64 --tau 0.001",
        },
    ),
    "stein": Study(
        "InvertedPendulum-v5",
        60_000,
        "--num-envs 2 --rollout-length 500 --log-every 3000 --gradient-variance",
        {
            "Its own PPO": "stein --fit none",
            "MinVar, released": "stein",
            "MinVar, unbiased": "stein --order unbiased",
            "FitQ, released": "stein --fit fitq",
            "FitQ, unbiased": "stein --fit fitq --order unbiased",
        },
    ),
}


class Curve(NamedTuple):
    rows: list[dict[str, float]]
    seconds: float

    def of(self, name: str, at: np.ndarray, against: str = "steps") -> np.ndarray:
        """A row of the log has no return if no episode ended in it."""
        known = np.array([(row[against], row[name]) for row in self.rows if name in row])
        return np.interp(at, *known.T)


def curve(name: str, method: str, seed: int) -> Curve:
    study = STUDIES[name]
    algo, _, flags = study.methods[method].partition(" ")
    command = f"{algo} {study.env} {flags} {study.flags} --steps {study.steps} --eval-every 0"
    label = "".join(filter(str.isalnum, method)).lower()
    folder = trained(f"{name}-{label}-{seed}", command, "--seed", seed)
    return Curve(metrics.read(folder / "metrics.csv"), summary(folder)["wall_seconds"])


def draw(name: str, results: dict[str, list[Curve]]) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, against in zip(panels, ("steps", "wall_seconds"), strict=True):
        for method, runs in results.items():
            first, last = (statistics.median(x.rows[i][against] for x in runs) for i in (0, -1))
            at = np.linspace(first, last, 100)
            returns = np.array([run.of("episode_return", at, against) for run in runs])
            (line,) = axes.plot(at, returns.mean(0), label=method)
            axes.fill_between(
                at, returns.min(0), returns.max(0), color=line.get_color(), alpha=0.12, lw=0
            )
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(xlabel="Steps", ylabel="Training return")
    panels[0].xaxis.set_major_formatter("{x:,.0f}")
    panels[1].set(xlabel="Seconds on one core")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"{STUDIES[name].env}: the mean and the range of {len(SEEDS)} seeds")
    figure.savefig(pages.DOCS / f"{name}.png", dpi=110)


def tabulate(name: str, results: dict[str, list[Curve]]) -> None:
    study, rows = STUDIES[name], []
    whole = np.linspace(0, study.steps, 101)[1:]
    header = ["Method", "Final return, seeds 0 to 4", "Mean", "Mean over the run", "Seconds"]
    for method, runs in results.items():
        returns = np.array([run.of("episode_return", whole) for run in runs])
        final, average = returns[:, -5:].mean(1), returns.mean(1)
        row = [method, "; ".join(f"{x:,.0f}" for x in final)]
        row += [f"**{final.mean():,.0f}** ± {final.std(ddof=1):,.0f}"]
        row += [f"{average.mean():,.0f} ± {average.std(ddof=1):,.0f}"]
        row += [f"{statistics.median(run.seconds for run in runs):,.0f}"]
        if "--gradient-variance" in study.flags:
            logs = (row for run in runs for row in run.rows)
            ratio = statistics.median(x["gradient_variance"] / x["plain_variance"] for x in logs)
            row.append(f"{ratio:.2f}")
        rows.append([*row, pages.machine() * (not rows)])
    header += ["Variance, over plain"] * ("--gradient-variance" in study.flags)
    pages.publish("benchmarks.md", name, [*header, "Machine"], rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or STUDIES:
        results = one_to_a_core(functools.partial(curve, name), STUDIES[name].methods, SEEDS)
        tabulate(name, results)
        draw(name, results)
