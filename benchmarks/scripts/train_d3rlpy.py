"""TD3+BC at batch 1024, on random numbers in the shapes of a HalfCheetah log."""

import d3rlpy
import harness
import numpy as np

draw, rows = np.random.default_rng(0), 100_000
dataset = d3rlpy.dataset.MDPDataset(
    observations=draw.normal(size=(rows, 17)).astype(np.float32),
    actions=draw.uniform(-1, 1, (rows, 6)).astype(np.float32),
    rewards=draw.normal(size=rows).astype(np.float32),
    terminals=np.arange(rows) % 1000 == 999,
)
algo = d3rlpy.algos.TD3PlusBCConfig(batch_size=1024).create()
harness.time_method(type(dataset), "sample_transition_batch", "replay")
harness.time_method(type(algo), "update", "learner")
algo.fit(dataset, n_steps=500_000, show_progress=False)
