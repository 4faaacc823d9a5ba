"""d3rlpy, whose networks are 256x256 by default."""

import d3rlpy
import torch
from common import Stopwatch, arguments, report, synthetic_log

args = arguments()
torch.set_num_threads(args.threads)
log = synthetic_log(discrete=args.work == "discrete-cql")
dataset = d3rlpy.dataset.MDPDataset(
    log["observations"], log["actions"], log["rewards"], log["terminations"], log["truncations"]
)
config, settings = {
    "td3bc": (d3rlpy.algos.TD3PlusBCConfig, {}),
    "td3bc-1024": (d3rlpy.algos.TD3PlusBCConfig, {"batch_size": 1024}),
    "iql": (d3rlpy.algos.IQLConfig, {}),
    # As in fulltilt's default, the penalty's weight is not learned.
    "cql": (d3rlpy.algos.CQLConfig, {"n_action_samples": 10, "alpha_learning_rate": 0}),
    "discrete-cql": (d3rlpy.algos.DiscreteCQLConfig, {"n_critics": 2}),
    "bc": (d3rlpy.algos.BCConfig, {}),
}[args.work]
scaler = d3rlpy.preprocessing.StandardObservationScaler()
watch = Stopwatch(args.steps)
config(observation_scaler=scaler, **{"batch_size": 256} | settings).create(device="cpu:0").fit(
    dataset,
    n_steps=args.steps,
    n_steps_per_epoch=args.steps,
    show_progress=False,
    logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
    callback=lambda algo, epoch, step: watch.tick(step),
)
report(watch.rate())
