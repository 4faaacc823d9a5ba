"""d3rlpy's TD3+BC. Its defaults are the benchmark's sizes: 256x256, batch 256, two critics."""

import d3rlpy
import torch
from common import Stopwatch, arguments, report, synthetic_log

args = arguments()
torch.set_num_threads(args.threads)
log = synthetic_log()
dataset = d3rlpy.dataset.MDPDataset(
    log["observations"], log["actions"], log["rewards"], log["terminations"], log["truncations"]
)
scaler = d3rlpy.preprocessing.StandardObservationScaler()
watch = Stopwatch(args.steps)
d3rlpy.algos.TD3PlusBCConfig(observation_scaler=scaler).create(device="cpu:0").fit(
    dataset,
    n_steps=args.steps,
    n_steps_per_epoch=args.steps,
    show_progress=False,
    logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    callback=lambda algo, epoch, step: watch.tick(step),
)
report(watch.rate())
