"""Writes stays.csv, the log of a simulated ward. It is no model of real medicine.

Every four hours, a patient gets a dose of fluids and one of a pressor. The right doses follow the
lactate and the blood pressure, and the doctors choose at random half of the time.
"""

import csv
import datetime
from pathlib import Path

import numpy as np

random, rows = np.random.default_rng(0), []
for patient in range(4000):
    ward, sickness = random.choice(["Medical", "Surgical"]), random.normal(0, 0.5)
    admitted = datetime.datetime(2025, 1, 1) + datetime.timedelta(hours=2 * patient)
    lactate, length = random.uniform(0.5, 5), random.integers(3, 7)
    for step in range(length):
        pressure = random.normal(70, 12)
        needed = np.array([int(lactate > 2) + int(ward == "Surgical"), int(pressure < 65)])
        doses = needed if random.random() < 0.5 else random.integers([3, 2])
        survives = random.random() > 1 / (1 + np.exp(-2 * sickness - abs(doses - needed).sum() + 1))
        outcome = ("discharged" if survives else "died") if step == length - 1 else ""
        rows.append(
            {
                "patient_id": f"P{patient:05}",
                "timestamp": admitted + datetime.timedelta(hours=4 * step),
                "ward": ward,
                "severity": round(sickness, 2),
                "pressure": round(pressure),
                # It is not always measured.
                "lactate": round(lactate, 1) if random.random() < 0.6 else "",
                "fluids": 500 * doses[0],
                "pressor": ["off", "on"][doses[1]],
                "outcome": outcome,
            }
        )
        sickness += 0.3 * abs(doses - needed).sum() - 0.12 + random.normal(0, 0.1)
        lactate = max(0.3, lactate + random.normal(0, 0.4))

with Path("stays.csv").open("w", newline="") as file:
    writer = csv.DictWriter(file, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows[index] for index in random.permutation(len(rows)))
print(f"Wrote stays.csv, with {len(rows):,} rows.")
