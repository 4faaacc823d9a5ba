"""Writes the tutorial's two logs, from a simulated greenhouse that is heated through the night."""

import csv
from pathlib import Path

import numpy as np

POWER = {"off": 0, "low": 2, "high": 5}


def night(number: int, rng: np.random.Generator) -> list[list]:
    inside, outside, rows = rng.uniform(14, 22), rng.uniform(-2, 12), []
    for step in range(3):
        # The old controller heats late and hard, and sometimes tries another setting.
        chances = [0.2, 0.25, 0.55] if inside < 16 else [0.5, 0.3, 0.2]
        choice = rng.choice(3, p=chances)
        heater, power = list(POWER.items())[choice]
        later = inside + power - 0.2 * (inside - outside) + rng.normal(0, 0.2)
        profit = 4 - abs(later - 19) - 0.2 * power
        readings = [f"{value:.2f}" for value in (inside, outside, profit)]
        rows.append([number, step, *readings, heater, chances[choice], step == 2])
        inside = later
    return rows


for seed, name in enumerate(["last_year.csv", "this_year.csv"]):
    rng = np.random.default_rng(seed)
    with Path(name).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(
            ["night", "step", "inside", "outside", "profit", "heater", "propensity", "terminated"]
        )
        for number in range(5000):
            writer.writerows(night(number, rng))
    print(f"Wrote {name}")
