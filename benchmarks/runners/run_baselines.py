"""Stable-Baselines3 and its JAX sibling SBX, which share an interface."""

import sbx
import stable_baselines3 as sb3
import torch
from common import Stopwatch, arguments, report
from sb3_callback import Tick

args = arguments()
torch.set_num_threads(args.threads)
watch = Stopwatch(args.steps)


MODELS = {
    "sac-pendulum": lambda: sbx.SAC("MlpPolicy", "Pendulum-v1", seed=0),
    "ppo-halfcheetah": lambda: sb3.PPO("MlpPolicy", "HalfCheetah-v5", seed=0, device="cpu"),
    "ddpg-halfcheetah": lambda: sbx.DDPG(
        "MlpPolicy", "HalfCheetah-v5", batch_size=64, policy_kwargs={"net_arch": [100, 100]}, seed=0
    ),
}
MODELS[args.work]().learn(args.steps, callback=Tick(watch))
report(watch.rate())
