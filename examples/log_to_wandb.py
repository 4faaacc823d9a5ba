"""Each row of metrics goes to Weights & Biases. pip install wandb

With WANDB_MODE=offline it needs no account, and sends nothing.
"""

import dataclasses

import wandb

import fulltilt as ft

algo = ft.PPO()
with wandb.init(project="fulltilt", config=dataclasses.asdict(algo)) as tracked:
    run = ft.train(
        algo,
        "CartPole-v1",
        steps=20_000,
        callback=lambda row: tracked.log(row, step=int(row["steps"])),
    )
    tracked.summary["best_return"] = run.summary["best_return"]
