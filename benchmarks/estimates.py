"""Each off-policy estimator beside the true return, for three policies on CartPole."""

import tempfile
from pathlib import Path

import numpy as np
import pages
from training import trained

import fulltilt as ft
from fulltilt.data import episodes

GAMMA, HORIZON = 0.99, 500
STEPS = {"Poor": 2_048, "Middling": 10_240, "Good": 40_960}
ESTIMATORS = {
    "fqe": "FQE",
    "per_decision_is": "Per-decision",
    "self_normalised_is": "Self-normalised",
    "doubly_robust": "Doubly robust",
}


def true_return(run: Path, out: Path) -> str:
    played = ft.collect(run, steps=200_000, sample=True, seed=1, out=out)
    ended = played.terminations | played.truncations
    # The last episode is cut by the end of the recording.
    returns = episodes.returns(GAMMA ** episodes.times(ended) * played.rewards, ended)[:-1]
    return f"**{returns.mean():.1f}** ± {1.96 * returns.std() / np.sqrt(len(returns)):.1f}"


def main() -> None:
    runs = {
        name: trained(f"estimates-{steps}", f"ppo CartPole-v1 --steps {steps}")
        for name, steps in STEPS.items()
    }
    with tempfile.TemporaryDirectory() as folder:
        log = ft.collect(
            runs["Middling"], steps=200_000, sample=True, epsilon=0.2, out=Path(folder, "log")
        )
        truths = [true_return(run, Path(folder, name)) for name, run in runs.items()]
    reports = ft.estimate(list(runs.values()), log, sample=True, gamma=GAMMA, horizon=HORIZON)
    rows = [["True return", *truths]]
    for name, title in ESTIMATORS.items():
        found = [report.estimates[name] for report in reports]
        rows.append([title, *(f"{x.value:.1f} ({x.low:.1f} to {x.high:.1f})" for x in found)])
    sizes = (f"{report.effective_sample_size:,.0f} of {report.episodes:,}" for report in reports)
    rows.append(["Effective episodes", *sizes])
    rows.append(["The log's own return", *(f"{report.logged_return:.1f}" for report in reports)])
    rows.append(["Warned", *("yes" if report.warnings else "no" for report in reports)])
    pages.publish("benchmarks.md", "estimates", ["Policy", *runs], rows)
    print(*(f"{report.run}: {report.warnings}" for report in reports), sep="\n")


if __name__ == "__main__":
    main()
