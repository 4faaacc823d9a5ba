"""Learn offline from arrays: a thermostat's log, in which the heater was set at random."""

import numpy as np

import fulltilt as ft

rng = np.random.default_rng(0)
temperature = rng.uniform(14, 22, size=(5_000, 1))
heater = rng.uniform(0, 4, size=(5_000, 1))
later = temperature + heater - 1

data = ft.Dataset.from_arrays(
    observations=temperature,
    actions=heater,
    rewards=-np.abs(later - 20),
    terminations=np.zeros(5_000),
    truncations=np.ones(5_000),
    next_observations=later,
)
run = ft.train(ft.TD3BC(hidden=(64, 64), batch_size=64, gamma=0.5), data, steps=5_000)
cold, warm = run.policy([[15.0], [21.5]])[:, 0]
print(f"Heater at 15 degrees: {cold:.1f}. At 21.5 degrees: {warm:.1f}")
