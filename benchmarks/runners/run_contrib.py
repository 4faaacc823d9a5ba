"""sb3-contrib's TRPO, with fulltilt's policy, batch and trust region."""

import torch
from common import Stopwatch, arguments, report
from sb3_callback import Tick
from sb3_contrib import TRPO
from stable_baselines3.common.env_util import make_vec_env

args = arguments()
torch.set_num_threads(args.threads)
watch = Stopwatch(args.steps)
# Stripped, it has no more work than fulltilt: five environments, and a linear value.
envs, value, batch = (5, [], 5000) if args.variant == "stripped" else (1, [64, 64], 128)
TRPO(
    "MlpPolicy",
    make_vec_env("HalfCheetah-v5", envs),
    n_steps=5000 // envs,
    batch_size=batch,
    cg_max_steps=10,
    cg_damping=1e-5,
    line_search_max_iter=15,
    gae_lambda=0.97,
    policy_kwargs={"net_arch": {"pi": [100, 50], "vf": value}},
    seed=0,
    device="cpu",
).learn(args.steps, callback=Tick(watch))
report(watch.rate())
