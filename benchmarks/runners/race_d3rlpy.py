"""d3rlpy's TD3+BC on a log. It prints its score against its own clock, until the time is up."""

import json
import time

import d3rlpy
import numpy as np
import torch
from racing import Episodes, instructions

# Scoring takes longer than a few hundred updates, so it is seldom done.
FIRST_LOOK, GROWTH = 500, 1.3

race = instructions()
torch.set_num_threads(race.threads)
d3rlpy.seed(race.seed)
log = np.load(race.arrays)
names = ("observations", "actions", "rewards", "terminations", "truncations")
dataset = d3rlpy.dataset.MDPDataset(*(log[name] for name in names))
config = d3rlpy.algos.TD3PlusBCConfig(
    observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
    action_scaler=d3rlpy.preprocessing.MinMaxActionScaler(),
)
episodes, curve, due, paused = Episodes(race.env), [], FIRST_LOOK, 0.0


def look(algo: d3rlpy.algos.TD3PlusBC, epoch: int, updates: int) -> None:
    global due, paused
    began = time.time()
    seconds = began - race.started - paused
    if updates < due and seconds < race.limit:
        return
    score = episodes.mean_return(algo.predict, race.episodes, race.first_seed)
    curve.append({"seconds": round(seconds, 2), "steps": updates, "score": round(score, 2)})
    if seconds >= race.limit:
        print(json.dumps({"curve": curve}))
        raise SystemExit
    due, paused = updates * GROWTH, paused + time.time() - began


config.create(device="cpu:0").fit(
    dataset,
    n_steps=10**8,
    n_steps_per_epoch=10**8,
    show_progress=False,
    logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    callback=look,
)
