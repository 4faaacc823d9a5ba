"""One of d3rlpy's algorithms with given settings. It prints its rate, and any score."""

import json
import sys

import d3rlpy
import gymnasium as gym
import numpy as np
import torch
from common import Stopwatch

job = json.loads(sys.argv[1])
torch.set_num_threads(job["threads"])
d3rlpy.seed(job["seed"])
log, settings = np.load(job["log"]), job["settings"]
names = ("observations", "actions", "rewards", "terminations", "truncations")
dataset = d3rlpy.dataset.MDPDataset(*(log[name] for name in names))
kind = getattr(d3rlpy.algos, f"{job['name']}Config")
for name in kind.__dataclass_fields__:
    if name.endswith("encoder_factory"):
        settings[name] = d3rlpy.models.VectorEncoderFactory(job["hidden"])
    elif name.endswith("learning_rate"):
        settings.setdefault(name, job["learning_rate"])
if quantiles := settings.pop("quantiles", None):
    settings["q_func_factory"] = d3rlpy.models.QRQFunctionFactory(n_quantiles=quantiles)
scalers = d3rlpy.preprocessing
if log["actions"].dtype.kind == "f":
    settings["action_scaler"] = scalers.MinMaxActionScaler()
algo = kind(
    observation_scaler=scalers.StandardObservationScaler(),
    reward_scaler=scalers.MultiplyRewardScaler(float(np.mean(log["rewards"] ** 2) ** -0.5)),
    **settings,
).create(device="cpu:0")
watch = Stopwatch(job["steps"])
algo.fit(
    dataset,
    n_steps=job["steps"],
    n_steps_per_epoch=job["steps"],
    show_progress=False,
    logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    callback=lambda algo, epoch, step: watch.tick(step),
)
returns = []
for seed in range(job["episodes"]):
    env, is_over = gym.make(job["env"]), False
    observation, total = env.reset(seed=seed)[0], 0.0
    while not is_over:
        observation, reward, *ends, _ = env.step(algo.predict(observation[None])[0])
        total, is_over = total + float(reward), any(ends)
    returns.append(total)
print(json.dumps({"rate": watch.rate(), "score": float(np.mean(returns or [0]))}))
